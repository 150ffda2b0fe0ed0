"""What each call asked for and what it used."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from hpcwdl.report.status import CallStatus
from hpcwdl.store.history import PastAttempt


class Spread(Struct):
    """The least, median, 95th percentile and greatest of some measurements."""

    least: float
    median: float
    p95: float
    most: float


class CallUsage(Struct, rename="camel"):
    """What one call asked for and used. Memory is in bytes and time in seconds.

    Use is of the attempts that succeeded, reused ones too. Hours are of all that ran in this run.
    """

    call: str
    task: str | None  # None until a shard has been queued
    shards: int
    succeeded: int
    failed: int  # with those that were cancelled
    cancelled: int
    reused: int
    retries: int
    attempts: int  # that started
    causes: dict[str, int]  # of the attempts that failed, also where a retry succeeded
    cpu_requested: Spread | None
    cpu_used: Spread | None  # CPU time over running time
    memory_requested: Spread | None
    memory_used: Spread | None
    time_requested: Spread | None
    time_used: Spread | None
    time_queued: Spread | None
    core_hours_held: float
    core_hours_used: float


def spread(values: Iterable[float | None]) -> Spread | None:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    ranks = (0, len(ordered) // 2, len(ordered) * 95 // 100, -1)
    return Spread(*(round(ordered[rank], 3) for rank in ranks))


def running_span(past: PastAttempt, now: float) -> tuple[float, float] | None:
    """When an attempt started and ended. For a killed element, the end is when that was noticed."""
    if past.reported is None:
        return None
    return past.reported.started, max(past.reported.started, past.reported.ended or past.judged or now)


def time_limit(past: PastAttempt) -> int | None:
    """An attempt's time limit: as requested, or else as the partition gave it."""
    allocation = past.reported.allocation if past.reported else None
    return past.placement.time or (allocation.time_limit if allocation else None)


def cores_used(attempts: Iterable[PastAttempt], least_seconds: float) -> list[float]:
    results = (past.reported.finished for past in attempts if past.reported and past.succeeded)
    return [done.cpu_seconds / done.duration for done in results if done and done.duration > least_seconds]


def call_usage(status: CallStatus, attempts: Sequence[PastAttempt], now: float) -> CallUsage:
    held = used = 0.0
    seconds, peaks, waits = [], [], []
    for past in attempts:
        if past.reported and (span := running_span(past, now)):
            if not past.reused:
                held += past.reported.held or past.granted.cpu * (span[1] - span[0])
                waits.append(max(0, span[0] - past.queued))
            if finished := past.reported.finished:
                used += 0 if past.reused else finished.cpu_seconds
                if past.succeeded:
                    seconds.append(span[1] - span[0])
                    peaks.append(finished.peak_memory or None)
    causes = Counter(failure.error_type.value for past in attempts if (failure := past.failure))
    return CallUsage(
        call=status.name,
        task=attempts[0].spec.shard.name if attempts else None,
        shards=status.total,
        succeeded=status.succeeded,
        failed=status.failed,
        cancelled=status.cancelled,
        reused=status.reused,
        retries=status.retries,
        attempts=len(waits),
        causes=dict(causes.most_common()),
        cpu_requested=spread(past.placement.cpu for past in attempts),
        cpu_used=spread(cores_used(attempts, 0)),
        memory_requested=spread(past.placement.memory for past in attempts),
        memory_used=spread(peaks),
        time_requested=spread(map(time_limit, attempts)),
        time_used=spread(seconds),
        time_queued=spread(waits),
        core_hours_held=round(held / 3600, 6),
        core_hours_used=round(used / 3600, 6),
    )
