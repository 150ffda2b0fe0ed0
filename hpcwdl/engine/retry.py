"""From an attempt that did not succeed, to its cause and to the next attempt or the final error.

Nothing here changes anything.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, Shard
from hpcwdl.report.causes import explain
from hpcwdl.scheduler.protocol import Ending, Placement
from hpcwdl.site.placement import cluster_retries
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.queue import Ticket, Tries
from hpcwdl.store.state import OpenAttempt, QueueState, RunState
from hpcwdl.store.tracked_jobs import ElementState, Notice, TrackedJob

CLUSTER_FAULTS = (ErrorType.PREEMPTED, ErrorType.NODE_FAILURE, ErrorType.LOST)
_NEVER_RETRIED = (ErrorType.CANCELLED, ErrorType.SUBMIT)


class Verdict(Struct):
    """That an open attempt is over."""

    queue: QueueState
    position: int
    failure: Failure | None  # None lets it run again at no cost to any budget
    alone: bool = False  # it is to run again in an element of its own
    ended: float | None = None  # on its node's clock
    element: ElementState | None = None


def verdicts(state: RunState, is_settled: Callable[[TrackedJob, str], bool]) -> Iterator[Verdict]:
    """On the attempts that have failed, and on those of dead elements whose last records have shown."""
    for queue in state.queues.values():
        for position, attempt in queue.started.items():
            job = state.jobs.get(attempt.job)
            element = job.elements[attempt.element] if job else ElementState()
            finished, parted = attempt.finished, element.left and not element.left.troubled
            if finished and finished.failure and finished.failure.error_type is ErrorType.OUT_OF_MEMORY:
                notice = Notice(0, Ending(ErrorType.OUT_OF_MEMORY), "")
            elif finished and not finished.killed:
                yield Verdict(queue, position, finished.failure, ended=finished.time, element=element)
                continue
            elif job and attempt.element in job.notices and is_settled(job, attempt.element):
                notice = job.notices[attempt.element]
            elif job is None or (parted and not finished):
                notice = Notice(0, Ending(ErrorType.LOST, "its record is damaged"), "")
            else:
                continue
            yield _on_death(state, Verdict(queue, position, None, element=element), attempt, notice)


def _on_death(state: RunState, verdict: Verdict, attempt: OpenAttempt, notice: Notice) -> Verdict:
    element, ending = verdict.element or ElementState(), notice.ending or Ending(ErrorType.LOST)
    own, placement = attempt.finished and attempt.finished.failure, verdict.queue.placement
    verdict.ended = element.left.time if element.left else attempt.finished.time if attempt.finished else None
    limit = _time_limit(placement, element)
    had_full_time = (
        verdict.ended is not None and limit is not None and verdict.ended - attempt.started >= limit
    )
    if own and ending.cause is not ErrorType.OUT_OF_MEMORY and not state.stopped:
        verdict.failure = own
    elif state.stopped and ending.cause in (None, ErrorType.LOST, ErrorType.CANCELLED):
        verdict.failure = Failure(ErrorType.CANCELLED, state.stopped.reason)
    elif ending.cause is ErrorType.TIMEOUT and element.shards > 1 and not had_full_time and not state.stopped:
        verdict.alone = True
    else:
        node = notice.node or (element.allocation.node if element.allocation else "")
        verdict.failure = explain(ending, (element.allocation or placement).memory, limit, node)
    return verdict


def next_attempt(ticket: Ticket, verdict: Verdict, site: Site) -> tuple[Shard, Tries] | None:
    """None once the budget that the cause draws on is spent."""
    shard, tries, placement = ticket.shard, ticket.tries, verdict.queue.placement
    if verdict.failure is None:
        return shard, replace(tries, serial=tries.serial + 1)
    cause, element = verdict.failure.error_type, verdict.element or ElementState()
    after = replace(tries, attempt=tries.attempt + 1, serial=tries.serial + 1)
    if cause is ErrorType.PREEMPTED and placement.preemptible and tries.preempted < shard.request.preemptible:
        return shard, replace(after, preempted=tries.preempted + 1)
    if cause in CLUSTER_FAULTS:
        spent = tries.cluster >= cluster_retries(site, placement.partition)
        return None if spent else (shard, replace(after, cluster=tries.cluster + 1))
    if cause in _NEVER_RETRIED or tries.own >= shard.max_retries:
        return None
    request = shard.request
    if cause is ErrorType.OUT_OF_MEMORY:
        request = replace(request, memory=2 * (element.allocation or placement).memory)
    elif cause is ErrorType.TIMEOUT and (limit := _time_limit(placement, element)):
        request = replace(request, time=2 * limit)
    return replace(shard, request=request), replace(after, own=tries.own + 1)


def failure_record(ticket: Ticket, verdict: Verdict) -> ledger.Failed:
    assert verdict.failure
    queue = verdict.queue
    failed = ledger.Failed(
        ticket.shard, verdict.failure, ticket.tries, images=ticket.images, placement=queue.placement
    )
    if attempt := queue.started.get(verdict.position):
        failed.folder, failed.element, failed.finished = ticket.folder, attempt.element, attempt.finished
        failed.allocation = verdict.element.allocation if verdict.element else None
        if attempt.finished or verdict.ended:
            failed.duration = (
                attempt.finished.duration if attempt.finished else (verdict.ended or 0) - attempt.started
            )
    return failed


def _time_limit(placement: Placement, element: ElementState) -> int | None:
    return placement.time or (element.allocation.time_limit if element.allocation else None)
