"""Lets nearly equal requests share a queue, and so an array. Memory and time grow by at most a quarter."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store.queue import AttemptSpec, QueueKind
from hpcwdl.store.state_parts import QueueState
from hpcwdl.units import MIB

_MOST_GROWTH = 1.25
_MINUTE = 60


class _Class(Struct):
    """Requests that differ only in memory and time, and the least and most of each that they ask for."""

    least: tuple[int, int]
    most: tuple[int, int]
    kinds: list[QueueKind]

    def admit(self, kind: QueueKind) -> bool:
        size = _size(kind)
        least = min(self.least[0], size[0]), min(self.least[1], size[1])
        most = max(self.most[0], size[0]), max(self.most[1], size[1])
        if not _covers(most, least):
            return False
        self.least, self.most = least, most
        self.kinds.append(kind)
        return True


def into_classes(
    specs: Mapping[QueueKind, list[AttemptSpec]],
    queues: Iterable[QueueState],
    fits: Callable[[Placement], bool],
) -> dict[QueueKind, list[AttemptSpec]]:
    """Group new attempts by the queue that they are to wait in: one of `queues`, or a new one."""
    known: dict[QueueKind, list[QueueState]] = {}
    for queue in queues:
        known.setdefault(_family(queue.kind), []).append(queue)
    chosen: dict[QueueKind, QueueKind] = {}
    classes: dict[QueueKind, list[_Class]] = {}
    for kind in sorted(specs, key=_size):
        family = _family(kind)
        if joined := _queue_to_join(kind, _calls(specs[kind]), known.get(family, ())):
            chosen[kind] = joined
        elif not any(each.admit(kind) for each in classes.setdefault(family, [])):
            classes[family].append(_Class(_size(kind), _size(kind), [kind]))
    for family, found in classes.items():
        for each in found:
            calls = {call for kind in each.kinds for call in _calls(specs[kind])}
            earlier = [_size(queue.kind) for queue in known.get(family, ()) if calls & queue.calls]
            chosen |= dict.fromkeys(each.kinds, _kind_of(each, earlier, fits))
    merged: dict[QueueKind, list[AttemptSpec]] = {}
    for kind, own in specs.items():
        merged.setdefault(chosen[kind], []).extend(own)
    # The larger go first, since their elements can take the smaller too.
    return dict(sorted(merged.items(), key=lambda each: _size(each[0]), reverse=True))


def _queue_to_join(kind: QueueKind, calls: set[str], queues: Iterable[QueueState]) -> QueueKind | None:
    """The smallest existing queue that covers the request. Another call's counts only while it has shards."""
    related = (each.kind for each in queues if each.kind == kind or each.waiting or calls & each.calls)
    return min((each for each in related if _covers(_size(each), _size(kind))), key=_size, default=None)


def _kind_of(
    found: _Class, earlier: Sequence[tuple[int, int]], fits: Callable[[Placement], bool]
) -> QueueKind:
    """A class's queue. If the call has had similar sizes before, it is rounded up to cover later ones too."""
    size = list(found.most)
    for axis, unit in enumerate((MIB, _MINUTE)):
        least, most = found.least[axis], found.most[axis]
        if any(other[axis] != most and least / 1.5 < other[axis] < most * 1.5 for other in earlier):
            size[axis] = max(most, int(least * _MOST_GROWTH) // unit * unit)
    roomy, exact = (_sized(found.kinds[0], *each) for each in (size, found.most))
    return roomy if roomy != exact and fits(roomy.placement) else exact


def _covers(larger: tuple[int, int], smaller: tuple[int, int]) -> bool:
    return all(small <= large <= small * _MOST_GROWTH for large, small in zip(larger, smaller, strict=True))


def _size(kind: QueueKind) -> tuple[int, int]:
    return kind.placement.memory, kind.placement.time or 0


def _sized(kind: QueueKind, memory: int, time: int) -> QueueKind:
    return replace(kind, placement=replace(kind.placement, memory=memory, time=time or None))


def _family(kind: QueueKind) -> QueueKind:
    return _sized(kind, 0, 0)


def _calls(specs: Iterable[AttemptSpec]) -> set[str]:
    return {spec.shard.call for spec in specs}
