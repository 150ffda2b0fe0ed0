"""Moving a run on, one idempotent step at a time."""

import math
import threading
import time
from contextlib import suppress
from functools import cached_property
from types import TracebackType

from hpcwdl.engine.alarm import MOST_DEATHS, Alarm
from hpcwdl.engine.arrays import Arrays
from hpcwdl.engine.book import Book
from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context
from hpcwdl.engine.ending import announce, decide_end, drop_environment
from hpcwdl.engine.feed import Feed
from hpcwdl.engine.inquest import Inquest
from hpcwdl.engine.intake import Intake
from hpcwdl.engine.jobs import Jobs
from hpcwdl.engine.verdicts import Verdicts
from hpcwdl.report.status import Status, summarise
from hpcwdl.scheduler.protocol import Start
from hpcwdl.store import journal, ledger
from hpcwdl.store.lease import RENEW_SECONDS, Lease
from hpcwdl.store.manifest import WakeOn
from hpcwdl.store.reader import RunReader
from hpcwdl.store.tally import ElementTally

STANDBY_SECONDS = 180
_STEP_SECONDS = 0.5
_SECONDS_PER_OPEN_SHARD = 0.003
_BLOCKED_SECONDS = 5
_MOST_DEPENDENCIES = 40


class Engine:
    """Holds the run's lease while open. After an exception it must not be stepped again."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._lease = Lease(context.run)
        self._done, self._lost = threading.Event(), False
        threading.Thread(target=self._keep_lease, daemon=True).start()
        try:
            self._assemble()
        except BaseException:
            self.release()
            raise

    def _assemble(self) -> None:
        context = self.context
        reader = RunReader(context.run)
        self._saved_plan = reader.saved_plan()
        if reader.resumed and not self._saved_plan and not reader.tally.state:
            # A new plan needs every result, and a snapshot has only those that the old one had not taken.
            reader = RunReader(context.run, snapshot=False)
        self.book = book = Book(context.run, reader)
        self.tally = book.tally
        self.census = Census(context, has_jobs=bool(self.tally.jobs))
        self.intake = Intake(context, book)
        self.jobs = Jobs(context, book, self.census)
        self._verdicts = Verdicts(
            context, book, self.intake, lambda shard: self.feed.plan.custom_errors(shard)
        )
        self.inquest = Inquest(context, book, self.census, self.jobs, self._verdicts)
        self.arrays = Arrays(context, book, self.census, self.jobs, self._verdicts, self.inquest)
        self.alarm = Alarm(context, book, self.census, self.jobs, self.inquest)
        self._due = self._advanced = self._departures = 0.0
        self._saved_at, self._saving_took, self._unsaved = time.time(), 0.0, False
        self.heard = time.time()  # when there was last news

    @cached_property
    def feed(self) -> Feed:
        saved, self._saved_plan = self._saved_plan, None
        return Feed(self.context, self.book, self.intake, saved)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        if not self.context.on_slurm:
            # The local scheduler's queue lives in this process, and would go on starting elements.
            for job in self.tally.jobs.values():
                if job.ref:
                    self.context.scheduler.cancel(job.ref, pending_only=True)
        self.release()

    def _keep_lease(self) -> None:
        while not self._done.wait(RENEW_SECONDS) and not self._lost:
            self._lost = not self._lease.renew()

    def release(self) -> None:
        self._done.set()
        self._lease.release()

    @property
    def due(self) -> float:
        """When there is work to do even without news, polls aside."""
        return min(self._due, self.inquest.due, self.arrays.due)

    def step(self, *, gather: bool = True, submit: bool = True) -> None:
        if self._lost:
            raise ledger.Superseded("another process is moving this run on")
        if self.tally.state:
            self._wind_up()
            return
        if self.book.reader.read_journals():
            self.heard = time.time()
            self._poll_if_explanation_needed()
            self._due = min(self._due, self._advanced + self._pace())
        if time.time() >= self.census.due or self.context.scheduler.has_news():
            self.inquest.poll()
            self._due = 0
        if time.time() >= self.due:
            self._advance(gather=gather, submit=submit)
        elif self._unsaved:
            self._save_when_worthwhile()

    def _pace(self) -> float:
        """The more shards are open, the larger the helpings of results, since each costs a commit."""
        return min(len(self.tally.open) * _SECONDS_PER_OPEN_SHARD, _STEP_SECONDS)

    def nap(self) -> None:
        """Short while news is fresh, so that a chain of quick steps is quick; a second when all is quiet."""
        now = time.time()
        pause = max(0.01 + (now - self.heard) / 30, self._pace() / 4)
        time.sleep(max(0, min(pause, 1, self.due - now, self.census.due - now)))

    def _advance(self, *, gather: bool, submit: bool) -> None:
        tally = self.tally
        self._advanced = time.time()
        self._verdicts.judge_reported()
        self.inquest.conclude()
        if self.inquest.scancels.meant_everything() and not self.census.has_elements(tally):
            self.stop("its jobs were cancelled with scancel", cancelled=True)
        self.book.commit()  # a plan that is catching up must find retries among the open shards
        if not tally.stopped:
            self.feed.pull(_STEP_SECONDS)
        if self.context.info.fail_fast and (len(tally.failed) > tally.left_failed or tally.faults):
            self.stop("stopped after the first failure, as --fail-fast asks", cancelled=False)
        self.book.commit()
        self.arrays.clear_away()
        self.book.commit()
        blocked = not tally.stopped and self.feed.plan.blocked()
        settled = not self.arrays.by_queue() if tally.stopped else self.feed.drained and not blocked
        if settled and not tally.open:
            decide_end(self.context, self.book, self.feed)
            self.save()
            self._wind_up()
            return
        if submit:
            self.arrays.supply(gather=gather, seconds=_STEP_SECONDS)
            self.book.commit()
        quota = self.arrays.starved and f"more is submitted later: {self.arrays.full_because}"
        tally.holdups = [holdup for holdup in (blocked, quota) if holdup]
        more = not tally.stopped and self.feed.has_more
        self._due = 0 if more else time.time() + _BLOCKED_SECONDS if blocked else math.inf
        self._unsaved = True
        self._save_when_worthwhile()

    def _poll_if_explanation_needed(self) -> None:
        """An element's leaving is worth a query only if it was in trouble, or shards wait for its place."""
        partings = [e.left for job in self.tally.jobs.values() for e in job.elements.values() if e.left]
        recent = [left for left in partings if left.time > self._departures]
        self._departures = max((left.time for left in recent), default=self._departures)
        waits = self.arrays.short or any(
            queue.halted and queue.waiting for queue in self.tally.queues.values()
        )
        deserted = self.tally.open and not self.running()
        if any(left.troubled or waits or deserted for left in recent):
            self.census.soon()

    def running(self) -> dict[str, ElementTally]:
        """The elements that are at work."""
        return {name: element for job in self.tally.jobs.values() for name, element in job.alive().items()}

    def stop(self, reason: str, *, cancelled: bool) -> None:
        if self.tally.stopped or self.tally.state:
            return
        self.book.commit()
        self.book.decide(ledger.Stopped(reason, cancelled))
        for jobs in self.arrays.by_queue().values():
            for job in jobs:
                self.jobs.cancel(job)
        self.book.commit()
        self.census.soon()
        self._due = 0

    def _wind_up(self) -> None:
        announce(self.context, self.tally)
        for number, job in self.tally.jobs.items():
            if job.intent.queue is None and not job.closed and number != self.context.helper:
                self.jobs.cancel(job)
                job.closed = True
        for number, jobs in self.arrays.by_queue().items():
            self.arrays.release(self.tally.queues[number], jobs, dismiss=True)
        drop_environment(self.context, self.tally)

    def _save_when_worthwhile(self) -> None:
        if time.time() - self._saved_at > 5 + 20 * self._saving_took:
            self.save()

    def save(self) -> None:
        """A snapshot spares the next engine, and `status`, from reading the whole run."""
        began = time.time()
        self.book.commit()
        if "feed" in vars(self):
            self.feed.update_index()
        with suppress(OSError, OverflowError):
            self.book.reader.save(b"" if self.tally.state else self.feed.save())
        self._saved_at, self._saving_took, self._unsaved = time.time(), time.time() - began, False

    @property
    def results_matter(self) -> bool:
        """Whether a shard's success may call for a new submission."""
        return self.context.info.chained or self.arrays.short or not self.feed.drained

    def ensure_standby(self) -> None:
        """Call it before any array is submitted, since those might fill a quota."""
        if not self.tally.state and not self.alarm.sleeper():
            self.alarm.set(Start(delay=STANDBY_SECONDS), "anything")

    def set_alarm(self) -> bool:
        """Have a helper job come when there may be work to do. False if none will."""
        if self.tally.helper_deaths >= MOST_DEATHS:
            return False
        running, now = self.running(), time.time()
        quiet = now - max(self.tally.progressed, self.tally.opened)
        # Only a clock finds a job that was killed outright, pends for ever, or has room in a quota now.
        patience = min(max(quiet, 30), 1800)
        wake_on: WakeOn = "anything"
        if self.due < math.inf and not self.feed.plan.blocked():
            start = Start(delay=max(0, math.ceil(self.due - now)))
        elif running:
            arrays = (job for jobs in self.arrays.by_queue().values() for job in jobs)
            ids = tuple(job.id for job in arrays if job.id and self.census.live(job))
            name, newest = max(running.items(), key=lambda item: item[1].began)
            job_id, index, _ = journal.split_element_name(name)
            minutes = math.ceil((max(0, now - newest.began) + patience) / 60)
            start = Start(ids[:_MOST_DEPENDENCIES], or_running_for=(f"{job_id}_{index}", minutes))
            wake_on = "results" if self.results_matter else "trouble"
        elif self.arrays.short or self.feed.plan.blocked() or self.tally.stopped:
            start = Start(delay=round(min(patience / 3, 300)))
        else:
            start = Start(delay=round(patience))
        return self.alarm.set(start, wake_on)

    def hand_over(self) -> None:
        """Release the lease. An element that reported while it was held counted on this engine to hear it."""
        self.release()
        unheard = journal.read_bell(self.context.run, self.tally.bell_offset)[0]
        if unheard and not self.tally.state:
            self.context.wake_helper()

    def status(self) -> Status:
        notes = [*filter(None, [self.census.unreachable]), *self.tally.holdups]
        return summarise(self.context.run, self.context.info, self.tally, self.census.states(), notes)
