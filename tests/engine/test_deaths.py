"""Every way that a job can die, on real Slurm."""

import json
import os
import time

import psutil
import pytest
from support.cluster import until
from support.trial import numbers

HOG = "python3 -c 'import time; x = bytearray(b\"x\") * (350 << 20); time.sleep(4)'"
FIRST_TRY_WAITS = "[ $HPCWDL_ATTEMPT != 0 ] || sleep 300; echo ~{i}"
NO_RETRIES = "[retries]\ncluster = 0\n"
QUICK_FILESYSTEM = '[limits]\nfilesystem_delay = "3s"\n'


def test_a_bad_exit_fails_its_shard_alone(hpcwdl, slurm, trial):
    command = 'echo ~{i}; [ ~{i} != 2 ] || { echo "no good" >&2; exit 42; }'
    done = hpcwdl(*trial.write(4, command, chained=True), "--wait", check=1)
    errors = json.loads(done.stdout)
    assert errors == trial.errors()
    assert errors["reason"] == "1 of 4 shards of w.t failed"
    entry = errors["tasks"].pop("w.t[2]")
    assert not errors["tasks"]
    assert (entry["errorType"], entry["returnCode"], entry["index"]) == ("CommandFailed", 42, [2])
    assert (entry["stdout"], entry["stderr"], entry["inputs"]) == ("2\n", "no good\n", {"i": 2})
    assert "{arrayJobId}_{arrayIndex}".format(**entry["slurm"]) == trial.element(2)[0]
    assert json.loads((trial.run / "calls/w.t/2/error.json").read_text()) == entry
    assert sorted(os.listdir(trial.run / "calls/w.after")) == ["0", "1", "3"]


def test_out_of_memory_is_named_and_says_what_to_do(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, f"[ ~{{i}} != 1 ] || {HOG}; echo ~{{i}}"))
    trial.await_end()
    assert trial.causes() == {"w.t[1]": "OutOfMemory"}
    assert (
        trial.errors()["tasks"]["w.t[1]"]["reason"]
        == "used more than its 256 MiB; resubmit with --memory 512M"
    )
    hpcwdl("resubmit", trial.run, "--memory", "512M", "--wait")
    assert trial.said() == numbers(3)
    assert trial.starts() == {0: 1, 1: 2, 2: 1}
    assert not (trial.run / "error.json").exists()


def test_a_retry_after_out_of_memory_gets_double(hpcwdl, slurm, trial):
    command = f"{HOG}; echo ~{{wdl.runtime.memory}} ~{{wdl.runtime.retries}}"
    hpcwdl(*trial.write(1, command, 'memory: "256 MiB" maxRetries: 1'), "--wait")
    assert trial.said() == [f"{512 << 20} 1"]
    assert json.loads((trial.run / "calls/w.t/0/error.json").read_text())["errorType"] == "OutOfMemory"


def test_a_command_that_exits_with_137_is_not_out_of_memory(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(1, "exit 137"), "--wait", check=1)
    assert trial.causes() == {"w.t[0]": "CommandFailed"}
    assert trial.errors()["tasks"]["w.t[0]"]["returnCode"] == 137


def expire(slurm, element):
    slurm.run("scontrol", "update", f"JobId={element}", "EndTime=now+1")


def test_time_limits(hpcwdl, slurm, trial):
    """A retry gets double; a trap that exits with 0 is no success."""
    command = "trap 'exit 0' TERM; [ $HPCWDL_ATTEMPT$TASK_INDEX = 10 ] || { sleep 300 & wait; }; echo ~{i}"
    hpcwdl(*trial.write(2, command, "time_minutes: 5 maxRetries: 1 - i"))
    trial.await_starts(2)
    for index in (0, 1):
        expire(slurm, trial.element(index)[0])
    trial.await_end()
    assert trial.causes() == {"w.t[1]": "Timeout"}
    assert trial.errors()["tasks"]["w.t[1]"]["reason"].endswith("of 5m; resubmit with --time 10m")
    assert "--time=10" in trial.scripts()[-1]


def test_a_packed_shard_that_runs_out_of_time_runs_again_for_free(hpcwdl, slurm, trial):
    command = "if [ ~{i} = 1 ] && mkdir $trace.once; then sleep 300; fi; echo $HPCWDL_ATTEMPT"
    hpcwdl(*trial.write(2, command, "time_minutes: 5"), "--max-parallel", "1")
    trial.await_starts(2)
    assert trial.element(0) == trial.element(1)
    expire(slurm, trial.element(1)[0])
    trial.await_end()
    assert trial.said() == ["0", "0"]
    assert trial.starts() == {0: 1, 1: 2}


