"""Asking the scheduler about a run's jobs: when to poll, the answer, and other evidence of endings."""

import re
import time
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from hpcwdl import log, timing
from hpcwdl.engine.context import JOB_MARK, Context
from hpcwdl.scheduler.protocol import JobRef, JobState, Unreachable
from hpcwdl.store import outages
from hpcwdl.store.files import read_tail
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.reader import RunReader
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase, TrackedJob
from hpcwdl.store.visibility import really_missing

_LOG_BYTES = 4096


class InQueue(NamedTuple):
    """Counts of elements that are pending or running."""

    of_user: int = 0
    of_hpcwdl: int = 0
    of_run: int = 0


class Answer(Struct):
    """The result of one poll. The defaults are what is known before the first."""

    time: float = float("-inf")
    rows: dict[int, list[JobState]] = {}  # by the job's number
    begun: dict[int, list[str]] = {}  # by job: the elements that had a journal before the poll
    expected: dict[int, int] = {}  # how many of an array's elements have begun or still may
    counted: InQueue = InQueue()
    # Closed jobs that are still pending, as their scancel failed or never came.
    left_behind: list[JobRef] = []
    unlisted: set[int] = set()  # jobs so new that a cached answer would lack them
    job_count: int = 0  # jobs with this number or above were submitted after the poll

    def all_rows(self) -> list[JobState]:
        return [row for rows in self.rows.values() for row in rows]

    def in_queue(self, state: RunState) -> InQueue:
        """The poll's counts, plus the elements that were submitted since."""
        later = (job for job in state.jobs.values() if job.number >= self.job_count)
        more = sum(job.intent.elements for job in later if job.phase is not Phase.CLOSED)
        return InQueue(*(count + more for count in self.counted))

    def unstarted(self, job: TrackedJob) -> int:
        """At most this many of its elements have yet to begin."""
        return max(0, self.expected.get(job.number, job.intent.elements) - len(job.elements))

    def coming(self, job: TrackedJob) -> int:
        """How many unstarted elements can be relied on: none once the rest of the array is cancelled."""
        return self.unstarted(job) if job.phase in (Phase.SUBMITTING, Phase.QUEUED) else 0

    def live(self, job: TrackedJob) -> int:
        return len(job.alive()) + self.coming(job)

    def has_elements(self, state: RunState) -> bool:
        return any(map(self.live, state.arrays()))


def begun_indexes(job: TrackedJob) -> set[int]:
    return {split_element_name(name)[1] for name in job.elements}


def ask(context: Context, reader: RunReader, now: float) -> Answer:
    """Poll once, reading the journals before and after. Raises Unreachable."""
    state = reader.state
    reader.read_journals()
    # An element that begins during the query may be listed as pending.
    begun = {number: list(job.elements) for number, job in state.jobs.items()}
    listed = context.scheduler.poll()
    reader.read_journals(everything=True)
    numbers = _numbers_by_ref(context, state, listed)
    answer, counts, own = Answer(now, begun=begun, job_count=state.job_count), [0, 0, 0], context.info.token
    for row in listed:
        for place, mark in enumerate(("", JOB_MARK, f"{JOB_MARK}{own}-")):
            counts[place] += row.count * (row.phase != "ended" and mark in row.job.name)
        if (number := numbers.get(row.job, -1)) in state.jobs:
            answer.rows.setdefault(number, []).append(row)
        elif row.phase == "pending" and 0 <= number < state.job_count:
            answer.left_behind.append(row.job)
    answer.counted = InQueue(*counts)
    new = (job for job in state.jobs.values() if _may_be_unlisted(job, now))
    answer.unlisted = {job.number for job in new if context.on_slurm} - answer.rows.keys()
    for job in state.arrays():
        rows, started = answer.rows.get(job.number, []), begun_indexes(job)
        ran = (row.index for row in rows if row.phase == "ended" and row.node and row.index is not None)
        reader.read_elements(job, set(ran) - started)
        if rows or (job.id and job.number not in answer.unlisted):
            started = begun_indexes(job)
            coming = sum(row.count for row in rows if row.phase != "ended" and row.index not in started)
            answer.expected[job.number] = len(job.elements) + coming
    return answer


def _may_be_unlisted(job: TrackedJob, now: float) -> bool:
    """Whether a cached squeue may lack the job although it runs."""
    # It has no time of submission until sbatch has answered, nor in a ledger of format 1. If its submitter
    # died before the answer, only an element's journal shows that Slurm took it.
    since = job.since if job.id is None and job.elements else job.submitted
    return bool(since) and now - since < timing.LISTING_LAG


