"""Helper jobs where squeue answers from a cache, and so lacks the newest jobs."""

import pytest
from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.site.settings import Site
from hpcwdl.store.reader import RunReader

MINUTE, HOUR = 60, 3600


def cached_cluster(**traits):
    workflow = Workflow(2, 2, lambda: Command(HOUR), time=2 * HOUR)
    simulation = Simulation(World(0), workflow, Site(), lag=0, **traits)
    simulation.slurm.listing_lag = 30
    return simulation


def queued_helpers(simulation):
    return {job.ref.id for job in simulation.slurm.jobs.values() if job.live and not job.spec.elements}


def recorded_helpers(simulation):
    return {job.id for job in RunReader(simulation.run).state.helper_jobs()}


@pytest.mark.parametrize("rename", [str, "lab_{}".format, lambda _: "job"])
def test_a_helper_job_that_is_replaced_before_squeue_shows_it_is_cancelled(rename):
    simulation = cached_cluster(forbids_updates=True, quota=3, rename=rename)
    simulation.slurm.least_wait = HOUR
    with simulation.installed():
        simulation.submit("login1", wait=False)
        simulation.world.run(MINUTE)
        assert "100" in simulation.slurm.jobs and "100" not in recorded_helpers(simulation)
        assert queued_helpers(simulation) == recorded_helpers(simulation) != set()


def test_a_closed_helper_job_that_starts_after_all_counts_again():
    """Its scancel is lost. It then finds no room for a successor, and goes back into the queue itself."""
    simulation = cached_cluster(forbids_updates=True, quota=3)
    slurm, world = simulation.slurm, simulation.world
    slurm.least_wait, cancel, slurm.cancel = HOUR, slurm.cancel, lambda *_, **__: None
    with simulation.installed():
        simulation.submit("login1", wait=False)
        world.run(MINUTE)
        slurm.cancel, slurm.jobs["100"].eligible = cancel, 0
        slurm.other_jobs = 1
        slurm._pass_soon()
        world.run(10 * MINUTE)
        assert queued_helpers(simulation) == recorded_helpers(simulation) == {"100"}
        slurm.other_jobs = 0
        world.run(100 * HOUR)
    assert simulation.run.outputs in simulation.files.nodes


def test_a_helper_job_that_squeue_still_calls_pending_can_go_back_into_the_queue():
    simulation = cached_cluster(quota=2)
    simulation.slurm.least_wait = MINUTE
    with simulation.installed():
        simulation.submit("login1", wait=False)
        simulation.world.run(100 * HOUR)
    assert simulation.slurm.jobs == {} and simulation.run.outputs in simulation.files.nodes
    assert any(element.fate == "REQUEUED" for element in simulation.slurm.started.values())
