"""How an element's results reach an engine: the journal, the list of updates, and starting an engine."""

import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from hpcwdl import boot, log, timing
from hpcwdl.errors import HpcwdlError
from hpcwdl.node.full_disk import retry_while_full
from hpcwdl.scheduler.allocation import node_client
from hpcwdl.scheduler.protocol import Start
from hpcwdl.store import journal
from hpcwdl.store.appending import append_to
from hpcwdl.store.files import mark, read_bytes, read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.instructions import Manifest, PendingHelper, WaitingWork, WakeOn
from hpcwdl.store.lease import ChangeWatch, LeaseWatch

_SHARDS_AN_UPDATE = 50
_URGENCY: tuple[WakeOn, ...] = ("anything", "results", "trouble")


class EngineProcess:
    """An engine that an element starts, so that what its result makes ready need not wait for a helper job.

    It is a process of its own, whose memory is free again afterwards. It waits `stay` seconds for more
    results.
    """

    def __init__(self, run: RunFolder, job: int, stay: float) -> None:
        argv = boot.command("hpcwdl.engine.in_element", run.path, str(job), str(stay))
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait(self, *, hurry: bool) -> bool:
        """True if it succeeded. With `hurry` its input is closed, so that it leaves after its next step."""
        if not hurry:
            self._process.wait()
        self._process.communicate()
        return self._process.returncode == 0


class Reporter:
    """Writes an element's journal, and sees that an engine reads it.

    If no process holds the lease, the element starts an engine itself, or else wakes the helper job.
    """

    def __init__(
        self, run: RunFolder, job: int, manifest: Manifest, name: str, is_stopped: Callable[[], bool]
    ) -> None:
        self._run, self._job, self._manifest, self._name = run, run.job(job), manifest, name
        self._number, self._is_stopped = job, is_stopped
        self._journal = retry_while_full(lambda: journal.Journal(run, job, name), is_stopped)
        self._lease, self._helper = LeaseWatch(run), ChangeWatch()
        self._held: list[journal.AnyRecord] = []
        self._news: WakeOn | None = None  # the most urgent news that no engine is known to have read
        self._has_announced, self._announced_at, self._offset, self._shards = True, -math.inf, 0, 0
        self._announced_shards = 0
        self._began = self._engine_started_at = time.monotonic()
        self.work = WaitingWork()
        self.engine: EngineProcess | None = None

    def add(self, record: journal.AnyRecord, news: WakeOn = "anything") -> None:
        """Hold a record for the next `flush`, so that records that come together are written together."""
        self._held.append(record)
        self._shards += isinstance(record, journal.Finished)
        self.note(news)

    def note(self, news: WakeOn) -> None:
        """Remember that there is news to announce."""
        self._news, self._has_announced = max(news, self._news or news, key=_URGENCY.index), False

    def flush(self) -> None:
        if self._held:
            retry_while_full(lambda: self._journal.write(*self._held), self._is_stopped)
            self._held = []

    def read_work(self) -> WaitingWork:
        self.work = WaitingWork(results_matter=True)
        with suppress(OSError, HpcwdlError):  # format 1 has none
            self.work = read_record(self._run.waiting_work, WaitingWork)
        return self.work

    @property
    def is_acknowledged(self) -> bool:
        """Whether an engine has acted on all that this element has written."""
        return self._has_announced and self.work.acknowledged >= self._offset

    def tally(self, sign: bytes) -> bool:
        """Count this element in with + or out with -. True if all that have begun have also left."""
        with self.logging_errors("count itself among its array's elements"):
            append_to(self._job.tally, sign)
            return sign == b"-" and 2 * (signs := read_bytes(self._job.tally)).count(sign) >= len(signs)
        return False

    def announce(self, *, is_busy: bool, free_memory: int = 0) -> None:
        """List the journal as updated. If no process holds the lease, start an engine or wake the helper job.

        A busy element announces less often. An engine is started only if it fits in `free_memory`.
        """
        now = time.monotonic()
        pause = min((self._shards - 1) * timing.UPDATE_PAUSE_PER_SHARD, timing.UPDATE_PAUSE_LONGEST)
        may_wait = self._news != "trouble" and self._shards < self._announced_shards + _SHARDS_AN_UPDATE
        if self.engine and self.engine.has_ended():
            self.wait_for_engine()
        if is_busy and (self._has_announced or (may_wait and now < self._announced_at + pause)):
            return
        if not self._has_announced:
            self._offset, self._has_announced, self._announced_at = self._journal.announce(), True, now
            self._announced_shards = self._shards
        if self._manifest.executor != "slurm" or self._news is None or self.engine:
            return
        if self._lease.is_held():
            # The holder reads the list of updates before it leaves. Only an idle element checks that it has.
            self._news = None if is_busy or self.is_acknowledged else self._news
            return
        news, self._news = self._news, None
        self.read_work()
        if not (self.is_acknowledged or self._starts_engine(news, is_busy, free_memory)):
            self._wake_helper(news)

    def _starts_engine(self, news: WakeOn, is_busy: bool, free_memory: int) -> bool:
        """Start an engine if the news is worth it. True if this element did, or another is about to."""
        work, now = self.work, time.monotonic()
        matters = news == "trouble" or (news == "results" and work.results_matter)
        too_soon = is_busy and now < self._engine_started_at + work.elements * timing.ENGINE_PAUSE_PER_ELEMENT
        may = self._manifest.may_submit and 0 < work.engine_memory <= free_memory and not self._is_stopped()
        if not (matters and may) or too_soon or work.has_ended:
            return False
        with self.logging_errors("move the run on"):
            if mark(self._run.engine_claim):
                stay = min(max(1, (now - self._began) * timing.ENGINE_STAY_SHARE), timing.HELPER_STAY)
                self.engine, self._engine_started_at = EngineProcess(self._run, self._number, stay), now
            return True
        return False

    def wait_for_engine(self, *, hurry: bool = False) -> None:
        """Wait for the engine that this element started, and wake the helper job if it failed."""
        engine, self.engine = self.engine, None
        if engine and not engine.wait(hurry=hurry):
            with self.logging_errors("withdraw its claim to run the engine"), suppress(FileNotFoundError):
                os.unlink(self._run.engine_claim)
            if not self._lease.is_held():
                self._wake_helper("trouble")

    def _wake_helper(self, news: WakeOn) -> None:
        # The helper job's own start condition covers whatever fails here.
        with self.logging_errors("wake the helper job"), suppress(FileNotFoundError):
            helper = read_record(self._run.pending_helper, PendingHelper)
            rest = helper.pause - self._helper.unchanged_for(helper.setting)
            cares = _URGENCY.index(news) >= _URGENCY.index(helper.wake_on)
            if cares and mark(self._run.job(helper.number).woken(helper.setting)):
                node_client("slurm").reschedule(helper.job, Start(delay=max(0, round(rest))))

    @contextmanager
    def logging_errors(self, doing: str) -> Iterator[None]:
        """Log an error in the block and go on. Elements log little else, as thousands share the log."""
        try:
            yield
        except (HpcwdlError, OSError) as error:
            self.log(f"could not {doing}: {error}")

    def log(self, text: str) -> None:
        job_id, index, _ = journal.split_element_name(self._name)
        with log.writing(self._run.log, f"element {job_id}_{index}"):
            log.allow()
            log.note(text)
