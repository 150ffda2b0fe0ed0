"""Submitting to real Slurm, and what becomes of jobs there."""

import os
import sys
import time

import pytest
from support.cluster import until

from hpcwdl.errors import BadInput, ErrorType
from hpcwdl.scheduler.connect import connect
from hpcwdl.scheduler.protocol import Full, JobRef, Refused, Start, Unreachable
from hpcwdl.units import MIB

HOLD = "echo started; sleep 200"
ODD_NAMES = ["100%j %%a #1, é", 'it\'s "x" $HOME', "new\nline", "back\\slash/and %a", os.fsdecode(b"\xe9")]


def test_no_sbatch_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="sbatch is not on PATH"):
        connect("slurm", "commands", {"PATH": str(tmp_path)}, str(tmp_path))


def test_any_path_serves_as_the_log_folder(slurm, jobs_on, tmp_path):
    everywhere = [jobs_on(slurm, tmp_path / name) for name in ODD_NAMES]
    submitted = [(jobs, jobs.submit("echo i=$SLURM_ARRAY_TASK_ID", elements=2)) for jobs in everywhere]
    for jobs, job in submitted:
        assert {ending.cause for ending in jobs.await_end(job).values()} == {None}, jobs.folder
        assert "i=1" in jobs.log(job, 1)


def test_stray_variables_change_nothing(slurm, jobs_on):
    stray = {
        "SBATCH_PARTITION": "gpu",
        "SBATCH_ARRAY_INX": "0-4",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_WAIT": "1",
        "SQUEUE_PARTITION": "gpu",
        "SCANCEL_PARTITION": "gpu",
        "SLURM_CLUSTERS": "elsewhere",
        "SLURM_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "7",
        "SLURM_RESTART_COUNT": "7",
        "TMPDIR": "/gone",
        "CUDA_VISIBLE_DEVICES": "7",
        "HPCWDL_CPU": "7",
    }
    jobs = jobs_on(slurm, MINE="kept", **stray)
    job = jobs.submit(f"env; {HOLD}")
    jobs.await_log(job, "started")
    seen = jobs.log(job).splitlines()
    assert {"MINE=kept", "SLURM_JOB_PARTITION=short"} <= set(seen)
    assert not {f"{name}={value}" for name, value in stray.items() if name != "SLURM_JOB_ID"} & set(seen)
    assert not [line for line in seen if line.startswith("SLURM_TIME_FORMAT")]
    jobs.scheduler.cancel(job)
    assert jobs.await_end(job)[0].cause == ErrorType.CANCELLED


def test_the_request_reaches_slurm(slurm, slurm_jobs):
    options = ("--comment=it's #1, really", "--nice 5", "-H")
    placement = {
        "partition": "smt",
        "cpu": 3,
        "memory": 1000 * MIB,
        "time": 61,
        "constraint": "avx512|avx512",
    }
    placement |= {"memory_option": "mem-per-cpu", "options": options}
    job = slurm_jobs.submit("true", placement=placement, avoid_nodes=("c1",))
    shown = slurm.run("scontrol", "show", "job", job.id)
    wanted = ["CPUs/Task=3", "MinMemoryCPU=334M", "TimeLimit=00:02:00", "Features=avx512|avx512", "Nice=5"]
    wanted += ["Comment=it's #1, really", "Reason=JobHeldUser", "Requeue=0", "ExcNodeList=c1"]
    assert [text for text in wanted if text not in shown] == []


def test_avoiding_every_node_avoids_none(slurm_jobs):
    job = slurm_jobs.submit("true", avoid_nodes=("c1", "c2"))
    assert slurm_jobs.await_end(job)[0].cause is None


def test_other_jobs_odd_names_do_not_disturb_a_poll(slurm, slurm_jobs):
    names = ["a|b|c|d|e|f|g", "two\nlines", "a b JobState=X", "ü"]
    ids = {slurm.run("sbatch", "--parsable", "-H", "-J", name, "--wrap=true").strip() for name in names}
    job = slurm_jobs.submit("true", elements=300, start=Start(delay=3600))
    scattered = ",".join(map(str, range(0, 200, 3)))
    slurm.run("scancel", f"{job.id}_[{scattered}]")
    assert slurm_jobs.counts(job) == {"pending": 233}
    assert {state.job.id for state in slurm_jobs.scheduler.poll() if state.phase == "pending"} == {
        job.id,
        *ids,
    }


def test_a_job_that_can_never_start_is_stuck(slurm_jobs):
    job = slurm_jobs.submit("true", placement={"time": 3600})
    [state] = until(lambda: [state for state in slurm_jobs.states(job) if state.stuck], "the reason")
    assert state.waiting_for.startswith("it asks for more time")


def test_refusals_are_in_slurms_words(slurm_jobs):
    with pytest.raises(Refused, match="Invalid partition name specified"):
        slurm_jobs.submit("true", placement={"partition": "nowhere"})
    with pytest.raises(Refused, match="Invalid job array specification"):
        slurm_jobs.submit("true", elements=1002)


