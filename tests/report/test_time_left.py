import time

import pytest
from msgspec.structs import replace
from support.recorded_run import PLACEMENT, RecordedRun

from hpcwdl.report.status import summarise
from hpcwdl.report.status_text import headline
from hpcwdl.store.info import read_info
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import CallCounts, OpenAttempt, QueueState


@pytest.fixture
def status(tmp_path, monkeypatch):
    """Of a call of which ten shards took 100 s each, while others have run so many seconds or wait."""
    folder = RecordedRun(tmp_path / "run").folder
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)

    def status(running, waiting=0, later=None, chained=False):
        started = {i: OpenAttempt("", "a", "", 0, started=now - seconds) for i, seconds in enumerate(running)}
        queues = {0: QueueState(0, PLACEMENT, False, started=started)}
        state = RunState(queues=queues, calls={"a": CallCounts(succeeded=10, seconds=1000)})
        totals = {"a": 10 + len(running) + waiting, **(later or {})}
        return summarise(folder, replace(read_info(folder), totals=totals, chained=chained), state)

    return status


@pytest.mark.parametrize(
    ("running", "waiting", "seconds"),
    [
        ([50] * 10, 100, 1050),
        ([90] * 9 + [0], 0, 100),  # the last to start decides
        ([99] * 10, 1, 100),  # one that waits needs all its time
        ([700] * 10, 0, 600),  # overdue is not nearly done
        ([700] * 10, 10, 1300),  # and those that wait may be as slow
        ([], 10, None),
    ],
)
def test_the_estimate(status, running, waiting, seconds):
    assert status(running, waiting).seconds_left == pytest.approx(seconds)


def test_work_that_the_estimate_leaves_out_is_owned_up_to(status):
    assert headline(status([40])).endswith(", about 1m left")
    for partial in (status([40], chained=True), status([40], later={"b": 500})):
        assert headline(partial).endswith(", about 1m left for the calls under way")
    assert [(call.name, call.waiting) for call in partial.calls] == [("a", 0), ("b", 500)]
    assert "left" not in headline(status([99], chained=True))
