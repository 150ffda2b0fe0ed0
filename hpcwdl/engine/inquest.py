"""Explains absences: finds elements and jobs that the scheduler no longer has, and closes their cases."""

import math
import os
import time
from contextlib import suppress

from hpcwdl.engine.book import Book
from hpcwdl.engine.causes import explain
from hpcwdl.engine.census import Census, started_indexes
from hpcwdl.engine.context import Context
from hpcwdl.engine.jobs import Jobs
from hpcwdl.engine.scancels import Scancels
from hpcwdl.engine.verdicts import Verdicts
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.scheduler.protocol import Ending, JobState, Unreachable
from hpcwdl.site.placement import cluster_retries
from hpcwdl.store import ledger
from hpcwdl.store.files import read_tail
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.tally import WHOLE_JOB, JobTally, Notice, QueueTally

# How long a killed element's last records get to show, and an unanswered sbatch's job to appear.
_SHORT_GRACE = 3
_UNCONFIRMED_GRACE = 15
_LOG_BYTES = 4096
_FORGOTTEN = Ending(ErrorType.LOST, "the scheduler no longer knows it")


class Inquest:
    def __init__(self, context: Context, book: Book, census: Census, jobs: Jobs, verdicts: Verdicts) -> None:
        self._jobs = jobs
        self._context = context
        self._book = book
        self._tally = book.tally
        self._census = census
        self._verdicts = verdicts
        self._recalled: dict[str, list[JobState]] = {}
        self._ripe: set[tuple[int, str]] = set()
        self.due = math.inf
        self.scancels = Scancels()
        self.stuck_helper: str | None = None

    def poll(self) -> None:
        self._book.reader.read_journals(everything=True)
        # An element that begins during the query may be listed as pending.
        known = {number: list(job.elements) for number, job in self._tally.jobs.items()}
        if not self._census.take():
            return
        self._book.reader.read_journals(everything=True)
        self._recalled = {}
        for number, job in self._tally.jobs.items():
            rows = self._census.rows.get(job.intent.name, [])
            if rows and job.id is None:
                self._book.decide(ledger.Submitted(number, rows[0].job.id))
            if job.intent.queue is None:
                self._examine_helper(job, rows)
            else:
                self._census.compare(job)
                self._examine_elements(job, rows, known[number])
                self._examine_array(job, self._tally.queues[job.intent.queue], rows)

    def halt(self, queue: QueueTally, failure: Failure) -> None:
        if not queue.halted:
            self._book.decide(ledger.Halted(queue.number, failure))

    def _examine_helper(self, job: JobTally, rows: list[JobState]) -> None:
        if stuck := next((row for row in rows if row.stuck), None):
            self.stuck_helper = f"it would never start: {stuck.waiting_for}"
            self._jobs.cancel(job)
            self._book.decide(ledger.Closed(job.intent.job))
        elif all(row.phase == "ended" for row in rows) and (job.id or self._unconfirmed_too_long(job)):
            if not rows or _cause(rows[0].ending) is ErrorType.CANCELLED:
                self.scancels.saw("helper")
            self._book.decide(ledger.Closed(job.intent.job))

    def _unconfirmed_too_long(self, job: JobTally) -> bool:
        if self._census.taken - job.time > _UNCONFIRMED_GRACE:
            return True
        self._census.due = min(self._census.due, time.time() + _SHORT_GRACE)
        return False

    def _examine_elements(self, job: JobTally, rows: list[JobState], names: list[str]) -> None:
        by_index = {row.index: row for row in rows}
        latest = {_index(name): name for name in sorted(job.elements, key=split_element_name)}
        for name in names:
            element, row = job.elements[name], by_index.get(_index(name))
            requeued = latest[_index(name)] != name
            parted_well = element.left and not element.left.troubled
            if parted_well or name in job.notices:
                continue
            if requeued or row is None or row.phase != "running":
                ending = self._find_ending(job, _index(name), None if requeued else row)
            elif element.left and (
                logged := self._context.scheduler.read_ending(self._log(job, _index(name)))
            ):
                ending = logged  # Slurm may call it completing for long yet
            else:
                continue
            if ending.cause is ErrorType.CANCELLED and element.shards and self._context.on_slurm:
                self.scancels.saw("element")
            # That the controller forgot a job says nothing about its node.
            node = element.allocation.node if element.allocation and ending != _FORGOTTEN else ""
            self._book.decide(ledger.Noticed(job.intent.job, name, ending, node))

    def _log(self, job: JobTally, index: int) -> str:
        return read_tail(self._context.run.job(job.intent.job).log(index), _LOG_BYTES)

    def _find_ending(self, job: JobTally, index: int, row: JobState | None) -> Ending:
        """The scheduler's state, its log and its accounting each know some endings that the others do not."""
        log = self._log(job, index)
        ending = row.ending if row else None
        if _cause(ending) in (None, ErrorType.LOST):
            ending = self._context.scheduler.read_ending(log) or ending
        if ending is None:
            ending = next((state.ending for state in self._recall(job) if state.index == index), None)
        if ending and ending.cause is ErrorType.LOST and log.strip():
            return Ending(ending.cause, f"{ending.detail}; its log ends: {log.strip().splitlines()[-1]}")
        return ending or _FORGOTTEN

    def _recall(self, job: JobTally) -> list[JobState]:
        if job.ref and job.intent.name not in self._recalled:
            with suppress(Unreachable):
                self._recalled[job.intent.name] = self._context.scheduler.recall([job.ref], job.time - 3600)
        return self._recalled.get(job.intent.name, [])

    def _examine_array(self, job: JobTally, queue: QueueTally, rows: list[JobState]) -> None:
        live = [row for row in rows if row.phase != "ended"]
        if live and self._tally.stopped:
            self._jobs.cancel(job)
        elif stuck := next((row for row in live if row.stuck), None):
            self.halt(queue, Failure(ErrorType.SUBMIT, f"its job would never start: {stuck.waiting_for}"))
            self._jobs.trim(job)
        elif job.trimmed and any(row.phase == "pending" for row in live):
            self._jobs.trim(job)  # whoever marked it may have died before cancelling
        begun = started_indexes(job)
        # Elements that ended without a journal.
        silent = [row for row in rows if row.phase == "ended" and row.index not in begun]
        rest_cancelled = not job.trimmed and any(_cause(row.ending) is ErrorType.CANCELLED for row in silent)
        if rest_cancelled or (_cancelled_elements(job) > 1 and not self._census.live(job)):
            self._halt_as_cancelled(queue)
        if live or WHOLE_JOB in job.notices or not (job.id or self._unconfirmed_too_long(job)):
            return
        if not all(element.left or name in job.notices for name, element in job.elements.items()):
            return
        ending = self._ending_of_silent(job, begun, silent if rows else None)
        if _cause(ending) is ErrorType.CANCELLED:
            self._halt_as_cancelled(queue)
        self._book.decide(ledger.Noticed(job.intent.job, WHOLE_JOB, ending))

    def _ending_of_silent(self, job: JobTally, begun: set[int], rows: list[JobState] | None) -> Ending | None:
        """What became of the elements that left no journal; None if there is nothing to explain."""
        first = next((i for i in range(job.intent.elements) if i not in begun), None)
        if first is None or job.id is None or self._tally.stopped:
            return None
        forgotten = rows is None
        if rows is None:
            rows = [row for row in self._recall(job) if row.index not in begun]
        for row in rows:
            if row.index is not None and not (job.trimmed and _cause(row.ending) is ErrorType.CANCELLED):
                return self._find_ending(job, row.index, row)
        if job.trimmed or not self._context.on_slurm or not (forgotten or rows):
            return None
        if os.path.exists(self._context.run.job(job.intent.job).log(first)):
            return self._find_ending(job, first, None)
        # It never started. Only a controller that lost its state drops a pending job unasked.
        with suppress(Unreachable):
            if rows or _cancelled_elements(job) or self._context.describe_afresh().booted + 1 < job.time:
                return Ending(ErrorType.CANCELLED)
        return _FORGOTTEN

    def conclude(self) -> None:
        """Pass the verdicts whose time has come, and close the jobs that have no more to tell."""
        self.due = math.inf
        ripe = {
            (number, name)
            for number, job in self._tally.jobs.items()
            for name, notice in job.notices.items()
            if self._is_ripe(job, name, notice)
        }
        if self._newly_ripe(ripe):
            self._book.reader.read_journals(everything=True)
        self._judge_dead(ripe)
        busy = {slot.job for queue in self._tally.queues.values() for slot in queue.started.values()}
        for number, name in ripe:
            if name == WHOLE_JOB and number not in busy:
                self._close(self._tally.jobs[number])

    def _newly_ripe(self, ripe: set[tuple[int, str]]) -> bool:
        new, self._ripe = ripe - self._ripe, ripe
        return bool(new)

    def _is_ripe(self, job: JobTally, name: str, notice: Notice) -> bool:
        """Whether records that a slow filesystem holds back would have shown by now."""
        grace = self._context.site.limits.filesystem_delay if self._context.on_slurm else 0
        element = job.elements.get(name)
        all_seen = name == WHOLE_JOB and len(job.elements) >= job.intent.elements
        if notice.ending is None or all_seen or (element and element.left):
            return True
        if notice.ending.cause and notice.ending != _FORGOTTEN:
            grace = min(grace, _SHORT_GRACE)
        if time.time() >= notice.time + grace:
            return True
        self.due = min(self.due, notice.time + grace)
        return False

    def _judge_dead(self, ripe: set[tuple[int, str]]) -> None:
        for queue in list(self._tally.queues.values()):
            for position, slot in list(queue.started.items()):
                job = self._tally.jobs.get(slot.job)
                if job and (slot.job, slot.element) in ripe:
                    notice = job.notices[slot.element]
                elif slot.finished and job:
                    continue
                elif job is None or ((left := job.elements[slot.element].left) and not left.troubled):
                    notice = Notice(0, Ending(ErrorType.LOST, "its record is damaged"), "")
                else:
                    continue
                self._verdicts.judge_death(queue, position, notice)

    def _close(self, job: JobTally) -> None:
        assert job.intent.queue is not None
        queue = self._tally.queues[job.intent.queue]
        endings = [notice.ending for notice in job.notices.values() if notice.ending]
        barren = bool(endings) and not any(element.shards for element in job.elements.values())
        self._book.decide(ledger.Closed(job.intent.job, barren))
        self._jobs.shut_out(job)
        if barren and queue.strikes > cluster_retries(self._context.site, queue.placement.partition):
            failure = explain(endings[-1], queue.placement.memory, queue.placement.time)
            lost = failure.error_type is ErrorType.LOST
            advice = "; `hpcwdl site check --probe` tests what jobs need" if lost else ""
            self.halt(queue, Failure(failure.error_type, f"it never started: {failure.reason}{advice}"))

    def _halt_as_cancelled(self, queue: QueueTally) -> None:
        if queue.waiting and not queue.halted and self._context.on_slurm:
            self.scancels.saw("array")
            self.halt(queue, explain(Ending(ErrorType.CANCELLED), 0, None))


def _cause(ending: Ending | None) -> ErrorType | None:
    return ending.cause if ending else None


def _cancelled_elements(job: JobTally) -> int:
    at_work = (
        notice for name, notice in job.notices.items() if name in job.elements and job.elements[name].shards
    )
    return sum(_cause(notice.ending) is ErrorType.CANCELLED for notice in at_work)


def _index(element: str) -> int:
    return split_element_name(element)[1]
