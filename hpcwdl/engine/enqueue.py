"""Queues each ready shard under its placement, unless it can be reused or cannot run; and queues retries."""

import os
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.cache.repair import Repair, RerunLog
from hpcwdl.containers.run_images import RunImages
from hpcwdl.engine import bad_nodes, retry
from hpcwdl.engine.context import Context
from hpcwdl.engine.transfers import TransferTracker
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import FETCH_CALL, PUBLISH_CALL, CustomError, Failure, Image, Request, Shard
from hpcwdl.report.error_json import error_entry
from hpcwdl.report.failure_reasons import find_custom_error
from hpcwdl.report.safe_text import without_secrets
from hpcwdl.report.secrets import run_secrets
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.lookup import override
from hpcwdl.store import ledger
from hpcwdl.store.files import mark, write_record
from hpcwdl.store.folder import shard_name
from hpcwdl.store.notes import remark_once
from hpcwdl.store.queue import AttemptSpec, QueueKind, Tries, claim_folder
from hpcwdl.store.state_parts import OpenAttempt, QueueState
from hpcwdl.store.transaction import Transaction
from hpcwdl.units import show_size

if TYPE_CHECKING:
    from hpcwdl.cache.reuse import Reuse
    from hpcwdl.wdl.requirements import Requirements

_PAUSED = Failure(ErrorType.CANCELLED, "never started, since its call was paused; resubmit to run it")
_NO_NEW_CALLS = Failure(
    ErrorType.CANCELLED, "never started, as NoNewCalls asks after a failure; resubmit to run it"
)


