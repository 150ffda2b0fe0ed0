"""Finds why an attempt failed, and decides on the next attempt or the final error. Changes nothing."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.engine.bad_nodes import NodeEvidence
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.report.failure_reasons import explain
from hpcwdl.scheduler.protocol import Ending
from hpcwdl.site.lookup import cluster_retries
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec, Tries
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import ElementState, Notice, OpenAttempt, QueueState, TrackedJob

CLUSTER_FAULTS = (ErrorType.PREEMPTED, ErrorType.NODE_FAILURE, ErrorType.LOST)
_NEVER_RETRIED = (ErrorType.CANCELLED, ErrorType.SUBMIT)


class Judgement(Struct):
    """That an open attempt is over without a success, and why."""

    queue: QueueState
    position: int
    failure: Failure | None  # None runs it again without using a retry
    alone: bool = False  # it is to run again in an element of its own
    ended: float | None = None  # on its node's clock
    element: ElementState | None = None
    granted: Allocation | None = None


def judgements(state: RunState, is_settled: Callable[[TrackedJob, str], bool]) -> Iterator[Judgement]:
    """One for each attempt that has failed, or whose element has died and has no more records to come."""
    deaths = []
    for queue in state.queues.values():
        for position, attempt in queue.started.items():
            job, element = state.jobs.get(attempt.job), state.element_of(attempt) or ElementState()
            finished, parted = attempt.finished, element.left and not element.left.troubled
            if finished or job is None or parted or attempt.element in job.notices:
                judgement = Judgement(queue, position, None, element=element)
                judgement.granted = attempt.share or element.allocation
            else:
                continue
            if finished and finished.failure and (_is_own_kill(finished.failure) or not finished.killed):
                yield _on_failure(judgement, finished)
            elif job and attempt.element in job.notices and is_settled(job, attempt.element):
                deaths.append((judgement, attempt, job.notices[attempt.element]))
            elif job is None or (parted and not finished):
                deaths.append(
                    (judgement, attempt, Notice(0, Ending(ErrorType.LOST, "its record is damaged"), ""))
                )
    together = Counter((attempt.job, attempt.element) for _, attempt, _ in deaths)
    for judgement, attempt, notice in deaths:
        yield _on_death(state, judgement, attempt, notice, together[attempt.job, attempt.element] > 1)


def _is_own_kill(failure: Failure) -> bool:
    """Whether the element found the shard over its memory or time. It leaves the reason to the engine."""
    return failure.error_type in (ErrorType.OUT_OF_MEMORY, ErrorType.TIMEOUT) and not failure.reason


def _on_failure(judgement: Judgement, finished: Finished) -> Judgement:
    judgement.ended, judgement.alone = finished.time, finished.is_suspect
    if finished.failure and _is_own_kill(finished.failure):
        ending, memory = Ending(finished.failure.error_type), _memory(judgement)
        judgement.failure = None if finished.is_suspect else explain(ending, memory, _time_limit(judgement))
    else:
        judgement.failure = finished.failure
    return judgement


def _on_death(
    state: RunState, judgement: Judgement, attempt: OpenAttempt, notice: Notice, had_neighbours: bool
) -> Judgement:
    """A shard is not blamed for a limit that it shared with others, or that left it less than its time."""
    element, ending = judgement.element or ElementState(), notice.ending or Ending(ErrorType.LOST)
    own, limit = attempt.finished and attempt.finished.failure, _time_limit(judgement)
    judgement.ended = (
        element.left.time if element.left else attempt.finished.time if attempt.finished else None
    )
    had = judgement.ended - attempt.started if judgement.ended else 0
    lacked_time = attempt.started > element.first_started and had < (limit or math.inf) - timing.LIMIT_GRACE
    is_not_to_blame = {
        ErrorType.TIMEOUT: lacked_time,
        ErrorType.OUT_OF_MEMORY: had_neighbours or attempt.share,
    }
    if own and ending.cause is not ErrorType.OUT_OF_MEMORY and not state.stopped:
        judgement.failure = own
    elif state.stopped and ending.cause in (None, ErrorType.LOST, ErrorType.CANCELLED):
        judgement.failure = Failure(ErrorType.CANCELLED, state.stopped.reason)
    elif ending.cause and is_not_to_blame.get(ending.cause):
        judgement.alone = not state.stopped
        judgement.failure = Failure(ErrorType.CANCELLED, state.stopped.reason) if state.stopped else None
    else:
        judgement.failure = explain(ending, _memory(judgement), limit, notice.node or element.node)
    return judgement


def quick_failure(spec: AttemptSpec, judgement: Judgement) -> ledger.QuickFailure | None:
    attempt, element = judgement.queue.started.get(judgement.position), judgement.element
    if not (attempt and attempt.finished and attempt.finished.is_quick_failure and element):
        return None
    return ledger.QuickFailure(attempt.key, attempt.call, element.node, attempt.started, spec.tries)


def elsewhere(spec: AttemptSpec, node: str) -> Tries:
    """The counts for a free try on another node."""
    return replace(spec.tries, serial=spec.tries.serial + 1, avoid=(*spec.tries.avoid, node))


def next_attempt(
    spec: AttemptSpec, judgement: Judgement, site: Site, evidence: NodeEvidence
) -> tuple[Shard, Tries] | None:
    """The shard and counts of the next attempt; None once the retries for this cause are used up."""
    shard, tries, placement = spec.shard, spec.tries, judgement.queue.placement
    if judgement.failure is None:
        return shard, replace(tries, serial=tries.serial + 1)
    cause, node = judgement.failure.error_type, judgement.element.node if judgement.element else ""
    attempt = judgement.queue.started.get(judgement.position)
    if attempt and attempt.finished and evidence.gets_free_try(spec, judgement.queue, attempt.finished, node):
        return shard, elsewhere(spec, node)
    after = replace(tries, attempt=tries.attempt + 1, serial=tries.serial + 1)
    if shard.sees_attempts:
        after = replace(after, previous=failure_record(spec, judgement).as_previous())
    if cause is ErrorType.PREEMPTED and placement.preemptible and tries.preempted < shard.request.preemptible:
        return shard, replace(after, preempted=tries.preempted + 1)
    if cause in CLUSTER_FAULTS:
        spent = tries.cluster >= cluster_retries(site, placement.partition)
        return None if spent else (shard, replace(after, cluster=tries.cluster + 1))
    if cause in _NEVER_RETRIED or tries.own >= shard.max_retries:
        return None
    request = shard.request
    if cause is ErrorType.OUT_OF_MEMORY:
        request = replace(request, memory=2 * _memory(judgement))
    elif cause is ErrorType.TIMEOUT and (limit := _time_limit(judgement)):
        request = replace(request, time=2 * limit)
    return replace(shard, request=request), replace(after, own=tries.own + 1)


def failure_record(spec: AttemptSpec, judgement: Judgement) -> ledger.Failed:
    assert judgement.failure
    queue = judgement.queue
    failed = ledger.Failed(
        spec.shard, judgement.failure, spec.tries, images=spec.images, placement=queue.placement
    )
    if attempt := queue.started.get(judgement.position):
        failed.folder, failed.element, failed.finished = spec.folder, attempt.element, attempt.finished
        failed.allocation = judgement.granted
        if attempt.finished or judgement.ended:
            failed.duration = (
                attempt.finished.duration if attempt.finished else (judgement.ended or 0) - attempt.started
            )
    return failed


def _memory(judgement: Judgement) -> int:
    return (judgement.granted or judgement.queue.placement).memory


def _time_limit(judgement: Judgement) -> int | None:
    return judgement.queue.placement.time or (judgement.granted.time_limit if judgement.granted else None)
