import os
import time

import pytest
from support.recorded_run import RecordedRun

from hpcwdl.api.run import Run
from hpcwdl.store import journal, ledger
from hpcwdl.store.host_clocks import note_clock

HOUR = 3600


@pytest.mark.parametrize("ahead", [-HOUR, 0, HOUR])
def test_a_nodes_wrong_clock_changes_no_duration(tmp_path, monkeypatch, ahead):
    recorded, real = RecordedRun(tmp_path / "run"), time.time
    with monkeypatch.context() as on_the_node:
        on_the_node.setattr(time, "time", lambda: real() + ahead)
        note_clock(recorded.folder, "c1")
    recorded.now += ahead + 100
    recorded.add("wf.a", range(2), seconds=600)
    # The second shard has only started.
    path = recorded.folder.job(0).journal(journal.element_name("1", 1, 0))
    with open(path) as whole:
        begun = whole.readlines()[:2]
    with open(path, "w") as cut:
        cut.writelines(begun)
    monkeypatch.setattr(time, "time", lambda: real() + 500)
    run = Run(recorded.folder)
    assert run.status().seconds_left == pytest.approx(200, abs=30)
    assert run.figures().calls[0].time_queued.most == pytest.approx(100, abs=30)

    end = ledger.Entry(recorded.now, [ledger.Ended("succeeded")], host="c1")
    ledger.commit(recorded.folder, len(os.listdir(recorded.folder.ledger)), end)
    assert run.status().seconds == pytest.approx(700, abs=30)
