"""Looking at a run changes nothing, another cluster cannot move it on, and its log explains it."""

import json
import os

import pytest
from support.cluster import until
from support.trial import numbers

WAITS = "until_released; echo ~{i}"
NO_HELPER = "[helper]\nenabled = false\n"


def contents(folder):
    return {
        path: (status.st_mtime_ns, status.st_size) for path in folder.rglob("*") for status in [path.lstat()]
    }


def look_in_every_way(hpcwdl, run):
    hpcwdl("list")
    for words in (["status"], ["errors"], ["errors", "--json"], ["outputs"], ["logs", "0"], ["report"]):
        assert "unexpected" not in hpcwdl(words[0], run, *words[1:], check=False).stderr


@pytest.mark.parametrize("cancelled", [False, True])
def test_looking_at_a_run_with_no_jobs_left_changes_nothing(hpcwdl, slurm, trial, tmp_path, cancelled):
    site = f'notify = ["touch", "{tmp_path}/notified"]\n{NO_HELPER}[node]\nlinger = 0\n'
    hpcwdl(*trial.write(2, WAITS, chained=True, site=site))
    trial.await_starts(2)
    slurm.run("scancel", "--me") if cancelled else trial.release()
    until(lambda: not slurm.jobs(), "the jobs to go")
    before = contents(trial.run)
    look_in_every_way(hpcwdl, trial.run)
    assert contents(trial.run) == before
    assert not slurm.jobs() and not (tmp_path / "notified").exists()
    assert ("hpcwdl wait" in hpcwdl("status", trial.run).stdout) != cancelled


@pytest.mark.parametrize("name", ["other", "lab"])
def test_another_cluster_only_looks(hpcwdl, slurm, make_cluster, trial, tmp_path, name):
    def log_in_to(cluster):
        """Each cluster's login nodes have its slurm.conf at the same path."""
        (conf := tmp_path / "slurm.conf").unlink(missing_ok=True)
        conf.symlink_to(cluster.conf)
        hpcwdl.env["SLURM_CONF"] = str(conf)

    log_in_to(slurm)
    hpcwdl(*trial.write(2, WAITS, chained=True, site=NO_HELPER))
    trial.await_starts(2)
    other = make_cluster(f"ClusterName={name}")
    log_in_to(other)
    status = json.loads(hpcwdl("status", trial.run, "--json").stdout)
    assert status["state"] == "running" and "belongs to the cluster" in status["notes"][0]
    before = contents(trial.run / "state/ledger")
    assert hpcwdl("resubmit", "--all").stderr == ""
    for command in ("cancel", "resubmit"):
        assert "belongs to the cluster" in hpcwdl(command, trial.run, check=2).stderr
    watching = hpcwdl.popen("wait", trial.run)
    assert "only watching" in watching.stderr.readline()
    assert contents(trial.run / "state/ledger") == before
    trial.release()
    log_in_to(slurm)
    hpcwdl("wait", trial.run)
    assert (trial.said(), trial.starts().total(), watching.wait(30)) == (numbers(2, "!"), 2, 0)
    assert not other.jobs(states="all")


def test_the_log_tells_what_was_asked_and_decided_and_keeps_no_secret(hpcwdl, slurm, trial):
    hpcwdl.env["SERVICE_TOKEN"] = secret = os.urandom(16).hex()
    command = "echo denied $SERVICE_TOKEN >&2; [ $HPCWDL_ATTEMPT = 1 ] || exit 1"
    site = '[[custom_errors]]\nerror_type = "Denied"\npattern = "denied .*"\n'
    shown = hpcwdl(*trial.write(1, command, "maxRetries: 1", site=site), "--wait", "--verbose").stderr
    log = (trial.run / "engine.log").read_text()
    for text in (log, shown):
        assert "sbatch" in text and " s, ok" in text
        assert "w.t[0] runs again: it failed with CommandFailed: denied ***" in text
        assert "the run has succeeded" in text
        assert secret not in text


def test_the_log_tells_why_a_run_stands_still(hpcwdl, slurm, trial):
    slurm.run("sbatch", "-p", "whole", "-o", "/dev/null", "--wrap", "sleep 300")
    until(lambda: slurm.jobs(states="running"), "the node to fill")
    hpcwdl.popen(*trial.write(1, runtime='partition: "whole"'), "--wait")
    log = trial.run / "engine.log"
    until(lambda: log.exists() and "-1) is pending: " in log.read_text(), "the reason to be logged")
    slurm.stop_controller()
    until(lambda: "error: squeue failed" in log.read_text(), "the outage to be logged", 120)
    assert "Unable to contact slurm controller" in log.read_text()


def test_every_view_knows_of_a_run_that_was_cancelled_with_scancel(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(2, WAITS))
    trial.await_starts(2)
    following = hpcwdl.popen("logs", trial.run, "0", "--follow")
    slurm.clear()
    assert '"state": "cancelled"' in hpcwdl("report", trial.run, "--json").stdout
    assert following.wait(60) == 0
