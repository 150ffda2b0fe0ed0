"""Running commands in Apptainer: starting a container, and reusing one that is running."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl.attempt import UNWRITTEN, Command, Mount
from hpcwdl.containers.input_binds import FolderListings, InputBinds
from hpcwdl.containers.layer import KINDS, ImageFolders, WritableLayer
from hpcwdl.containers.mounts import HOME, MountTable, covered_mounts, site_mounts
from hpcwdl.containers.processes import CommandResult, Supervisor
from hpcwdl.containers.running import SHELL_ARGV, ContainerGone, NoWorkdir, RunningContainer
from hpcwdl.containers.runtime import (
    GPU_VARIABLES,
    USER_SETTINGS,
    error_summary,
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

CONTAINERS_KEPT = 3  # an element may alternate between the shards of a few calls
# Not --containall, which would drop the `bind path` lines of the site's apptainer.conf.
_ISOLATION = ("--pid", "--ipc", "--cleanenv", "--no-mount", "home,tmp,cwd", "--home", HOME)
_STDIN = "/hpcwdl/stdin"
# With these, one shard could change the image's files under the next.
_WRITABLE_OPTIONS = ("--writable", "-w", "--overlay", "-o", "--compat", "--scratch", "-S")
# Text in the runtime's error, and the option that avoids that error.
_WORKAROUNDS = (("capability set", "--userns"), ("fuse", "--unsquash"))
_NO_SHELL = re.compile(r"/bin/sh\b.*(no such file|not found)", re.IGNORECASE)


class _Key(NamedTuple):
    """Commands can share a container only if these are equal."""

    image: str
    call: str  # the call's folder
    has_mounts: bool


class _NoShell(Exception):
    """The image has no /bin/sh."""


class Apptainer:
    """Runs an element's commands in containers, and keeps a few running for later shards."""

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
        self._knows_site_mounts = False  # True once we have added the binds of apptainer.conf in /tmp
        self._gpu_env = {name: os.environ[name] for name in GPU_VARIABLES if gpus and name in os.environ}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(USER_SETTINGS)}
        self._shm_scratch = Scratch("/dev/shm") if os.access("/dev/shm", os.W_OK) else scratch
        self._containers: dict[_Key, RunningContainer] = {}  # the least recently used first
        self._used: set[_Key] = set()  # the containers that the current shard has used
        self._last: tuple[_Key, InputBinds] | None = None
        self.last_mounts: list[Mount] = []
        self._listings = FolderListings()
        self._empty_binds: dict[str, InputBinds] = {}  # for the last call whose shards have no input files
        self._config = cache(recorded_config)
        self._layer_kinds = list(KINDS if self._shareable else KINDS[-1:])  # the first is in use
        # By image:
        self._folders: dict[str, ImageFolders] = {}
        self._home_files: dict[str, dict[str, str]] = {}
        self._without_shell: set[str] = set()

    def execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        """Run a command to its end. A working folder that the image lacks is made for it."""
        if command.workdir is None:
            command = replace(command, workdir=self._config(image.path).working_dir or folder.work)
        if command.mounts:
            command = replace(
                command, mounts=[replace(m, target=_normalise(m.target)) for m in command.mounts]
            )
        env = {**self._gpu_env, **env}
        try:
            return self._execute(command, image, folder, env, interactive)
        except NoWorkdir:  # Docker would make it
            made = Mount(
                self._scratch.new_folder(), _normalise(str(command.workdir)), writable=True, temporary=True
            )
        try:
            return self._execute(
                replace(command, mounts=[*command.mounts, made]), image, folder, env, interactive
            )
        except NoWorkdir:
            raise _start_error(image, f"cannot enter the folder {command.workdir}") from None
        finally:
            remove(made.source)

    def end_shard(self) -> None:
        """Reset the containers that the shard has used, or stop those that cannot be reset."""
        for key in list(self._used):
            self._release(key)
        self._last = None

    def close_idle(self) -> None:
        """Stop the containers that the current shard has not used."""
        for key in self._containers.keys() - self._used:
            _stop(self._containers.pop(key))

    def close(self) -> None:
        while self._containers:
            _stop(self._containers.popitem()[1])
        if self._shm_scratch is not self._scratch:
            remove(self._shm_scratch.path)

    def _execute(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        if not interactive and image.path not in self._without_shell:
            try:
                return self._execute_in_running(command, image, folder, env)
            except _NoShell:
                self._without_shell.add(image.path)
        return self._execute_directly(command, image, folder, env, interactive)

    def _call_folder(self, folder: ShardFolder) -> str:
        """The folder that holds a call's shards. A `debug` trial lies outside the run, and gets its own."""
        if not folder.path.startswith(self._run.calls + "/"):
            return folder.path
        return f"{self._run.calls}/{folder.path[len(self._run.calls) + 1 :].partition('/')[0]}"

    def _release(self, key: _Key) -> None:
        """Reset a container for another shard, or stop it if it cannot be reset."""
        self._used.discard(key)
        container = self._containers.get(key)
        if container and not (
            self._shareable
            and container.is_clean
            and (container.swapped or not key.has_mounts)
            and (container.shard_mount is None or container.shard_mount.is_clean)
            and container.layer.is_unchanged()
            and container.mount_table.reset()
        ):
            _stop(self._containers.pop(key))

    def _execute_in_running(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str]
    ) -> CommandResult:
        call = self._call_folder(folder)
        stdin, command = _stdin_inside(command, call)
        key = _Key(image.path, call, bool(command.mounts))
        if command.follows_up and self._last and self._last[0] == key:
            binds = self._last[1]
        else:
            binds = self._input_binds(command, call)
            if command.mounts:  # each executor of a TES task starts from a clean container
                self._release(key)
        any_shell = command.argv == ["bash", folder.command]
        for _ in range(2):  # a container may have been killed while it was idle
            container = self._container_for(key, binds, command, image, folder)
            self._containers[key], self._last = container, (key, binds)
            self._used.add(key)
            self._note_mounts(container.mount_table, command, call)
            if not command.follows_up:
                container.mount_table.add_links(binds, container.home_files)
            try:
                with container.shard_mount.mounted_for(folder) if container.shard_mount else nullcontext():
                    return container.execute(command, env, stdin, any_shell)
            except ContainerGone:
                continue
            finally:
                with_retries(container.layer.copy_back)
                if container.swapped and not container.swapped.swap_out(command.mounts):
                    container.swapped.close()
                    container.swapped = None  # the mounted folders stay with this shard
                if container.mount_table.made_points_in_task_folders():
                    _stop(self._containers.pop(key))
        raise _start_error(image, "it was killed before it could take the command")

    def _container_for(
        self, key: _Key, binds: InputBinds, command: Command, image: Image, folder: ShardFolder
    ) -> RunningContainer:
        """The running container if it has the binds that the command needs, else a new one."""
        call, mounts = key.call, command.mounts
        swappable = call != folder.path and can_swap(mounts, folder.path)
        if container := self._containers.pop(key, None):
            same_binds = not container.ended and container.mount_table.binds.signature == binds.signature
            if same_binds and (not container.swapped or (swappable and container.swapped.swap_in(mounts))):
                return container
            _stop(container)
        elif len(self._containers) >= CONTAINERS_KEPT:
            _stop(self._containers.pop(next(iter(self._containers))))
        merged = self._mounts_for_layer(command, binds, image)
        spares_folder = f"{self._run.state}/spare-mounts"
        with ExitStack() as unless_started:
            shard_mount = ShardMount(call, spares_folder) if call != folder.path else None
            if shard_mount:
                unless_started.callback(shard_mount.close)
            own = shard_mount.mounts() if shard_mount else _own_mounts(folder, call)
            container = self._start(image, self._mount_table(binds, own, mounts, merged), merged)
            unless_started.pop_all()
        container.shard_mount = shard_mount
        if mounts and swappable and not merged and not container.mount_table.has_mount_inside(mounts):
            container.swapped = SwappedMounts(mounts, spares_folder)
        return container

    def _fixed_mounts(self, own: Sequence[Mount], mounts: Sequence[Mount]) -> list[Mount]:
        """The mounts that do not depend on where the command's inputs are."""
        tmpdirs = Mount(self._scratch.tmpdirs, self._scratch.tmpdirs, writable=True, temporary=True)
        return [*self._site_mounts, Mount(self._run.path, self._run.path), *own, tmpdirs, *mounts]

    def _input_binds(self, command: Command, call: str) -> InputBinds:
        reads_nothing = not (command.reads or command.mounts)
        if reads_nothing and call in self._empty_binds:
            return self._empty_binds[call]
        binds = InputBinds(
            self._run.path, self._fixed_mounts([Mount(call, call)], command.mounts), command, self._listings
        )
        self._listings.forget_unused()
        if reads_nothing:
            self._empty_binds = {call: binds}
        return binds

    def _mount_table(
        self,
        binds: InputBinds,
        own: Sequence[Mount],
        mounts: Sequence[Mount] = (),
        merged: Sequence[Mount] = (),
    ) -> MountTable:
        bound = [mount for mount in mounts if all(mount.target != each.target for each in merged)]
        for mount in bound:
            if mount.writable and not os.path.lexists(mount.source):
                _make_placeholder(mount.source)
        return MountTable(
            self._scratch.new_folder(), self._shm_scratch.new_folder(), binds, self._fixed_mounts(own, bound)
        )

    def _note_mounts(self, mount_table: MountTable, command: Command, call: str) -> None:
        mounts = [*mount_table.mounts.values(), Mount(call, call), *command.mounts]
        self.last_mounts = list({mount.target: mount for mount in mounts}.values())

    def _mounts_for_layer(self, command: Command, binds: InputBinds, image: Image) -> list[Mount]:
        """The writable mounts that go into the layer, since a bind would be in the command's way.

        A folder would hide what the image has there, and a file could not be replaced or removed.
        """
        others = {mount.target for mount in (*binds.mounts("", ""), *command.mounts)}
        wanted = [
            mount
            for mount in command.mounts
            if mount.writable and others.isdisjoint(lineage(os.path.dirname(mount.target)))
        ]
        if not wanted or self._layer_kinds[0] != "folder" or image.path in self._without_shell:
            return []
        folders = self._folders.setdefault(image.path, ImageFolders())
        folders.look_up([mount.target for mount in wanted], lambda argv: self._output_of(image, argv))
        return [
            replace(mount, as_link=False) if folders.is_full(mount.target) else mount
            for mount in wanted
            if self._layer_kinds[0] == "folder" and folders.needs_layer(mount)
        ]

    def _output_of(self, image: Image, argv: Sequence[str]) -> bytes:
        """What a command prints in a container that has none of a task's mounts."""
        command = Command(argv, "", os.devnull, workdir="/")
        container = self._start(
            image, self._mount_table(InputBinds(self._run.path, [], command, FolderListings()), [])
        )
        try:
            command.stdout = f"{container.mount_table.folder}/answer"
            with suppress(ContainerGone):
                container.execute(command, {}, os.devnull, any_shell=False)
            return read_bytes(command.stdout)
        finally:
            _stop(container)

    def _new_layer(self, image: Image, mount_table: MountTable, merged: Sequence[Mount]) -> WritableLayer:
        # The runtime cannot be given a path with these characters.
        if self._layer_kinds[0] == "folder" and re.search("[,:]", mount_table.folder):
            del self._layer_kinds[0]
        remove(f"{mount_table.folder}/layer")
        return WritableLayer(self._layer_kinds[0], f"{mount_table.folder}/layer", image.path, merged)

    def _argv(self, image: Image, mount_table: MountTable, layer: WritableLayer, *options: str) -> list[str]:
        start = [self._runtime, "--silent", "exec", *_ISOLATION, *options, *layer.options()]
        return [*start, *self._options, *mount_table.options(), image.path]

    def _start(self, image: Image, mount_table: MountTable, merged: Sequence[Mount] = ()) -> RunningContainer:
        """Start a container, trying other options until one works. After an interrupt it may not run."""
        env = runtime_environment(self._runtime, self._env, mount_table.folder)
        layers = list(self._layer_kinds)
        try:
            while True:
                layer = self._new_layer(image, mount_table, merged)
                argv = [*self._argv(image, mount_table, layer, "--no-init", "--pwd", "/"), *SHELL_ARGV]
                argv += self._config(image.path).home_and_user()
                argv += ["" if self._knows_site_mounts else "list", "watch" * (layer.kind == "memory")]
                container = RunningContainer(self._supervisor, argv, env, mount_table, layer)
                if container.started and self._add_covered_mounts(container):
                    container.close()
                    continue
                if container.started or self._supervisor.interrupted:
                    self._home_files[image.path] = container.home_files
                    return container
                container.close()
                if _NO_SHELL.search(message := error_summary(container.read_log())):
                    raise _NoShell
                if not self._try_other_option(message, may_change_layer=not merged):
                    self._layer_kinds = layers  # the kind of layer was not the cause
                    raise _start_error(image, explain_start(self._runtime, message))
        except BaseException:
            mount_table.remove()
            raise

    def _add_covered_mounts(self, container: RunningContainer) -> bool:
        """Repeat the runtime's own binds that our /tmp hides. True if the container must start again."""
        self._knows_site_mounts = True
        self._site_mounts += (covered := covered_mounts(container.mounts_in_tmp))
        covered = [mount for mount in covered if mount.target not in container.mount_table.mounts]
        container.mount_table.add(covered)
        return bool(covered)

    def _execute_directly(
        self, command: Command, image: Image, folder: ShardFolder, env: dict[str, str], interactive: bool
    ) -> CommandResult:
        """Start a container for this command alone: for a terminal, or an image with no shell."""
        if interactive:  # the runtime's errors would go to the terminal, so find working options first
            try:
                self._output_of(image, [":"])
            except _NoShell:
                self._without_shell.add(image.path)
        binds = self._input_binds(command, call := self._call_folder(folder))
        merged = self._mounts_for_layer(command, binds, image)
        mount_table = self._mount_table(binds, _own_mounts(folder, call), command.mounts, merged)
        try:
            self._note_mounts(mount_table, command, call)
            mount_table.add_links(binds, self._home_files.get(image.path, {}))
            layer = self._new_layer(image, mount_table, merged)
            prefixes = ("APPTAINERENV_", "SINGULARITYENV_")
            outer = runtime_environment(self._runtime, self._env, mount_table.folder)
            outer |= {prefix + name: value for name, value in env.items() for prefix in prefixes}
            argv = [
                *self._argv(image, mount_table, layer, "--no-eval", "--pwd", str(command.workdir)),
                *command.argv,
            ]
            said_before = os.path.getsize(command.stderr) if os.path.exists(command.stderr) else 0
            finished = self._supervisor.run(argv, None if interactive else command, env=outer, cwd="/")
            with_retries(layer.copy_back)
        finally:
            mount_table.remove()
        if (
            finished.exit_code == 255
            and not interactive
            and os.path.getsize(command.stderr) < said_before + 8192
        ):
            message = error_summary(read_bytes(command.stderr, said_before).decode(errors="replace"))
            if message.startswith("FATAL: failed to set working directory"):
                raise NoWorkdir
            if message.startswith("FATAL:"):
                raise _start_error(image, message)
        return finished

    def _try_other_option(self, message: str, may_change_layer: bool) -> bool:
        """Change an option so that the container may start. False if there is nothing left to try."""
        for symptom, option in _WORKAROUNDS:
            if symptom in message and option not in self._options and "overlay" not in message:
                self._options.append(option)
                return True
        if may_change_layer and len(self._layer_kinds) > 1:
            del self._layer_kinds[0]
            return True
        return False


