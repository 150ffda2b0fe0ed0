import importlib.util
import os

import pytest
from support.jobs import Jobs
from support.simulator.real_scripts import SlurmWithRealScripts

from hpcwdl.scheduler.connect import connect
from hpcwdl.scheduler.local import LocalScheduler
from hpcwdl.scheduler.machine import Share
from hpcwdl.units import GIB

# pyslurm is compiled for one Slurm release, so its tests run wherever someone has installed it.
CLIENTS = ["commands"] + ["pyslurm"] * bool(importlib.util.find_spec("pyslurm"))


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture
def jobs_on(client, tmp_path):
    def jobs_on(cluster, folder=tmp_path, **env):
        env = cluster.env | {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": "", **env}
        return Jobs(connect("slurm", client, env, str(tmp_path / "state")), folder, "short")

    return jobs_on


@pytest.fixture
def slurm_jobs(slurm, jobs_on):
    return jobs_on(slurm)


@pytest.fixture
def local_jobs(tmp_path):
    scheduler = LocalScheduler(os.environ, str(tmp_path / "state"), Share(4, 4 * GIB, ("0", "1")))
    yield Jobs(scheduler, tmp_path, "local")
    for job in {state.job for state in scheduler.poll()}:
        scheduler.cancel(job)


@pytest.fixture(params=["local", "simulated", *CLIENTS])
def jobs(request, tmp_path):
    """Every scheduler in turn."""
    if request.param == "local":
        yield request.getfixturevalue("local_jobs")
        return
    if request.param == "simulated":
        yield Jobs(simulated := SlurmWithRealScripts(), tmp_path, "short")
        simulated.world.end()
        return
    cluster = request.getfixturevalue("slurm")
    yield Jobs(connect("slurm", request.param, cluster.env, str(tmp_path / "state")), tmp_path, "short")
    cluster.clear()
