"""One element of an array: claims shards and runs them for as long as that costs them nothing."""

import errno
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from hpcwdl import log, timing
from hpcwdl.errors import HpcwdlError
from hpcwdl.node.signals import Termination
from hpcwdl.scheduler.allocation import element_identity, node_client, read_allocation
from hpcwdl.scheduler.protocol import JobRef, Start
from hpcwdl.store import journal
from hpcwdl.store.files import mark, read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.heartbeat import Listener
from hpcwdl.store.lease import LeaseWatch
from hpcwdl.store.manifest import Manifest, PendingHelper
from hpcwdl.store.queue import Claimer, Ticket

if TYPE_CHECKING:
    from hpcwdl.containers.launcher import Launcher
    from hpcwdl.node.worker import Worker

_WAKE_LEVELS = ("anything", "results", "trouble")


class Element:
    """The process that an array's script starts."""

    def __init__(self, run: RunFolder, job: int, manifest: Manifest) -> None:
        self._run = run
        self._job = run.job(job)
        self._began = time.time()
        self._termination = Termination()
        self._manifest = manifest
        self._job_id, self._index, restart = element_identity(self._manifest.executor)
        self._journal = journal.Journal(run, job, journal.element_name(self._job_id, self._index, restart))
        self._claimer = Claimer(run, self._manifest.queue, self._manifest.start)
        self._pack_until = self._began + self._manifest.settings.pack_window
        self._lease, self._helper = LeaseWatch(run), Listener()
        self._launcher: Launcher | None = None
        self._worker: Worker | None = None

    def serve(self) -> int:
        """The element's exit status: 0 unless it was stopped."""
        self._write(journal.Began(self._began))
        troubled, news = False, "anything"
        claimed = None
        # A trim may yet hit an element that was pending a moment ago.
        if not os.path.exists(self._job.trimmed):
            claimed = self._claimer.claim(self._manifest.home + self._index) or self._claim_next()
        while claimed:
            self._write(journal.Started(time.time(), claimed[0]))
            self._tell(news)
            result = self._carry_out(*claimed)
            if result is None:
                break
            self._write(result)
            news = "trouble" if result.failure else "results"
            # Slurm tells of a kill for lack of memory only when the job ends.
            troubled = result.killed
            if self._worker and self._worker.has_grown():
                self._pack_until = 0
            claimed = None if troubled else self._claim_next() or self._linger(news)
        if self._launcher:
            self._launcher.close()
        troubled |= self._termination.requested
        self._write(journal.Left(time.time(), troubled))
        self._tell("trouble" if troubled else news)
        return 143 if self._termination.requested else 0

    def _carry_out(self, position: int, ticket: Ticket) -> journal.Finished | None:
        """None if the job was stopped first: then the scheduler knows the cause."""
        worker = self._worker or self._prepare()
        if self._termination.requested:
            return None
        result = worker.carry_out(position, ticket, self._run.shard(ticket.folder))
        return None if result.failure and self._termination.requested else result

    def _prepare(self) -> "Worker":
        """Left until there is a shard, so that a surplus element costs little."""
        from hpcwdl.containers.launcher import Launcher
        from hpcwdl.node.worker import Worker

        allocation = read_allocation(self._manifest.executor, self._manifest.placement)
        self._write(journal.Allocated(time.time(), allocation))
        if limit := allocation.time_limit or self._manifest.placement.time:
            self._pack_until = min(self._pack_until, self._began + limit * timing.PACKING_SHARE)
        self._launcher = Launcher(self._run, self._manifest.settings, bool(allocation.gpu_ids))
        self._termination.on_request = self._launcher.interrupt
        self._worker = Worker(self._run, self._launcher, allocation, self._termination.explains)
        return self._worker

    def _may_claim(self) -> bool:
        return not self._termination.requested and (self._worker is None or time.time() < self._pack_until)

    def _claim_next(self) -> tuple[int, Ticket] | None:
        if not self._may_claim():
            return None
        if self._worker and not gc.isenabled():
            # Collection was off for the imports, whose objects all stay.
            gc.freeze()
            gc.enable()
        claimed = self._claimer.claim_next()
        if claimed is None and (self._worker is None or not self._manifest.settings.linger):
            self._trim()
        return claimed

    def _linger(self, news: str) -> tuple[int, Ticket] | None:
        """Wait a moment for a shard that the last result makes ready."""
        if not (self._may_claim() and self._manifest.settings.linger):
            return None
        self._write(journal.Idle(time.time()))
        self._tell(news)
        since = time.monotonic()
        while (waited := time.monotonic() - since) < self._manifest.settings.linger:
            if self._claimer.dismissed:
                break
            time.sleep(0.01 + waited / 8)
            if claimed := self._claim_next():
                return claimed
        self._trim()
        return None

    def _trim(self) -> None:
        """Cancel the array's pending elements, for which nothing is left."""
        all_started = os.path.exists(self._job.log(self._manifest.elements - 1))
        if self._manifest.executor == "slurm" and not all_started:
            with self._logging_errors("cancel the surplus elements"):
                if mark(self._job.trimmed):
                    self._write(journal.Trimming(time.time()))
                    node_client("slurm").cancel(JobRef(self._job_id, self._manifest.name), pending_only=True)

    def _tell(self, news: str) -> None:
        """Ring for whoever is moving the run on, or else wake the helper job if it cares."""
        self._journal.ring()
        if self._manifest.executor != "slurm" or self._lease.is_held():
            return
        # The helper job's own start condition covers whatever fails here.
        with self._logging_errors("wake the helper job"), suppress(FileNotFoundError):
            helper = read_record(self._run.pending_helper, PendingHelper)
            rest = helper.pause - self._helper.silence(helper.sleep)
            cares = _WAKE_LEVELS.index(news) >= _WAKE_LEVELS.index(helper.wake_on)
            if cares and mark(self._run.job(helper.number).woken(helper.sleep)):
                node_client("slurm").reschedule(helper.job, Start(delay=max(0, round(rest))))

    @contextmanager
    def _logging_errors(self, doing: str) -> Iterator[None]:
        """Thousands of elements share the engine's log, so they add only what went wrong."""
        try:
            yield
        except (HpcwdlError, OSError) as error:
            with log.writing(self._run.log, f"element {self._job_id}_{self._index}"):
                log.allow()
                log.note(f"could not {doing}: {error}")

    def _write(self, record: journal.AnyRecord) -> None:
        """A finished shard is worth waiting for room on a full disk."""
        deadline = time.monotonic() + timing.FULL_DISK_PATIENCE
        while True:
            try:
                return self._journal.write(record)
            except OSError as error:
                hopeless = self._termination.requested or time.monotonic() > deadline
                if hopeless or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                time.sleep(timing.FULL_DISK_PAUSE)


def main(run_path: str, token: str, number: str) -> int:
    run = RunFolder(run_path)
    job = run.job(int(number))
    if os.path.exists(job.closed):
        return 0
    manifest = read_record(job.manifest, Manifest)
    # The run may have been deleted since, and another submitted in its place.
    return Element(run, int(number), manifest).serve() if token in manifest.name else 0
