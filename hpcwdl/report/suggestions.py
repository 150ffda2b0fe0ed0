"""Resources to ask for next time, from what a task's shards used."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.usage import cores_used, time_limit
from hpcwdl.store.history import PastAttempt
from hpcwdl.units import GIB, MIB

_MEMORY_MARGIN = 1.25
_OWN_MEMORY = 128 * MIB  # hpcwdl's process and a container runtime share the allocation
_TIME_MARGIN = 1.5
_EXCEEDED_MARGIN = 1.25  # over a limit of memory or time that proved too small
_LEAST_SECONDS = 600
_CPU_MARGIN = 1.15
_LEAST_CPU_SECONDS = 10  # a shorter command's CPU use is mostly its start-up


class Suggestion(Struct, AsDict, omit_defaults=True):
    """The resources to ask for next time for one task. Each is None where the run does not tell."""

    measured: int  # how many shards it rests on
    cpu: int | None = None
    memory: int | None = None  # bytes
    time: int | None = None  # seconds


def suggest(attempts: Sequence[PastAttempt]) -> Suggestion | None:
    """The resources for one task: enough for its most demanding shard, and more than proved too little."""
    succeeded = [
        (past.reported, past.reported.finished) for past in attempts if past.reported and past.succeeded
    ]
    peak = max((finished.peak_memory for _, finished in succeeded if finished), default=0)
    longest = max(
        (finished.time - reported.started for reported, finished in succeeded if finished), default=None
    )
    memory = _round_up_memory(peak * _MEMORY_MARGIN + _OWN_MEMORY) if peak else 0
    memory = _within_known_limits(
        memory, attempts, ErrorType.OUT_OF_MEMORY, lambda past: past.placement.memory, _round_up_memory
    )
    if peak > memory:  # the limit was not enforced
        memory = _round_up_memory(peak * _MEMORY_MARGIN)
    time = 0 if longest is None else _round_up_time(max(longest * _TIME_MARGIN, _LEAST_SECONDS))
    time = _within_known_limits(time, attempts, ErrorType.TIMEOUT, time_limit, _round_up_time)
    return (
        Suggestion(len(succeeded), _cpu(attempts), memory or None, time or None) if memory or time else None
    )


def _within_known_limits(
    need: int,
    attempts: Sequence[PastAttempt],
    error_type: ErrorType,
    limit: Callable[[PastAttempt], int | None],
    round_up: Callable[[float], int],
) -> int:
    """A need, raised above any limit that a shard exceeded.

    Otherwise it stays within the largest limit that was used, which is known to fit the cluster.
    """
    exceeded = [past for past in attempts if (failure := past.failure) and failure.error_type is error_type]
    recovered = {past.spec.shard.key for past in attempts if past.succeeded} if exceeded else set()
    # Where a retry succeeded, the need has been measured. Otherwise the limit is doubled.
    unmet = [2 * (limit(past) or 0) for past in exceeded if past.spec.shard.key not in recovered]
    need = max([need, *(round_up(_EXCEEDED_MARGIN * (limit(past) or 0)) for past in exceeded)])
    largest = max(limit(past) or 0 for past in attempts)
    return max([min(need, largest or need), *unmet])


def _cpu(attempts: Sequence[PastAttempt]) -> int | None:
    """The CPUs to ask for. Never more than before, since the command may be unable to use more."""
    cores = cores_used(attempts, _LEAST_CPU_SECONDS)
    if not cores:
        return None
    asked = max(past.placement.cpu for past in attempts)
    return min(asked, max(1, round(max(cores) * _CPU_MARGIN + 0.25)))


def _round_up_memory(size: float) -> int:
    step = 256 * MIB if size <= 4 * GIB else GIB
    return math.ceil(size / step) * step


def _round_up_time(seconds: float) -> int:
    step = 300 if seconds <= 7200 else 3600
    return math.ceil(seconds / step) * step
