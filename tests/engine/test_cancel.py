import json
import shutil
import signal

import pytest
from support.cluster import until
from support.trial import numbers

WAITS = "until_released; echo ~{i}"


def all_cancelled(count):
    return {f"w.t[{i}]": "Cancelled" for i in range(count)}


@pytest.mark.parametrize("executor", ["slurm", "local"])
def test_cancel_then_resubmit(hpcwdl, slurm, trial, executor):
    hpcwdl(*trial.write(5, WAITS, chained=True), "--max-parallel", "2", "--executor", executor)
    trial.await_starts(1)
    hpcwdl("cancel", trial.run)
    assert (trial.state(), trial.causes()) == ("cancelled", all_cancelled(5))
    until(lambda: not slurm.jobs(), "the jobs to go", 20)
    trial.release()
    assert hpcwdl("resubmit", "--all").stderr == ""
    assert trial.state() == "cancelled"
    hpcwdl("resubmit", trial.run, "--wait")
    assert trial.said() == numbers(5, "!")


def test_cancel_ends_a_wait_elsewhere(hpcwdl, slurm, trial):
    waiting = hpcwdl.popen(*trial.write(2, WAITS), "--wait")
    trial.await_starts(2)
    hpcwdl("cancel", trial.run)
    assert waiting.wait(30) == 1


def test_scancel_of_one_element_spares_the_shards_it_had_not_started(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(5, WAITS, "maxRetries: 3"), "--max-parallel", "2")
    trial.await_starts(2)
    slurm.run("scancel", trial.element(1)[0])
    trial.await_starts(3)
    trial.release()
    trial.await_end()
    assert trial.causes() == {"w.t[1]": "Cancelled"}
    assert set(trial.starts().values()) == {1}


@pytest.mark.parametrize("wait", [False, True])
def test_scancel_of_everything_is_not_revived(hpcwdl, slurm, trial, wait):
    submitting = hpcwdl.popen(*trial.write(6, WAITS, chained=True), "--max-parallel", "2", *["--wait"] * wait)
    trial.await_starts(2)
    slurm.clear()
    trial.release()
    assert submitting.wait(60) == wait
    hpcwdl("resubmit", "--all")
    assert (trial.state(), trial.causes()) == ("cancelled", all_cancelled(6))
    assert trial.starts().total() == 2
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_status_tells_of_a_pending_run_that_was_cancelled_with_its_helper(hpcwdl, slurm, trial):
    slurm.run("sbatch", "-p", "whole", "-o", "/dev/null", "--wrap", "sleep 300")
    until(lambda: slurm.jobs(states="running"), "the node to fill")
    hpcwdl(*trial.write(3, runtime='partition: "whole"'))
    slurm.run("scancel", "--state=PENDING", "--me")
    failed = json.loads(hpcwdl("errors", trial.run, "--json").stdout)["tasks"]
    assert (trial.state(), {key: each["errorType"] for key, each in failed.items()}) == (
        "cancelled",
        all_cancelled(3),
    )


def test_fail_fast_stops_the_rest(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "[ ~{i} != 1 ] || exit 3; sleep 300"), "--fail-fast", "--wait", check=1)
    assert trial.causes() == all_cancelled(3) | {"w.t[1]": "CommandFailed"}
    assert trial.state() == "failed"


@pytest.mark.parametrize("executor", ["slurm", "local"])
def test_ctrl_c_stops_only_a_local_run(hpcwdl, slurm, trial, executor):
    waiting = hpcwdl.popen(*trial.write(1, WAITS, chained=True), "--executor", executor, "--wait")
    trial.await_starts(1)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(30) == 130
    trial.release()
    trial.await_end()
    assert trial.state() == ("succeeded" if executor == "slurm" else "cancelled")


def test_scancel_of_everything_also_stops_what_was_not_yet_submitted(hpcwdl, slurm, trial):
    two_placements = 'memory: "~{256 + i / 2} MiB"'
    waiting = hpcwdl.popen(*trial.write(4, WAITS, two_placements), "--max-parallel", "2", "--wait")
    trial.await_starts(2)
    slurm.run("scancel", "--me")
    assert waiting.wait(60) == 1
    assert (trial.causes(), trial.starts().total()) == (all_cancelled(4), 2)


def test_resubmit_straight_after_scancel(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "[ $HPCWDL_ATTEMPT = 1 ] || until_released; echo ~{i}"))
    trial.await_starts(3)
    slurm.run("scancel", "--me")
    hpcwdl("resubmit", trial.run, "--wait")
    assert trial.said() == numbers(3)


def test_a_copy_of_a_run_cannot_cancel_it(hpcwdl, slurm, trial, tmp_path):
    hpcwdl(*trial.write(1, WAITS, site="[helper]\nenabled = false\n"))
    trial.await_starts(1)
    shutil.copytree(trial.run, tmp_path / "copy")
    for command in ("cancel", "wait"):
        assert "moved or copied" in hpcwdl(command, "copy", check=2).stderr
    assert slurm.jobs(states="running")


def test_a_deleted_runs_jobs_leave_a_new_run_in_its_folder_alone(hpcwdl, slurm, trial):
    blocker = slurm.run(
        "sbatch", "--parsable", "-p", "whole", "-o", "/dev/null", "--wrap", "sleep 300"
    ).strip()
    until(lambda: slurm.jobs(states="running"), "the node to fill")
    arguments = trial.write(2, runtime='partition: "whole"')
    hpcwdl(*arguments)
    old_array = {job.split()[0] for job in slurm.jobs("%F %j") if "w.t" in job}
    shutil.rmtree(trial.run)
    hpcwdl(*arguments)
    slurm.run("scancel", blocker)
    trial.await_end()
    assert trial.starts() == {0: 1, 1: 1}
    assert not old_array & {trial.element(i)[0].partition("_")[0] for i in (0, 1)}


def test_a_local_run_can_be_cancelled_while_its_command_is_suspended(hpcwdl, trial):
    waiting = hpcwdl.popen(*trial.write(5, WAITS), "--max-parallel", "2", "--wait")
    trial.await_starts(1)
    waiting.send_signal(signal.SIGSTOP)
    hpcwdl("cancel", trial.run, timeout=60)
    waiting.send_signal(signal.SIGCONT)
    assert (waiting.wait(30), trial.causes()) == (1, all_cancelled(5))
