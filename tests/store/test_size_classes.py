import random

from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.model import Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store.queue import AttemptSpec, QueueKind
from hpcwdl.store.size_classes import into_classes
from hpcwdl.store.state_parts import QueueState
from hpcwdl.units import MIB

MOST_MIB = 4000  # that the partition holds


def classify(batches, call="t", queues=None):
    """Each request, in MiB and minutes, with what its queue asks for."""
    queues, found = {} if queues is None else queues, []
    for batch in batches:
        specs = {}
        for size in batch:
            kind = QueueKind(Placement("short", 1, size[0] * MIB, size[1] * 60 or None))
            specs.setdefault(kind, []).append(AttemptSpec(Shard("", call, "", "wdl", "", size), "", ""))
        classes = into_classes(specs, list(queues.values()), lambda each: each.memory <= MOST_MIB * MIB)
        for kind, own in classes.items():
            queues.setdefault(kind, QueueState(len(queues), kind)).calls.add(call)
            granted = kind.placement.memory // MIB, (kind.placement.time or 0) // 60
            found += [(spec.shard.index, granted) for spec in own]
    return found


sizes = st.tuples(st.integers(256, MOST_MIB), st.integers(0, 100))


@given(st.lists(st.lists(sizes, max_size=12), max_size=6))
def test_a_request_grows_by_at_most_a_quarter_and_never_past_the_limit(batches):
    found = classify(batches)
    assert sorted(asked for asked, _ in found) == sorted(size for batch in batches for size in batch)
    for asked, granted in found:
        assert all(want <= got <= 1.25 * want for want, got in zip(asked, granted, strict=True))
        assert granted[0] <= MOST_MIB


def test_a_request_that_stands_alone_is_passed_as_asked():
    requests = [(1234, 7), (1234, 7), (3000, 47)]
    assert all(asked == granted for asked, granted in classify([requests]))


def test_an_earlier_calls_size_does_not_round_a_later_call_up():
    classify([[(1100, 10)]], "first", queues := {})
    assert classify([[(1000, 10)], [(1000, 10)]], "second", queues) == [((1000, 10), (1000, 10))] * 2


def test_computed_requests_make_few_classes_at_once_or_one_by_one():
    requests = [(1000 + 7 * i, 20 + i // 5) for i in range(300)]
    random.Random(1).shuffle(requests)
    assert len({granted for _, granted in classify([requests])}) <= 7
    assert len({granted for _, granted in classify([[each] for each in requests])}) <= 25
