"""What every scheduler does alike."""

import pytest

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import JobRef, Refused

INDEX = "${SLURM_ARRAY_TASK_ID:-${HPCWDL_LOCAL_INDEX:-0}}"
HOLD = "echo started; sleep 200"


def test_each_element_has_its_own_log_and_ending(jobs):
    body = f"i={INDEX}; echo out $i; echo err $i >&2; [ $i = 2 ] && kill -9 $$; exit $((i * 3))"
    job = jobs.submit(body, elements=3)
    endings = jobs.await_end(job)
    assert {index: (ending.cause, ending.detail) for index, ending in endings.items()} == {
        0: (None, "COMPLETED"),
        1: (ErrorType.LOST, "FAILED with exit code 3"),
        2: (ErrorType.LOST, "FAILED on signal 9"),
    }
    assert all(f"out {index}\nerr {index}\n" in jobs.log(job, index) for index in range(3))
    assert jobs.logged_cause(job, 2) is None


def test_a_job_that_is_no_array_is_index_0(jobs):
    job = jobs.submit("echo alone")
    assert jobs.await_end(job)[0].cause is None
    assert "alone" in jobs.log(job)


def test_trimming_spares_running_elements_and_cancelling_does_not(jobs):
    job = jobs.submit(HOLD, elements=9, max_parallel=2)
    jobs.await_counts(job, running=2, pending=7)
    [pending] = [state for state in jobs.states(job) if state.phase == "pending"]
    assert pending.waiting_for and not pending.stuck and pending.index is None

    jobs.scheduler.cancel(job, pending_only=True)
    states = {state.index: state for state in jobs.states(job)}
    assert {index: state.phase for index, state in states.items()} == {
        0: "running",
        1: "running",
        None: "ended",
    }
    assert states[None].ending.cause == ErrorType.CANCELLED
    assert states[0].node

    jobs.await_log(job, "started")
    jobs.scheduler.cancel(job)
    assert {ending.cause for ending in jobs.await_end(job).values()} == {ErrorType.CANCELLED}
    assert jobs.logged_cause(job) == ErrorType.CANCELLED


def test_another_job_with_the_same_id_is_left_alone(jobs):
    job = jobs.submit(HOLD, requeue=True)
    jobs.await_counts(job, running=1)
    namesake = JobRef(job.id, "from-before-the-restart")
    jobs.scheduler.cancel(namesake)
    assert not jobs.scheduler.requeue(namesake)
    assert jobs.counts(job) == {"running": 1}


def test_an_unknown_job_is_no_error(jobs):
    unknown = JobRef("999999", "gone")
    jobs.scheduler.cancel(unknown)
    jobs.scheduler.cancel(unknown, pending_only=True)
    assert not jobs.scheduler.requeue(unknown)
    assert jobs.scheduler.recall([unknown], 0) == []


def test_an_impossible_request_is_refused(jobs):
    with pytest.raises(Refused, match=r"configuration is not available|GPUs asked for"):
        jobs.submit("true", placement={"gpus": 64})