def _start_error(image: Image, message: str) -> ShardError:
    where = f"{image.reference} did not start on {os.uname().nodename}"
    return ShardError(
        ErrorType.CONTAINER, f"the container {where}: {message or 'the runtime gave no reason'}"
    )


def _normalise(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def _stop(container: RunningContainer) -> None:
    container.close()
    container.mount_table.remove()
    if container.swapped:
        container.swapped.close()
    if container.shard_mount:
        container.shard_mount.close()


def _make_placeholder(path: str) -> None:
    """An empty file for a mount to bind, marked by its time as not written by the command."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "xb").close()
    os.utime(path, (UNWRITTEN, UNWRITTEN))


def _own_mounts(folder: ShardFolder, call: str) -> list[Mount]:
    """The shard's and the call's folder, for a container that runs only one shard."""
    return [Mount(folder.path, folder.path, writable=True), Mount(call, CALL)]


def _stdin_inside(command: Command, call: str) -> tuple[str, Command]:
    """The container's path for the command's standard input, and the command with any mount it needs."""
    path = command.stdin
    if path is None or path == os.devnull:
        return os.devnull, command
    os.stat(path)
    if call in lineage(path) and real_path(path) == path:
        return CALL + path[len(call) :], command
    return _STDIN, replace(command, mounts=[*command.mounts, Mount(path, _STDIN)])
