"""The program of a helper job: it submits the next helper job, moves the run on briefly, and exits."""

import gc
import time

from hpcwdl import log, timing
from hpcwdl.engine.context import Context, print_with_time
from hpcwdl.engine.driver import Engine, Policy, drive
from hpcwdl.engine.helper_schedule import MOST_DEATHS, pending_helper
from hpcwdl.engine.policies import save_and_release, set_next_helper
from hpcwdl.errors import HpcwdlError
from hpcwdl.scheduler.allocation import cpus_on_node, element_identity
from hpcwdl.scheduler.protocol import JobRef, Start, Unreachable
from hpcwdl.store import ledger, outages
from hpcwdl.store.files import mark
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.lease import LeaseWatch
from hpcwdl.store.reader import RunReader


def main(run_path: str, token: str, number: str) -> int:
    gc.enable()
    run = RunFolder(run_path)
    # Its run may have been deleted, and another submitted in its place.
    if (
        outages.is_gone(run.info)
        or (context := outages.with_retries(Context, run, print_with_time)).info.token != token
    ):
        return 0
    try:
        drive(context, HelperPolicy(context, int(number)))
    except HpcwdlError as error:
        with context.logging("helper"):
            log.allow()
            context.notify(f"giving up: {error}")
    return 0  # after such an error another try would end the same way, so the job is not requeued


class HelperPolicy(Policy):
    """Stays while results keep coming. It takes the lease even from a live holder, who may be leaving."""

    author, in_a_job = "helper", True
    own_job: int

    def __init__(self, context: Context, number: int) -> None:
        self.own_job = number
        self._id = element_identity("slurm")[0]
        self._began = time.monotonic()
        self._limit = context.site.helper.time
        self._has_started = False

    @property
    def _has_time(self) -> bool:
        return time.monotonic() - self._began < timing.HELPER_WORKING_SHARE * self._limit

    def begin(self, engine: Engine) -> None:
        context, state = engine.context, engine.state
        if state.outcome:
            # Whoever ended the run failed to cancel this job, and so perhaps another that Slurm holds.
            engine.poller.poll(engine.now())
            engine.jobs.enforce(after_poll=True)
            return
        self._limit = context.placer.place_helper().time or self._limit
        if self._record_again_if_closed(engine) or not self._has_started:
            engine.transaction.decide(
                ledger.HelperStarted(self.own_job, cpus_on_node() or 1),
                f"helper job {self._id} has started",
            )
            engine.transaction.commit()
            self._has_started = True
        engine.poll()
        # The successor comes first, in case this job dies.
        why = "in case this helper job dies"
        if state.helpers.deaths >= MOST_DEATHS or engine.helpers.schedule(Start((self._id,)), "trouble", why):
            mark(context.run.job(self.own_job).has_successor)
        if engine.helpers.refusal:
            # Arrays would be refused from this node too, and their shards would fail for it.
            raise HpcwdlError(
                f"use `hpcwdl wait` or cron, as this job cannot submit: {engine.helpers.refusal}"
            )

    def _record_again_if_closed(self, engine: Engine) -> bool:
        """Put this job back into the run's state if it was closed but not cancelled. True if it was.

        It may have to requeue itself, and a pending job that the state lacks is cancelled as left behind.
        """
        if self.own_job in engine.state.jobs:
            return False
        name = engine.context.job_name("helper", self.own_job)
        engine.transaction.decide(ledger.Submitting(self.own_job, name))
        engine.transaction.decide(ledger.Submitted(self.own_job, self._id))
        return True

    def _requeue(self, context: Context) -> bool:
        # With no name the id is not checked with squeue, whose cached answer may not show this job running.
        return context.scheduler.requeue(JobRef(self._id, ""))

    def should_stay(self, engine: Engine) -> bool:
        now = engine.now()
        if engine.poller.unreachable or engine.has_unconfirmed:
            if not pending_helper(engine.state):
                # A controller that is back may soon stop this job for its time, with no other to follow.
                engine.poller.due = min(engine.poller.due, now + timing.RETRY_PAUSE)
                return True
            return self._has_time
        soon = engine.due < now + timing.HELPER_STAY and not (engine.blocked or engine.jobs.held_up)
        # With no element running, this job may be what keeps them from starting.
        busy = engine.results_matter and now - engine.last_news < timing.HELPER_STAY and engine.is_at_work
        return self._has_time and bool(soon or busy or engine.waits_for_time or engine.state.stopped)

    def leave(self, engine: Engine) -> bool:
        if engine.state.outcome:
            return False
        requeue = not set_next_helper(engine) and not engine.helpers.refusal
        if engine.helpers.refusal:
            engine.context.notify(
                f"no helper job will follow; use `hpcwdl wait` or cron: {engine.helpers.refusal}"
            )
        left = ledger.HelperLeft(self.own_job, requeue, engine.state.progress)
        engine.transaction.decide(
            left, "going back into the queue, as no other helper job can follow" * requeue
        )
        save_and_release(engine)
        if requeue:
            self._has_started = False
            self._requeue(engine.context)
        return False

    def should_retry(self, context: Context, error: Exception) -> bool:
        with log.tolerating("read the settings again", OSError):
            context.read_settings()
        if isinstance(error, ledger.Superseded):
            # Whoever took over may be counting on this job, unless it has another in the queue.
            other = pending_helper(RunReader(context.run).state)
            if other and other.id and other.number != self.own_job and LeaseWatch(context.run).is_held():
                return False
        else:
            print_with_time(str(error))
            with log.tolerating("go back into the queue", Unreachable):
                if not self._has_time and self._requeue(context):
                    return False
        time.sleep(timing.SLEEP_LONGEST if isinstance(error, ledger.Superseded) else timing.RETRY_PAUSE)
        return True
