"""Labels as commands show and take them, and the trace."""

import csv

import pytest
from support.recorded_run import EXIT_1, RecordedRun

from hpcwdl.errors import BadInput
from hpcwdl.model import Shard
from hpcwdl.report.failures import show_shards
from hpcwdl.report.keys import choose_failed, select, split_key
from hpcwdl.report.status_text import status_lines
from hpcwdl.report.trace import as_tsv
from hpcwdl.store.ledger import Failed
from hpcwdl.store.queue import Tries
from hpcwdl.units import GIB


def shard(key, label=""):
    call, index = split_key(key)
    return Shard(key, call, "t", "wdl", "0", index, label=label)


@pytest.fixture
def run(tmp_path):
    recorded = RecordedRun(tmp_path / "run").add("wf.align", range(3), labels=True)
    recorded.add("wf.call", [0], labels=True, seconds=900, cores=2)
    recorded.add("wf.call", [1], labels=True, failure=EXIT_1, final=False)
    return recorded.add("wf.call", [1], labels=True, failure=EXIT_1, attempt=1).end("failed")


@pytest.mark.parametrize(
    ("typed", "keys"),
    [
        ("S02", ["wf.align[1]", "wf.call[1]"]),
        ("label=S03", ["wf.align[2]"]),
        ("align[S02]", ["wf.align[1]"]),
        ("2", ["wf.align[2]"]),
        ("call", ["wf.call[0]", "wf.call[1]"]),
    ],
)
def test_a_key_may_be_a_label(run, typed, keys):
    wanted = select(typed, run.folder, run.look().state)
    assert list(dict.fromkeys(row.key for row in run.trace() if wanted.matches(row.key))) == keys


@pytest.mark.parametrize(("typed", "message"), [("S0", "did you mean 'S0"), ("align[S9]", "no label 'S9'")])
def test_an_unknown_label_is_refused(run, typed, message):
    with pytest.raises(BadInput, match=message):
        select(typed, run.folder, run.look().state)


FAILED = [shard("w[1].a", "20417"), shard("w[2].a", "a,b"), shard("w[7].a", "1"), shard("w[8].b", "007")]


@pytest.mark.parametrize(
    ("typed", "indexes"),
    [
        ("1-2,99", [1, 2]),
        ("1", [1]),
        ("label=1", [7]),
        ("20417, w[8].b", [1, 8]),
        ("007", [8]),
        ("a,b", [2]),
        (["a,b", "7"], [2, 7]),
    ],
)
def test_only_takes_indexes_before_labels(typed, indexes):
    assert [each.index[0] for each in choose_failed(typed, FAILED)] == indexes


@pytest.mark.parametrize("typed", ["99", "1,S7", "", "3-"])
def test_only_refuses_what_has_not_failed(typed):
    with pytest.raises(BadInput, match=r"failed indexes are: 1-2,7-8 \(20417"):
        choose_failed(typed, FAILED)


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        (["w[3].a", "w[4].a", "w[9].a"], "w[3-4,9].a"),
        (["w[0].a[1]", "w[0].a[2]", "w[2].a[0]"], "w[0].a[1-2], w[2].a[0]"),
        (["w.s[0].a", "w.s[1].a"], "w.s[0-1].a"),
    ],
)
def test_a_group_is_spelt_as_its_keys_are(keys, shown):
    assert show_shards([Failed(shard(key), EXIT_1, Tries()) for key in keys]) == shown


def test_status_and_the_error_json_name_the_sample(run):
    assert "  wf.call: 1/2 done, 1 failed (S02), 1 retried" in status_lines(run.status())
    assert run.status().to_dict()["calls"][1]["failedLabels"] == ["S02"]
    assert run.errors()["tasks"]["wf.call[1]"]["label"] == "S02"


def test_the_trace_has_each_attempt_and_adds_up_to_the_reports_hours(run):
    rows = list(csv.DictReader(as_tsv(run.trace()), delimiter="\t"))
    assert [
        (row["key"], row["label"], row["attempt"], row["outcome"], row["exit_code"]) for row in rows[3:]
    ] == [
        ("wf.call[0]", "S01", "0", "succeeded", "0"),
        ("wf.call[1]", "S02", "0", "failed", "1"),
        ("wf.call[1]", "S02", "1", "failed", "1"),
    ]
    used = [
        rows[3][name]
        for name in ("node", "cpu_granted", "cpu_seconds", "peak_memory", "seconds", "core_hours")
    ]
    assert used == ["c1", "4", "1800", str(GIB), "900", "1"]
    held = sum(call.core_hours_held for call in run.figures().calls)
    assert sum(float(row["core_hours"]) for row in rows) == pytest.approx(held, abs=1e-4)
