"""Runs that meet a full job quota."""

from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.site.settings import Site

HOUR = 3600


def test_a_quota_that_only_sbatch_tells_of_is_not_tried_every_minute():
    world, workflow = World(0), Workflow(4, 1, lambda: Command(10 * HOUR), time=20 * HOUR)
    simulation = Simulation(world, workflow, Site(), lag=0, quota=3, tells_quota=False)
    with simulation.installed():
        simulation.submit("login1", wait=False)
        world.run(12 * HOUR)  # by now one element runs, and a shard waits for room
        before = simulation.slurm.requests["sbatch"]
        world.run(18 * HOUR)
        assert simulation.slurm.requests["sbatch"] - before < 10 * 6
        world.run(31 * HOUR)
    assert simulation.run.outputs in simulation.files.nodes


def test_a_run_that_waits_for_room_in_the_quota_survives_a_full_disk():
    world = World(0)
    simulation = Simulation(world, Workflow(2, 2, lambda: Command(1), time=HOUR), Site(), lag=0, quota=5)
    simulation.slurm.other_jobs = 5
    with simulation.installed():
        simulation.submit("login1", wait=False)
        world.after(100, setattr, simulation.files, "is_full", True)
        world.after(500, setattr, simulation.files, "is_full", False)
        world.after(900, setattr, simulation.slurm, "other_jobs", 0)
        world.run(HOUR)
    assert simulation.run.outputs in simulation.files.nodes
