"""Commands that run in a container: how one is started, and when a running one can serve."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.host import streams
from hpcwdl.containers.layout import HOME, Layout, site_mounts
from hpcwdl.containers.loan import Loan, can_lend
from hpcwdl.containers.processes import Finished, Supervisor
from hpcwdl.containers.runtime import (
    GPU_VARIABLES,
    USER_SETTINGS,
    complaint,
    exec_options,
    find_runtime,
    missing_runtime,
    runtime_environment,
)
from hpcwdl.containers.scratch import Scratch, remove
from hpcwdl.containers.session import SHELL, Gone, NoWorkdir, Session
from hpcwdl.containers.sif import recorded_workdir
from hpcwdl.containers.view import View, lineage
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Image, NodeSettings
from hpcwdl.store.files import mark, read_bytes
from hpcwdl.store.folder import RunFolder, ShardFolder

SESSIONS_KEPT = 3  # an element may take turns among a few calls
_CALL = "/hpcwdl/call"  # a second way to the shards' folders, which no mount of a task can hide
_ISOLATION = ("--containall", "--no-mount", "home,tmp,cwd", "--home", HOME)
# With these, one shard could change the image's files under the next.
_WRITABLE_OPTIONS = ("--writable", "-w", "--overlay", "-o", "--compat", "--scratch", "-S")
# What the runtime says, and the option that gets round it.
_REMEDIES = (("capability set", "--userns"), ("fuse", "--unsquash"))
_NO_SHELL = re.compile(r"/bin/sh\b.*(no such file|not found)", re.IGNORECASE)

Key = tuple[str, str, bool]  # the image, the writable folder, and whether commands bring mounts


class _NoShell(Exception):
    pass


class Apptainer:
    def __init__(
        self, supervisor: Supervisor, run: RunFolder, settings: NodeSettings, gpus: bool, scratch: Scratch
    ) -> None:
        runtime = find_runtime(settings.runtime, os.environ)
        if runtime is None:
            raise ShardError(ErrorType.CONTAINER, missing_runtime(settings.runtime))
        self._supervisor = supervisor
        self._run = run
        self._scratch = scratch
        self._runtime = runtime
        self._options = exec_options(settings.container_options, gpus)
        self._shareable = not any(option.startswith(_WRITABLE_OPTIONS) for option in self._options)
        self._site_mounts = site_mounts(settings.binds)
        self._gpu_env = {name: os.environ[name] for name in GPU_VARIABLES if gpus and name in os.environ}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(USER_SETTINGS)}
        self._sessions: dict[Key, Session] = {}  # the least recently used first
        self._used: set[Key] = set()  # by this shard
        self._workdirs: dict[str, str | None] = {}
        self._without_shell: set[str] = set()

    def execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> Finished:
        if command.workdir is None:
            if image.path not in self._workdirs:
                self._workdirs[image.path] = recorded_workdir(image.path)
            command = replace(command, workdir=self._workdirs[image.path] or folder.work)
        if command.mounts:
            command = replace(command, mounts=[replace(m, target=_tidy(m.target)) for m in command.mounts])
        env = {**self._gpu_env, **env}
        try:
            return self._execute(command, image, folder, env, interactive)
        except NoWorkdir:  # Docker would make it
            made = Mount(self._scratch.new_folder(), _tidy(str(command.workdir)), writable=True)
        try:
            return self._execute(
                replace(command, mounts=[*command.mounts, made]), image, folder, env, interactive
            )
        except NoWorkdir:
            raise _failure(image, f"cannot enter the folder {command.workdir}") from None
        finally:
            remove(made.source)

    def end_shard(self) -> None:
        for key in self._used:
            session = self._sessions.get(key)
            if session and not self._tidied(session):
                _end(self._sessions.pop(key))
        self._used.clear()

    def close(self) -> None:
        while self._sessions:
            _end(self._sessions.popitem()[1])

    def _execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> Finished:
        if not interactive and image.path not in self._without_shell:
            try:
                return self._in_session(command, image, folder, env)
            except _NoShell:
                self._without_shell.add(image.path)
        layout = self._layout(self._writable_folder(folder), command)
        try:
            return self._directly(command, image, layout, env, interactive)
        finally:
            layout.remove()

    def _writable_folder(self, folder: ShardFolder) -> str:
        if not folder.path.startswith(self._run.calls + "/"):
            return folder.path
        return f"{self._run.calls}/{folder.path[len(self._run.calls) + 1 :].partition('/')[0]}"

    def _tidied(self, session: Session) -> bool:
        """Whether it is fit for another shard."""
        return self._shareable and session.is_clean and session.layout.tidy()

    def _in_session(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str]
    ) -> Finished:
        writable = self._writable_folder(folder)
        paths, command = _streams_inside(command, writable)
        key, mounts = (image.path, writable, bool(command.mounts)), command.mounts
        lendable = writable != folder.path and can_lend(mounts, folder.path)
        any_shell = command.argv == ["bash", folder.command]
        for _ in range(2):  # a container may have been killed while it was idle
            session = self._sessions[key] = self._session(key, command, image, lendable)
            try:
                return session.execute(command.argv, str(command.workdir), env, paths, any_shell)
            except Gone:
                continue
            finally:
                if not mounts:
                    self._used.add(key)
                elif not (session.loan and self._tidied(session) and session.loan.take_back(mounts)):
                    _end(self._sessions.pop(key))
        raise _failure(image, "it was killed before it could take the command")

    def _session(self, key: Key, command: Command, image: Image, lendable: bool) -> Session:
        """The running container if it can serve, else a new one."""
        session, mounts = self._sessions.pop(key, None), command.mounts
        if session:
            sees_inputs = not session.ended and session.layout.view.admits(command.reads)
            if sees_inputs and (not session.loan or (lendable and session.loan.lend(mounts))):
                session.layout.link_inputs()
                return session
            _end(session)
        elif len(self._sessions) >= SESSIONS_KEPT:
            _end(self._sessions.pop(next(iter(self._sessions))))
        earlier = session.layout.view if session and not mounts else None
        session = self._start(image, self._layout(key[1], command, earlier))
        if mounts and lendable and not session.layout.nests_in(mounts):
            session.loan = Loan(mounts, f"{self._run.state}/lent")
        return session

    def _layout(self, writable: str, command: Command, earlier: View | None = None) -> Layout:
        fixed = [
            *self._site_mounts,
            Mount(self._run.path, self._run.path),
            Mount(writable, writable, writable=True),
            Mount(writable, _CALL, writable=True),
            Mount(self._scratch.tmpdirs, self._scratch.tmpdirs, writable=True),
            *command.mounts,
        ]
        return Layout(self._scratch.new_folder(), View(self._run.path, fixed, command, earlier), fixed)

    def _argv(self, image: Image, layout: Layout, *options: str) -> list[str]:
        start = [self._runtime, "--silent", "exec", *_ISOLATION, *options]
        return [*start, *self._options, *layout.options(), image.path]

    def _start(self, image: Image, layout: Layout) -> Session:
        """A session that has started, unless we were interrupted."""
        env = runtime_environment(self._runtime, self._env, layout.folder)
        try:
            while True:
                argv = [*self._argv(image, layout, "--no-init", "--pwd", "/"), *SHELL]
                session = Session(self._supervisor, argv, env, layout)
                if session.started or self._supervisor.interrupted:
                    return session
                session.close()
                if _NO_SHELL.search(words := complaint(session.words())):
                    raise _NoShell
                self._remedy(image, words)
        except BaseException:
            layout.remove()
            raise

    def _directly(
        self, command: Command, image: Image, layout: Layout, env: dict[str, str], interactive: bool
    ) -> Finished:
        """One plain start, for a terminal or an image with no shell."""
        if interactive:  # the runtime's words would go to the terminal, so find its options first
            with suppress(_NoShell):
                _end(self._start(image, self._layout(layout.folder, replace(command, reads=(), mounts=()))))
        prefixes = ("APPTAINERENV_", "SINGULARITYENV_")
        outer = runtime_environment(self._runtime, self._env, layout.folder)
        outer |= {prefix + name: value for name, value in env.items() for prefix in prefixes}
        argv = [*self._argv(image, layout, "--no-eval", "--pwd", str(command.workdir)), *command.argv]
        with streams(command, interactive) as files:
            said_before = os.fstat(files["stderr"].fileno()).st_size if files else 0
            finished = self._supervisor.run(argv, interactive, env=outer, cwd="/", **files)
        if (
            finished.exit_code == 255
            and not interactive
            and os.path.getsize(command.stderr) < said_before + 8192
        ):
            words = complaint(read_bytes(command.stderr, said_before).decode(errors="replace"))
            if words.startswith("FATAL: failed to set working directory"):
                raise NoWorkdir
            if words.startswith("FATAL:"):
                raise _failure(image, words)
        return finished

    def _remedy(self, image: Image, words: str) -> None:
        """Take on an option that may let the container start, or give up."""
        for symptom, option in _REMEDIES:
            if symptom in words and option not in self._options:
                self._options.append(option)
                return
        raise _failure(image, words)


def _failure(image: Image, words: str) -> ShardError:
    where = f"{image.reference} did not start on {os.uname().nodename}"
    return ShardError(ErrorType.CONTAINER, f"the container {where}: {words or 'the runtime gave no reason'}")


def _tidy(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def _end(session: Session) -> None:
    session.close()
    session.layout.remove()
    if session.loan:
        session.loan.close()


def _streams_inside(command: Command, writable: str) -> tuple[Sequence[str], Command]:
    """The container's paths for the command's streams, and the command with any mounts that they need."""
    paths, mounts = [], []
    for number, path in enumerate((command.stdin, command.stdout, command.stderr)):
        if path is None or path == os.devnull:
            paths.append(os.devnull)
        elif writable in lineage(path) and (number or os.path.realpath(path, strict=True) == path):
            paths.append(_CALL + path[len(writable) :])
        else:
            (mark if number else os.stat)(path)
            paths.append(f"/hpcwdl/stream{number}")
            mounts.append(Mount(path, paths[-1], writable=number > 0))
    return paths, replace(command, mounts=[*command.mounts, *mounts]) if mounts else command
