"""Carries out one attempt and says how it went."""

import os
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module

from hpcwdl.attempt import Attempt, Command, Runner
from hpcwdl.cache.recording import Recorder
from hpcwdl.containers.launcher import Launcher
from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.model import Allocation, Failure
from hpcwdl.node.oom import OomCounter
from hpcwdl.node.own_memory import OwnMemory
from hpcwdl.privacy import guarding
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import Ticket

_NEARLY_FULL_BYTES = 1 << 20


def load_runner(run: RunFolder, kind: str) -> Runner:
    runner: Runner = import_module(f"hpcwdl.{kind}.runner").Runner(run)
    return runner


class Worker:
    """Runs an element's shards, one at a time."""

    def __init__(
        self, run: RunFolder, launcher: Launcher, allocation: Allocation, stopped: Callable[[int], bool]
    ) -> None:
        """`stopped` says, given a command's exit code, whether the job is being stopped."""
        self._stopped = stopped
        self._run = run
        self._launcher = launcher
        self._allocation = allocation
        self._runners: dict[str, Runner] = {}
        self._oom = OomCounter()
        self._memory = OwnMemory(allocation.memory, self._forget)
        self._recorder = Recorder(run)

    def carry_out(self, position: int, ticket: Ticket, folder: ShardFolder) -> Finished:
        if ticket.shard.kind not in self._runners:
            # A failure here is the node's, and must end the element rather than fail shard after shard.
            self._runners[ticket.shard.kind] = load_runner(self._run, ticket.shard.kind)
        result = Finished(0, position)
        try:
            self._attempt(ticket, folder, result)
        except ShardError as error:
            result.failure = Failure(error.error_type, str(error) + _disk_note(folder))
        except OSError as error:
            kind = ErrorType.OUTPUT if result.duration >= 0 else ErrorType.INPUT
            result.failure = Failure(kind, f"{error}{_disk_note(folder)}")
        except MemoryError:
            result.failure = Failure(ErrorType.OUT_OF_MEMORY, "")
        except Exception as error:
            # One shard's odd value must not take the element and its other shards down.
            if not isinstance(error, HpcwdlError):
                sys.excepthook(type(error), error, error.__traceback__)
            result.failure = Failure(ErrorType.EVALUATION, f"{type(error).__name__}: {error}")
        if self._oom.rose():
            result.failure = Failure(ErrorType.OUT_OF_MEMORY, "")
        result.killed = result.failure is not None and result.return_code == 128 + signal.SIGKILL
        result.time = time.time()
        return result

    def has_grown(self) -> bool:
        """Whether what earlier shards left in our memory would count against another."""
        return self._memory.has_grown()

    def execute(self, command: Command, result: Finished) -> int:
        if command.follows_up:
            return self._launcher.execute(command).exit_code
        self._memory.shrink()
        started = time.monotonic()
        finished = self._launcher.execute(command)
        result.return_code = finished.exit_code
        result.duration = round(max(result.duration, 0) + time.monotonic() - started, 3)
        result.peak_memory = max(result.peak_memory, finished.peak_memory)
        result.cpu_seconds = round(result.cpu_seconds + finished.cpu_seconds, 3)
        if self._stopped(finished.exit_code):
            # Even after exit code 0 its outputs may be cut short, so none is read or delivered.
            raise ShardError(ErrorType.CANCELLED, "the job was stopped")
        return finished.exit_code

    def _forget(self) -> None:
        for runner in self._runners.values():
            runner.forget()

    def _attempt(self, ticket: Ticket, folder: ShardFolder, result: Finished) -> None:
        shard, allocation = ticket.shard, self._allocation
        variables = {
            "HPCWDL_CPU": str(allocation.cpu),
            "HPCWDL_MEMORY": str(allocation.memory),
            "HPCWDL_GPU": str(len(allocation.gpu_ids)),
            "HPCWDL_ATTEMPT": str(ticket.tries.attempt),
        }
        if shard.index:
            variables["TASK_INDEX"] = str(shard.index[-1])
        os.mkdir(folder.work)
        self._recorder.begin(ticket, result)
        with self._launcher.shard(folder, variables) as tmpdir:
            attempt = Attempt(
                shard,
                folder,
                ticket.tries.attempt,
                allocation,
                ticket.images,
                tmpdir,
                lambda command: self.execute(command, result),
                self._launcher.start_over,
                self._launcher.mounts,
            )
            try:
                with guarding(self._run, folder, shard):
                    self._runners[shard.kind].run(attempt)
            finally:
                result.outputs = attempt.outputs
        result.output_paths = [path.removeprefix(f"{folder.path}/") for path in attempt.output_paths]
        self._recorder.end(ticket, folder, result)


def _disk_note(folder: ShardFolder) -> str:
    """A full disk also swallows the message that would have said so."""
    try:
        disk = os.statvfs(folder.path)
    except OSError:
        return ""
    full = disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES or (disk.f_files and not disk.f_favail)
    return "; the run folder's disk is full, so free some space and resubmit" if full else ""
