"""Resources to ask for next time, from what a task's shards used."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.report.usage import cores_used
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store.history import PastAttempt
from hpcwdl.units import GIB, MIB

_MEMORY_MARGIN = 1.25
_OWN_MEMORY = 128 * MIB  # hpcwdl's process and a container runtime share the allocation
_TIME_MARGIN = 1.5
_LEAST_SECONDS = 600
_CPU_MARGIN = 1.15
_TELLING_SECONDS = 10  # a shorter command's CPU use is mostly its start-up


class Suggestion(Struct, omit_defaults=True):
    """None where the run does not tell."""

    measured: int  # how many shards it rests on
    cpu: int | None = None
    memory: int | None = None  # bytes
    time: int | None = None  # seconds


def suggest(attempts: Sequence[PastAttempt]) -> Suggestion | None:
    """For one task: enough for its most demanding shard, and more than what proved too little."""
    good = [(past.visit, past.visit.finished) for past in attempts if past.visit and past.succeeded]
    peak = max((finished.peak_memory for _, finished in good if finished), default=0)
    longest = max((finished.time - visit.started for visit, finished in good if finished), default=None)
    memory = max(
        peak and peak * _MEMORY_MARGIN + _OWN_MEMORY,
        _beyond_shortfall(attempts, ErrorType.OUT_OF_MEMORY, lambda placement: placement.memory),
    )
    time = max(
        0 if longest is None else max(longest * _TIME_MARGIN, _LEAST_SECONDS),
        _beyond_shortfall(attempts, ErrorType.TIMEOUT, lambda placement: placement.time or 0),
    )
    if not (memory or time):
        return None
    return Suggestion(
        measured=len(good),
        cpu=_cpu(attempts),
        memory=_round_up(memory, 256 * MIB if memory <= 4 * GIB else GIB),
        time=_round_up(time, 300 if time <= 7200 else 3600),
    )


def _beyond_shortfall(
    attempts: Sequence[PastAttempt], cause: ErrorType, limit: Callable[[Placement], int]
) -> float:
    """Double a limit that a shard died of; if a retry then measured its need, just clear the limit."""
    starved = [past for past in attempts if (failure := past.failure) and failure.error_type is cause]
    if not starved:
        return 0
    made_good = {past.ticket.shard.key for past in attempts if past.succeeded}
    return max(limit(p.placement) * (1.25 if p.ticket.shard.key in made_good else 2) for p in starved)


def _cpu(attempts: Sequence[PastAttempt]) -> int | None:
    """Never more than was asked for: a command that used all it had may be unable to use more."""
    cores = cores_used(attempts, _TELLING_SECONDS)
    if not cores:
        return None
    asked = max(past.placement.cpu for past in attempts)
    return min(asked, max(1, round(max(cores) * _CPU_MARGIN + 0.25)))


def _round_up(value: float, step: int) -> int | None:
    return math.ceil(value / step) * step or None


def exact_size(size: int) -> str:
    """Whole MiB, as --memory and site files take them."""
    return f"{size // MIB}M" if size % GIB else f"{size // GIB}G"
