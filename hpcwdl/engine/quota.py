"""How many more jobs a run may have in the scheduler's queue."""

import math
from collections.abc import Callable

from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context

# With no limit in sight, still leave the controller's job table to others.
_MOST_ELEMENTS = 10_000
_SMALL_QUOTA = 4


def _free_places(context: Context, census: Census) -> list[tuple[int, int]]:
    """Each quota, and how much of it is free."""
    quotas = []
    if context.on_slurm and (limit := context.cluster.max_submit_jobs) is not None:
        # Other jobs that fill the quota by themselves may be another account's. sbatch will tell.
        others = census.of_user - census.of_hpcwdl
        quotas.append((limit, limit - (census.of_hpcwdl if others >= limit else census.of_user)))
    if context.on_slurm and (limit := context.site.limits.max_submitted_jobs) is not None:
        quotas.append((limit, limit - census.of_hpcwdl))
    return quotas


def fits_a_helper(context: Context, census: Census, *, has_elements: bool) -> bool:
    """Helper jobs alone must never fill a quota, or no run could get an element in."""
    return all(free >= (1 if has_elements else 2) for _, free in _free_places(context, census))


def room(context: Context, census: Census, *, as_helper: bool, has_elements: bool) -> int:
    """Leaves a place for this run's next helper job and, if the quota allows, for another run's first."""
    # A run with nothing in the queue takes even the last place, which its element gives back.
    least = 0 if has_elements else 1
    most = min(_MOST_ELEMENTS, max(2, (context.cluster.max_job_count or 2 * _MOST_ELEMENTS) // 2))
    rooms = [max(most - census.of_run, least)]
    for limit, free in _free_places(context, census):
        kept = (2 if limit > _SMALL_QUOTA else 1) if context.uses_helper else 0
        if as_helper:
            kept -= 1  # its own place is about to be free
        rooms.append(min(free, max(free - kept, least)))
    return min(rooms)


def room_in(context: Context, partition: str, count_own: Callable[[], int]) -> float:
    """Under the partition's own QOS, less two places for helper jobs. Only sbatch knows others' use."""
    limits = (each.max_submit_jobs for each in context.cluster.partitions if each.name == partition)
    limit = next(limits, None)
    return math.inf if limit is None else max(limit - 2, 1) - count_own()
