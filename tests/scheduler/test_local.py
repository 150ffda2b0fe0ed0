"""The local scheduler's sharing of the machine, and its life across processes."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cluster import until
from support.jobs import Jobs

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler import machine
from hpcwdl.scheduler.connect import connect
from hpcwdl.scheduler.protocol import JobRef, Start
from hpcwdl.units import GIB

HOLD = "echo started; sleep 200"
DRIVER = """
import os, pathlib, sys
from support.jobs import Jobs
from hpcwdl.scheduler.connect import connect
folder = pathlib.Path(sys.argv[1])
jobs = Jobs(connect("local", "commands", os.environ, str(folder / "state")), folder, "local")
job = jobs.submit("echo started; sleep 200", elements=5, max_parallel=1, placement={"time": int(sys.argv[2])})
jobs.await_log(job, "started")
print(job.id, job.name, flush=True)
sys.stdin.read()
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def driver(tmp_path):
    """Starts another process that drives a job of five, until its input is closed."""
    processes = []

    def driver(time_limit=200):
        argv = [sys.executable, "-c", DRIVER, tmp_path, str(time_limit)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen(argv, cwd=Path(__file__).parents[1], text=True, **pipes))
        job_id, name = processes[-1].stdout.readline().split()
        return processes[-1], JobRef(job_id, name)

    yield driver
    for process in processes:
        with process:
            process.kill()


def newcomer(folder):
    return Jobs(connect("local", "commands", os.environ, str(folder / "state")), folder, "local")


def test_one_partition_and_no_files_until_a_job(tmp_path):
    [partition] = newcomer(tmp_path).scheduler.describe().partitions
    assert (partition.name, partition.default) == ("local", True)
    assert 1 <= partition.shapes[0].cpu <= os.cpu_count()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("placement", "running"), [({}, 4), ({"memory": 2 * GIB}, 2), ({"gpus": 2}, 1)])
def test_as_many_run_as_fit(local_jobs, placement, running):
    job = local_jobs.submit(HOLD, elements=6, placement=placement)
    local_jobs.await_counts(job, running=running, pending=6 - running)


def test_a_wide_job_is_not_overtaken(local_jobs):
    first = local_jobs.submit(HOLD)
    wide = local_jobs.submit(HOLD, placement={"cpu": 4})
    narrow = local_jobs.submit("true")
    assert [local_jobs.counts(job) for job in (first, wide, narrow)] == [
        {"running": 1},
        *[{"pending": 1}] * 2,
    ]
    local_jobs.scheduler.cancel(first)
    local_jobs.await_counts(wide, running=1)
    assert local_jobs.counts(narrow) == {"pending": 1}


def test_elements_start_unpolled_and_their_ends_are_news(local_jobs):
    job = local_jobs.submit(
        "echo gpus=$CUDA_VISIBLE_DEVICES.", elements=3, max_parallel=1, start=Start(delay=1)
    )
    assert not local_jobs.scheduler.has_news()
    local_jobs.await_log(job, "gpus=.", 2)
    assert local_jobs.scheduler.has_news()
    local_jobs.await_end(job)
    assert not local_jobs.scheduler.has_news()


def test_the_time_limit_ends_even_what_ignores_term(local_jobs, monkeypatch):
    monkeypatch.setattr(machine, "KILL_WAIT", 0.2)
    job = local_jobs.submit("trap '' TERM; setsid sleep 200 & echo $!; wait", placement={"time": 1})
    assert local_jobs.await_end(job)[0].cause == local_jobs.logged_cause(job) == ErrorType.TIMEOUT
    until(lambda: is_gone(int(local_jobs.log(job).split()[0])), "the child's end")


def test_background_processes_end_with_their_element(local_jobs):
    job = local_jobs.submit("sleep 200 & echo $!")
    assert local_jobs.await_end(job)[0].cause is None
    until(lambda: is_gone(int(local_jobs.log(job))), "the child's end")


def test_another_process_sees_and_cancels_a_live_drivers_job(driver, tmp_path):
    _, job = driver()
    jobs = newcomer(tmp_path)
    assert jobs.counts(job) == {"running": 1, "pending": 4}
    jobs.scheduler.cancel(job)
    assert {index: ending.cause for index, ending in jobs.await_end(job).items()} == {
        0: ErrorType.CANCELLED,
        None: ErrorType.CANCELLED,
    }
    assert len(jobs.scheduler.recall([job], 0)) == 2


def test_a_drivers_exit_leaves_its_running_elements_only(driver, tmp_path):
    process, job = driver()
    process.communicate(timeout=60)
    with open(tmp_path / "state" / job.id, "ab") as record:
        record.write(b'{"type":"End')
    jobs = newcomer(tmp_path)
    assert jobs.counts(job) == {"running": 1}
    wide = jobs.submit("true", placement={"cpu": os.cpu_count()})
    assert wide.id != job.id
    assert jobs.counts(wide) == {"pending": 1}

    jobs.scheduler.cancel(job)
    assert jobs.scheduler.has_news()
    assert "running" not in jobs.counts(job)
    assert jobs.logged_cause(job) == ErrorType.CANCELLED
    assert jobs.await_end(wide)[0].cause is None


def test_a_later_driver_enforces_a_dead_ones_time_limit(driver, tmp_path):
    process, job = driver(time_limit=2)
    process.kill()
    process.wait()
    jobs = newcomer(tmp_path)
    jobs.await_counts(job)
    assert jobs.logged_cause(job) == ErrorType.TIMEOUT