@pytest.mark.parametrize("site", ["", NO_RETRIES])
def test_preemption(hpcwdl, slurm, trial, site):
    hpcwdl(*trial.write(1, FIRST_TRY_WAITS, 'cpu: 16 partition: "scavenge"', site=site))
    trial.await_starts(1)
    slurm.run(
        "sbatch", "-p", "short", "-w", trial.element(0)[1], "-c", "16", "-o", "/dev/null", "--wrap", "true"
    )
    trial.await_end()
    assert trial.causes() == {"w.t[0]": "Preempted"} if site else trial.said() == ["0"]


def test_a_preemptible_task_moves_to_a_normal_partition(hpcwdl, slurm, trial):
    command = "[ $HPCWDL_ATTEMPT != 0 ] || sleep 300; echo $SLURM_JOB_PARTITION"
    site = NO_RETRIES + "[partitions.short]\n[partitions.scavenge]\npreemptible = true\n"
    hpcwdl(*trial.write(1, command, "cpu: 16 preemptible: 1", site=site))
    trial.await_starts(1)
    slurm.run(
        "sbatch", "-p", "short", "-w", trial.element(0)[1], "-c", "16", "-o", "/dev/null", "--wrap", "true"
    )
    trial.await_end()
    assert trial.said() == ["short"]
    assert "--partition=scavenge" in trial.scripts()[0]


@pytest.mark.parametrize("site", ["[retries]\nnode_failures = 1\n", NO_RETRIES])
def test_a_node_set_down(hpcwdl, slurm, trial, site):
    waiting = hpcwdl.popen(*trial.write(1, FIRST_TRY_WAITS, site=site), "--wait")
    trial.await_starts(1)
    node = trial.element(0)[1]
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    waiting.wait(100)
    if site == NO_RETRIES:
        assert trial.causes() == {"w.t[0]": "NodeFailure"}
    else:
        assert trial.said() == ["0"]
        assert f"--exclude={node}" in "".join(
            path.read_text() for path in trial.run.glob("jobs/*/submitted-with")
        )


def test_an_element_that_is_killed_outright_is_lost(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "[ ~{i} != 1 ] || kill -9 $PPID; echo ~{i}", site=NO_RETRIES))
    trial.await_end()
    assert trial.causes() == {"w.t[1]": "Lost"}
    assert trial.errors()["tasks"]["w.t[1]"]["returnCode"] == -1


def test_jobs_that_die_before_they_write_anything(hpcwdl, slurm, trial, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/array.sbatch.j2").write_text(
        '{% extends "hpcwdl/array.sbatch.j2" %}{% block before %}echo "no licence"; exit 7{% endblock %}'
    )
    hpcwdl(*trial.write(2, site='templates = "templates"\n[retries]\ncluster = 1\n'), "--wait", check=1)
    assert trial.causes() == {"w.t[0]": "Lost", "w.t[1]": "Lost"}
    assert "no licence" in trial.errors()["tasks"]["w.t[0]"]["reason"]
    assert len(trial.scripts()) == 2


def test_a_job_that_would_pend_for_ever_is_an_error(hpcwdl, slurm, trial):
    blocker = slurm.run(
        "sbatch", "--parsable", "-p", "whole", "-o", "/dev/null", "--wrap", "sleep 300"
    ).strip()
    until(lambda: slurm.jobs(states="running"), "the node to fill")
    waiting = hpcwdl.popen(*trial.write(2, runtime='partition: "whole" time_minutes: 60'), "--wait")
    until(lambda: len(slurm.jobs()) == 3, "the array")
    slurm.run("scontrol", "update", "PartitionName=whole", "MaxTime=10")
    try:
        slurm.run("scancel", blocker)
        waiting.wait(100)
    finally:
        slurm.run("scontrol", "update", "PartitionName=whole", "MaxTime=2-0")
    assert trial.causes() == {"w.t[0]": "SubmitError", "w.t[1]": "SubmitError"}
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_the_cause_is_found_after_slurm_forgot_the_job(hpcwdl, make_cluster, trial):
    cluster = make_cluster("MinJobAge=2")
    hpcwdl.on(cluster)
    command = f"case ~{{i}} in 0) {HOG};; 1) sleep 300;; esac; echo ~{{i}}"
    hpcwdl(*trial.write(3, command, site="[helper]\nenabled = false\n"))
    trial.await_starts(3)
    cluster.run("scancel", trial.element(1)[0])
    until(lambda: not cluster.jobs(states="all"), "Slurm to forget", 120)
    hpcwdl("wait", trial.run, check=1)
    assert trial.causes() == {"w.t[0]": "OutOfMemory", "w.t[1]": "Cancelled"}