class Enqueuer:
    """Turns ready shards and failed attempts into queued attempts, reused results or final failures."""

    def __init__(self, context: Context, transaction: Transaction) -> None:
        self._context = context
        self._transaction, self._state = transaction, transaction.state
        self._clamped_calls: set[str] = set()
        self._remarked: set[str] = set()
        self._evidence = bad_nodes.NodeEvidence(self._state, context.node_count)
        self._emptied: set[str] = set()  # the paused calls whose waiting shards this process has withdrawn
        self.images = RunImages(context.site, context.environment, uses=context.info.containers)
        self.transfers = TransferTracker(context, transaction, self.images)
        self.reruns = RerunLog(context.run, context.notify)
        self.repair = Repair(transaction, context.info, self.reruns, self.images.at_hand)

    def admit(self, shard: Shard, digest: str) -> bool:
        """Queue a ready shard, fail it, or hold it until `transfers.released` gives it back.

        False if none of these happens: its result is reused, an input of it is being made again, or its call
        may not start.
        """
        if shard.call in self._state.calls and self._state.calls[shard.call].paused:
            return False
        if shard.is_task and self._starts_no_calls:
            return False
        if shard.remarks:
            shard = self._without_remarks(shard, shard.remarks)
        repairs, given = self._state.repairs, override(self._context.site, shard)
        tries = repairs.redo.get(shard.key) or Tries()
        shard = replace(given, downloads=()) if given.downloads else given  # URLs may be signed
        asked, shard = shard.request, tries.applied_to(shard) if tries.memory or tries.time else shard
        reuses = bool(self._context.info.reuse) and shard.is_task and shard.key not in repairs.remaking
        try:
            if shard.problem:
                raise ShardError(shard.problem.error_type, shard.problem.reason)
            if shard.sees_attempts and tries.attempt:
                shard = self._for_attempt(shard, tries)
                given = replace(given, images=shard.images)
            placement = self.place(
                shard, tries, clamp=shard.previous is not None and not (tries.memory or tries.time)
            )
            # To be reused, a TES task needs only the versions of its URLs.
            lacks_files = self.transfers.lacks_files(given, versions_only=reuses and shard.kind == "tes")
            if (images := self.transfers.images(given, placement.partition)) is None or lacks_files:
                return True
            spec, miss = make_spec(shard, digest, tries, images, asked), None
            if reuses and not (miss := self._take_over(spec)):
                return False
            if reuses and self.transfers.lacks_files(given):
                return True
        except ShardError as error:
            self.transfers.forget(shard.key)
            self._fail(ledger.Failed(shard, Failure(error.error_type, str(error)), tries))
            return True
        if self.repair.lacks(shard):
            return False
        if miss and shard.key not in repairs.redo:  # the log has its reason already
            self.reruns.note(shard.key, miss)
        self._transaction.enqueue(spec, _kind(spec, placement))
        return True

    def _without_remarks(self, shard: Shard, remarks: dict[str, str]) -> Shard:
        if not self._remarked.issuperset(remarks):
            self._remarked.update(remarks)
            remark_once(self._context.run, remarks, self._context.notify, is_late=True)
        return replace(shard, remarks=None)

    @property
    def _starts_no_calls(self) -> bool:
        return self._context.info.no_new_calls and self._state.has_new_failure

    def withdraw_new_calls(self) -> None:
        """After a failure under NoNewCalls. Running shards go on, and so do fetching and publishing."""
        if self._starts_no_calls and not self._state.stopped:
            self._transaction.commit()
            for queue in list(self._state.queues.values()):
                tasks = [
                    at
                    for at, each in queue.waiting.items()
                    if not each.call.startswith((FETCH_CALL, PUBLISH_CALL))
                ]
                self.withdraw(queue, tasks, _NO_NEW_CALLS)

    def _take_over(self, spec: AttemptSpec) -> str | None:
        """Reuse an earlier run's result. Returns the reason if that cannot be done."""
        from hpcwdl.cache.takeover import NotReusable

        try:
            reused, draft = self._reuse.take(spec)
        except NotReusable as miss:
            return str(miss)
        self._transaction.decide(reused, f"{spec.shard.key} is reused, from {reused.result.origin}")
        self._transaction.move(draft, self._context.run.shard(spec.folder).path)
        return None

    def place(self, shard: Shard, tries: Tries, *, clamp: bool = False) -> Placement:
        """With `clamp`, a request that fits nowhere is reduced. Raises ShardError."""
        if not shard.is_task:
            return self.transfers.jobs.place(shard.request)
        request, local = shard.request, not self._context.on_slurm
        preemptible = tries.preempted < request.preemptible
        placement = self._context.placer.place(request, preemptible=preemptible, clamp=clamp or local)
        smaller = placement.cpu < (request.cpu or 0) or placement.memory < (request.memory or 0)
        if smaller and not clamp and shard.call not in self._clamped_calls:
            self._clamped_calls.add(shard.call)
            granted = f"{placement.cpu} CPUs and {show_size(placement.memory)}"
            self._context.notify(f"{shard.call} asks for more than there is, and gets {granted}")
        return placement

    def conclude(
        self,
        judgement: retry.Judgement,
        custom_errors: Callable[[Shard], Iterable[CustomError]] | None = None,
    ) -> None:
        """Close an attempt, and queue the next if there is to be one."""
        context, queue = self._context, judgement.queue
        spec = self._transaction.reader.spec(queue.number, judgement.position)
        if judgement.position in queue.waiting and self._is_paused(queue.waiting[judgement.position]):
            judgement.failure = judgement.failure or _PAUSED
        failed = retry.failure_record(spec, judgement) if judgement.failure else None
        if failed and custom_errors and failed.failure.error_type is not ErrorType.CANCELLED:
            errors = [*custom_errors(spec.shard), *context.site.custom_errors]
            if found := find_custom_error(context.run.shard(spec.folder), errors):
                failed.custom_type = found[0]
                failed.failure = Failure(failed.failure.error_type, found[1] or failed.failure.reason)
        again = self._next_spec(spec, judgement)
        outcome = (
            f"failed with {self._cause_of(failed)}"
            if failed
            else "was stopped, perhaps through no fault of its own"
        )
        judged = ledger.Judged(queue.number, judgement.position, failed.failure if failed else None)
        judged.quick = retry.quick_failure(spec, judgement)
        self._transaction.decide(judged, f"{spec.shard.key} runs again: it {outcome}" if again else "")
        if again:
            kind, quick = _kind(*again, alone=judgement.alone or queue.kind.alone), judged.quick
            # Retries must not all be spent on one bad node.
            if quick and again[0].tries.own >= spec.shard.max_retries and self._evidence.nodes(queue) > 1:
                kind = replace(kind, avoid=kind.avoid or (quick.node,))
            self._transaction.enqueue(again[0], kind)
        if failed:
            (self._write_attempt_error if again else self._fail)(failed)

    def judge(
        self, judgements: list[retry.Judgement], custom_errors: Callable[[Shard], Iterable[CustomError]]
    ) -> None:
        """Conclude these attempts, try those that failed on a bad node elsewhere, and pause failing calls."""
        state, transaction = self._state, self._transaction
        transaction.decide_all(bad_nodes.node_faults(state))
        self._evidence = evidence = bad_nodes.NodeEvidence(state, self._context.node_count)
        for judgement in judgements:
            self.conclude(judgement, custom_errors)
        found = list(bad_nodes.failures_in_a_row(state))
        transaction.decide_all(suspicion for suspicion, _ in found)
        for failure, number, position in (each for _, in_a_row in found for each in in_a_row):
            queue, failed = state.queues[number], state.failed.get(failure.key)
            is_final = (
                failed and failed.tries == failure.tries and not (state.stopped or self._starts_no_calls)
            )
            if is_final and not evidence.fails_everywhere(failure.call, queue):
                spec = transaction.reader.spec(number, position)
                spec = _again(spec, spec.shard, retry.elsewhere(spec, failure.node))
                transaction.enqueue(spec, replace(queue.kind, avoid=spec.tries.avoid))
        for pause in list(evidence.pauses()):
            transaction.decide(pause.event)
            self._context.notify(pause.reason)
        if paused := {name for name, call in state.calls.items() if call.paused} - self._emptied:
            transaction.commit()
            self._emptied |= paused
            for queue in list(state.queues.values()):
                positions = [position for position, each in queue.waiting.items() if self._is_paused(each)]
                self.withdraw(queue, positions, _PAUSED)

    def _is_paused(self, attempt: OpenAttempt) -> bool:
        """Only first attempts are paused. Retries go on, since their errors tell what is wrong."""
        return self._state.calls[attempt.call].paused and not attempt.serial

    def withdraw(self, queue: QueueState, positions: Iterable[int], failure: Failure) -> None:
        """Fail these waiting shards, except any that an element claims first."""
        for position in positions:
            if claim_folder(self._context.run, queue.waiting[position].folder):
                self.conclude(retry.Judgement(queue, position, failure))

    def _next_spec(
        self, spec: AttemptSpec, judgement: retry.Judgement
    ) -> tuple[AttemptSpec, Placement] | None:
        placement = judgement.queue.placement
        following = retry.next_attempt(spec, judgement, self._context.site, self._evidence)
        if following is None or self._state.stopped or (judgement.failure and judgement.element is None):
            return None  # an attempt that failed with no element was in a halted queue
        if judgement.failure and spec.shard.is_task and self._starts_no_calls:
            return None
        shard, tries = following
        try:
            if shard.sees_attempts and tries.attempt > spec.tries.attempt:
                shard = self._for_attempt(shard, tries)
                spec = spec if shard.images == spec.shard.images else self._with_images_of(shard, spec)
            # Clamping changes only a request that fits nowhere.
            placement = self.place(shard, tries, clamp=True) if judgement.failure else placement
        except ShardError as error:
            self._context.notify(f"{shard.key} cannot run again: {error}")
            return None
        return _again(spec, shard, tries), placement

    def _for_attempt(self, shard: Shard, tries: Tries) -> Shard:
        """With its requirements evaluated anew. Raises ShardError.

        Its memory and time stay as they are, doubled or not, unless its author computes them and neither the
        site nor `resubmit` has set them.
        """
        own, computed = self._requirements(shard.task).for_attempt(shard, tries.attempt, tries.previous)
        revised = override(self._context.site, own)
        set_by_site = override(self._context.site, replace(own, request=Request())).request
        kept = {
            name: getattr(shard.request, name)
            for name in ("memory", "time")
            if name not in computed or getattr(set_by_site, name) or getattr(tries, name)
        }
        return replace(revised, request=replace(revised.request, **kept))

    @cached_property
    def _requirements(self) -> Callable[[str], "Requirements"]:
        from hpcwdl.wdl.requirements import open_requirements

        context = self._context
        return cache(lambda task: open_requirements(context.run, task, context.site.defaults.time_unit))

    def _with_images_of(self, shard: Shard, spec: AttemptSpec) -> AttemptSpec:
        images = self.images.at_hand(shard)
        if shard.images and self._context.info.containers and not images:
            cause = f"its next attempt names the image {shard.images[0][0]}, which is not here"
            raise ShardError(ErrorType.CONTAINER, f"{cause}; resubmit fetches it")
        return replace(spec, images=images)

    def _cause_of(self, failed: ledger.Failed) -> str:
        secrets = run_secrets(self._context.run, self._context.info).of(failed.shard)
        return f"{failed.failure.error_type.value}: {without_secrets(failed.failure.reason, secrets)}"

    def _fail(self, failed: ledger.Failed) -> None:
        if failed.element or failed.failure.error_type is not ErrorType.CANCELLED:
            failed.folder = shard_name(failed.shard.call, failed.shard.index, failed.tries.serial)
            self._write_attempt_error(failed)
        self._transaction.decide(failed, f"{failed.shard.key} has failed with {self._cause_of(failed)}")

    def _write_attempt_error(self, failed: ledger.Failed) -> None:
        """Write the attempt's entry of the error JSON beside its logs."""
        assert failed.folder
        run = self._context.run
        folder = run.shard(failed.folder)
        # The task may have damaged its own folder, which must not stop the run.
        with log.tolerating(f"write {folder.error}", OSError):
            os.makedirs(folder.path, exist_ok=True)
            mark(folder.stdout)
            mark(folder.stderr)
            write_record(folder.error, error_entry(run, self._context.info, failed, whole_inputs=False))

    @cached_property
    def _reuse(self) -> "Reuse":
        from hpcwdl.cache.reuse import Reuse

        context = self._context
        return Reuse(
            self.repair.fingerprinter, context.info, self._state.repairs, is_dry_run=context.is_dry_run
        )


def make_spec(
    shard: Shard, digest: str, tries: Tries, images: tuple[Image, ...], asked: Request | None = None
) -> AttemptSpec:
    folder = shard_name(shard.call, shard.index, tries.serial)
    return AttemptSpec(shard, digest, folder, tries, images, None if asked == shard.request else asked)


def _again(spec: AttemptSpec, shard: Shard, tries: Tries) -> AttemptSpec:
    return make_spec(shard, spec.digest, tries, spec.images, spec.requested)


def _kind(spec: AttemptSpec, placement: Placement, *, alone: bool = False) -> QueueKind:
    request = spec.shard.request
    movable = not (request.partition or request.account or request.qos or request.constraint)
    return QueueKind(placement, alone, movable, request.time is not None, spec.tries.avoid)
