"""What a long run costs the controller."""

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
