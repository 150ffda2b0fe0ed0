import csv
import json
from types import SimpleNamespace

import pytest
from support.recorded_run import EXIT_1, PLACEMENT, RecordedRun

from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure
from hpcwdl.report.formats import report_text
from hpcwdl.report.suggestions import Suggestion
from hpcwdl.report.usage import Spread, time_limit
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.loading import load_site
from hpcwdl.units import GIB, MIB

OUT_OF_MEMORY = Failure(ErrorType.OUT_OF_MEMORY, "")
TIMEOUT = Failure(ErrorType.TIMEOUT, "")


def text_of(run, form):
    return report_text(run.folder, run.look().state, form)


@pytest.fixture
def recorded(tmp_path):
    """Its shards ask for 4 CPUs, 8 GiB and an hour."""
    return RecordedRun(tmp_path / "run")


def test_use_is_of_successes_and_hours_are_of_all(recorded):
    recorded.add("wf.a", range(3), seconds=600, peak=GIB, cores=1)
    recorded.add("wf.a", [3], seconds=600, peak=7 * GIB, cores=4, failure=EXIT_1, final=False)
    run = recorded.add("wf.a", [3], seconds=1200, peak=2 * GIB, cores=2, attempt=1).end("succeeded")
    (call,) = run.figures().calls
    assert (call.shards, call.succeeded, call.retries, call.attempts) == (4, 4, 1, 5)
    assert call.causes == {"CommandFailed": 1}
    assert call.memory_used == Spread(GIB, GIB, 2 * GIB, 2 * GIB)
    assert (call.time_used.most, call.cpu_used.most, call.memory_requested.most) == (1200, 2, 8 * GIB)
    assert (call.core_hours_held, call.core_hours_used) == pytest.approx((4, 11 / 6))

    (row,) = csv.DictReader(text_of(run, "tsv").splitlines(), delimiter="\t")
    document = json.loads(text_of(run, "json"))
    assert int(row["memory_used_most_bytes"]) == document["calls"][0]["memoryUsed"]["most"] == 2 * GIB
    assert int(row["time_suggested_seconds"]) == document["suggested"]["a"]["time"] == 1800
    assert row["failed"] == "0"


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        ({"seconds": 1000, "peak": GIB, "cores": 1}, Suggestion(1, 1, 1536 * MIB, 1500)),
        ({"seconds": 2, "peak": MIB}, Suggestion(1, None, 256 * MIB, 600)),
        ({"seconds": 3500, "peak": 7 * GIB, "cores": 4}, Suggestion(1, 4, 8 * GIB, 3600)),
        ({"peak": 12 * GIB, "cores": 9}, Suggestion(1, 4, 15 * GIB, 600)),
        ({"failure": OUT_OF_MEMORY}, Suggestion(0, memory=16 * GIB)),
        ({"failure": TIMEOUT}, Suggestion(0, time=7200)),
        ({"failure": EXIT_1}, None),
    ],
)
def test_suggestions(recorded, used, expected):
    assert recorded.add("wf.a", [0], **used).end("failed").figures().suggested.get("a") == expected


def test_a_limit_that_was_too_low_is_cleared_even_if_the_peak_was_missed(recorded):
    recorded.add("wf.a", [0], failure=OUT_OF_MEMORY, final=False)
    recorded.add("wf.a", [0], attempt=1, peak=GIB, placement=Placement("short", 4, 2 * PLACEMENT.memory))
    assert recorded.end("succeeded").figures().suggested["a"].memory == 10 * GIB


def test_odd_names_stay_text_in_the_table_and_the_site_file(recorded, tmp_path, monkeypatch):
    name = '=HYPERLINK("x")\té 🧬\\'
    run = recorded.add(name, [0]).end("succeeded")
    (row,) = csv.DictReader(text_of(run, "tsv").splitlines(), delimiter="\t")
    assert row["call"] == row["task"] == "'" + name.replace("\t", " ")
    (tmp_path / "sizes.toml").write_text(text_of(run, "toml"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert load_site(tmp_path / "sizes.toml").tasks[name].memory == 1536 * MIB


def test_the_next_submit_takes_the_suggestion(hpcwdl, slurm, tmp_path):
    (tmp_path / "t.wdl").write_text(
        'version 1.1\ntask t { command { sleep 0.5 } runtime { memory: "8 GiB" }'
        " output { Int m = wdl.runtime.memory } }"
    )
    assert json.loads(hpcwdl("submit", "t.wdl", "--dir", "run", "--wait").stdout) == {"t.m": 8 * GIB}
    assert hpcwdl("report", "run", "-o", "sizes.toml").stdout == f"{tmp_path}/sizes.toml\n"
    assert json.loads(hpcwdl("submit", "t.wdl", "--site", "sizes.toml", "--wait").stdout) == {
        "t.m": 256 * MIB
    }
    assert json.loads(hpcwdl("report", "run", "--json").stdout)["calls"][0]["memoryUsed"]["most"] > 0
    assert "--format" in hpcwdl("report", "run", "-o", "report.pdf", check=2).stderr
    assert "run's record" in hpcwdl("report", "run", "-o", "run/outputs.json", check=2).stderr


def test_two_tasks_of_one_name_are_sized_apart(recorded):
    recorded.add("wf.bwa.index", [0], task="bwa", peak=4 * GIB).add("wf.tabix.index", [0], task="tabix")
    run = recorded.add("wf.x.sort", [0], task="sort").add("wf.y.sort", [0], task="sort").end("succeeded")
    memory = {name: each.memory for name, each in run.figures().suggested.items()}
    assert memory == {"wf.bwa.index": 6 * GIB, "wf.tabix.index": 1536 * MIB, "sort": 1536 * MIB}
    rows = csv.DictReader(text_of(run, "tsv").splitlines(), delimiter="\t")
    assert [int(row["memory_suggested_bytes"]) for row in rows] == [6 * GIB, *[1536 * MIB] * 3]


def test_a_partitions_time_limit_does_not_depend_on_the_nodes_clock():
    allocation = Allocation(1, 1, "scontrol", end_time=10_000, time_limit=1800)
    reported = SimpleNamespace(allocation=allocation, started=4000)
    assert time_limit(SimpleNamespace(placement=SimpleNamespace(time=None), reported=reported)) == 1800
