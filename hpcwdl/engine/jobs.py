"""Submits and cancels jobs. Each act follows a commit, which fails if another engine has taken over."""

import math
import os
import shlex
import shutil
import time
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl import boot, log, timing
from hpcwdl.engine import bad_nodes, submission
from hpcwdl.engine.context import Context
from hpcwdl.engine.poller import Poller
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.scheduler.protocol import Full, Job, JobRef, Placement, Refused, Start, Unreachable
from hpcwdl.site import packing
from hpcwdl.site.lookup import node_settings
from hpcwdl.store import ledger
from hpcwdl.store.files import mark, write_atomically, write_record
from hpcwdl.store.folder import plain_name
from hpcwdl.store.instructions import Manifest
from hpcwdl.store.state_parts import Phase, QueueState, TrackedJob
from hpcwdl.store.transaction import Transaction


class JobScript(NamedTuple):
    """A job as a dry run shows it."""

    command: list[str]
    text: str


class JobControl:
    """Submits the arrays that engine.submission chooses, and adapts to quotas that only sbatch reveals."""

    def __init__(
        self,
        context: Context,
        transaction: Transaction,
        poller: Poller,
        own_job: int | None,
        own_array: int | None,
    ) -> None:
        self._own_array = own_array
        self._context, self._transaction, self._poller, self.own_job = context, transaction, poller, own_job
        self._state, self._now = transaction.state, transaction.clock.now
        self.limits = submission.JobLimits.of(context)
        self._short_since: dict[int, float] = {}
        self._done: set[object] = set()
        self._fits = math.inf  # elements that a quota of unknown size was last seen to take
        self._full_until, self._full_pause = -math.inf, timing.QUOTA_PAUSE_FIRST
        self._refusal = "the job quota is full"
        self.due = math.inf
        self.lacks_elements = False  # some waiting shards have no element that will take them
        self.held_up: str | None = None  # the message, while a quota keeps arrays back
        self.dry_run_scripts: list[JobScript] = []

    def submit_arrays(self, *, not_before: float, gather: bool) -> None:
        """Submit for each queue that is short of elements. With `gather`, first wait for more shards."""
        state = self._state
        deadline = self._now() + (timing.DRY_RUN if self._context.is_dry_run else timing.STEP)
        self.due, self.lacks_elements, self.held_up = math.inf, False, None
        gather &= any(queue.started for queue in state.queues.values()) or state.has_idle_element
        earlier, self._short_since = self._short_since, {}
        short_queues = list(submission.queues_short_of_elements(state, self._poller.answer))
        # A whole node with room to spare can take shards of other queues, if it has their time.
        short_queues.sort(
            key=lambda each: -(each[0].placement.time or math.inf) if self._gets_nodes(each[0]) else 0
        )
        promised = 0.0
        for queue, wanted in short_queues:
            if self._gets_nodes(queue) and not self.limits.max_parallel:
                slots = self._element_size(queue).slots
                if (
                    wanted % slots / slots
                    <= submission.spare_nodes(state, self._poller.answer, queue) - promised
                ):
                    promised, self.lacks_elements = promised + wanted % slots / slots, True
                    wanted -= wanted % slots
            since = self._short_since[queue.number] = earlier.get(queue.number, self._now())
            gathers = gather and wanted < self.limits.array_size
            due = max(not_before, self._full_until, submission.gathered_at(queue, since) if gathers else 0)
            if self._now() >= due:
                unclaimed = len(queue.waiting) - len(self.drawn_but_waiting(queue))
                wanted = self._fill(queue, min(wanted, unclaimed), deadline)
            else:
                self.due = min(self.due, due)
                self.held_up = self._refusal if due == self._full_until else self.held_up
            self.lacks_elements |= wanted > 0

    def drawn_but_waiting(self, queue: QueueState) -> list[int]:
        """The waiting positions that elements have drawn, and so will not try again."""
        passed, batch, drawn = [], range(0), range(0)
        for position in queue.waiting:
            if position not in batch:
                batch = queue.batch_of(position)
                drawn = self._transaction.reader.queue(queue.number).drawn(batch)
            if position not in drawn:
                break
            passed.append(position)
        return passed

    def _fill(self, queue: QueueState, wanted: int, deadline: float) -> int:
        """Submit arrays for `wanted` shards, within the limits. Returns how many still lack an element."""
        while wanted > 0 and not (queue.halted or self._poller.unreachable or self._now() < self._full_until):
            if self._now() > deadline:
                self.due = self._now()
                break
            facts = self._state, self._poller.answer, self.limits
            element = self._element_size(queue)
            size = submission.array_size(*facts, queue, wanted, element.slots)
            room = submission.elements_allowed(
                *facts, queue.placement.partition, as_helper=self.own_job is not None
            )
            if size.elements <= 0 or room <= 0:
                self.held_up = self._refusal if size.elements > 0 else self.held_up
                break
            if self.needs_fresh_count:
                self.due = self._poller.due = self._now()
                break
            size = size._replace(elements=int(min(size.elements, room, self._fits)))
            wanted -= self._submit_array(queue, element.placement, size) * size.slots
        return wanted

    def _gets_nodes(self, queue: QueueState) -> bool:
        """Whether its elements are whole nodes, on which shards run side by side."""
        partition = self._context.partition(name := queue.placement.partition)
        return bool(partition and partition.exclusive and node_settings(self._context.site, name).pack_window)

    def _element_size(self, queue: QueueState) -> packing.ElementSize:
        """What one element asks for: the placement, or more where that lets other shards run in it too."""
        context, size, alone = self._context, packing.ElementSize(queue.placement), queue.kind.alone
        chained, partition = context.info.chained, context.partition(queue.placement.partition)
        if partition and self._gets_nodes(queue) and (len(self._state.open) > 1 or alone or chained):
            size = packing.whole_node(context.placer, partition, queue.placement)
        limit, more = queue.placement.time or 0, 0
        if limit <= timing.SHORT_SHARD and chained:
            more = min(node_settings(context.site, queue.placement.partition).pack_window, timing.SHORT_SHARD)
        if size.slots > 1 and (chained or self.limits.max_parallel):
            more = max(more, limit)  # so that a shard can follow on the CPUs of one that has ended
        if alone:
            return size._replace(slots=1)
        return size._replace(placement=packing.with_more_time(context.placer, size.placement, more))

    @property
    def needs_fresh_count(self) -> bool:
        """Whether a quota applies, and the last count of the user's jobs is too old to rely on."""
        stale = self._now() - self._poller.answer.time > timing.ANSWER_TRUSTED
        return stale and bool(self.limits.quotas) and not self._context.is_dry_run

    def _manifest(self, queue: QueueState, placement: Placement, size: submission.ArraySize) -> Manifest:
        context, state = self._context, self._state
        start, base = submission.first_positions(state, self._poller.answer, queue)
        settings, call = node_settings(context.site, placement.partition), queue.waiting[base].call
        settings = replace(settings, pack_window=settings.pack_window * (not queue.kind.alone))
        settings = replace(settings, linger=settings.linger * context.info.chained)
        evidence = self._node_evidence()
        return Manifest(
            context.job_name(plain_name(call), state.job_count),
            context.info.executor,
            queue.number,
            start,
            base,
            size.elements,
            placement,
            settings,
            queue.kind,
            whole_node=self._gets_nodes(queue) and not queue.kind.alone,
            most_shards=size.slots if self.limits.max_parallel else None,
            epoch=state.epoch,
            may_submit=self.limits.uses_helper,
            leaves_bad_nodes=evidence.nodes(queue) > 1 and not evidence.fails_everywhere(call, queue),
            stops_at_failure=context.info.no_new_calls,
        )

    def _node_evidence(self) -> bad_nodes.NodeEvidence:
        return bad_nodes.NodeEvidence(self._state, self._context.node_count)

    def _submit_array(self, queue: QueueState, placement: Placement, array: submission.ArraySize) -> int:
        """Returns how many elements were submitted."""
        context, state, (size, throttle, slots) = self._context, self._state, array
        manifest, folder = self._manifest(queue, placement, array), context.run.job(state.job_count)
        name, evidence = manifest.name, self._node_evidence()
        avoid = evidence.nodes_to_avoid(queue, self._now(), context.site.retries.node_failures)
        job = Job(name, folder.script, folder.path, placement, size, throttle, avoid_nodes=avoid)
        why = f"{size:,} elements for {len(queue.waiting):,} waiting shards of queue {queue.number}"
        intent = ledger.Submitting(state.job_count, name, queue.number, size, throttle, manifest.base)
        intent.slots, intent.avoids_nodes = slots, bool(avoid)
        intent.avoids_many = 4 * len(avoid) >= evidence.nodes(queue)
        try:
            self._submit(intent, job, why, manifest)
        except Refused as error:
            if self._own_array is not None:  # a site may refuse everything that a node submits
                self._transaction.commit()
                raise
            halted = ledger.Halted(queue.number, Failure(ErrorType.SUBMIT, str(error)))
            self._transaction.decide(halted, f"queue {queue.number} gets no more arrays: {error}")
            self.due = self._now()
        except Full as error:
            self._fits = max(1, size // 2)
            if size == 1:
                self.due = self._full_until = self._now() + self._full_pause
                self._full_pause = min(2 * self._full_pause, timing.QUOTA_PAUSE_LONGEST)
                self.held_up = self._refusal = str(error)
        except Unreachable:
            pass  # the next poll finds the job if it exists
        else:
            self._full_pause, self._fits = timing.QUOTA_PAUSE_FIRST, 2 * self._fits
            return size
        return 0

    def submit_helper(
        self, placement: Placement, start: Start, why: str, *, in_reserve: bool = False
    ) -> None:
        """Raises Refused, Full or Unreachable."""
        number = self._state.job_count
        name, folder = self._context.job_name("helper", number), self._context.run.job(number)
        job = Job(name, folder.script, folder.path, placement, start=start, requeue=True)
        self._submit(ledger.Submitting(number, name, in_reserve=in_reserve), job, why, None)

    def _submit(self, intent: ledger.Submitting, job: Job, why: str, manifest: Manifest | None) -> None:
        context, transaction, folder = self._context, self._transaction, self._context.run.job(intent.job)
        script, intent.booted = self._render(intent, job), context.cluster.booted
        arrays = (moment for queue in self._state.queues.values() for moment in queue.submissions[-1:])
        last = max([*arrays, *(each.since for each in self._state.helper_jobs())], default=-math.inf)
        time.sleep(
            max(0, last + context.site.limits.submit_interval - self._now()) * (not context.is_dry_run)
        )
        transaction.decide(intent, f"submitting {job.name}: {why}")
        transaction.commit()
        os.makedirs(folder.path, exist_ok=True)
        if manifest:
            write_record(folder.manifest, manifest)
        else:
            # Under a full file quota Slurm could not make the log, and would not start the job.
            mark(folder.log(0))
        write_atomically(folder.script, os.fsencode(script.text), mode=0o777)
        write_atomically(folder.command, os.fsencode(shlex.join(script.command) + "\n"))
        if context.is_dry_run:
            self.dry_run_scripts.append(script)
            return
        try:
            job_id = context.scheduler.submit(job)
        except (Refused, Full):
            transaction.decide(ledger.Closed(intent.job))
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        except Unreachable as error:
            self._poller.unreachable = str(error)
            self._poller.soon(self._now())
            raise
        transaction.decide(ledger.Submitted(intent.job, job_id), f"{job.name} is job {job_id}")
        self._poller.after_submitting(self._now())

    def _render(self, intent: ledger.Submitting, job: Job) -> JobScript:
        from hpcwdl.site.templates import render

        context, is_helper = self._context, intent.queue is None
        module = "hpcwdl.engine.helper" if is_helper else "hpcwdl.node.element"
        text = render(
            "helper.sbatch.j2" if is_helper else "array.sbatch.j2",
            context.site.templates,
            directives=context.scheduler.directives(job),
            command=boot.command(module, context.run.path, context.info.token, str(intent.job)),
            installation=boot.installation(),
            job=job,
            placement=job.placement,
        )
        return JobScript(context.scheduler.command(job), text)

    def enforce(self, *, after_poll: bool) -> None:
        """Cancel the jobs and pending elements that the committed decisions have no more use for."""
        state, answer = self._state, self._poller.answer
        # The array in which this process runs comes last, since cancelling it ends the process.
        for job in sorted(state.jobs.values(), key=lambda job: job.number == self._own_array):
            if job.phase is Phase.QUEUED and not state.stopped:
                continue
            folder, is_array = self._context.run.job(job.number), job.intent.queue is not None
            is_too_new = job.number >= answer.job_count or job.number in answer.unlisted
            phases = {"pending"} if is_too_new else {row.phase for row in answer.rows.get(job.number, ())}
            if job.number != self.own_job and (job.phase is Phase.CLOSED or (state.stopped and is_array)):
                if is_array and self._is_first_time("closed", job.number):
                    with suppress(FileNotFoundError):  # it was refused
                        mark(folder.closed)
                if phases - {"ended"}:
                    self._cancel(job, pending_only=False)
            # An element that trims cancels by itself, unless it dies first.
            elif (
                job.phase is Phase.TRIMMED and "pending" in phases and (after_poll or not job.trimmed_itself)
            ):
                self._cancel(job, pending_only=True)
        for ref in answer.left_behind if after_poll else ():
            with log.tolerating(f"cancel job {ref.id}", Unreachable):
                self._context.scheduler.cancel(ref)

    def has_just_submitted(self, job: TrackedJob) -> bool:
        """Whether this process submitted the job so lately that its id can be used without its name.

        A cached squeue may not list such a job yet, and so cannot tell whether the site has renamed it.
        """
        since = max(self._transaction.clock.opened, self._now() - timing.LISTING_LAG)
        return self._context.on_slurm and job.submitted > since

    def _cancel(self, job: TrackedJob, *, pending_only: bool) -> None:
        """At most once between two polls; the next poll shows whether it worked."""
        if job.ref and self._is_first_time("cancelled", job.number, pending_only, self._poller.answer.time):
            if pending_only:
                mark(self._context.run.job(job.number).trimmed)
            is_name_known = job.number in self._poller.answer.rows or not self.has_just_submitted(job)
            ref = job.ref if is_name_known else JobRef(job.ref.id, "")
            try:
                self._context.scheduler.cancel(ref, pending_only=pending_only)
            except Unreachable as error:
                # After the run's end nobody tries again, and a job that Slurm holds never ends by itself.
                tell = self._context.notify if self._state.outcome else log.note
                advice = f"; if squeue still shows it, type `scancel {job.id}`" * bool(self._state.outcome)
                tell(f"could not cancel job {job.id}: {error}{advice}")

    def _is_first_time(self, *action: object) -> bool:
        new = action not in self._done
        self._done.add(action)
        return new
