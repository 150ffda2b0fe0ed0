"""The promise, under faults: no finished shard is lost or run again, none counts twice, no run hangs."""

import os
import subprocess
import time

import pytest
from support.cluster import until
from support.faults import run_under_faults
from support.needs import lacking
from support.trial import numbers

SEEDS = range(int(os.environ.get("FAULT_SEEDS", "4")))
NO_HELPER = "[helper]\nenabled = false\n"


@pytest.mark.parametrize("seed", SEEDS)
def test_our_processes_are_killed_at_random_points(hpcwdl, slurm, trial, seed):
    run_under_faults(hpcwdl, trial, seed)
    until(lambda: not slurm.jobs(), "the jobs to go", 90)


def finished_unattended(hpcwdl, slurm, trial, site=""):
    """The journals of a run whose jobs have ended unseen."""
    hpcwdl(*trial.write(3, site=f"{NO_HELPER}[node]\npack_window = 0\n{site}"))
    until(lambda: not slurm.jobs(), "the elements")
    return {path: path.read_bytes() for path in sorted(trial.run.glob("jobs/*/*.journal"))}


def test_results_that_show_late_are_waited_for(hpcwdl, slurm, trial):
    journals = finished_unattended(hpcwdl, slurm, trial)
    absent, short, zeroed = journals
    absent.unlink()
    short.write_bytes(journals[short][: journals[short].index(b"Finished")])
    zeroed.write_bytes(
        journals[zeroed][:100].ljust(len(journals[zeroed]) - 30, b"\0") + journals[zeroed][-30:]
    )
    waiting = hpcwdl.popen("wait", trial.run)
    time.sleep(6)
    for path, content in journals.items():
        path.write_bytes(content)
    assert waiting.wait(100) == 0
    assert trial.said() == numbers(3)
    assert set(trial.starts().values()) == {1}


def test_a_truncated_record_costs_only_its_own_shard(hpcwdl, slurm, trial):
    journals = finished_unattended(hpcwdl, slurm, trial, "[limits]\nfilesystem_delay = 0\n")
    path, content = next(iter(journals.items()))
    path.write_bytes(content[: content.index(b"Finished") + 40])
    snapshot = trial.run / "state/cache/snapshot"
    snapshot.write_bytes(snapshot.read_bytes()[:-9])
    hpcwdl("wait", trial.run)
    assert trial.said() == numbers(3)
    assert trial.starts() == {0: 2, 1: 1, 2: 1}


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk], capture_output=True
    ).returncode:
        lacking("filling a disk needs the right to mount one")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_loses_nothing(hpcwdl, slurm, trial, small_disk):
    trial.run = small_disk / "run"
    command = "echo ~{i}; until_released; [ ~{i} != 0 ] || head -c 100000 /dev/zero > big 2>&- || exit 1"
    waiting = hpcwdl.popen(*trial.write(3, command, chained=True), "--wait")
    until(
        lambda: sum(path.stat().st_size for path in trial.run.glob("calls/w.t/*/stdout")) == 6, "the shards"
    )
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
    trial.release()
    until(lambda: "No space left" in waiting.stderr.readline(), "a complaint")
    until(
        lambda: any(b"disk is full" in path.read_bytes() for path in trial.run.glob("jobs/*/*.journal")), "it"
    )
    (small_disk / "filler").unlink()
    assert waiting.wait(100) == 1
    assert list(trial.causes()) == ["w.t[0]"]
    assert "disk is full" in trial.errors()["tasks"]["w.t[0]"]["reason"]
    hpcwdl("resubmit", trial.run, "--wait")
    assert trial.said() == numbers(3, "!")
    assert trial.starts() == {0: 2, 1: 1, 2: 1}


def test_a_helper_job_survives_a_full_disk(hpcwdl, slurm, trial, small_disk):
    trial.run = small_disk / "run"
    hpcwdl(*trial.write(2, "echo ~{i}; until_released", site="[node]\npack_window = 0\n"))
    until(lambda: "Dependency" in slurm.jobs("%r"), "the helper job to sleep")
    until(
        lambda: sum(path.stat().st_size for path in trial.run.glob("calls/w.t/*/stdout")) == 4, "the shards"
    )
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
    trial.release()
    until(lambda: [name[:6] for name in slurm.jobs("%j", "running")] == ["helper"], "the helper job")
    time.sleep(3)
    (small_disk / "filler").unlink()
    trial.await_end()
    assert trial.said() == numbers(2)