def _numbers_by_ref(context: Context, state: RunState, listed: list[JobState]) -> dict[JobRef, int]:
    """The number in the run of each listed job that is the run's.

    Jobs are known by name or folder, since ids repeat after a controller loses its state.
    """
    refs = dict.fromkeys(row.job for row in listed)
    marked = re.compile(rf"{re.escape(JOB_MARK)}{context.info.token}-(\d+)")
    numbers = {ref: int(found[1]) for ref in refs if (found := marked.search(ref.name))}
    newest = {job.id: job for job in state.jobs.values()}.values()  # of the jobs that share an id
    numbers |= {job.ref: job.number for job in newest if job.ref and job.ref in refs and job.renamed}
    known, others = set(numbers.values()), {ref.id for ref in refs if ref not in numbers}
    for job in state.jobs.values():
        may_be_renamed = job.id in others if job.id else bool(others)
        if may_be_renamed and job.number not in known and job.phase is not Phase.CLOSED:
            folder = context.run.job(job.number).path
            numbers |= dict.fromkeys(context.scheduler.jobs_within(folder), job.number)
    return numbers


class Poller:
    """Polls at growing intervals, and sooner after a submission or when an element has been stopped."""

    def __init__(self, context: Context, reader: RunReader, now: float) -> None:
        self._context = context
        self._reader = reader
        self._floor = context.site.limits.poll_interval if context.on_slurm else timing.POLL_FLOOR_LOCAL
        self._interval = timing.POLL_AFTER_SUBMITTING / 2
        self._asked = float("-inf")
        self._waiting_for: set[str] = set()
        self.due = now if reader.state.jobs else now + timing.POLL_AFTER_SUBMITTING
        self.answer = Answer()
        self.unreachable: str | None = None

    def soon(self, now: float) -> None:
        self._interval = timing.POLL_AFTER_NEWS
        self.due = min(self.due, max(now + self._floor / 4, self._asked + self._floor))

    def after_submitting(self, now: float) -> None:
        first = self._asked < 0
        self._interval = (
            timing.POLL_AFTER_SUBMITTING if first else min(self._interval, timing.POLL_AFTER_SUBMITTING)
        )
        self.due = min(self.due, now + max(timing.POLL_AFTER_SUBMITTING, self._floor))

    def poll(self, now: float) -> bool:
        """False if the scheduler did not answer: then nothing is known to have ended."""
        self._asked, began = now, time.monotonic()
        self._interval = min(timing.POLL_GROWTH * self._interval, timing.POLL_LONGEST)
        try:
            self.answer, self.unreachable = ask(self._context, self._reader, now), None
            self._log_waiting()
        except Unreachable as error:
            self.unreachable = str(error)
        self.due = now + time.monotonic() - began + max(self._interval, self._floor)
        return not self.unreachable

    def _log_waiting(self) -> None:
        pending: Counter[str] = Counter()
        for row in (row for row in self.answer.all_rows() if row.phase == "pending"):
            pending[f"job {row.job.id} ({row.job.name}) is pending: {row.waiting_for}"] += row.count
        for line in sorted(pending.keys() - self._waiting_for):
            log.note(line)
        self._waiting_for = set(pending)


class Evidence:
    """What tells how an element ended, besides the poll: logs, accounting and the state of nodes.

    Each is looked up only when a decision needs it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._accounting: dict[int, list[JobState]] = {}

    def log_of(self, job: TrackedJob, index: int) -> str | None:
        """The end of an element's log; None if it has none, and so never started."""
        path = self._context.run.job(job.number).log(index)
        return read_tail(path, _LOG_BYTES) if outages.exists(path) else None

    def accounting(self, job: TrackedJob) -> list[JobState]:
        if job.ref and job.number not in self._accounting:
            with log.tolerating("ask Slurm's accounting", Unreachable):
                since = time.time() - timing.ACCOUNTING_SEARCHED
                self._accounting[job.number] = self._context.scheduler.recall([job.ref], since)
        return self._accounting.get(job.number, [])

    def is_node_out(self, node: str) -> bool:
        with log.tolerating(f"ask about the node {node}", Unreachable):
            return self._context.scheduler.is_node_out(node)
        return False

    def was_cancelled_by_slurm(self, job: TrackedJob, index: int) -> bool:
        """Accounting shows Slurm's own cancels as root's, so for root's runs this cannot be told."""
        words = (row.ending.detail for row in self.accounting(job) if row.index == index and row.ending)
        return self._context.info.user != 0 and "CANCELLED by 0" in words

    def was_trimmed(self, job: TrackedJob) -> bool:
        """Whether hpcwdl itself cancelled the array's pending elements. Nobody else cancels a local job."""
        return not self._context.on_slurm or not really_missing([self._context.run.job(job.number).trimmed])

    def has_restarted_since(self, job: TrackedJob) -> bool:
        """Whether the controller has restarted since the job was submitted. True if it cannot be asked."""
        return job.intent.booted != self._booted

    @cached_property
    def _booted(self) -> int | None:
        with log.tolerating("ask when the controller started", Unreachable):
            self._context.cluster = self._context.scheduler.describe()
            return self._context.cluster.booted
        return -1
