"""Chooses the next array. More is submitted while a queue has more waiting shards than coming elements.

These functions change nothing; engine.jobs does the submitting.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from hpcwdl import timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.poller import Answer
from hpcwdl.store import ledger
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase, QueueState, TrackedJob
from hpcwdl.store.transaction import Decision

_MOST_ELEMENTS = 10_000  # even with no quota, leave room in the controller's job table for others
_SMALL_QUOTA = 4
_ROOMY_QUOTA = 16
_WASTED_ELEMENTS = 8
_ELEMENTS_AFTER_A_FAILED_ARRAY = 4


class JobLimits(Struct, frozen=True):
    """What bounds the number of a run's jobs."""

    array_size: int
    max_parallel: int | None = None
    job_table: int | None = None  # the controller's, for all users
    of_user: int | None = None  # Slurm's quota of submitted jobs
    of_hpcwdl: int | None = None  # the site file's, for all the user's runs
    of_partitions: dict[str, int] = {}
    helper_enabled: bool = False

    @classmethod
    def of(cls, context: Context) -> "JobLimits":
        cluster, site = context.cluster, context.site
        if not context.on_slurm:
            return cls(cluster.max_array_size, context.info.max_parallel)
        own = {
            each.name: each.max_submit_jobs for each in cluster.partitions if each.max_submit_jobs is not None
        }
        quotas = cluster.max_job_count, cluster.max_submit_jobs, site.limits.max_submitted_jobs
        return cls(cluster.max_array_size, context.info.max_parallel, *quotas, own, site.helper.enabled)

    @property
    def quotas(self) -> list[int]:
        return [quota for quota in (self.of_user, self.of_hpcwdl) if quota is not None]

    @property
    def uses_helper(self) -> bool:
        """A quota of one job leaves no room for one."""
        return self.helper_enabled and min(self.quotas, default=2) > 1


def arrays_by_queue(state: RunState) -> dict[int, list[TrackedJob]]:
    found: dict[int, list[TrackedJob]] = defaultdict(list)
    for job in state.arrays():
        found[state.queue_of(job).number].append(job)
    return dict(found)


def queues_short_of_elements(state: RunState, answer: Answer) -> Iterator[tuple[QueueState, int]]:
    """Each queue with more waiting shards than its pending and idle elements will take, and how many more."""
    by_queue = arrays_by_queue(state)
    for queue in state.queues.values():
        jobs = by_queue.get(queue.number, [])
        # An array that has ended may have results that show late, and a person may be cancelling one.
        unclear = any(job.phase in (Phase.ENDED, Phase.PARTLY_CANCELLED) for job in jobs)
        if queue.waiting and not (queue.halted or unclear):
            in_sight = sum(job.intent.slots * (answer.coming(job) + _about_to_claim(job)) for job in jobs)
            if len(queue.waiting) > in_sight:
                yield queue, len(queue.waiting) - in_sight


def _about_to_claim(job: TrackedJob) -> int:
    return sum(element.idle or not element.shards for element in job.alive().values())


def spare_nodes(state: RunState, answer: Answer, wanting: QueueState) -> float:
    """How much of the whole nodes that are pending for other queues will be free for this one, in nodes."""
    spare, time = 0.0, wanting.placement.time or math.inf
    for number, jobs in arrays_by_queue(state).items():
        other, slots = state.queues[number], jobs[-1].intent.slots
        if (
            other is not wanting
            and other.kind.may_take_from(wanting.kind)
            and (other.placement.time or math.inf) >= time
        ):
            in_sight = sum(job.intent.slots * answer.coming(job) for job in jobs)
            spare += max(0, in_sight - len(other.waiting)) / slots * (slots > 1)
    return spare


def may_be_claimed_elsewhere(state: RunState, queue: QueueState) -> bool:
    """Whether an element of another queue may have claimed one of its shards."""
    return any(state.queue_of(job).kind.may_take_from(queue.kind) for job in state.arrays())


def surplus(state: RunState, answer: Answer) -> Iterator[Decision]:
    """Trim the arrays whose pending elements no shard needs, counting elements that Slurm has requeued."""
    for job in state.arrays():
        if job.phase is Phase.QUEUED and not (state.queue_of(job).waiting or state.stopped):
            requeued = job.notices and any(row.phase == "pending" for row in answer.rows.get(job.number, ()))
            if answer.coming(job) or requeued:
                yield Decision(ledger.Trimmed(job.number), f"no shard is left for the rest of job {job.id}")
        elif (
            job.phase is Phase.QUEUED
            and state.nodes.suspects
            and answer.coming(job)
            and _is_wasted_on_bad_nodes(job)
        ):
            yield Decision(ledger.Trimmed(job.number), f"the rest of job {job.id} would land on bad nodes")


