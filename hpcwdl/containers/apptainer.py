"""Commands that run in a container: how one is started, and when a running one can serve."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache

from msgspec.structs import replace

from hpcwdl.attempt import UNWRITTEN, Command, Mount
from hpcwdl.containers.input_binds import FolderListings, InputBinds
from hpcwdl.containers.layer import KINDS, ImageFolders, WritableLayer
from hpcwdl.containers.mounts import HOME, MountTable, covered_mounts, site_mounts
from hpcwdl.containers.processes import CommandResult, Supervisor
from hpcwdl.containers.running import SHELL, ContainerGone, NoWorkdir, RunningContainer
from hpcwdl.containers.runtime import (
    GPU_VARIABLES,
    USER_SETTINGS,
    complaint,
    exec_options,
    explain_start,
    find_runtime,
    missing_runtime,
    runtime_environment,
)
from hpcwdl.containers.scratch import Scratch, remove
from hpcwdl.containers.shared_mounts import CALL, ShardMount, SwappedMounts, can_swap
from hpcwdl.containers.sif import recorded_config
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.links import real_path
from hpcwdl.model import Image, NodeSettings
from hpcwdl.paths import lineage
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.outages import with_retries

SESSIONS_KEPT = 3  # an element may take turns among a few calls
# Not --containall, which would drop the `bind path` lines of the site's apptainer.conf.
_ISOLATION = ("--pid", "--ipc", "--cleanenv", "--no-mount", "home,tmp,cwd", "--home", HOME)
_STDIN = "/hpcwdl/stdin"
# With these, one shard could change the image's files under the next.
_WRITABLE_OPTIONS = ("--writable", "-w", "--overlay", "-o", "--compat", "--scratch", "-S")
# What the runtime says, and the option that gets round it.
_REMEDIES = (("capability set", "--userns"), ("fuse", "--unsquash"))
_NO_SHELL = re.compile(r"/bin/sh\b.*(no such file|not found)", re.IGNORECASE)

Key = tuple[str, str, bool]  # the image, the call's folder, and whether commands bring mounts


class _NoShell(Exception):
    """The image has no /bin/sh."""


class Apptainer:
    """Runs an element's commands in containers, and keeps a few running for the shards to come."""

    def __init__(
        self, supervisor: Supervisor, run: RunFolder, settings: NodeSettings, gpus: bool, scratch: Scratch
    ) -> None:
        runtime = find_runtime(settings.runtime, os.environ, settings.setup, settings.modules)
        if runtime is None:
            raise ShardError(ErrorType.CONTAINER, missing_runtime(settings.runtime))
        self._supervisor = supervisor
        self._run = run
        self._scratch = scratch
        self._runtime = runtime
        self._options = exec_options(settings.container_options, gpus)
        self._shareable = not any(option.startswith(_WRITABLE_OPTIONS) for option in self._options)
        self._site_mounts = site_mounts(settings.binds)
        self._knows_site_mounts = False  # those of apptainer.conf too, as far as we must repeat them
        self._gpu_env = {name: os.environ[name] for name in GPU_VARIABLES if gpus and name in os.environ}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(USER_SETTINGS)}
        self._memory = Scratch("/dev/shm") if os.access("/dev/shm", os.W_OK) else scratch
        self._sessions: dict[Key, RunningContainer] = {}  # the least recently used first
        self._used: set[Key] = set()  # by this shard
        self._last: tuple[Key, InputBinds] | None = None
        self.last_mounts: list[Mount] = []
        self._listings = FolderListings()
        self._bare_views: dict[str, InputBinds] = {}  # that of the last call whose shards read nothing
        self._config = cache(recorded_config)
        self._layers = list(KINDS if self._shareable else KINDS[-1:])  # the first is in use
        # By image:
        self._folders: dict[str, ImageFolders] = {}
        self._home_files: dict[str, dict[str, str]] = {}
        self._without_shell: set[str] = set()

    def execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        if command.workdir is None:
            command = replace(command, workdir=self._config(image.path).working_dir or folder.work)
        if command.mounts:
            command = replace(command, mounts=[replace(m, target=_tidy(m.target)) for m in command.mounts])
        env = {**self._gpu_env, **env}
        try:
            return self._execute(command, image, folder, env, interactive)
        except NoWorkdir:  # Docker would make it
            made = Mount(
                self._scratch.new_folder(), _tidy(str(command.workdir)), writable=True, temporary=True
            )
        try:
            return self._execute(
                replace(command, mounts=[*command.mounts, made]), image, folder, env, interactive
            )
        except NoWorkdir:
            raise _failure(image, f"cannot enter the folder {command.workdir}") from None
        finally:
            remove(made.source)

    def end_shard(self) -> None:
        for key in list(self._used):
            self._release(key)
        self._last = None

    def close_idle(self) -> None:
        for key in self._sessions.keys() - self._used:
            _end(self._sessions.pop(key))

    def close(self) -> None:
        while self._sessions:
            _end(self._sessions.popitem()[1])
        if self._memory is not self._scratch:
            remove(self._memory.path)

    def _execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        if not interactive and image.path not in self._without_shell:
            try:
                return self._in_session(command, image, folder, env)
            except _NoShell:
                self._without_shell.add(image.path)
        return self._directly(command, image, folder, env, interactive)

    def _call_folder(self, folder: ShardFolder) -> str:
        """For a trial by hand, which lies outside the run, its own folder."""
        if not folder.path.startswith(self._run.calls + "/"):
            return folder.path
        return f"{self._run.calls}/{folder.path[len(self._run.calls) + 1 :].partition('/')[0]}"

    def _release(self, key: Key) -> None:
        """Make a container fit for another shard, or end it."""
        self._used.discard(key)
        session = self._sessions.get(key)
        if session and not (
            self._shareable
            and session.is_clean
            and (session.loan or not key[2])
            and (session.shard_mount is None or session.shard_mount.is_clean)
            and session.layer.is_unchanged()
            and session.layout.tidy()
        ):
            _end(self._sessions.pop(key))

    def _in_session(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str]
    ) -> CommandResult:
        call = self._call_folder(folder)
        stdin, command = _stdin_inside(command, call)
        key = image.path, call, bool(command.mounts)
        if command.follows_up and self._last and self._last[0] == key:
            view = self._last[1]
        else:
            view = self._view(command, call)
            if command.mounts:  # as each executor of a TES task has a container to itself
                self._release(key)
        any_shell = command.argv == ["bash", folder.command]
        for _ in range(2):  # a container may have been killed while it was idle
            session = self._session(key, view, command, image, folder)
            self._sessions[key], self._last = session, (key, view)
            self._used.add(key)
            self._note_mounts(session.layout, command, call)
            if not command.follows_up:
                session.layout.add_links(view, session.home_files)
            try:
                with session.shard_mount.holding(folder) if session.shard_mount else nullcontext():
                    return session.execute(command, env, stdin, any_shell)
            except ContainerGone:
                continue
            finally:
                with_retries(session.layer.copy_back)
                if session.loan and not session.loan.take_back(command.mounts):
                    session.loan.close()
                    session.loan = None  # its mounts stay this shard's
                if session.layout.has_points_in_mounts():
                    _end(self._sessions.pop(key))
        raise _failure(image, "it was killed before it could take the command")

    def _session(
        self, key: Key, view: InputBinds, command: Command, image: Image, folder: ShardFolder
    ) -> RunningContainer:
        """The running container if it can serve, else a new one."""
        call, mounts = key[1], command.mounts
        lendable = call != folder.path and can_swap(mounts, folder.path)
        if session := self._sessions.pop(key, None):
            alike = not session.ended and session.layout.view.signature == view.signature
            if alike and (not session.loan or (lendable and session.loan.lend(mounts))):
                return session
            _end(session)
        elif len(self._sessions) >= SESSIONS_KEPT:
            _end(self._sessions.pop(next(iter(self._sessions))))
        merged = self._merged(command, view, image)
        shelf = f"{self._run.state}/lent"
        with ExitStack() as unless_started:
            shard_mount = ShardMount(call, shelf) if call != folder.path else None
            if shard_mount:
                unless_started.callback(shard_mount.close)
            own = shard_mount.mounts() if shard_mount else _own_mounts(folder, call)
            session = self._start(image, self._layout(view, own, mounts, merged), merged)
            unless_started.pop_all()
        session.shard_mount = shard_mount
        if mounts and lendable and not merged and not session.layout.nests_in(mounts):
            session.loan = SwappedMounts(mounts, shelf)
        return session

    def _fixed(self, own: Sequence[Mount], mounts: Sequence[Mount]) -> list[Mount]:
        tmpdirs = Mount(self._scratch.tmpdirs, self._scratch.tmpdirs, writable=True, temporary=True)
        return [*self._site_mounts, Mount(self._run.path, self._run.path), *own, tmpdirs, *mounts]

    def _view(self, command: Command, call: str) -> InputBinds:
        is_bare = not (command.reads or command.mounts)
        if is_bare and call in self._bare_views:
            return self._bare_views[call]
        view = InputBinds(
            self._run.path, self._fixed([Mount(call, call)], command.mounts), command, self._listings
        )
        self._listings.forget_unused()
        if is_bare:
            self._bare_views = {call: view}
        return view

    def _layout(
        self,
        view: InputBinds,
        own: Sequence[Mount],
        mounts: Sequence[Mount] = (),
        merged: Sequence[Mount] = (),
    ) -> MountTable:
        bound = [mount for mount in mounts if all(mount.target != each.target for each in merged)]
        for mount in bound:
            if mount.writable and not os.path.lexists(mount.source):
                _hold_place(mount.source)
        return MountTable(
            self._scratch.new_folder(), self._memory.new_folder(), view, self._fixed(own, bound)
        )

    def _note_mounts(self, layout: MountTable, command: Command, call: str) -> None:
        mounts = [*layout.mounts.values(), Mount(call, call), *command.mounts]
        self.last_mounts = list({mount.target: mount for mount in mounts}.values())

    def _merged(self, command: Command, view: InputBinds, image: Image) -> list[Mount]:
        """The writable mounts that go into the layer, since a bind would be in the command's way.

        A folder would hide what the image has there, and a file could not be replaced or removed.
        """
        others = {mount.target for mount in (*view.mounts("", ""), *command.mounts)}
        wanted = [
            mount
            for mount in command.mounts
            if mount.writable and others.isdisjoint(lineage(os.path.dirname(mount.target)))
        ]
        if not wanted or self._layers[0] != "folder" or image.path in self._without_shell:
            return []
        folders = self._folders.setdefault(image.path, ImageFolders())
        folders.learn([mount.target for mount in wanted], lambda argv: self._ask(image, argv))
        return [
            replace(mount, as_link=False) if folders.is_full(mount.target) else mount
            for mount in wanted
            if self._layers[0] == "folder" and folders.needs_layer(mount)
        ]

    def _ask(self, image: Image, argv: Sequence[str]) -> bytes:
        """What a command prints in a container that has none of a task's mounts."""
        command = Command(argv, "", os.devnull, workdir="/")
        session = self._start(
            image, self._layout(InputBinds(self._run.path, [], command, FolderListings()), [])
        )
        try:
            command.stdout = f"{session.layout.folder}/answer"
            with suppress(ContainerGone):
                session.execute(command, {}, os.devnull, any_shell=False)
            return read_bytes(command.stdout)
        finally:
            _end(session)

    def _layer(self, image: Image, layout: MountTable, merged: Sequence[Mount]) -> WritableLayer:
        # The runtime cannot be given a path with these characters.
        if self._layers[0] == "folder" and re.search("[,:]", layout.folder):
            del self._layers[0]
        remove(f"{layout.folder}/layer")
        return WritableLayer(self._layers[0], f"{layout.folder}/layer", image.path, merged)

    def _argv(self, image: Image, layout: MountTable, layer: WritableLayer, *options: str) -> list[str]:
        start = [self._runtime, "--silent", "exec", *_ISOLATION, *options, *layer.options()]
        return [*start, *self._options, *layout.options(), image.path]

    def _start(self, image: Image, layout: MountTable, merged: Sequence[Mount] = ()) -> RunningContainer:
        """A session that has started, unless we were interrupted."""
        env = runtime_environment(self._runtime, self._env, layout.folder)
        layers = list(self._layers)
        try:
            while True:
                layer = self._layer(image, layout, merged)
                argv = [*self._argv(image, layout, layer, "--no-init", "--pwd", "/"), *SHELL]
                argv += self._config(image.path).home_and_user()
                argv += ["" if self._knows_site_mounts else "list", "watch" * (layer.kind == "memory")]
                session = RunningContainer(self._supervisor, argv, env, layout, layer)
                if session.started and self._finds_covered_mounts(session):
                    session.close()
                    continue
                if session.started or self._supervisor.interrupted:
                    self._home_files[image.path] = session.home_files
                    return session
                session.close()
                if _NO_SHELL.search(words := complaint(session.words())):
                    raise _NoShell
                if not self._remedy(words, may_change_layer=not merged):
                    self._layers = layers  # they were not the cause
                    raise _failure(image, explain_start(self._runtime, words))
        except BaseException:
            layout.remove()
            raise

    def _finds_covered_mounts(self, session: RunningContainer) -> bool:
        """If so, they have been added to its layout, and will be to all others."""
        self._knows_site_mounts = True
        self._site_mounts += (covered := covered_mounts(session.mounts_in_tmp))
        covered = [mount for mount in covered if mount.target not in session.layout.mounts]
        session.layout.add(covered)
        return bool(covered)

    def _directly(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        """One plain start, for a terminal or an image with no shell."""
        if interactive:  # the runtime's words would go to the terminal, so find its options first
            try:
                self._ask(image, [":"])
            except _NoShell:
                self._without_shell.add(image.path)
        view = self._view(command, call := self._call_folder(folder))
        merged = self._merged(command, view, image)
        layout = self._layout(view, _own_mounts(folder, call), command.mounts, merged)
        try:
            self._note_mounts(layout, command, call)
            layout.add_links(view, self._home_files.get(image.path, {}))
            layer = self._layer(image, layout, merged)
            prefixes = ("APPTAINERENV_", "SINGULARITYENV_")
            outer = runtime_environment(self._runtime, self._env, layout.folder)
            outer |= {prefix + name: value for name, value in env.items() for prefix in prefixes}
            argv = [
                *self._argv(image, layout, layer, "--no-eval", "--pwd", str(command.workdir)),
                *command.argv,
            ]
            said_before = os.path.getsize(command.stderr) if os.path.exists(command.stderr) else 0
            finished = self._supervisor.run(argv, None if interactive else command, env=outer, cwd="/")
            with_retries(layer.copy_back)
        finally:
            layout.remove()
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

    def _remedy(self, words: str, may_change_layer: bool) -> bool:
        """Change an option so that the container may start. False if there is nothing left to try."""
        for symptom, option in _REMEDIES:
            if symptom in words and option not in self._options and "overlay" not in words:
                self._options.append(option)
                return True
        if may_change_layer and len(self._layers) > 1:
            del self._layers[0]
            return True
        return False


def _failure(image: Image, words: str) -> ShardError:
    where = f"{image.reference} did not start on {os.uname().nodename}"
    return ShardError(ErrorType.CONTAINER, f"the container {where}: {words or 'the runtime gave no reason'}")


def _tidy(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def _end(session: RunningContainer) -> None:
    session.close()
    session.layout.remove()
    if session.loan:
        session.loan.close()
    if session.shard_mount:
        session.shard_mount.close()


def _hold_place(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "xb").close()
    os.utime(path, (UNWRITTEN, UNWRITTEN))


def _own_mounts(folder: ShardFolder, call: str) -> list[Mount]:
    """For a container that serves one shard only."""
    return [Mount(folder.path, folder.path, writable=True), Mount(call, CALL)]


def _stdin_inside(command: Command, call: str) -> tuple[str, Command]:
    """The container's path for the command's standard input, and the command with any mount for that."""
    path = command.stdin
    if path is None or path == os.devnull:
        return os.devnull, command
    os.stat(path)
    if call in lineage(path) and real_path(path) == path:
        return CALL + path[len(call) :], command
    return _STDIN, replace(command, mounts=[*command.mounts, Mount(path, _STDIN)])
