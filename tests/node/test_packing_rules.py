"""What an element may take, and how it divides its allocation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, NodeSettings
from hpcwdl.node.claims import ElementTimes, Health, is_in_time, may_take
from hpcwdl.node.shares import Resources, assign, with_spare
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store.instructions import Manifest, WaitingQueue
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import QueueKind, Tries
from hpcwdl.units import GIB, MIB

DAY = 86400
LARGE = Placement("short", 8, 8 * GIB, DAY)
EARLY = ElementTimes(age=5, first_ended=5, job_limit=DAY, left=DAY - 5)


def host(placement=LARGE, **fields):
    kind = QueueKind(placement, movable=True)
    return Manifest("t", "slurm", 0, 0, 0, 1, placement, NodeSettings(), kind, **fields)


def guest(cpu=1, gib=1, time=300, *, partition="short", is_quick=False, **kind):
    placement = Placement(partition, cpu, gib * GIB, time)
    return WaitingQueue(1, QueueKind(placement, **kind), 0, 1, time or DAY, is_quick)


@pytest.mark.parametrize(
    ("other", "taken"),
    [
        (guest(time=600, timed=True), True),
        (guest(time=660, timed=True), False),
        (guest(time=660, timed=True, is_quick=True), False),
        (guest(time=None), False),
        (guest(time=None, is_quick=True), True),
        (guest(6, 6, time=3600, timed=True), True),
        (guest(5, 8, time=3600, timed=True), False),
        (guest(8, 5, time=3600, timed=True), False),
        (guest(partition="long"), False),
        (guest(partition="long", movable=True), True),
        (guest(alone=True), False),
        (guest(avoid=("c1",)), False),
    ],
)
def test_a_shard_that_may_be_long_never_sits_in_a_mostly_idle_allocation(other, taken):
    assert may_take(host(), other, "c1", EARLY) == taken


def test_a_whole_node_takes_a_long_small_shard():
    assert may_take(host(whole_node=True), guest(time=3600, timed=True), "c1", EARLY)


def test_a_gpu_is_not_kept_for_another_partitions_shard():
    with_gpu = host(Placement("gpu", 8, 8 * GIB, DAY, gpus=1))
    assert not may_take(with_gpu, guest(movable=True), "c1", EARLY)


@pytest.mark.parametrize(
    ("limit", "is_quick", "age", "left", "in_time"),
    [
        (300, False, 55, 245, False),
        (300, False, 55, 845, True),
        (300, True, 55, 245, True),
        (300, True, 70, 230, False),
        (3600, True, 300, 3300, False),
        (3600, True, 100, 3500, True),
        (3600, False, 100, 3500, False),
        (3600, False, 700, DAY, False),  # the window has closed
        (300, False, 4000, DAY, True),  # for a short step it opens again after the first shard
    ],
)
def test_a_shard_starts_only_with_nearly_all_of_its_time(limit, is_quick, age, left, in_time):
    kind = QueueKind(Placement("short", 1, GIB, limit), timed=True)
    assert is_in_time(kind, limit, is_quick, ElementTimes(age, age, DAY, left), 600) == in_time


rooms = st.builds(Resources, st.integers(1, 8), st.integers(1, 9000).map(MIB.__mul__), st.integers(0, 2))


@given(st.lists(rooms, min_size=1, max_size=8), rooms)
def test_shares_use_up_a_node_and_never_overlap(wanted, spare):
    whole = Resources(*map(sum, zip(spare, *wanted, strict=True)))
    shares = assign(with_spare(wanted, whole), whole, [])
    assert all(share.size.holds(each) for share, each in zip(shares, wanted, strict=True))
    assert sorted(cpu for share in shares for cpu in share.cpus) == list(range(whole.cpu))
    assert sum(share.memory for share in shares) == whole.memory
    gpus = [gpu for share in shares for gpu in share.gpus]
    assert len(set(gpus)) == len(gpus) == whole.gpus * any(each.gpus for each in wanted)
    assert assign([shares[0].size], whole, shares[1:]) == shares[:1]


def result(kind=None, duration=0.1):
    return Finished(0, 0, kind and Failure(kind, "x"), duration=duration)


FAILED = result(ErrorType.COMMAND_FAILED)


@pytest.mark.parametrize(
    ("results", "in_doubt"),
    [
        ([result(ErrorType.CONTAINER, -1)], True),
        ([FAILED] * 2, False),
        ([FAILED] * 3, True),
        ([result(ErrorType.COMMAND_FAILED, 60)] * 3, False),
        ([result(), *[FAILED] * 9], False),
        ([result(), *[FAILED] * 10], True),
    ],
)
def test_an_element_stops_after_a_fault_or_a_few_quick_failures(results, in_doubt):
    health = Health()
    for each in results:
        health.note(each, Tries())
    assert health.is_in_doubt == in_doubt
