"""Which shard an element takes next, from its own queue or another, and when it stops taking any."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hpcwdl import timing
from hpcwdl.node.shares import Resources
from hpcwdl.scheduler.protocol import JobRef
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.instructions import Manifest, WaitingQueue, WaitingWork
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec, Claimer, QueueKind, Tries

_NO_LIMIT = 365 * 86400  # what Slurm gives a job that has none
FAILURES_IN_A_ROW = 3
_AFTER_A_SUCCESS = 10  # failures in a row; after a success, bad rows are likelier than a bad node


class Claim(NamedTuple):
    """An attempt that this element is to run."""

    position: int
    spec: AttemptSpec
    size: Resources
    limit: int | None  # its seconds; None is all that the job has
    queue: int | None = None  # None is the element's own


class ElementTimes(NamedTuple):
    """How long an element has run and how long it has left, in seconds."""

    age: float
    first_ended: float  # its age when its first shard ended, or else its age
    job_limit: int | None
    left: float  # of that limit
    holds_a_node: bool = False  # a whole one, on which shards are running


def is_short(kind: QueueKind, is_quick: bool) -> bool:
    """Whether a shard will end within ten minutes. The task's own time counts above its siblings' times."""
    return (kind.placement.time or math.inf) <= timing.SHORT_SHARD or (is_quick and not kind.timed)


def is_in_time(
    kind: QueueKind, limit: int | None, is_quick: bool, now: ElementTimes, pack_window: float
) -> bool:
    """Whether the element may still start the shard. With too little time, it might have to run twice."""
    short, limit = is_short(kind, is_quick), limit or _NO_LIMIT
    shortfall = limit * (timing.QUICK_TIME_SHORTFALL if short and is_quick else timing.TIME_SHORTFALL)
    if kind.timed and not is_quick:
        shortfall = min(shortfall, timing.LIMIT_GRACE)
    # A whole node is held for as long as any shard runs there, so its free CPUs cost nothing.
    is_open = now.age < pack_window + now.first_ended * short or now.holds_a_node
    return is_open and pack_window > 0 and now.left >= limit - shortfall


def may_take(manifest: Manifest, other: WaitingQueue, node: str, now: ElementTimes) -> bool:
    """Whether the element may take a shard of another queue, given that the shard's resources are free."""
    kind, is_quick = other.kind, other.is_quick
    fills_it = manifest.whole_node or Resources.of(manifest.placement).is_mostly_filled_by(
        Resources.of(kind.placement)
    )
    return (
        manifest.kind is not None
        and manifest.kind.may_take_from(kind)
        and node not in kind.avoid
        and (fills_it or is_short(kind, is_quick))
        and is_in_time(kind, other.limit, is_quick, now, manifest.settings.pack_window)
    )


