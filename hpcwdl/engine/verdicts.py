"""Decides what becomes of an attempt that did not succeed: another try, or an entry in the error JSON."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from hpcwdl.engine.book import Book
from hpcwdl.engine.causes import explain, find_custom_error
from hpcwdl.engine.context import Context
from hpcwdl.engine.intake import Intake, make_ticket
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import CustomError, Failure, Shard
from hpcwdl.scheduler.protocol import Ending, Placement
from hpcwdl.site.placement import cluster_retries
from hpcwdl.store import ledger
from hpcwdl.store.queue import Ticket, Tries
from hpcwdl.store.tally import ElementTally, Notice, QueueTally, Slot

CLUSTER_FAULTS = (ErrorType.PREEMPTED, ErrorType.NODE_FAILURE, ErrorType.LOST)
_NEVER_RETRIED = (ErrorType.CANCELLED, ErrorType.SUBMIT)


def next_tries(shard: Shard, tries: Tries, cause: ErrorType, preemptible: bool, budget: int) -> Tries | None:
    """None once the budget that this cause draws on is spent."""
    after = replace(tries, attempt=tries.attempt + 1, serial=tries.serial + 1)
    if cause in _NEVER_RETRIED:
        return None
    if cause is ErrorType.PREEMPTED and preemptible and tries.preempted < shard.request.preemptible:
        return replace(after, preempted=tries.preempted + 1)
    if cause in CLUSTER_FAULTS:
        return replace(after, cluster=tries.cluster + 1) if tries.cluster < budget else None
    return replace(after, own=tries.own + 1) if tries.own < shard.max_retries else None


class Verdicts:
    def __init__(
        self,
        context: Context,
        book: Book,
        intake: Intake,
        custom_errors: Callable[[Shard], Iterable[CustomError]],
    ) -> None:
        self._context = context
        self._book = book
        self._tally = book.tally
        self._intake = intake
        self._custom_errors = custom_errors

    def judge_reported(self) -> None:
        for number, position in sorted(self._tally.unjudged):
            queue = self._tally.queues[number]
            finished = queue.started[position].finished
            assert finished and finished.failure
            if finished.failure.error_type is ErrorType.OUT_OF_MEMORY:
                self.judge_death(queue, position, Notice(finished.time, Ending(ErrorType.OUT_OF_MEMORY), ""))
            elif not finished.killed:
                self._judge(queue, position, finished.failure, finished.time)

    def judge_death(self, queue: QueueTally, position: int, notice: Notice) -> None:
        slot = queue.started[position]
        element, ending = self._element(slot), notice.ending or Ending(ErrorType.LOST)
        own = slot.finished and slot.finished.failure
        died = element.left.time if element.left else slot.finished.time if slot.finished else None
        limit = self._time_limit(queue.placement, element)
        if own and ending.cause is not ErrorType.OUT_OF_MEMORY and not self._tally.stopped:
            self._judge(queue, position, own, died)
        elif self._tally.stopped and ending.cause in (None, ErrorType.LOST, ErrorType.CANCELLED):
            self._judge(queue, position, Failure(ErrorType.CANCELLED, self._tally.stopped.reason), died)
        elif ending.cause is ErrorType.TIMEOUT and element.shards > 1 and _fell_short(slot, died, limit):
            self.requeue(queue, position, alone=True)
        else:
            granted = element.allocation or queue.placement
            node = notice.node or (element.allocation.node if element.allocation else "")
            self._judge(queue, position, explain(ending, granted.memory, limit, node), died)

    def requeue(self, queue: QueueTally, position: int, *, alone: bool) -> None:
        """Run it again at no cost to any budget."""
        if self._tally.stopped:
            self._judge(queue, position, Failure(ErrorType.CANCELLED, self._tally.stopped.reason), None)
            return
        ticket = self._book.reader.ticket(queue.number, position)
        tries = replace(ticket.tries, serial=ticket.tries.serial + 1)
        self._book.decide(ledger.Judged(queue.number, position))
        again = make_ticket(ticket.shard, ticket.digest, tries, ticket.images, ticket.requested)
        self._book.enqueue(again, queue.placement, alone=alone)

    def fail_waiting(self, queue: QueueTally, failure: Failure) -> None:
        for position in list(queue.waiting):
            ticket = self._book.reader.ticket(queue.number, position)
            self._book.decide(ledger.Judged(queue.number, position, failure))
            self._intake.fail(_failed(ticket, failure, queue.placement))

    def _judge(self, queue: QueueTally, position: int, failure: Failure, ended: float | None) -> None:
        slot = queue.started.get(position) or queue.waiting[position]
        element, ticket = self._element(slot), self._book.reader.ticket(queue.number, position)
        failed = _failed(ticket, failure, queue.placement)
        failed.folder, failed.element = ticket.folder, slot.element or None
        failed.allocation, failed.finished = element.allocation, slot.finished
        if slot.finished or ended:
            failed.duration = slot.finished.duration if slot.finished else (ended or 0) - slot.started
        if failure.error_type is not ErrorType.CANCELLED:
            errors = [*self._custom_errors(ticket.shard), *self._context.site.custom_errors]
            if found := find_custom_error(self._context.run.shard(ticket.folder), errors):
                failed.label, failed.failure = (
                    found[0],
                    Failure(failure.error_type, found[1] or failure.reason),
                )
        self._book.decide(ledger.Judged(queue.number, position, failed.failure))
        if self._retry(queue, ticket, failure.error_type, element):
            self._intake.leave_note(failed)
        else:
            self._intake.fail(failed)

    def _retry(self, queue: QueueTally, ticket: Ticket, cause: ErrorType, element: ElementTally) -> bool:
        shard, placement = ticket.shard, queue.placement
        budget = cluster_retries(self._context.site, placement.partition)
        tries = next_tries(shard, ticket.tries, cause, placement.preemptible, budget)
        if tries is None or self._tally.stopped:
            return False
        request = shard.request
        if cause is ErrorType.OUT_OF_MEMORY:
            request = replace(request, memory=2 * (element.allocation or placement).memory)
        elif cause is ErrorType.TIMEOUT and (limit := self._time_limit(placement, element)):
            request = replace(request, time=2 * limit)
        shard = replace(shard, request=request)
        try:
            # Clamping changes only a request that fits nowhere.
            placement = self._intake.place(shard, tries, clamp=True)
        except ShardError:
            return False
        self._book.enqueue(
            make_ticket(shard, ticket.digest, tries, ticket.images, ticket.requested),
            placement,
            alone=queue.alone,
        )
        return True

    def _element(self, slot: Slot) -> ElementTally:
        job = self._tally.jobs.get(slot.job)
        return (job and job.elements.get(slot.element)) or ElementTally()

    @staticmethod
    def _time_limit(placement: Placement, element: ElementTally) -> int | None:
        end = element.allocation and element.allocation.end_time
        return placement.time or (60 * max(1, round((end - element.began) / 60)) if end else None)


def _fell_short(slot: Slot, died: float | None, limit: int | None) -> bool:
    """Whether a shard that was not its element's first may have had less than its time limit."""
    return died is None or limit is None or died - slot.started < limit


def _failed(ticket: Ticket, failure: Failure, placement: Placement) -> ledger.Failed:
    return ledger.Failed(ticket.shard, failure, ticket.tries, images=ticket.images, placement=placement)
