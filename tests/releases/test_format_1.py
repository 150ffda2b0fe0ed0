"""Run folders of format 1, as record_runs.py made them with that release."""

import json
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from support.cluster import until
from support.reruns import files_of
from support.stored_runs import unpacked

from hpcwdl.scheduler import local_job
from hpcwdl.store import journal, ledger
from hpcwdl.store.folder import RunFolder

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
    assert tags(local_job.LocalJobHeader, local_job.ElementStarted, local_job.ElementEnded) == {
        "Submitted",
        "Started",
        "Ended",
    }


def test_a_custom_errors_type_keeps_its_stored_name():
    shard = {"key": "t", "call": "t", "name": "t", "kind": "wdl", "task": "t", "label": "S07"}
    failure = {"error_type": "CommandFailed", "reason": "exited with code 1"}
    stored = {"type": "Failed", "shard": shard, "failure": failure, "tries": {}, "label": "NoNetwork"}
    failed = msgspec.convert(stored, ledger.Failed)
    assert (failed.shown_type, failed.shard.label) == ("NoNetwork", "S07")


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


def test_a_run_under_way_is_carried_on_by_the_helper_job_that_it_had_queued(stored, slurm):
    runs = [stored(kind, "running") for kind in KINDS]
    for old in runs:
        command = shlex.split((old.place / "run/jobs/0/submitted-with").read_text())
        subprocess.run([command[0], "--begin=now", *command[1:]], env=old.hpcwdl.env, check=True)
    until(lambda: all(old.ran() for old in runs), "the lost shards to run again", 120)
    for old in runs:
        old("wait", "run")  # helper jobs come a minute apart in a run this old
        assert (old.results(), old.ran()) == (RIGHT, "C")


def test_a_result_that_the_old_reuse_gave_the_wrong_sample_is_never_passed_on(stored):
    old = stored("wdl", "swapped")
    (old.place / "fixed").touch()
    assert old.reuse() == RIGHT[1:]
    assert "could confuse samples" in (old.place / "new/reuse.log").read_text()
    (old.place / "trace").unlink()
    old("resubmit", "run", "--wait")
    assert (old.results(), old.ran()) == (RIGHT[1:], "C")  # B comes from the run before, rightly now


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_old_fingerprint_left_out_counts_if_it_is_newer_than_the_run(stored, kind):
    old = stored(kind, "failed")
    (old.place / "fixed").touch()
    (old.place / "in/A.idx").write_text("an index that was made since")
    assert (old.reuse(), old.ran()) == (RIGHT, "AC")


def test_reuse_all_finds_a_registered_run_and_changes_nothing_in_it(stored):
    old = stored("wdl", "succeeded")
    registry = Path(old.hpcwdl.env["HOME"], ".local/state/hpcwdl/runs")
    registry.mkdir(parents=True)
    (registry / json.loads((old.place / "run/run.json").read_text())["id"]).symlink_to(old.place / "run")
    before = files_of(old.place / "run")
    assert (old.reuse("all"), old.ran(), old.ran("second")) == (RIGHT, "", "")
    assert files_of(old.place / "run") == before


def test_a_repaired_input_is_noticed_by_resubmit_and_an_archived_one_is_no_change(stored):
    old = stored("wdl", "failed")
    (old.place / "fixed").touch()
    (old.place / "in/A").write_text("new a\n")
    (old.place / "in/B").unlink()
    old("resubmit", "run", "--wait")
    assert (old.results(), old.ran()) == (["NEW ASHARED", *RIGHT[1:]], "AC")


def test_the_files_of_a_run_keep_their_names():
    run = RunFolder("")
    names = {path for part in (run, run.job(0)) for path in vars(part).values() if isinstance(path, str)}
    assert names >= {
        *(f"/{name}" for name in ("calls", "documents", "downloads", "reused", "written")),
        *(f"/{name}" for name in ("run.json", "error.json", "outputs.json", "reuse.log")),
        *(f"/jobs/0/{name}" for name in ("closed", "manifest.json", "script.sbatch", "trimmed")),
        *(f"/state/{name}" for name in ("bell", "lease", "ledger", "local", "queues", "values")),
        *(f"/state/{name}.json" for name in ("environment", "settings", "sleeper")),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_that_was_replaced_by_one_of_its_size_and_time_has_changed(stored, kind):
    old = stored(kind, "succeeded")
    script = "tr a z < in/A > z && touch -r in/A z && mv z in/A"
    subprocess.run(script, shell=True, cwd=old.place, check=True)
    assert (old.reuse(), old.ran()) == (["ZSHARED", *RIGHT[1:]], "A")
