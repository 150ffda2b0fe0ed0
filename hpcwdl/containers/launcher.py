"""Starts the commands of one element's shards, on the host or in containers."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.host import Host
from hpcwdl.containers.processes import CommandResult, Supervisor
from hpcwdl.containers.scratch import Scratch, remove
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import NodeSettings
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder, ShardFolder

if TYPE_CHECKING:
    from hpcwdl.containers.apptainer import Apptainer


class Launcher:
    """Owns an element's scratch space, processes and containers."""

    def __init__(self, run: RunFolder, settings: NodeSettings, gpus: bool) -> None:
        self._run = run
        self._settings = settings
        self._gpus = gpus
        self._supervisor = Supervisor()
        self._supervisor.on_sample = self._free_memory
        self._host = Host(self._supervisor, settings.setup, settings.modules)
        self._scratch: Scratch | None = None
        self._apptainer: Apptainer | None = None
        self._shard: tuple[ShardFolder, dict[str, str], Scratch] | None = None

    @contextmanager
    def shard(self, folder: ShardFolder, env: dict[str, str]) -> Iterator[str]:
        """The context in which one shard's commands run, all with `env`. Gives the shard's TMPDIR."""
        try:
            scratch, tmpdir = self._take_tmpdir()
        except OSError as error:
            cause = (
                f"cannot make the scratch folder {error.filename} on {os.uname().nodename}: {error.strerror}"
            )
            raise ShardError(ErrorType.NODE_FAILURE, f"{cause}; check `scratch` in the site file") from None
        self._shard = (folder, {**env, "TMPDIR": tmpdir}, scratch)
        try:
            yield tmpdir
        finally:
            self._shard = None
            if self._apptainer is not None:
                self._apptainer.end_shard()
            scratch.drop_tmpdir(tmpdir)
            self._supervisor.interrupted = False

    def start_over(self) -> None:
        """Remove what the shard's commands have left in TMPDIR and in their containers."""
        assert self._shard is not None
        if self._apptainer is not None:
            self._apptainer.end_shard()
        remove(tmpdir := self._shard[1]["TMPDIR"])
        os.makedirs(tmpdir, 0o700, exist_ok=True)

    def mounts(self) -> list[Mount]:
        """What the last command's container had of the host."""
        return self._apptainer.last_mounts if self._apptainer else []

    def execute(self, command: Command, interactive: bool = False) -> CommandResult:
        """Run a command to its end. An `interactive` one has our terminal for its streams."""
        assert self._shard is not None, "execute belongs inside `with launcher.shard(...)`"
        if self._supervisor.interrupted:
            return CommandResult(128 + signal.SIGTERM, 0, 0.0)
        _validate(command)
        self._supervisor.must_stop = command.must_stop or (lambda: False)
        try:
            if not interactive:
                return self._execute(command, *self._shard, interactive)
            # Ctrl-C is for the command. A handler, unlike ignoring it, is not inherited.
            handler = signal.signal(signal.SIGINT, lambda *_: None)
            try:
                return self._execute(command, *self._shard, interactive)
            finally:
                signal.signal(signal.SIGINT, handler)
        except OSError as error:
            if outages.is_outage(error):
                raise outages.node_failure(error) from None
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            kind = ErrorType.CONTAINER if command.image else ErrorType.COMMAND_FAILED
            if command.stdin is not None and error.filename == command.stdin:
                kind = ErrorType.INPUT
            raise ShardError(kind, f"cannot start {command.argv[0]}: {cause}") from None
        finally:
            self._supervisor.must_stop = lambda: False

    def interrupt(self) -> None:
        """Stop the running command, and start no other for this shard. Safe in a signal handler."""
        self._supervisor.interrupted = True

    def close(self) -> None:
        self._close_containers()
        self._supervisor.close()
        if self._scratch is not None:
            remove(self._scratch.path)
            self._scratch = None

    def _take_tmpdir(self) -> tuple[Scratch, str]:
        if self._scratch is not None:
            with suppress(FileNotFoundError, NotADirectoryError):  # a task may empty /tmp
                return self._scratch, self._scratch.take_tmpdir()
            self._close_containers()
            remove(self._scratch.path)
        self._scratch = Scratch(self._settings.scratch)
        return self._scratch, self._scratch.take_tmpdir()

    def _execute(
        self, command: Command, folder: ShardFolder, env: dict[str, str], scratch: Scratch, interactive: bool
    ) -> CommandResult:
        env = {**env, **command.env}
        if command.image is None:
            return self._host.execute(command, command.workdir or folder.work, env, scratch.path, interactive)
        if self._apptainer is None:
            from hpcwdl.containers.apptainer import Apptainer

            self._apptainer = Apptainer(self._supervisor, self._run, self._settings, self._gpus, scratch)
        return self._apptainer.execute(command, command.image, folder, env, interactive)

    def _free_memory(self, memory: int) -> None:
        """Stop idle containers once a shard uses a quarter of its memory: they count against its limit."""
        if self._apptainer and self._shard and 4 * memory > int(self._shard[1].get("HPCWDL_MEMORY", 1 << 62)):
            self._apptainer.close_idle()

    def _close_containers(self) -> None:
        if self._apptainer is not None:
            self._apptainer.close()
            self._apptainer = None


def _validate(command: Command) -> None:
    if not command.argv:
        raise ShardError(ErrorType.INPUT, "the command is empty")
    if "\0" in "".join((*command.argv, *command.env, *command.env.values())):
        raise ShardError(ErrorType.INPUT, "an argument or variable holds a NUL character")
    for name in command.env:
        if not name or "=" in name:
            raise ShardError(ErrorType.INPUT, f"{name!r} cannot be the name of a variable")
