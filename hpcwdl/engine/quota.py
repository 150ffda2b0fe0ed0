"""How many more elements a run may have in the scheduler's queue."""

from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context

# With no limit in sight, still leave the controller's job table to others.
_MOST_ELEMENTS = 10_000
_SMALL_QUOTA = 4


def _usage(context: Context, census: Census) -> list[tuple[int, int]]:
    limits = (context.cluster.max_submit_jobs, context.site.limits.max_submitted_jobs)
    pairs = zip(limits, (census.of_user, census.of_hpcwdl), strict=True)
    return [(limit, used) for limit, used in pairs if limit is not None and context.on_slurm]


def fits_a_helper(context: Context, census: Census) -> bool:
    return all(used < limit for limit, used in _usage(context, census))


def room(context: Context, census: Census, *, as_helper: bool, has_elements: bool) -> int:
    """Leaves a place for this run's next helper job and, if the quota allows, for another run's first."""
    most = min(_MOST_ELEMENTS, max(2, (context.cluster.max_job_count or 2 * _MOST_ELEMENTS) // 2))
    free = [max(most - census.of_run, not has_elements)]
    for limit, used in _usage(context, census):
        spare = 1 + (limit > _SMALL_QUOTA) - as_helper if context.uses_helper else 0
        # A run with nothing in the queue takes even the last place, which its element gives back.
        free.append(max(limit - used - spare, not has_elements and used < limit))
    return min(free)
