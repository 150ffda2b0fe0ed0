"""Run folders of format 1, as record_runs.py made them with that release."""

import json
import shlex
import subprocess
from contextlib import ExitStack
from typing import get_args

import pytest
from support.cluster import until
from support.stored_runs import unpacked

from hpcwdl.scheduler import local_job
from hpcwdl.store import journal, ledger

KINDS = {
    "wdl": ["w.wdl", "shared=in/shared", "--rows", "rows.csv"],
    "batch": ["task.json", "--rows", "rows.csv"],
    "tibanna": ["jobs.json", "--no-container"],
}
RIGHT = ["ASHARED", "BSHARED", "CSHARED"]


class Stored:
    def __init__(self, hpcwdl, kind, place):
        self.hpcwdl, self.kind, self.place = hpcwdl, kind, place

    def __call__(self, *arguments, **options):
        return self.hpcwdl(*arguments, cwd=self.place, **options)

    def reuse(self, source="run"):
        self("submit", *KINDS[self.kind], "--site", "site.toml", "--dir", "new", "--reuse", source, "--wait")
        return self.results("new")

    def results(self, run="run"):
        if self.kind == "wdl":
            return json.loads((self.place / run / "outputs.json").read_text())["w.said"]
        return [(self.place / "out" / sample).read_text().replace("\n", "") for sample in "ABC"]

    def ran(self, task="first"):
        trace = self.place / "trace"
        lines = trace.read_text().splitlines() if trace.exists() else []
        return "".join(sorted(line.split()[1] for line in lines if line.startswith(task)))


@pytest.fixture
def stored(hpcwdl, slurm):
    with ExitStack() as folders:
        yield lambda kind, state: Stored(
            hpcwdl, kind, folders.enter_context(unpacked(f"{kind}-{state}", hpcwdl.env))
        )


def test_the_tags_on_disk_stay():
    def tags(*kinds):
        return {kind.__struct_config__.tag for kind in kinds}

    assert tags(*get_args(ledger.AnyEvent)) >= {
        *("QueueOpened", "Queued", "Halted", "Submitting", "Submitted", "Noticed", "Closed", "Woke"),
        *("Rested", "Judged", "Failed", "Reused", "Faulted", "Stopped", "Ended", "Reopened"),
    }
    assert tags(*get_args(journal.AnyRecord)) >= {"Began", "Allocated", "Started", "Finished", "Idle", "Left"}
    assert tags(local_job.Submitted, local_job.Started, local_job.Ended) == {"Submitted", "Started", "Ended"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_succeeded_opens_and_serves_reuse(stored, kind):
    old = stored(kind, "succeeded")
    status = json.loads(old("status", "run", "--json").stdout)
    assert (status["state"], status["calls"][0]["succeeded"]) == ("succeeded", 3)
    assert old("outputs", "run").stdout == (old.place / "run/outputs.json").read_text()
    old("report", "run", "-o", "report.json")
    assert json.loads((old.place / "report.json").read_text())["calls"][0]["attempts"] == 3
    (old.place / "in/B").write_text("new b\n")
    assert old.reuse() == ["ASHARED", "NEW BSHARED", "CSHARED"]
    assert old.ran() == "B"
    assert old.ran("second") == ("NEW" if kind == "wdl" else "")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_failed_resubmits(stored, kind):
    old = stored(kind, "failed")
    (entry,) = json.loads(old("errors", "run", "--json").stdout)["tasks"].values()
    assert (entry["errorType"], entry["index"]) == ("CommandFailed", [2])
    (old.place / "fixed").touch()
    old("resubmit", "run", "--wait")
    assert (old.results(), old.ran()) == (RIGHT, "C")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_under_way_is_carried_on_by_the_helper_job_that_it_had_queued(stored, slurm, kind):
    old = stored(kind, "running")
    command = shlex.split((old.place / "run/jobs/0/submitted-with").read_text())
    subprocess.run([command[0], "--begin=now", *command[1:]], env=old.hpcwdl.env, check=True)
    until(lambda: old.ran(), "the lost shard to run again")
    old("wait", "run")  # helper jobs come a minute apart in a run this old
    assert (old.results(), old.ran()) == (RIGHT, "C")
