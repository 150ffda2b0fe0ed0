"""Keeps one helper job pending, set to start when the run may next need moving on, and one in reserve."""

import math
import os
from collections.abc import Callable
from contextlib import suppress

from hpcwdl import log, timing
from hpcwdl.engine import submission
from hpcwdl.engine.context import Context
from hpcwdl.engine.jobs import JobControl
from hpcwdl.engine.poller import Answer, Poller
from hpcwdl.errors import HpcwdlError, ShardError
from hpcwdl.scheduler.protocol import Full, JobRef, Refused, Start, Unreachable
from hpcwdl.store import ledger
from hpcwdl.store.files import read_record, unique_name, write_record
from hpcwdl.store.instructions import PendingHelper, WakeOn
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase, TrackedJob
from hpcwdl.store.transaction import Transaction

MOST_DEATHS = 10  # in a row; after so many, the next would die too
_MOST_DEPENDENCIES = 40


def pending_helper(state: RunState) -> TrackedJob | None:
    """The helper job that is to start next, not counting the one in reserve."""
    jobs = reversed(state.helper_jobs())
    return next((job for job in jobs if job.phase is not Phase.RUNNING and not job.is_in_reserve), None)


def next_start(state: RunState, answer: Answer, now: float, *, due: float, is_held_up: bool) -> Start:
    """When the next helper job should start. `due` is when there is work to do in any case."""
    quiet = state.helpers.quiet + 1 if state.progress == state.helpers.progress else 0
    timer = min(timing.HELPER_TIMER_FIRST << min(quiet, 10), timing.HELPER_TIMER_LONGEST)
    if due < math.inf:
        return Start(delay=math.ceil(max(0, due - now)))
    at_work = []
    for job in state.arrays():
        rows = answer.rows.get(job.number, ())
        began = {row.index: answer.time - row.running_for for row in rows if row.phase == "running"}
        for job_id, index, _ in map(split_element_name, job.alive()):
            at_work.append((now - began.get(index, max(answer.time, job.since)), f"{job_id}_{index}"))
    if at_work:
        # Slurm cannot start a job at a time OR after a dependency. It can count minutes from another job's
        # start, so that serves as the timer.
        ids = tuple(job.id for job in state.arrays() if job.id and answer.live(job))[:_MOST_DEPENDENCIES]
        seconds, newest = min(at_work)
        return Start(ids, or_running_for=(newest, math.ceil((seconds + timer) / 60)))
    return Start(delay=min(timer // 3, timing.HELPER_TIMER_WAITING) if is_held_up or state.stopped else timer)


def wake_helper(context: Context) -> None:
    """Have the pending helper job start early."""
    with log.tolerating("wake the helper job", OSError, HpcwdlError), suppress(FileNotFoundError):
        helper = read_record(context.run.pending_helper, PendingHelper)
        context.scheduler.reschedule(helper.job, Start(delay=round(helper.pause)))


class HelperJobs:
    """Submits the pending helper job, or changes when it starts."""

    def __init__(
        self,
        context: Context,
        transaction: Transaction,
        poller: Poller,
        jobs: JobControl,
        poll: Callable[[], None],
    ) -> None:
        self._context, self._transaction, self._state = context, transaction, transaction.state
        self._poller, self._jobs, self._poll = poller, jobs, poll
        self._own_job = jobs.own_job
        self._may_update = True  # some sites forbid `scontrol update`
        self.refusal: str | None = None  # why no helper job will ever run

    def note_stuck(self) -> None:
        """Give up on helper jobs if Slurm says that one will never start."""
        for job in self._state.helper_jobs():
            for row in (
                row for row in self._poller.answer.rows.get(job.number, ()) if row.stuck and not row.held
            ):
                self.refusal = f"it would never start: {row.waiting_for}"

    def ensure_pending(self) -> None:
        """Submit a helper job unless one is pending. Do this before arrays, which may fill a quota."""
        if not (self._state.outcome or pending_helper(self._state)):
            self.schedule(Start(delay=timing.STANDBY_FIRST), "anything", "in case this process ends")

    def schedule(self, start: Start, wake_on: WakeOn, why: str) -> bool:
        """Change the pending helper job's start, or submit one. True if one will come."""
        run, state = self._context.run, self._state
        # Elements must not use an earlier setting: starting a requeued job early makes it fail.
        with suppress(FileNotFoundError):
            os.unlink(run.pending_helper)
        if self.refusal or not self._jobs.limits.uses_helper:
            return False
        try:
            self._reschedule(start, why)
            if not pending_helper(state):
                self._submit(start, why)
        except (Refused, ShardError) as error:
            self.refusal = str(error)
            log.note(f"no helper job can be had: {error}")
        except (Full, Unreachable) as error:
            log.note(f"no helper job can be set for now: {error}")
        self._transaction.commit()
        if (job := pending_helper(state)) is None or job.ref is None:
            return False
        if job.phase is not Phase.REQUEUED:
            age = self._transaction.clock.now() - state.opened
            pause = min(age / 30 + state.helpers.starts / 2, timing.WAKE_PAUSE_LONGEST)
            write_record(
                run.pending_helper, PendingHelper(job.ref, job.number, unique_name(), wake_on, pause)
            )
        return True

    def keep_reserve(self, is_wanted: bool) -> None:
        """Submit or cancel a second helper job, which comes if Slurm fails to launch the first."""
        state, answer = self._state, self._poller.answer
        job = next((job for job in state.helper_jobs() if job.is_in_reserve), None)
        if job and not is_wanted:
            self._close(job, "it is not needed in reserve")
        elif is_wanted and not job and submission.fits_a_reserve(state, answer, self._jobs.limits):
            age = self._transaction.clock.now() - state.opened
            start = Start(delay=round(min(max(age / 2, timing.RESERVE_FIRST), timing.RESERVE_LONGEST)))
            with log.tolerating("submit a helper job in reserve", HpcwdlError):
                self._jobs.submit_helper(
                    self._context.placer.place_helper(), start, "in reserve", in_reserve=True
                )
            self._transaction.commit()

    def _reschedule(self, start: Start, why: str) -> None:
        """Change the pending job's start. Where the site forbids that, replace the job."""
        job = pending_helper(self._state)
        if not (job and job.ref and job.phase is Phase.QUEUED):
            return
        log.note(f"setting when helper job {job.id} starts: {why}")
        is_new = self._jobs.has_just_submitted(job)
        ref = JobRef(job.ref.id, "") if is_new else job.ref
        with log.tolerating(f"change job {job.id}", Unreachable):
            if self._may_update and self._context.scheduler.reschedule(ref, start):
                return
        self._poll()  # it may have started, and will take over, or be gone
        phases = {row.phase for row in self._poller.answer.rows.get(job.number, ())}
        is_pending = phases == {"pending"} or (is_new and job.number in self._poller.answer.unlisted)
        if job.phase is Phase.QUEUED and is_pending and not self._poller.unreachable:
            self._may_update = False
            try:
                self._submit(start, why)
            except Full:
                # The old job must be cancelled first, and another job may then take its place in the quota.
                # Only a running helper job can risk that, since it can requeue itself.
                if self._own_job is None:
                    raise
                with suppress(FileNotFoundError):
                    os.unlink(self._context.run.job(self._own_job).has_successor)
            self._close(job, "it cannot be changed, so another takes its place")
            if not pending_helper(self._state):
                self._poll()  # to see that its place in the quota is free

    def _close(self, job: TrackedJob, why: str) -> None:
        self._transaction.decide(ledger.Closed(job.number), f"cancelling helper job {job.id}: {why}")
        self._transaction.commit()
        self._jobs.enforce(after_poll=False)

    def _submit(self, start: Start, why: str) -> None:
        if self._jobs.needs_fresh_count:
            self._poll()
        if self._poller.unreachable:
            raise Unreachable(self._poller.unreachable)
        if not submission.fits_a_helper(self._state, self._poller.answer, self._jobs.limits):
            raise Full("the job quota is full")
        self._jobs.submit_helper(self._context.placer.place_helper(), start, why)
