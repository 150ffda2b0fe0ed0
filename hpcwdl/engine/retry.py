"""From an attempt that did not succeed, to its cause and to the next attempt or the final error.

Nothing here changes anything.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.engine.bad_nodes import NodeEvidence
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.report.causes import explain
from hpcwdl.scheduler.protocol import Ending
from hpcwdl.site.lookup import cluster_retries
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.journal import Finished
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
    granted: Allocation | None = None


def verdicts(state: RunState, is_settled: Callable[[TrackedJob, str], bool]) -> Iterator[Verdict]:
    """On the attempts that have failed, and on those of dead elements whose last records have shown."""
    deaths = []
    for queue in state.queues.values():
        for position, attempt in queue.started.items():
            job, element = state.jobs.get(attempt.job), state.element_of(attempt) or ElementState()
            finished, parted = attempt.finished, element.left and not element.left.troubled
            if finished or job is None or parted or attempt.element in job.notices:
                verdict = Verdict(queue, position, None, element=element)
                verdict.granted = attempt.share or element.allocation
            else:
                continue
            if finished and finished.failure and (_is_own_kill(finished.failure) or not finished.killed):
                yield _on_failure(verdict, finished)
            elif job and attempt.element in job.notices and is_settled(job, attempt.element):
                deaths.append((verdict, attempt, job.notices[attempt.element]))
            elif job is None or (parted and not finished):
                deaths.append(
                    (verdict, attempt, Notice(0, Ending(ErrorType.LOST, "its record is damaged"), ""))
                )
    together = Counter((attempt.job, attempt.element) for _, attempt, _ in deaths)
    for verdict, attempt, notice in deaths:
        yield _on_death(state, verdict, attempt, notice, together[attempt.job, attempt.element] > 1)


def _is_own_kill(failure: Failure) -> bool:
    """The element has seen to it that the shard was over a limit, and leaves the words to us."""
    return failure.error_type in (ErrorType.OUT_OF_MEMORY, ErrorType.TIMEOUT) and not failure.reason


def _on_failure(verdict: Verdict, finished: Finished) -> Verdict:
    verdict.ended, verdict.alone = finished.time, finished.is_suspect
    if finished.failure and _is_own_kill(finished.failure):
        ending, memory = Ending(finished.failure.error_type), _memory(verdict)
        verdict.failure = None if finished.is_suspect else explain(ending, memory, _time_limit(verdict))
    else:
        verdict.failure = finished.failure
    return verdict


def _on_death(
    state: RunState, verdict: Verdict, attempt: OpenAttempt, notice: Notice, has_company: bool
) -> Verdict:
    element, ending = verdict.element or ElementState(), notice.ending or Ending(ErrorType.LOST)
    own, limit = attempt.finished and attempt.finished.failure, _time_limit(verdict)
    verdict.ended = element.left.time if element.left else attempt.finished.time if attempt.finished else None
    had = verdict.ended - attempt.started if verdict.ended else 0
    lacked_time = attempt.started > element.first_started and had < (limit or math.inf) - timing.LIMIT_GRACE
    is_not_to_blame = {ErrorType.TIMEOUT: lacked_time, ErrorType.OUT_OF_MEMORY: has_company or attempt.share}
    if own and ending.cause is not ErrorType.OUT_OF_MEMORY and not state.stopped:
        verdict.failure = own
    elif state.stopped and ending.cause in (None, ErrorType.LOST, ErrorType.CANCELLED):
        verdict.failure = Failure(ErrorType.CANCELLED, state.stopped.reason)
    elif ending.cause and is_not_to_blame.get(ending.cause):
        verdict.alone = not state.stopped
        verdict.failure = Failure(ErrorType.CANCELLED, state.stopped.reason) if state.stopped else None
    else:
        verdict.failure = explain(ending, _memory(verdict), limit, notice.node or element.node)
    return verdict


def quick_failure(ticket: Ticket, verdict: Verdict) -> ledger.QuickFailure | None:
    attempt, element = verdict.queue.started.get(verdict.position), verdict.element
    if not (attempt and attempt.finished and attempt.finished.is_quick_failure and element):
        return None
    return ledger.QuickFailure(attempt.key, attempt.call, element.node, attempt.started, ticket.tries)


def elsewhere(ticket: Ticket, node: str) -> Tries:
    return replace(ticket.tries, serial=ticket.tries.serial + 1, avoid=(*ticket.tries.avoid, node))


def next_attempt(
    ticket: Ticket, verdict: Verdict, site: Site, evidence: NodeEvidence
) -> tuple[Shard, Tries] | None:
    """None once the budget that the cause draws on is spent."""
    shard, tries, placement = ticket.shard, ticket.tries, verdict.queue.placement
    if verdict.failure is None:
        return shard, replace(tries, serial=tries.serial + 1)
    cause, node = verdict.failure.error_type, verdict.element.node if verdict.element else ""
    attempt = verdict.queue.started.get(verdict.position)
    if attempt and attempt.finished and evidence.gets_free_try(ticket, verdict.queue, attempt.finished, node):
        return shard, elsewhere(ticket, node)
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
        request = replace(request, memory=2 * _memory(verdict))
    elif cause is ErrorType.TIMEOUT and (limit := _time_limit(verdict)):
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
        failed.allocation = verdict.granted
        if attempt.finished or verdict.ended:
            failed.duration = (
                attempt.finished.duration if attempt.finished else (verdict.ended or 0) - attempt.started
            )
    return failed


def _memory(verdict: Verdict) -> int:
    return (verdict.granted or verdict.queue.placement).memory


def _time_limit(verdict: Verdict) -> int | None:
    return verdict.queue.placement.time or (verdict.granted.time_limit if verdict.granted else None)
