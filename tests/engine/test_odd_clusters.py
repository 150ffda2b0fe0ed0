"""Runs with no `wait`, on real Slurm with a bad node, a failing Prolog, plugins or a full disk."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.cluster import until
from support.needs import lacking
from support.trial import numbers

WHOLE_NODE = 'cpu: 16 memory: "256 MiB"'
PROLOG = """#!/bin/bash
name=$(SLURM_CONF=$(/bin/cat {folder}/conf) {squeue} -h -j $SLURM_JOB_ID -o %j | /usr/bin/head -1)
[[ $name = helper.* ]] && kind=helper || kind=element
! /bin/rm {folder}/fail-$kind 2>/dev/null
"""
PLUGIN = """function slurm_job_submit(job, parts, uid) job.name = {name}; return slurm.SUCCESS end
function slurm_job_modify(job, rec, parts, uid) return {modify} end
"""


def test_a_node_that_lacks_something_fails_no_shard(hpcwdl, slurm, trial):
    command = "[ $SLURMD_NODENAME != c1 ] || exit 127; sleep 0.3; echo ~{i}"
    hpcwdl(*trial.write(12, command, WHOLE_NODE))
    trial.await_end()
    assert trial.said() == numbers(12)
    assert sum(event[-1] == "c1" for event in trial.events()) in (3, 6)


def test_a_node_without_its_scratch_folder_costs_no_attempt(hpcwdl, slurm, trial, tmp_path):
    (tmp_path / "c1").touch()
    site = f'[retries]\ncluster = 0\n[node]\nscratch = "{tmp_path}/$SLURMD_NODENAME/t"\n'
    hpcwdl(*trial.write(4, "echo $HPCWDL_ATTEMPT", WHOLE_NODE, site=site), "--wait")
    assert trial.said() == ["0"] * 4
    assert "c1 may be at fault" in (trial.run / "engine.log").read_text()


@pytest.mark.slow
def test_a_typo_pauses_its_call_and_resubmit_tries_the_rest(hpcwdl, slurm, trial):
    done = hpcwdl(*trial.write(1000, "[ -e $trace.go ] || exit 2; echo ~{i}"), "--wait", check=1)
    assert "w.t was paused" in json.loads(done.stdout)["reason"]
    assert trial.starts().total() < 500
    trial.release()
    hpcwdl("resubmit", trial.run, "--wait")
    assert trial.said() == numbers(1000)


@pytest.fixture
def with_prolog(hpcwdl, make_cluster, tmp_path):
    def start(key="Prolog", **options):
        (prolog := tmp_path / "prolog").write_text(
            PROLOG.format(folder=tmp_path, squeue=shutil.which("squeue"))
        )
        prolog.chmod(0o755)
        hpcwdl.on(cluster := make_cluster(f"{key}={prolog}", **options))
        (tmp_path / "conf").write_text(str(cluster.conf))
        return cluster

    return start


def test_a_failed_prolog_is_no_cancel(hpcwdl, with_prolog, trial, tmp_path):
    with_prolog()
    (tmp_path / "fail-element").touch()
    hpcwdl(*trial.write(1), "--wait")
    assert (trial.said(), (tmp_path / "fail-element").exists()) == (["0"], False)


@pytest.mark.slow
def test_the_controllers_prolog_is_no_cancel_while_other_elements_run(hpcwdl, with_prolog, trial, tmp_path):
    with_prolog("PrologSlurmctld")
    (tmp_path / "fail-element").touch()
    hpcwdl(*trial.write(3, "sleep 8; echo ~{i}"), "--wait")
    assert (trial.said(), (tmp_path / "fail-element").exists()) == (numbers(3), False)


@pytest.mark.slow
def test_a_run_outlives_a_held_helper_job_and_a_killed_element(hpcwdl, with_prolog, trial, tmp_path):
    cluster = with_prolog()
    (tmp_path / "fail-helper").touch()
    hpcwdl(*trial.write(1, "[ $HPCWDL_ATTEMPT = 1 ] || { until_released; kill -9 $PPID; }; echo ~{i}"))
    until(lambda: any("held" in reason for reason in cluster.jobs("%r")), "the helper job to be held")
    cluster.run("scontrol", "update", "NodeName=c1,c2", "State=RESUME", check=False)
    trial.release()
    trial.await_end(300)
    assert trial.said() == ["0"]
    until(lambda: not cluster.jobs(), "the jobs to go", 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modify"),
    [('"job"', "slurm.ERROR"), ('"lab_" .. job.name', "slurm.SUCCESS"), ("job.name", "slurm.ERROR")],
)
def test_a_plugin_that_renames_jobs_or_forbids_changes(hpcwdl, make_cluster, trial, name, modify):
    cluster = make_cluster()
    cluster.stop_controller()
    (cluster.folder / "job_submit.lua").write_text(PLUGIN.format(name=name, modify=modify))
    cluster.conf.write_text(f"{cluster.conf.read_text()}JobSubmitPlugins=lua\n")
    cluster.start_controller()
    hpcwdl.on(cluster)
    hpcwdl(*trial.write(2, "[ ~{i}$HPCWDL_ATTEMPT != 00 ] || kill -9 $PPID; echo ~{i}", chained=True))
    trial.await_end()
    assert trial.said() == numbers(2, "!")
    until(lambda: not cluster.jobs(), "the jobs to go", 20)


def test_cancel_finds_the_jobs_of_a_deleted_run(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "until_released"), "--max-parallel", 1)
    trial.await_starts(1)
    run_id = json.loads((trial.run / "run.json").read_text())["id"]
    shutil.rmtree(trial.run)
    assert "cancelled" in hpcwdl("cancel", run_id).stderr
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


@contextmanager
def small_disk(path, options):
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "test", path], check=False).returncode:
        lacking("mounting a small disk needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.slow
def test_cancel_works_on_a_full_disk(hpcwdl, slurm, trial, tmp_path):
    with small_disk(disk := tmp_path / "disk", "size=2m"):
        trial.run = disk / "run"
        hpcwdl(*trial.write(2, "until_released"))
        trial.await_starts(2)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], check=False, capture_output=True)
        hpcwdl("cancel", trial.run)
        until(lambda: not slurm.jobs(), "the jobs to go", 30)
        hpcwdl("clean", trial.run)
        (disk / "filler").unlink()
        hpcwdl("cancel", trial.run)
        assert set(trial.causes().values()) == {"Cancelled"}


@pytest.mark.slow
def test_a_file_quota_that_lasts_a_while(hpcwdl, slurm, trial, tmp_path):
    with small_disk(disk := tmp_path / "disk", "size=20m,nr_inodes=150"):
        trial.run = disk / "run"
        hpcwdl(*trial.write(40), "--max-parallel", 4)
        until(lambda: os.statvfs(disk).f_favail < 9, "the quota to fill")
        subprocess.run(["sleep", "30"], check=True)
        subprocess.run(["mount", "-o", "remount,nr_inodes=9000", disk], check=True)
        trial.await_end(300)
        # A command whose own files could not be made has failed, and says why.
        failed = trial.errors()["tasks"].values() if (trial.run / "error.json").exists() else []
        assert len(failed) < 12 and all("disk is full" in entry["reason"] for entry in failed)


@pytest.mark.slow
def test_an_installation_that_is_away_for_a_while(hpcwdl, slurm, trial, tmp_path):
    (python := tmp_path / "python").symlink_to(sys.executable)
    code = "import sys; from hpcwdl.cli.main import main; sys.executable = sys.argv.pop(1); main()"
    arguments = map(str, trial.write(2, "until_released; echo ~{i}", chained=True))
    subprocess.run([sys.executable, "-c", code, python, *arguments], env=hpcwdl.env, check=True)
    trial.await_starts(2)
    python.unlink()
    trial.release()
    subprocess.run(["sleep", "40"], check=True)
    assert not (trial.run / "outputs.json").exists()
    python.symlink_to(sys.executable)
    trial.await_end(60)
    assert trial.said() == numbers(2, "!")
