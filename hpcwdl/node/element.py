"""The program of an array's element: it claims and runs shards until none is left that fits."""

import gc
import os
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.links import keep_name
from hpcwdl.model import Allocation
from hpcwdl.node.claims import Claim, Claims, ElementClock, Health
from hpcwdl.node.full_disk import retry_while_full
from hpcwdl.node.reporter import Reporter
from hpcwdl.node.shares import Resources, ShardShare, assign, with_spare
from hpcwdl.node.signals import Termination
from hpcwdl.scheduler.allocation import (
    cpus_on_node,
    element_identity,
    job_name,
    node_client,
    node_name,
    read_allocation,
)
from hpcwdl.scheduler.protocol import JobRef
from hpcwdl.store import journal, outages
from hpcwdl.store.files import mark, read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.instructions import Manifest, WaitingWork

if TYPE_CHECKING:
    from hpcwdl.node.pool import Pool, RunningShard


class Element:
    """The process that an array's script starts."""

    def __init__(self, run: RunFolder, job: int, manifest: Manifest) -> None:
        self._run, self._job, self._manifest, self._node = run, run.job(job), manifest, node_name()
        self._clock, self._termination = ElementClock(manifest.placement.time), Termination()
        self._job_id, self._index, restart = element_identity(manifest.executor)
        name = journal.element_name(self._job_id, self._index, restart)
        self._reporter = Reporter(run, job, manifest, name, self._is_stopped)
        self._claims, self._health = (
            outages.with_retries(Claims, run, manifest, self._node, self._is_queued),
            Health(),
        )
        self._pool: Pool | None = None  # made for the first shard, so that a surplus element costs little
        self._is_troubled = False  # Slurm tells of a kill for lack of memory only when the job ends
        self._tried_trimming = False
        self._idle_since: float | None = None
        self._ended_at = self._acknowledged_at = time.monotonic()

    def serve(self) -> int:
        """Run shards, and return the exit status: 0 unless the element was stopped."""
        self._reporter.add(journal.Began(time.time(), cpus_on_node()))
        self._reporter.flush()
        self._reporter.tally(b"+")
        # An element of a trimmed array takes no shard, since the scancel may still reach it.
        if os.path.exists(self._job.bad_node(self._node)):
            self._reporter.note("trouble")
        elif not os.path.exists(self._job.trimmed):
            self._start(self._claim(first=True))
            while self._pool and (self._pool.is_busy or self._lingers()):
                for work, result in self._pool.wait(self._pause()):
                    self._record(work, result)
                self._start(self._claim())
        self._leave()
        return 143 if self._is_stopped() else 0

    def _is_stopped(self) -> bool:
        return self._termination.requested

    @cached_property
    def _allocation(self) -> Allocation:
        allocation = read_allocation(self._manifest.executor, self._manifest.placement)
        self._clock.set_job(allocation.age, allocation.time_limit)
        self._reporter.add(journal.Allocated(time.time(), allocation))
        self._reporter.flush()
        return allocation

    @cached_property
    def _whole(self) -> Resources:
        asked = Resources.of(self._manifest.placement)
        # Slurm does not count all that it grants, such as GPUs that are no GRES.
        return (
            Resources(*map(max, asked, Resources.of(self._allocation)))
            if self._manifest.whole_node
            else asked
        )

    def _free(self) -> Resources:
        free = self._whole
        for share in self._pool.shares if self._pool else ():
            free = free.less(share.size)
        return free

    def _may_claim(self) -> bool:
        pool = self._pool
        if self._manifest.stops_at_failure and os.path.exists(self._job.failed):
            return False
        is_short_of_memory = pool is not None and (pool.has_grown or pool.kills.count > 0)
        return not (self._is_stopped() or self._is_troubled or self._health.is_in_doubt or is_short_of_memory)

    def _claim(self, *, first: bool = False) -> list[Claim]:
        """As many shards as fit what is free."""
        if not self._may_claim():
            return []
        claims: list[Claim] = []
        free, take = self._free(), self._claims.next
        now = self._clock.now(self._manifest.whole_node and free != self._whole)
        most = (self._manifest.most_shards or self._whole.cpu) - len(self._pool.shares if self._pool else ())
        while len(claims) < most and free.cpu > 0:
            if first and not self._manifest.whole_node:
                claim = retry_while_full(partial(self._claims.first, self._index), self._gives_up_claiming)
            else:
                claim = retry_while_full(
                    partial(take, free, now, self._read_work, first), self._gives_up_claiming
                )
            if claim is None:
                break
            claims.append(claim)
            free = free.less(claim.size)
        if self._claims.is_exhausted and not (self._manifest.settings.linger and (claims or self._pool)):
            self._trim()
        return claims

    def _gives_up_claiming(self) -> bool:
        """Called before each wait for a full disk. It first reports the last result, which must not wait."""
        self._reporter.flush()
        self._reporter.announce(is_busy=False)
        return self._is_stopped()

    def _read_work(self) -> WaitingWork:
        self._reporter.flush()
        work = self._reporter.read_work()
        if self._reporter.is_acknowledged:
            self._acknowledged_at = time.monotonic()
        # A sibling may have run long since the engine last acted.
        if time.monotonic() > self._acknowledged_at + timing.QUICK_SHARD:
            return replace(work, queues=[replace(queue, is_quick=False) for queue in work.queues])
        return work

    def _is_queued(self, job: JobRef) -> bool:
        with self._reporter.logging_errors(f"ask about job {job.id}"):
            return node_client(self._manifest.executor).has_any(job)
        return False

    def _share_out(self, claims: list[Claim]) -> list[ShardShare] | None:
        """Each claim's share of the allocation. None if there is one shard, which gets all of it."""
        whole, free, sizes = self._whole, self._free(), [claim.size for claim in claims]
        if len(claims) == 1 and free == whole:
            needs_all = whole.is_mostly_filled_by(sizes[0]) and (whole.cpu, whole.gpus) == (
                sizes[0].cpu,
                sizes[0].gpus,
            )
            if self._manifest.whole_node or claims[0].queue is None or needs_all:
                return None
        sizes = with_spare(sizes, free) if self._manifest.whole_node else sizes
        return assign(sizes, whole, self._pool.shares if self._pool else [])

    def _start(self, claims: list[Claim]) -> None:
        reporter, free_memory = self._reporter, self._free().memory
        shares = self._share_out(claims) if claims else []
        granted = [share.within(self._allocation) for share in shares] if shares else [None] * len(claims)
        now = time.time()
        for claim, share in zip(claims, granted, strict=True):
            reporter.add(journal.Started(now, claim.position, claim.queue, share))
        reporter.flush()
        if claims:
            self._idle_since = None
            reporter.announce(is_busy=True, free_memory=free_memory)
            left = free_memory - sum(share.memory for share in shares) if shares else 0
            if reporter.engine and left < reporter.work.engine_memory:
                reporter.wait_for_engine(hurry=True)
            self._launch(claims, shares)
        elif self._pool and self._pool.is_busy:
            reporter.announce(is_busy=not self._free().cpu, free_memory=free_memory)
        if self._pool:
            self._pool.dismiss_idle()

    def _launch(self, claims: list[Claim], shares: list[ShardShare] | None) -> None:
        if self._pool is None:
            from hpcwdl.node.pool import Pool

            self._pool = Pool(self._run, self._manifest.settings, self._allocation, self._termination)
        elif not gc.isenabled():
            # Collection was off for the imports, whose objects all stay.
            gc.freeze()
            gc.enable()
        left = self._clock.now().left - timing.LIMIT_GRACE
        # A shard needs a limit of its own only if the job has more time left than that.
        limits = [claim.limit if claim.limit and claim.limit < left else None for claim in claims]
        if self._is_stopped():
            return
        if shares is None:
            self._pool.run_whole(claims[0], limits[0], partial(self._reporter.announce, is_busy=True))
        for arguments in zip(claims, limits, shares or (), strict=False):
            self._pool.start(*arguments)

    def _record(self, work: "RunningShard", result: journal.Finished) -> None:
        if result.failure and self._is_stopped():
            return  # the scheduler knows the cause
        self._ended_at, result.queue = time.monotonic(), work.claim.queue
        self._reporter.add(result, "trouble" if result.failure else "results")
        self._clock.note_end()
        self._claims.note_duration(work.claim, self._ended_at - work.began)
        self._health.note(result, work.claim.spec.tries)
        self._is_troubled |= result.killed
        spec = work.claim.spec
        if result.failure and self._manifest.stops_at_failure and spec.tries.own >= spec.shard.max_retries:
            with self._reporter.logging_errors("keep the array from starting more shards"):
                mark(self._job.failed)

    def _pause(self) -> float:
        """Seconds until the next look for shards: few just after a result, which may be making one ready."""
        return min(0.01 + (time.monotonic() - self._ended_at) / 8, timing.LOOK_PAUSE)

    def _lingers(self) -> bool:
        """With nothing to run: whether to wait for a shard that the last result makes ready."""
        reporter, settings = self._reporter, self._manifest.settings
        if not (settings.linger and settings.pack_window and self._may_claim()):
            return False
        if self._idle_since is None:
            self._idle_since = time.monotonic()
            reporter.add(journal.Idle(time.time()))
            reporter.flush()
        reporter.announce(is_busy=False, free_memory=self._whole.memory)
        work, waited = reporter.work, time.monotonic() - self._idle_since
        if reporter.engine:
            return True
        if not reporter.is_acknowledged:
            return waited < max(settings.linger, timing.ACKNOWLEDGED_WITHIN)
        # Shards that this element cannot take may be waiting for its place.
        return waited < settings.linger and not (work.queues or work.has_ended)

    def _leave(self) -> None:
        reporter, is_troubled = self._reporter, self._is_troubled or self._is_stopped()
        reporter.flush()
        if self._pool:
            self._pool.close()
        if self._health.is_in_doubt:
            reporter.log(f"claiming no more shards, since the last ones failed at once on {self._node}")
            if self._manifest.leaves_bad_nodes:
                with reporter.logging_errors("warn other elements of this node"):
                    mark(self._job.bad_node(self._node))
        elif self._claims.is_exhausted and not is_troubled:
            self._trim()
        # An engine must hear of it if it counts on this idle element, or if this is the array's last.
        leaves_work = self._idle_since is not None and outages.with_retries(self._claims.has_own_left)
        is_last = reporter.tally(b"-") and (os.path.exists(self._job.trimmed) or self._has_all_started())
        has_announced_all = self._pool is not None and reporter.work.results_matter
        is_urgent = is_troubled or leaves_work or (is_last and not has_announced_all)
        reporter.add(journal.Left(time.time(), is_troubled), "trouble" if is_urgent else "anything")
        reporter.flush()
        # After a kill or a stop no engine is started here, since Slurm tells why only once the job has ended.
        reporter.announce(is_busy=False, free_memory=0 if is_troubled else self._manifest.placement.memory)
        if reporter.engine:
            reporter.wait_for_engine()
            reporter.add(journal.Exited(time.time()))
            reporter.flush()

    def _has_all_started(self) -> bool:
        return os.path.exists(self._job.log(self._manifest.elements - 1))

    def _trim(self) -> None:
        """Cancel the array's pending elements, for which nothing is left."""
        if self._manifest.executor == "slurm" and not self._tried_trimming:
            self._tried_trimming = True
            with self._reporter.logging_errors("cancel the surplus elements"):
                if not self._has_all_started() and mark(self._job.trimmed):
                    self._reporter.add(journal.Trimming(time.time()))
                    self._reporter.flush()
                    job = JobRef(self._job_id, job_name() or self._manifest.name)
                    node_client("slurm").cancel(job, pending_only=True)


def main(run_path: str, token: str, number: str) -> int:
    run = RunFolder(run_path)
    keep_name(run_path)
    job = run.job(int(number))
    if outages.with_retries(outages.exists, job.closed):
        return 0
    manifest = outages.with_retries(read_record, job.manifest, Manifest)
    # The run may have been deleted since, and another submitted in its place.
    return Element(run, int(number), manifest).serve() if token in manifest.name else 0
