"""The end of a failed run does not wait for a bucket that is out of reach."""

import threading
from types import SimpleNamespace

import pytest

from hpcwdl.tibanna import plan
from hpcwdl.transfer.urls import Outage, TransferError


@pytest.mark.parametrize(("fault", "sent"), [("silent", [0, 3]), ("down", [0, 3]), ("denied", [0, 1, 2, 3])])
def test_a_dead_bucket_is_tried_once_and_local_logs_are_still_written(monkeypatch, fault, sent):
    stems, tried, ended = ["s3://b/0", "s3://b/1", "s3://b/2", "/logs/3"], [], threading.Event()

    def send(number, *_):
        tried.append(number)
        if number < 3:
            ended.wait(120 * (fault == "silent"))
            raise TransferError("denied") if fault == "denied" else Outage("down", "down", answered=False)

    monkeypatch.setattr(plan, "_LOG_UPLOAD_SECONDS", 0.5 if fault == "silent" else 120)
    jobs = [SimpleNamespace(instance=None, job_log=SimpleNamespace(stem=stem)) for stem in stems]
    own = SimpleNamespace(_jobs=jobs, _state=SimpleNamespace(delivered={}), _send_log=send)
    plan.JobsPlan.stopped(own, lambda: {"tasks": {}, "reason": "cancelled"})
    ended.set()
    assert sorted(tried) == sent
