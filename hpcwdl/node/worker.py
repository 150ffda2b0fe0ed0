"""Carries out one attempt and says how it went."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.attempt import Attempt, Command, Runner
from hpcwdl.cache.recording import Recorder
from hpcwdl.containers.launcher import Launcher
from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.model import Allocation, Failure
from hpcwdl.node.full_disk import is_full, require_space, retry_while_full
from hpcwdl.node.memory import OwnMemory
from hpcwdl.node.signals import Termination
from hpcwdl.privacy import guarding
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec

# By kind of shard: the class in that package's module `runner`, which is imported only when it is needed.
_RUNNERS = {"wdl": "WdlRunner", "tes": "TesRunner", "fetcher": "FetchRunner", "results": "PublishRunner"}


def load_runner(run: RunFolder, kind: str) -> Runner:
    runner: Runner = getattr(import_module(f"hpcwdl.{kind}.runner"), _RUNNERS[kind])(run)
    return runner


class Worker:
    """Runs shards one at a time, in an allocation or a share of one."""

    def __init__(
        self, run: RunFolder, launcher: Launcher, allocation: Allocation, termination: Termination
    ) -> None:
        self._termination = termination
        self._deadline, self._is_overdue = math.inf, False
        self._looked = 0.0
        self._meanwhile: Callable[[], None] | None = None
        self._run = run
        self._launcher = launcher
        self._allocation = allocation
        self._runners: dict[str, Runner] = {}
        self._memory = OwnMemory(allocation.memory, self._forget)
        self._recorder = Recorder(run)

    def carry_out(
        self,
        position: int,
        spec: AttemptSpec,
        folder: ShardFolder,
        limit: int | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Finished:
        """Run an attempt, calling `meanwhile` often. `limit` is its seconds, if the job has more."""
        if spec.shard.kind not in self._runners:
            # A failure here is the node's, and must end the element rather than fail shard after shard.
            self._runners[spec.shard.kind] = load_runner(self._run, spec.shard.kind)
        result, allocation = Finished(0, position), self._allocation
        self._deadline, self._is_overdue, self._meanwhile = math.inf, False, meanwhile
        self._looked = time.monotonic()
        if limit:
            self._deadline = time.monotonic() + limit + timing.LIMIT_GRACE
            allocation = replace(allocation, end_time=int(time.time()) + limit, time_limit=limit)
        try:
            self._attempt(spec, folder, allocation, result)
        except ShardError as error:
            result.failure = self._checked_for_full_disk(
                Failure(error.error_type, str(error)), result, folder
            )
        except OSError as error:
            kind = ErrorType.OUTPUT if result.duration >= 0 else ErrorType.INPUT
            cause = outages.node_failure(error) if outages.is_outage(error) else ShardError(kind, str(error))
            result.failure = self._checked_for_full_disk(
                Failure(cause.error_type, str(cause)), result, folder
            )
        except MemoryError:
            result.failure = Failure(ErrorType.OUT_OF_MEMORY, "")
        except Exception as error:
            # One shard's odd value must not take the element and its other shards down.
            if not isinstance(error, HpcwdlError):
                sys.excepthook(type(error), error, error.__traceback__)
            result.failure = Failure(ErrorType.EVALUATION, f"{type(error).__name__}: {error}")
        result.killed = result.failure is not None and result.return_code == 128 + signal.SIGKILL
        if self._is_overdue:
            result.failure, result.killed = Failure(ErrorType.TIMEOUT, ""), False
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
        finished = self._launcher.execute(replace(command, must_stop=lambda: self._must_stop(command)))
        result.return_code = finished.exit_code
        result.duration = round(max(result.duration, 0) + time.monotonic() - started, 3)
        result.peak_memory = max(result.peak_memory, finished.peak_memory)
        result.cpu_seconds = round(result.cpu_seconds + finished.cpu_seconds, 3)
        if self._is_overdue or self._termination.explains(finished.exit_code):
            # Even after exit code 0 its outputs may be cut short, so none is read or delivered.
            raise ShardError(ErrorType.CANCELLED, "the job was stopped")
        return finished.exit_code

    def _must_stop(self, command: Command) -> bool:
        if self._meanwhile:
            self._meanwhile()
        gap, self._looked = time.monotonic() - self._looked, time.monotonic()
        self._deadline += gap * (gap > timing.SUSPENDED)
        if self._looked > self._deadline:
            self._is_overdue = True
            self._launcher.interrupt()
        return command.must_stop is not None and command.must_stop()

    def _checked_for_full_disk(self, failure: Failure, result: Finished, folder: ShardFolder) -> Failure:
        """The failure, naming the disk if that is full. The command could not have logged that itself."""
        if self._termination.requested or not is_full(folder.path, try_it=result.duration < 0):
            return failure
        reason = f"{failure.reason}; the run folder's disk is full, so free some space and resubmit"
        if result.duration >= 0:
            return Failure(failure.error_type, reason)
        # No command has failed, so it is the cluster's failure, and the next attempt should find room.
        with suppress(OSError):
            retry_while_full(lambda: require_space(folder.path), lambda: self._termination.requested)
        return Failure(ErrorType.LOST, reason)

    def _forget(self) -> None:
        for runner in self._runners.values():
            runner.forget()

    def _attempt(
        self, spec: AttemptSpec, folder: ShardFolder, allocation: Allocation, result: Finished
    ) -> None:
        shard = spec.shard
        variables = {
            "HPCWDL_CPU": str(allocation.cpu),
            "HPCWDL_MEMORY": str(allocation.memory),
            "HPCWDL_GPU": str(len(allocation.gpu_ids)),
            "HPCWDL_ATTEMPT": str(spec.tries.attempt),
        }
        if shard.index:
            variables["TASK_INDEX"] = str(shard.index[-1])
        os.mkdir(folder.work)
        self._recorder.begin(spec, result)
        with self._launcher.shard(folder, variables) as tmpdir:
            attempt = Attempt(
                shard,
                folder,
                spec.tries.attempt,
                allocation,
                spec.images,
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
        self._recorder.end(spec, folder, result)
