"""Runs an element's shards: one that has the whole allocation in this process, and others in forked ones."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from hpcwdl import timing
from hpcwdl.containers.launcher import Launcher
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, NodeSettings
from hpcwdl.node.claims import Claim
from hpcwdl.node.memory import MemoryKills
from hpcwdl.node.shares import ShardShare, confine_to
from hpcwdl.node.signals import Termination
from hpcwdl.node.worker import Worker, load_runner
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.journal import Finished

if TYPE_CHECKING:
    from hpcwdl.node.forked import Forked

_DIED = Failure(ErrorType.LOST, "the process that ran it was killed; resubmit to run it again")


class RunningShard(NamedTuple):
    """A claimed attempt that has been started."""

    claim: Claim
    share: ShardShare | None  # None is the whole allocation
    began: float


class Pool:
    """Runs shards. A forked process serves one share while shards follow, and keeps its containers."""

    def __init__(
        self, run: RunFolder, settings: NodeSettings, allocation: Allocation, termination: Termination
    ) -> None:
        self._run, self._settings, self._allocation, self._termination = (
            run,
            settings,
            allocation,
            termination,
        )
        self._own: tuple[Worker, Launcher] | None = None
        self._done: list[tuple[RunningShard, Finished]] = []
        self._busy: dict[Forked, RunningShard] = {}
        self._idle: dict[ShardShare, Forked] = {}
        self.kills = MemoryKills()
        self.has_grown = False  # what shards have left in this process would count against another
        termination.on_request = self._interrupt

    @property
    def shares(self) -> list[ShardShare]:
        return [work.share for work in self._busy.values() if work.share]

    @property
    def is_busy(self) -> bool:
        return bool(self._busy or self._done)

    def run_whole(self, claim: Claim, limit: int | None, meanwhile: Callable[[], None]) -> None:
        """Returns when it has ended. `meanwhile` is called several times a second."""
        self.dismiss_idle()
        self.kills.look(())  # a kill between two shards is due to neither
        self._own = self._own or self._new_worker(self._allocation, self._termination)
        worker, work = self._own[0], RunningShard(claim, None, time.monotonic())
        folder = self._run.shard(claim.spec.folder)
        self._done.append((work, worker.carry_out(claim.position, claim.spec, folder, limit, meanwhile)))
        self.has_grown |= worker.has_grown()

    def start(self, claim: Claim, limit: int | None, share: ShardShare) -> None:
        """Start a shard in the process that serves its share."""
        from hpcwdl.node.forked import Forked

        self._close_own()  # a forked process must not hold its pipes open
        if not (process := self._idle.pop(share, None)):
            load_runner(self._run, claim.spec.shard.kind)  # imported once for all
            process = Forked(self._serving(share))
        self._busy[process] = RunningShard(claim, share, time.monotonic())
        process.ask((claim, limit))

    def wait(self, timeout: float) -> list[tuple[RunningShard, Finished]]:
        """The shards that have ended, after waiting up to `timeout` seconds for one."""
        if self._busy:
            self._collect(timeout)
        elif not self._done:
            time.sleep(timeout)
        done, self._done = self._done, []
        if done:
            self.kills.look(
                [work.claim.spec.folder for work in (*self._busy.values(), *(w for w, _ in done))]
            )
        for work, result in done:
            self.kills.judge(work.claim.spec.folder, result, work.share and work.share.memory)
        return done

    def _collect(self, timeout: float) -> None:
        from hpcwdl.node.forked import with_answers

        for process in list(with_answers(self._busy, timeout)):
            work = self._busy.pop(process)
            died = Finished(time.time(), work.claim.position, _DIED, killed=True), True
            result, is_spent = process.answer() or died
            if result.killed:
                # If Slurm sent the kill, this process dies too, and Slurm will say why. While another shard
                # still runs, Slurm would say so only after that, so the failure counts as it is.
                time.sleep(timing.KILL_SPREAD)
                result.killed = not self._busy and result.failure is not _DIED
            if is_spent or not work.share:
                process.dismiss()
                process.join()
            else:
                self._idle[work.share] = process
            self._done.append((work, result))

    def dismiss_idle(self) -> None:
        """End the processes that have no shard, whose memory would count against the shards that run."""
        for process in self._idle.values():
            process.dismiss()
        while self._idle:
            self._idle.popitem()[1].join()

    def close(self) -> None:
        self.dismiss_idle()
        self._close_own()

    def _close_own(self) -> None:
        if self._own:
            self._own[1].close()
            self._own = None

    def _interrupt(self) -> None:
        if self._own:
            self._own[1].interrupt()
        for process in list(self._busy):
            process.terminate()

    def _new_worker(self, allocation: Allocation, termination: Termination) -> tuple[Worker, Launcher]:
        launcher = Launcher(self._run, self._settings, bool(allocation.gpu_ids))
        if termination.requested:
            launcher.interrupt()
        return Worker(self._run, launcher, allocation, termination), launcher

    @contextmanager
    def _serving(self, share: ShardShare) -> Iterator[Callable[[tuple[Claim, int | None]], object]]:
        """Sets up a forked process for its share, and gives the function that runs a shard in it."""
        termination = Termination()
        confine_to(share, self._allocation)
        worker, launcher = self._new_worker(share.within(self._allocation), termination)
        termination.on_request = launcher.interrupt

        def answer(request: tuple[Claim, int | None]) -> tuple[Finished, bool]:
            claim, limit = request
            result = worker.carry_out(claim.position, claim.spec, self._run.shard(claim.spec.folder), limit)
            return result, termination.requested or worker.has_grown()

        try:
            yield answer
        finally:
            launcher.close()