def test_a_restarted_controller_costs_nothing(hpcwdl, make_cluster, trial):
    cluster = make_cluster("MessageTimeout=2")
    hpcwdl.on(cluster)
    waiting = hpcwdl.popen(*trial.write(3, "until_released; echo ~{i}", chained=True), "--wait")
    trial.await_starts(3)
    cluster.stop_controller()
    trial.release()
    until(lambda: len(list(trial.run.glob("jobs/*/script.sbatch"))) > 2, "a submission that must fail")
    assert trial.state() == "running"
    cluster.start_controller()
    assert waiting.wait(120) == 0
    assert trial.said() == numbers(3, "!")
    assert set(trial.starts().values()) == {1}


@pytest.mark.slow
def test_a_wiped_controller_whose_ids_repeat(hpcwdl, make_cluster, trial):
    cluster = make_cluster()
    hpcwdl.on(cluster)
    command = "[ ~{i} = 0 ] || until_released; echo ~{i}"
    hpcwdl(*trial.write(5, command, "cpu: 10", site=QUICK_FILESYSTEM))
    trial.await_starts(3)
    cluster.wipe()
    trial.release()
    strangers = [cluster.run("sbatch", "--parsable", "-H", "--wrap", "true").strip() for _ in range(6)]
    hpcwdl("wait", trial.run)
    assert trial.said() == numbers(5)
    assert sorted(trial.starts().values()) == [1, 1, 1, 2, 2]
    assert trial.starts()[0] == 1
    assert set(strangers) <= set(cluster.jobs())


def test_sbatch_that_times_out_after_the_job_was_accepted(hpcwdl, make_cluster, trial):
    cluster = make_cluster("MessageTimeout=2")
    hpcwdl.on(cluster)
    waiting = hpcwdl.popen(*trial.write(1, "until_released; echo ~{i}", chained=True), "--wait")
    trial.await_starts(1)
    with cluster.paused():
        trial.release()
        until(lambda: len(trial.scripts()) == 2, "the second array")
        until(lambda: not _children(waiting.pid, "sbatch"), "sbatch to give up")
    assert waiting.wait(100) == 0
    assert trial.said() == ["0!"]
    assert len([name for name in cluster.jobs("%j", states="all") if name.startswith("w.after")]) == 1


def _children(pid, name):
    time.sleep(0.5)
    return [child for child in psutil.Process(pid).children() if child.name() == name]


def test_an_element_that_slurm_requeues_is_retried_once_and_leaves_no_job(hpcwdl, slurm, trial):
    waiting = hpcwdl.popen(*trial.write(1, FIRST_TRY_WAITS), "--wait")
    trial.await_starts(1)
    slurm.run("scontrol", "update", f"JobId={trial.element(0)[0]}", "Requeue=1")
    slurm.run("scontrol", "requeue", trial.element(0)[0])
    assert waiting.wait(200) == 0
    assert trial.starts() == {0: 2}
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_a_silent_death_is_found_while_its_siblings_run(hpcwdl, slurm, trial):
    command = "until_released; [ ~{i} != 0 ] || kill -9 $PPID; sleep 300"
    hpcwdl(*trial.write(2, command, site=NO_RETRIES), "--fail-fast")
    until(lambda: "Dependency" in slurm.jobs("%r"), "the helper job to sleep")
    trial.release()
    trial.await_end(200)
    assert trial.causes() == {"w.t[0]": "Lost", "w.t[1]": "Cancelled"}


def test_errors_tells_of_a_death_that_nobody_has_seen(hpcwdl, slurm, trial):
    command = "[ ~{i} != 0 ] || kill -9 $PPID; sleep 300"
    hpcwdl(*trial.write(2, command, site=f"{NO_RETRIES}[helper]\nenabled = false\n"))
    until(lambda: trial.starts().total() == 2 and len(slurm.jobs()) == 1, "the death")
    assert list(json.loads(hpcwdl("errors", trial.run, "--json").stdout)["tasks"]) == ["w.t[0]"]


def test_a_helper_job_that_dies_before_it_has_a_successor_goes_back_into_the_queue(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(1, "until_released"))
    [job] = [line.split()[0] for line in slurm.jobs("%i %j") if line.endswith("-2")]  # in reserve
    slurm.run("scontrol", "hold", job)
    (trial.run / "state/settings.json").unlink()
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", "Dependency=")
    slurm.run("scontrol", "release", job)
    until((trial.run / "jobs/2/deaths").exists, "the helper job to die")
    until(lambda: job in slurm.jobs(states="pending"), "it to be requeued")
    assert "settings.json" in (trial.run / "jobs/2/0.log").read_text()