def test_rescheduling_replaces_the_start_condition(slurm, slurm_jobs):
    array = slurm_jobs.submit(HOLD, elements=2)
    other = slurm_jobs.submit(HOLD)
    waiting = slurm_jobs.submit(HOLD, start=Start((other.id,), 3600))
    assert not slurm_jobs.scheduler.reschedule(JobRef(waiting.id, "another-name"), Start())
    assert slurm_jobs.scheduler.reschedule(waiting, Start((other.id, f"{array.id}_1")))
    slurm_jobs.await_counts(array, running=2)
    assert slurm_jobs.counts(waiting) == {"pending": 1}
    slurm.run("scancel", f"{array.id}_1")
    slurm_jobs.await_counts(waiting, running=1)
    assert not slurm_jobs.scheduler.reschedule(waiting, Start())

    woken = slurm_jobs.submit("true", start=Start((other.id,), 3600))
    assert slurm_jobs.scheduler.reschedule(woken, Start())
    assert slurm_jobs.await_end(woken)[0].cause is None


def test_a_requeued_job_keeps_its_log(slurm_jobs):
    job = slurm_jobs.submit(HOLD, requeue=True)
    fixed = slurm_jobs.submit(HOLD)
    slurm_jobs.await_log(job, "started")
    slurm_jobs.await_log(fixed, "started")
    assert not slurm_jobs.scheduler.requeue(fixed)
    assert slurm_jobs.scheduler.requeue(job)
    slurm_jobs.await_counts(job, pending=1)
    assert "started" in slurm_jobs.log(job)
    assert slurm_jobs.logged_cause(job) == ErrorType.PREEMPTED


def test_out_of_memory_is_told_by_the_log(slurm_jobs):
    job = slurm_jobs.submit(f"'{sys.executable}' -c 'import time; x = b\"x\" * 200_000_000; time.sleep(100)'")
    assert slurm_jobs.await_end(job)[0].cause in (ErrorType.LOST, ErrorType.OUT_OF_MEMORY)
    assert slurm_jobs.logged_cause(job) == ErrorType.OUT_OF_MEMORY


def test_preemption(slurm_jobs):
    victim = slurm_jobs.submit(HOLD, placement={"partition": "scavenge"})
    slurm_jobs.await_log(victim, "started")
    slurm_jobs.submit(HOLD, elements=2, placement={"cpu": 16})
    assert slurm_jobs.await_end(victim)[0].cause == slurm_jobs.logged_cause(victim) == ErrorType.PREEMPTED


def test_node_failure(slurm, slurm_jobs):
    job = slurm_jobs.submit(HOLD, placement={"partition": "gpu"})
    slurm_jobs.await_log(job, "started")
    slurm.run("scontrol", "update", "NodeName=g1", "State=DOWN", "Reason=test")
    assert slurm_jobs.await_end(job)[0].cause == ErrorType.NODE_FAILURE
    until(lambda: slurm_jobs.logged_cause(job) == ErrorType.NODE_FAILURE, "the log")


@pytest.mark.slow
def test_time_limit(slurm_jobs):
    job = slurm_jobs.submit(HOLD, placement={"time": 60})
    assert slurm_jobs.await_end(job, 150)[0].cause == slurm_jobs.logged_cause(job) == ErrorType.TIMEOUT


def test_a_controller_that_is_full_stalled_down_or_wiped(make_cluster, jobs_on):
    cluster = make_cluster("MaxJobCount=4\nMessageTimeout=2")
    jobs = jobs_on(cluster)
    booted = jobs.scheduler.describe().booted

    unanswered = jobs.make(HOLD, elements=3)
    with cluster.paused(), pytest.raises(Unreachable, match="timed out"):
        jobs.scheduler.submit(unanswered)
    until(lambda: JobRef("1", unanswered.name) in {state.job for state in jobs.scheduler.poll()}, "the job")

    with pytest.raises(Full, match="retrying"):
        jobs.submit("true", elements=3)

    cluster.stop_controller()
    with pytest.raises(Unreachable, match="Unable to contact"):
        jobs.scheduler.poll()
    with pytest.raises(Unreachable, match="Unable to contact"):
        jobs.submit("true")

    cluster.wipe()
    assert jobs.scheduler.poll() == []
    assert jobs.submit("true").id == "1"
    assert booted < jobs.scheduler.describe().booted <= time.time()


def test_a_job_can_be_requeued_and_cancelled_by_its_id_alone(slurm_jobs):
    job = slurm_jobs.submit(HOLD, requeue=True)
    slurm_jobs.await_counts(job, running=1)
    assert slurm_jobs.scheduler.requeue(JobRef(job.id, ""))
    slurm_jobs.await_counts(job, pending=1)
    slurm_jobs.scheduler.cancel(JobRef(job.id, ""))
    assert [row.phase for row in slurm_jobs.scheduler.poll() if row.job == job] == ["ended"]
