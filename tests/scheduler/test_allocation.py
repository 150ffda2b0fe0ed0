"""What an element learns of its allocation, inside real jobs."""

import json
import shlex
import sys
import time

import pytest

from hpcwdl.units import GIB, MIB

PROGRAM = """
import os, sys, msgspec
from hpcwdl.scheduler.allocation import element_identity, read_allocation
from hpcwdl.scheduler.protocol import Placement
executor = "local" if "HPCWDL_LOCAL_JOB" in os.environ else "slurm"
allocation = read_allocation(executor, Placement("asked", 99, 99))
facts = msgspec.structs.asdict(allocation) | {"is": element_identity(executor)}
print("FOUND", msgspec.json.encode(facts).decode())
"""
PYTHON = shlex.quote(sys.executable)
REPORT = f"{PYTHON} -c {shlex.quote(PROGRAM)}"


def found(jobs, job, index=0):
    jobs.await_end(job)
    lines = jobs.log(job, index).splitlines()
    return [json.loads(line.removeprefix("FOUND")) for line in lines if line.startswith("FOUND")]


@pytest.mark.parametrize(
    ("placement", "cpu", "mebibytes", "gpus"),
    [
        ({"partition": "smt", "cpu": 3}, 4, 300, 0),
        ({"partition": "smt", "cpu": 3, "memory_option": "mem-per-cpu"}, 4, 400, 0),
        ({"partition": "whole"}, 16, 300, 0),
        ({"partition": "gpu", "gpus": 2}, 1, 300, 2),
        ({"partition": "gpu", "gpus": 3, "gpu_type": "a100", "gpu_option": "gpus"}, 1, 300, 3),
        ({"memory_option": "none"}, 1, 1000, 0),
    ],
)
def test_scontrol_and_the_variables_agree_on_the_grant(slurm_jobs, placement, cpu, mebibytes, gpus):
    body = f"{REPORT}; PATH=/nowhere {REPORT}"
    job = slurm_jobs.submit(body, placement={"memory": 300 * MIB, "time": 600, **placement})
    asked, unanswered = found(slurm_jobs, job)
    assert (asked["source"], unanswered["source"]) == ("scontrol", "environment")
    for allocation in (asked, unanswered):
        assert (allocation["cpu"], allocation["memory"]) == (cpu, mebibytes * MIB)
        assert allocation["gpu_ids"] == [str(index) for index in range(gpus)]
        assert allocation["partition"] == placement.get("partition", "short")
        assert allocation["node"] in ("c1", "c2", "h1", "g1")
    assert time.time() < asked["end_time"] <= time.time() + 600


def test_each_element_reads_its_own_gpus_and_identity(slurm_jobs):
    meet = "touch $SLURM_ARRAY_TASK_ID; until [ -e 0 -a -e 1 ]; do sleep 0.1; done"
    body = f"{meet}; unset CUDA_VISIBLE_DEVICES SLURM_JOB_GPUS SLURM_GPUS_ON_NODE; {REPORT}"
    job = slurm_jobs.submit(body, elements=2, placement={"partition": "gpu", "gpus": 2})
    first, last = (found(slurm_jobs, job, index)[0] for index in range(2))
    assert (first["is"], last["is"]) == ([job.id, 0, 0], [job.id, 1, 0])
    assert sorted(first["gpu_ids"] + last["gpu_ids"]) == ["0", "1", "2", "3"]


def test_the_local_share(local_jobs):
    job = local_jobs.submit(REPORT, elements=2, placement={"cpu": 64, "memory": GIB, "gpus": 2})
    [allocation] = found(local_jobs, job, 1)
    wanted = {"cpu": 4, "memory": GIB, "gpu_ids": ["0", "1"], "source": "local", "is": [job.id, 1, 0]}
    assert wanted.items() <= allocation.items()


def test_an_element_trims_its_own_array(slurm_jobs):
    program = """
import os
from hpcwdl.scheduler.allocation import element_identity, node_client
from hpcwdl.scheduler.protocol import JobRef
array = JobRef(element_identity("slurm")[0], os.environ["SLURM_JOB_NAME"])
node_client("slurm").cancel(array, pending_only=True)
"""
    job = slurm_jobs.submit(f"{PYTHON} -c {shlex.quote(program)}", elements=50, max_parallel=1)
    endings = slurm_jobs.await_end(job)
    assert {index: ending.cause for index, ending in endings.items()} == {0: None, None: "Cancelled"}
