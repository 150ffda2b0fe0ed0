"""The loop that moves a run on. `submit`, `wait`, cron, helper jobs and elements differ only in a policy."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from hpcwdl import log, timing
from hpcwdl.engine import finish, reconcile, retry, submission
from hpcwdl.engine.context import Context
from hpcwdl.engine.enqueue import Enqueuer
from hpcwdl.engine.helper_schedule import HelperJobs
from hpcwdl.engine.jobs import JobControl
from hpcwdl.engine.poller import Evidence, Poller
from hpcwdl.engine.ready import ReadyShards
from hpcwdl.engine.waiting_work import WaitingWorkFile
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.report.sharing import SharedRecords
from hpcwdl.report.status import Status, summarise
from hpcwdl.scheduler.protocol import Unreachable
from hpcwdl.site.packing import fits
from hpcwdl.store import journal, ledger, outages
from hpcwdl.store.lease import Lease
from hpcwdl.store.reader import RunReader
from hpcwdl.store.state_parts import Phase
from hpcwdl.store.transaction import Transaction


class Policy:
    """When a process starts to move a run on, how long it keeps doing so, and what it does on leaving."""

    author = ""  # in the log
    own_job: int | None = None  # the helper job that this process is
    in_a_job = False  # it runs in one of this run's jobs
    own_array: int | None = None  # the array in one of whose elements this process runs
    gathers = True  # shards that become ready one by one may wait for each other
    submits = True

    def wait_until_needed(self, context: Context) -> bool:
        """Returns True once this process is to take the lease, or False if it is not needed."""
        return True

    def on_read_only(self, context: Context, reason: str) -> None:
        """Called in place of the loop where this process must not change the run."""
        raise BadInput(f"run {context.info.id} cannot be changed here: {reason}")

    def begin(self, engine: "Engine") -> None:
        pass

    def should_stay(self, engine: "Engine") -> bool:
        """Whether to take another step."""
        return False

    def leave(self, engine: "Engine") -> bool:
        """Called after the last step. True starts over from `wait_until_needed`."""
        return False

    def should_retry(self, context: Context, error: Exception) -> bool:
        """Whether to start over after another process took over, or the disk or the controller failed."""
        raise error


def drive(context: Context, policy: Policy, first: Callable[["Engine"], bool] | None = None) -> None:
    """Move the run on for as long as the policy says.

    `first` is called once, before the loop. Its errors reach the caller, and False from it ends the call.
    """
    with context.logging(policy.author):
        while True:
            try:
                if not (first or policy.wait_until_needed(context)):
                    break
                reader = RunReader(context.run)
                if reason := context.read_only_reason or context.other_cluster(reader.state, policy.in_a_job):
                    return (Policy() if first else policy).on_read_only(context, reason)
                with Engine(context, reader, policy) as engine:
                    if first and not first(engine):
                        return None
                    first = None
                    policy.begin(engine)
                    engine.step()
                    while not engine.state.outcome and policy.should_stay(engine):
                        engine.sleep()
                        engine.step()
                    if not policy.leave(engine):
                        return None
            except (ledger.Superseded, OSError, Unreachable) as error:
                log.note(f"interrupted: {error}")
                if first and not isinstance(error, ledger.Superseded):
                    raise
                if outages.is_gone(context.run.info):
                    raise HpcwdlError(f"the run's folder is gone: {context.run.path}") from None
                if not (first or policy.should_retry(context, error)):
                    break
    return None


class Engine:
    """Takes the steps that move a run on, and holds its lease. It is unusable after an exception."""

    def __init__(self, context: Context, reader: RunReader, policy: Policy) -> None:
        self.context, self.policy, self.state, self._reader = context, policy, reader.state, reader
        self._delay = context.filesystem_delay
        ledger.finish_moves(context.run, self.state.last_moves)
        reader.catch_up(self._delay)
        self.transaction = Transaction(reader, lambda placement: fits(context.placer, placement))
        self.now = self.transaction.clock.now
        self.poller = Poller(context, reader, self.now())
        self.enqueuer = Enqueuer(context, self.transaction)
        self.transfers = self.enqueuer.transfers
        self.jobs = JobControl(context, self.transaction, self.poller, policy.own_job, policy.own_array)
        self.helpers = HelperJobs(context, self.transaction, self.poller, self.jobs, self.poll)
        self.last_news = self._decided_at = self._saved_at = self.now()
        self.grace_end = math.inf  # when the last records of ended elements will have become visible
        self._due = self._signalled_at = self._read_at = -math.inf
        self._first_look = self.now(), self.state.progress
        self._saving_took, self._unsaved = 0.0, False
        self._waiting_work = WaitingWorkFile(context, self.state)
        self._unhandled_from: int | None = None  # the offset of the updates that are yet to be acted on
        self._shared = SharedRecords(context.run, context.info)
        self._lease = Lease(context.run)
        log.note(f"moving the run on: {len(self.state.open):,} shards are open, {len(self.state.jobs)} jobs")
        context.keep_cluster()
        settled = ledger.BoundToCluster(context.cluster.name, context.cluster.controller)
        if context.on_slurm and self.state.cluster != settled and not policy.in_a_job:
            self.transaction.decide(settled, f"the run belongs to the cluster {settled.name}")

    @cached_property
    def ready(self) -> ReadyShards:
        return ReadyShards(self.context, self.transaction, self.enqueuer)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        # The local scheduler's queue lives in this process, and would go on starting elements.
        for job in self.state.arrays() if not self.context.on_slurm else ():
            if job.ref:
                self.context.scheduler.cancel(job.ref, pending_only=True)
        self._shared.update(self.state.entries)
        self._lease.release()

    @property
    def due(self) -> float:
        """When the next step is needed even if no element reports. Polls have their own time."""
        return min(self.soon, self.grace_end)

    @property
    def soon(self) -> float:
        """Like `due`, but leaving out the wait for the last records of ended elements."""
        return min(self._due, self.jobs.due)

    def step(self, *, submit: bool = True, at_once: bool = False) -> None:
        """Read what is new, retry failures, queue ready shards, submit, and end the run if it is over."""
        if self._lease.lost:
            raise ledger.Superseded("another process is moving this run on")
        if not self.state.outcome:
            self._read_journals()
            if self.now() >= self.poller.due or self.context.scheduler.has_news():
                self.poll()
            if self.transfers.has_news():
                self.last_news, self._due = self.now(), min(self._due, self._decided_at + self._pace())
            if at_once or self.now() >= self.due:
                self._decided_at, self._due, self._unsaved = self.now(), math.inf, True
                self._unhandled_from = None
                self._retry()
                self._enqueue()
                self.commit()
                if self._is_over():
                    finish.decide_end(self.context, self.transaction, self.ready)
                elif submit and self.policy.submits:
                    self.submit(gather=self.policy.gathers)
        if not self.state.outcome:
            self._tell_elements()
        if self._unsaved and (self.state.outcome or self._is_worth_saving()):
            self.save()
        self._shared.update(self.state.entries)
        if self.state.outcome:
            self.transaction.commit()
            self._tell_elements()
            finish.tidy_up(self.context, self.transaction, self.policy.own_job, self.commit)

    def _tell_elements(self, *, is_leaving: bool = False) -> None:
        acknowledged = self.state.updates_offset if self._unhandled_from is None else self._unhandled_from
        matter = not self.state.outcome and self.results_matter
        self._waiting_work.update(
            self.poller.answer, acknowledged, self.now(), results_matter=matter, is_leaving=is_leaving
        )

    def _read_journals(self) -> None:
        # Before a missing record counts as lost, every journal is read, not only those listed as updated.
        if everything := (now := self.now()) >= self.grace_end:
            self._read_at = now
        offset = self.state.updates_offset
        if self._reader.read_journals(everything=everything):
            self.last_news, self._unhandled_from = (
                self.now(),
                offset if self._unhandled_from is None else self._unhandled_from,
            )
            self._due = min(self._due, self._decided_at + self._pace())
        departures, self._reader.departures = self._reader.departures, []
        if any(left.troubled for left in departures):
            self._signalled_at = self.now()
        if departures and self._needs_explaining(departures):
            self.poller.soon(self.now())

    def _needs_explaining(self, departures: list[journal.Left]) -> bool:
        """Whether to poll soon: an element was stopped, shards wait for its place, or no element is left."""
        waits = self.jobs.lacks_elements or any(
            queue.halted and queue.waiting for queue in self.state.queues.values()
        )
        has_no_elements = bool(self.state.open and not self.is_at_work)
        return waits or has_no_elements or any(left.troubled for left in departures)

    def poll(self) -> None:
        """Ask the scheduler, and reconcile the state with its answer."""
        self._read_at = self.now()
        if self.poller.poll(self._read_at):
            self.helpers.note_stuck()
            evidence = Evidence(self.context)
            for decisions_from in reconcile.STEPS:
                self.transaction.decide_all(decisions_from(self.state, self.poller.answer, evidence))
            self.commit(after_poll=True)
            if self.has_unconfirmed:
                pause = timing.UNCONFIRMED_GRACE if self.poller.answer.unlisted else timing.KILLED_GRACE
                self.poller.due = min(self.poller.due, self.now() + pause)
        self._due = -math.inf

    def _retry(self) -> None:
        """Close the attempts that have failed or lost their element, and queue the next ones."""
        # Waits count only up to the last reading, since this process may have been stalled after it.
        state, now, delay = self.state, self._read_at, self._delay
        judgements = retry.judgements(state, lambda job, name: now >= reconcile.settled_at(job, name, delay))
        self.enqueuer.judge(list(judgements), lambda shard: self.ready.plan.custom_errors(shard))
        self.transaction.decide_all(reconcile.after_grace(state, now, delay, self.context.site))
        self.grace_end = reconcile.next_grace_end(state, now, delay)
        self._stop_if_cancelled()
        served = submission.arrays_by_queue(state)
        for queue in [
            queue for queue in state.queues.values() if queue.waiting and queue.number not in served
        ]:
            if not submission.may_be_claimed_elsewhere(state, queue):
                # An element took such a position from the counter, and died before it started the shard.
                for position in list(queue.waiting) if queue.halted else self.jobs.drawn_but_waiting(queue):
                    self.enqueuer.conclude(retry.Judgement(queue, position, queue.halted))
            elif queue.halted and not state.stopped:
                self.enqueuer.withdraw(queue, list(queue.waiting), queue.halted)
        self.commit()  # a plan that is catching up must find the retries among the open shards

    def _stop_if_cancelled(self) -> None:
        """Stop the run if a person has cancelled all its jobs, unless all its shards had succeeded."""
        state, is_only_job = self.state, min(self.jobs.limits.quotas, default=0) == 1
        lately = max(self.now() - timing.SCANCEL_REMEMBERED, self.transaction.clock.opened)
        if reconcile.was_all_cancelled(state, self.poller.answer, lately, is_only_job=is_only_job):
            self.transaction.commit()
            if state.open or state.failed or self.blocked or self.awaits_transfers:
                self.stop(reconcile.SCANCELLED, cancelled=True)

    def _enqueue(self) -> None:
        state = self.state
        if not state.stopped:
            self.ready.pull(timing.STEP)
            if self.ready.has_more or self.ready.plan.blocked():
                self._due = self.now() + timing.BLOCKED_PAUSE * (not self.ready.has_more)
        self._stop_if_cancelled()
        self.enqueuer.withdraw_new_calls()
        if self.context.info.fail_fast and state.has_new_failure:
            self.stop("stopped after the first failure, as --fail-fast asks", cancelled=False)

    def commit(self, *, after_poll: bool = False) -> None:
        """Write the decisions so far to the ledger, and only then cancel the jobs that they have closed."""
        self.transaction.commit()
        self.transaction.decide_all(submission.surplus(self.state, self.poller.answer))
        self.transaction.commit()
        self.jobs.enforce(after_poll=after_poll)

    def _is_over(self) -> bool:
        state = self.state
        return not state.open and (not state.arrays() if state.stopped else self.ready.is_done)

    def submit(self, *, gather: bool) -> None:
        self._tell_elements()
        self.jobs.submit_arrays(not_before=self.unclear_until, gather=gather)
        quota = self.jobs.held_up and f"more is submitted later: {self.jobs.held_up}"
        fetching = self.awaits_transfers and "some shards wait for files or images to be fetched"
        holdups = [holdup for holdup in (self.blocked, quota, fetching) if holdup]
        if holdups != self.state.holdups:
            self.transaction.decide(
                ledger.HeldUp(holdups), "; ".join(holdups) or "nothing holds the run up now"
            )
        self.commit()

    def stop(self, reason: str, *, cancelled: bool) -> None:
        if not (self.state.stopped or self.state.outcome):
            self.transaction.commit()  # or its new attempts would open a queue that is not halted
            self.transaction.decide(ledger.Stopped(reason, cancelled), f"stopping the run: {reason}")
            self.poller.soon(self.now())
            self._due = -math.inf

    def start_again(self) -> None:
        """Start a new plan, after a resubmission has been decided."""
        self.transaction.commit()
        if "ready" in vars(self):
            self.ready.start_anew()
        self._due = -math.inf

    def sleep(self) -> None:
        """Wait between steps: briefly just after news, so that a chain of quick shards is not held up."""
        now = self.now()
        pause = max(timing.SLEEP_SHORTEST + (now - self.last_news) * timing.SLEEP_GROWTH, self._pace() / 4)
        pause = max(min(pause, timing.SLEEP_LONGEST), self._backlog_pause())
        log.flush()
        time.sleep(max(0, min(pause, self.due - now, self.poller.due - now)))

    def _backlog_pause(self) -> float:
        """A longer sleep while most shards still wait, since each step costs the file server requests."""
        state, (since, before) = self.state, self._first_look
        running = sum(len(queue.started) for queue in state.queues.values())
        backlog, ended = len(state.open) - 3 * running, (state.progress - before) / 2
        if min(backlog, ended, running) <= 0:
            return 0
        return min(backlog * (self.now() - since) / ended / 8, timing.SLEEP_WITH_BACKLOG)

    def _pace(self) -> float:
        """The least time between two rounds of decisions. Large runs take more results into each commit."""
        return min(len(self.state.open) * timing.STEP_PER_OPEN_SHARD, timing.STEP)

    def _is_worth_saving(self) -> bool:
        return self.now() - self._saved_at > timing.SNAPSHOT_PAUSE + 20 * self._saving_took

    def save(self) -> None:
        """Write a snapshot, so that the next engine and `status` need not read the whole run."""
        began = self.now()
        self.transaction.commit()
        with log.tolerating("save a snapshot", OSError, OverflowError):
            self._reader.save(b"" if self.state.outcome else self.ready.save())
        self.ready.update_index()
        self._saved_at, self._saving_took, self._unsaved = self.now(), self.now() - began, False

    def release(self) -> bool:
        """Give up the lease. True if an element has reported something that no engine has acted on."""
        self._tell_elements(is_leaving=True)
        with suppress(FileNotFoundError):
            os.unlink(self.context.run.engine_claim)
        self._lease.release()
        unread = journal.read_updates(self.context.run, self.state.updates_offset)[0]
        return bool(unread) or self._unhandled_from is not None

    # Facts for the policies.

    @property
    def unclear_until(self) -> float:
        """Until when no array is submitted, since a person may be cancelling the run's jobs."""
        state = self.state
        moments = [
            moment + timing.SCANCEL_SPREAD for what, moment in state.cancels.items() if what != "helper"
        ]
        moments += [
            job.since + self._delay for job in state.arrays() if reconcile.may_be_cancelled(state, job)
        ]
        elements = ((job, *item) for job in state.arrays() for item in job.elements.items())
        if any(each.left and each.left.troubled and name not in job.notices for job, name, each in elements):
            moments.append(self._signalled_at + timing.SIGNAL_EXPLAINED)
        return max(moments, default=-math.inf)

    @property
    def has_unconfirmed(self) -> bool:
        """Whether some job has been submitted, or may have been, that the scheduler does not list yet."""
        unlisted, jobs = self.poller.answer.unlisted, self.state.jobs.values()
        return any(
            job.phase is Phase.SUBMITTING or (job.number in unlisted and job.phase is Phase.QUEUED)
            for job in jobs
        )

    @property
    def waits_for_time(self) -> bool:
        """Whether a wait on the run's clock is under way, which may stop when this process leaves."""
        unsure = self.has_unconfirmed or self.transfers.is_unsure
        return self.grace_end < math.inf or unsure or self.now() < self.unclear_until

    @property
    def is_at_work(self) -> bool:
        return any(job.alive() for job in self.state.arrays())

    @property
    def blocked(self) -> str | None:
        return None if self.state.stopped else self.ready.plan.blocked()

    @property
    def awaits_transfers(self) -> bool:
        return not self.state.stopped and self.transfers.are_awaited

    @property
    def results_matter(self) -> bool:
        """Whether a shard's success may call for a new submission."""
        return (
            self.context.info.chained
            or self.jobs.lacks_elements
            or not self.ready.drained
            or self.awaits_transfers
        )

    def status(self) -> Status:
        notes = [*filter(None, [self.poller.unreachable]), *self.state.holdups]
        return summarise(
            self.context.run, self.context.info, self.state, self.poller.answer.all_rows(), notes
        )
