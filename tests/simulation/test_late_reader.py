"""A host that sees the ledger's decisions before the records that they rest on."""

import pytest
from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.site.settings import HelperTable, NodeTable, Site
from hpcwdl.store.reader import RunReader


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("only_saves", [False, True])
def test_a_reader_that_is_behind_forgets_no_finished_shard(seed, only_saves):
    world, durations = World(seed), iter([1, 1, 600, 600, 1])
    workflow = Workflow(2, 2, lambda: Command(next(durations)), time=3600)
    site = Site(helper=HelperTable(enabled=False), node=NodeTable(pack_window=0))
    simulation = Simulation(world, workflow, site, lag=55)
    simulation.files.prompt_hosts.add("login1")
    run, nodes = simulation.run, simulation.files.nodes
    with simulation.installed():
        first = simulation.submit("login1", wait=True)
        world.run(50, lambda: run.log in nodes and b"-0) has ended" in nodes[run.log].data)
        assert world.now < 20, "the first array should have been closed before its records show elsewhere"
        world.kill(first)
        nodes.pop(run.snapshot, None)
        nodes[run.cache].names.pop("snapshot", None)
        if only_saves:
            simulation.command("login2", "reader", lambda _: RunReader(run).save(b""))
        world.after(100 * only_saves, simulation.wait, "login2")
        world.run(3600)
    assert run.outputs in nodes
    assert not [path for path in nodes if ".try" in path]