class Claims:
    """Claims shards for one element. After an OSError, a call may be repeated."""

    def __init__(
        self, run: RunFolder, manifest: Manifest, node: str, is_queued: Callable[[JobRef], bool]
    ) -> None:
        self._is_queued = is_queued
        self._asked: dict[JobRef, tuple[float, bool]] = {}  # when, and the answer
        self._run, self._manifest, self._node = run, manifest, node
        self._kind = manifest.kind or QueueKind(manifest.placement)
        self._size = Resources.of(self._kind.placement)
        self._own = Claimer(run, manifest.queue, manifest.start)
        self._own.expect(manifest.base)
        self._others: dict[int, Claimer] = {}
        self._longest: dict[str, float] = {}  # of each call's shards that ran here
        self.is_exhausted = False  # the last try found nothing in its own queue

    def first(self, index: int) -> Claim | None:
        """As in a plain array, the shard with the element's own index if that is free."""
        return self._of_own(self._own.claim(self._manifest.base + index) or self._own.claim_next())

    def next(
        self, free: Resources, now: ElementTimes, read_work: Callable[[], WaitingWork], is_first: bool
    ) -> Claim | None:
        """A shard that fits what is free. With `is_first`, the element has all its time, so that is not
        checked.
        """
        may_take_own = free.holds(self._size) and (is_first or self._is_own_in_time(now))
        own = self._of_own(self._own.claim_next()) if may_take_own else None
        return own or next(self._of_others(free, now, read_work()), None)

    def note_duration(self, claim: Claim, seconds: float) -> None:
        call = claim.spec.shard.call
        self._longest[call] = max(seconds, self._longest.get(call, 0))

    def has_own_left(self) -> bool:
        return self._own.upcoming() is not None

    def _of_own(self, claimed: tuple[int, AttemptSpec] | None) -> Claim | None:
        self.is_exhausted = claimed is None
        return claimed and Claim(*claimed, self._size, self._kind.placement.time)

    def _is_own_in_time(self, now: ElementTimes) -> bool:
        limit, window = self._kind.placement.time or now.job_limit, self._manifest.settings.pack_window
        if is_in_time(self._kind, limit, False, now, window):
            return True
        if not is_in_time(self._kind, limit, True, now, window):
            return False
        spec = self._own.upcoming()
        self.is_exhausted = spec is None
        longest = self._longest.get(spec.shard.call, math.inf) if spec else math.inf
        return longest <= min(timing.QUICK_SHARD, now.left / 10)

    def _of_others(self, free: Resources, now: ElementTimes, work: WaitingWork) -> Iterator[Claim]:
        manifest = self._manifest
        # After a resubmission, nobody may be reading this element's journal any more.
        others = [
            each for each in work.queues if each.number != manifest.queue and work.epoch == manifest.epoch
        ]
        for other in sorted(others, key=lambda each: Resources.of(each.kind.placement), reverse=True):
            size = Resources.of(other.kind.placement)
            if free.holds(size) and may_take(manifest, other, self._node, now) and self._is_wanted(other):
                if other.number not in self._others:
                    self._others[other.number] = Claimer(self._run, other.number, other.start)
                if claimed := self._others[other.number].claim_next(other.end):
                    yield Claim(*claimed, size, other.limit, other.number)

    def _is_wanted(self, other: WaitingQueue) -> bool:
        """Whether the other queue's array is still in Slurm. A person may have cancelled it, unseen by any
        engine.
        """
        if other.array is None:
            return True
        asked, is_queued = self._asked.get(other.array, (-math.inf, True))
        if is_queued and time.monotonic() > asked + timing.QUEUED_TRUSTED:
            self._asked[other.array] = time.monotonic(), (is_queued := self._is_queued(other.array))
        return is_queued


class ElementClock:
    """Keeps an element's `ElementTimes`."""

    def __init__(self, job_limit: int | None) -> None:
        self._began = self._job_began = time.monotonic()
        self._job_limit = job_limit
        self._first_ended = math.inf

    def set_job(self, age: int, limit: int | None) -> None:
        self._job_began = min(self._job_began, time.monotonic() - age)
        self._job_limit = limit or self._job_limit

    def note_end(self) -> None:
        self._first_ended = min(self._first_ended, time.monotonic() - self._began)

    def now(self, holds_a_node: bool = False) -> ElementTimes:
        now, limit = time.monotonic(), self._job_limit
        age, left = now - self._began, self._job_began + limit - now if limit else math.inf
        return ElementTimes(age, min(age, self._first_ended), limit, left, holds_a_node)


class Health:
    """Tells an element to stop claiming when its node may be what makes shards fail.

    Failing is quicker than working, so a bad node would otherwise take nearly all of a run's shards.
    """

    def __init__(self) -> None:
        self._had_fault = False
        self._in_a_row, self._most = 0, FAILURES_IN_A_ROW

    def note(self, result: Finished, tries: Tries) -> None:
        self._had_fault |= result.is_node_fault
        if result.is_quick_failure:
            self._in_a_row += not tries.own  # one shard's retries say nothing new
        else:
            self._in_a_row = 0
            self._most = self._most if result.failure else _AFTER_A_SUCCESS

    @property
    def is_in_doubt(self) -> bool:
        return self._had_fault or self._in_a_row >= self._most
