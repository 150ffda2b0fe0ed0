"""What the scheduler last said, and when to ask it again."""

import time

from hpcwdl.engine.context import JOB_MARK, Context
from hpcwdl.scheduler.protocol import JobState, Unreachable
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.tally import JobTally, Tally

_AFTER_SUBMITTING = 4
_LONGEST_INTERVAL = 50
_GROWTH = 2.5


def started_indexes(job: JobTally) -> set[int]:
    return {split_element_name(name)[1] for name in job.elements}


class Census:
    def __init__(self, context: Context, *, has_jobs: bool) -> None:
        self._context = context
        self._floor = context.site.limits.poll_interval if context.on_slurm else 0.02
        self._interval = 2.0
        self._asked = 0.0
        self._expected: dict[str, int] = {}  # elements that have begun or still may, by job name
        self.due = 0.0 if has_jobs else time.time() + _AFTER_SUBMITTING
        self.taken = 0.0
        self.rows: dict[str, list[JobState]] = {}  # of this run, by job name
        self.unreachable: str | None = None
        # Elements pending or running, with those submitted since.
        self.of_user = self.of_hpcwdl = self.of_run = 0

    def soon(self) -> None:
        """Something changed that only the scheduler can explain."""
        self._interval = 0.5
        self.due = min(self.due, max(time.time() + self._floor / 4, self._asked + self._floor))

    def count_submitted(self, elements: int) -> None:
        self.of_user += elements
        self.of_hpcwdl += elements
        self.of_run += elements
        self._interval = min(self._interval, _AFTER_SUBMITTING) if self.taken else _AFTER_SUBMITTING
        self.due = min(self.due, time.time() + max(_AFTER_SUBMITTING, self._floor))

    def take(self) -> bool:
        """False if the scheduler did not answer: then nothing is known to have ended."""
        self._asked = asked = time.time()
        self._interval = min(_GROWTH * self._interval, _LONGEST_INTERVAL)
        try:
            states = self._context.scheduler.poll()
        except Unreachable as error:
            self.unreachable = str(error)
            return False
        finally:
            self.due = time.time() + max(self._interval, self._floor)
        self.taken, self.unreachable, self.rows = asked, None, {}
        self.of_user = self.of_hpcwdl = self.of_run = 0
        own = f"{JOB_MARK}{self._context.info.token}-"
        for state in states:
            live = state.count * (state.phase != "ended")
            self.of_user += live
            self.of_hpcwdl += live * (JOB_MARK in state.job.name)
            if own in state.job.name:
                self.of_run += live
                self.rows.setdefault(state.job.name, []).append(state)
        return True

    def states(self) -> list[JobState]:
        return [row for rows in self.rows.values() for row in rows]

    def compare(self, job: JobTally) -> None:
        """Note how many of a job's elements are still to come, after its journals were read."""
        begun = started_indexes(job)
        rows = self.rows.get(job.intent.name, ())
        coming = sum(row.count for row in rows if row.phase != "ended" and row.index not in begun)
        if job.id:
            self._expected[job.intent.name] = len(job.elements) + coming

    def unstarted(self, job: JobTally) -> int:
        """At most this many of its elements have yet to begin."""
        return max(0, self._expected.get(job.intent.name, job.intent.elements) - len(job.elements))

    def live(self, job: JobTally) -> int:
        """Its elements that are at work or can be counted on."""
        return len(job.alive()) + self.coming(job)

    def has_elements(self, tally: Tally) -> bool:
        return any(
            self.live(job) for job in tally.jobs.values() if job.intent.queue is not None and not job.closed
        )

    def coming(self, job: JobTally) -> int:
        """Those that can be counted on."""
        return 0 if job.trimmed else self.unstarted(job)