def _is_wasted_on_bad_nodes(job: TrackedJob) -> bool:
    """Slurm would start element after element on a bad node, since each leaves it at once."""
    return sum(bool(each.left and not each.shards) for each in job.elements.values()) >= _WASTED_ELEMENTS


def gathered_at(queue: QueueState, short_since: float) -> float:
    """When to submit for the queue. Shards that become ready one by one wait, so that they share an array."""
    recent = [moment for moment in queue.submissions if moment > short_since - timing.GATHERING_RECENT]
    pause = min(timing.GATHERING_FIRST * 2.0 ** len(recent), timing.GATHERING_LONGEST)
    return max([short_since + timing.GATHERING_FIRST, *(moment + pause for moment in recent[-1:])])


class ArraySize(NamedTuple):
    """An array's elements, how many of them may run at once, and how many shards each may run at once."""

    elements: int
    throttle: int | None
    slots: int


def array_size(
    state: RunState, answer: Answer, limits: JobLimits, queue: QueueState, wanted: int, slots: int
) -> ArraySize:
    """The array for `wanted` shards, of which an element holds `slots`. Quotas are applied later."""
    throttle, most = None, limits.array_size
    if queue.failed_arrays:
        most = min(most, _ELEMENTS_AFTER_A_FAILED_ARRAY - _live_elements(state, answer, [queue]))
    if limit := limits.max_parallel:
        free = limit - sum(
            job.intent.slots * min(job.intent.max_parallel or limit, len(job.alive()) + answer.unstarted(job))
            for job in state.arrays()
        )
        throttle = math.ceil(free / slots)
        slots = free // throttle if throttle > 0 else slots
        # The throttle is fixed, so a large array would keep it after the other arrays have ended.
        most = most if free == limit else min(most, throttle)
    return ArraySize(min(math.ceil(wanted / slots), most), throttle, slots)


def elements_allowed(
    state: RunState, answer: Answer, limits: JobLimits, partition: str, *, as_helper: bool
) -> int:
    """How many more elements the quotas allow.

    One place stays free for this run's next helper job and, in a larger quota, one for another run's first.
    """
    # A run with no element may take even the last place, which is free again when that element ends.
    least = 0 if answer.has_elements(state) else 1
    most = min(_MOST_ELEMENTS, max(2, (limits.job_table or 2 * _MOST_ELEMENTS) // 2))
    rooms = [max(most - answer.in_queue(state).of_run, least)]
    for quota, free in _free_places(state, answer, limits):
        # A helper job soon frees its own.
        kept = (2 if quota > _SMALL_QUOTA else 1) * limits.uses_helper - as_helper
        rooms.append(min(free, max(free - kept, least)))
    if (own := limits.of_partitions.get(partition)) is not None:
        # Places are left for helper jobs. What other runs use of this quota shows only when sbatch refuses.
        queues = [queue for queue in state.queues.values() if queue.placement.partition == partition]
        rooms.append(max(own - 2 - (own >= _ROOMY_QUOTA), 1) - _live_elements(state, answer, queues))
    return min(rooms)


def fits_a_helper(state: RunState, answer: Answer, limits: JobLimits) -> bool:
    """Whether the quotas have room for one. Helper jobs alone must not fill one, or no element starts."""
    needed = 1 if answer.has_elements(state) else 2
    return all(free >= needed for _, free in _free_places(state, answer, limits))


def fits_a_reserve(state: RunState, answer: Answer, limits: JobLimits) -> bool:
    """Whether the quotas are empty enough for a second helper job, whose place shards might soon need."""
    roomy = all(quota >= _ROOMY_QUOTA for quota in limits.of_partitions.values())
    return roomy and all(free >= max(2, quota / 2) for quota, free in _free_places(state, answer, limits))


def _free_places(state: RunState, answer: Answer, limits: JobLimits) -> Iterator[tuple[int, int]]:
    """Each quota, and how much of it is free."""
    used = answer.in_queue(state)
    if (quota := limits.of_user) is not None:
        # Other jobs that fill the quota by themselves may be another account's. sbatch will tell.
        yield quota, quota - (used.of_hpcwdl if used.of_user - used.of_hpcwdl >= quota else used.of_user)
    if (quota := limits.of_hpcwdl) is not None:
        yield quota, quota - used.of_hpcwdl


def first_positions(state: RunState, answer: Answer, queue: QueueState) -> tuple[int, int]:
    """For a new array: the queue's first waiting position, and the one that its element 0 tries first."""
    start = next(iter(queue.waiting))
    covered = queue.assigned_end in queue.waiting and _live_elements(state, answer, [queue])
    return start, queue.assigned_end if covered else start


def _live_elements(state: RunState, answer: Answer, queues: list[QueueState]) -> int:
    numbers = {queue.number for queue in queues}
    return sum(answer.live(job) for job in state.arrays() if job.intent.queue in numbers)
