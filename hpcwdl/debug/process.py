"""The process in which `debug` runs a shard. It is separate in order to have the run's environment."""

import gc
import os
import shlex
import sys

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.attempt import Command
from hpcwdl.containers.launcher import Launcher
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.links import keep_name
from hpcwdl.model import Allocation, NodeSettings
from hpcwdl.node.signals import Termination
from hpcwdl.node.worker import Worker
from hpcwdl.report.safe_text import printable
from hpcwdl.store.files import read_record, write_record
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec

_SHELL = ("sh", "-c", "command -v bash > /dev/null && exec bash --norc; exec sh")


class TrialSpec(Struct):
    """The shard that the `debug` process is to run, and how."""

    attempt: AttemptSpec
    allocation: Allocation
    settings: NodeSettings
    shell_at: int | None  # the position of the command that a shell takes the place of


def spec_file(folder: ShardFolder) -> str:
    return f"{folder.path}/.spec.json"


def result_file(folder: ShardFolder) -> str:
    return f"{folder.path}/.result.json"


class _ShellWorker(Worker):
    """A worker that prepares the shard as usual, then opens a shell in the place of one command."""

    opened = False
    commands_before = 0

    def execute(self, command: Command, result: Finished) -> int:
        if command.follows_up or self.commands_before:
            self.commands_before -= not command.follows_up
            return super().execute(command, result)
        place = f"in {command.image.reference}" if command.image else "on this host"
        advice = (
            f"This shell is {place}; `exit` leaves it. The command would be:\n  {shlex.join(command.argv)}"
        )
        print(printable(advice), file=sys.stderr, flush=True)
        prompt = {"PS1": r"(debug) \W \$ ", "TERM": os.environ.get("TERM", "dumb")}
        self._launcher.execute(replace(command, argv=_SHELL, env=command.env | prompt), interactive=True)
        self.opened = True
        raise ShardError(ErrorType.CANCELLED, "the shell was left")


def main(run_path: str, folder_path: str) -> int:
    gc.enable()
    run, folder = RunFolder(run_path), ShardFolder(folder_path)
    keep_name(run_path)
    spec = read_record(spec_file(folder), TrialSpec)
    launcher = Launcher(run, spec.settings, bool(spec.allocation.gpu_ids))
    termination = Termination()
    termination.on_request = launcher.interrupt
    worker = (Worker if spec.shell_at is None else _ShellWorker)(run, launcher, spec.allocation, termination)
    if isinstance(worker, _ShellWorker):
        worker.commands_before = spec.shell_at or 0
    try:
        result = worker.carry_out(0, spec.attempt, folder)
    finally:
        launcher.close()
    if isinstance(worker, _ShellWorker) and worker.opened:
        result.failure = None  # a shell need not make the outputs
    write_record(result_file(folder), result)
    return 0
