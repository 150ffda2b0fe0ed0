"""Runs that nobody attends, where every job waits an hour."""

import json

import pytest
from support.simulator.simulation import Simulation
from support.simulator.workflow import Command, Workflow
from support.simulator.world import World

from hpcwdl.errors import ErrorType
from hpcwdl.site.settings import Site

MINUTE, HOUR = 60, 3600


def play(workflow, *, before=lambda _: None, wait=HOUR, **cluster):
    world = World(0)
    simulation = Simulation(world, workflow, Site(), lag=0, **{"slots": 8} | cluster)
    simulation.slurm.least_wait = wait
    run, nodes = simulation.run, simulation.files.nodes
    with simulation.installed():
        before(simulation)
        simulation.submit("login1", wait=False)
        world.run(100 * HOUR, lambda: run.outputs in nodes or run.error in nodes)
    simulation.errors = json.loads(nodes[run.error].data) if run.error in nodes else None
    assert simulation.errors or run.outputs in nodes, "the run never ended"
    return simulation


def test_short_steps_wait_in_the_queue_only_where_they_grow():
    simulation = play(Workflow(4, 5, lambda: Command(20), time=5 * MINUTE, cpus=(2, 8, 4, 1, 2)))
    assert simulation.errors is None
    assert simulation.world.now < 2 * HOUR + 10 * MINUTE


def test_a_long_step_waits_once_and_not_behind_a_helper_job():
    simulation = play(Workflow(3, 3, lambda: Command(2 * HOUR), time=3 * HOUR, cpus=(8, 1, 8)))
    assert simulation.world.now < 4 * 3 * HOUR + 10 * MINUTE
    assert len(simulation.executions) == 10


def test_a_shard_that_needs_nearly_all_its_time_runs_once():
    seconds = iter([55, 285, 1])
    simulation = play(Workflow(1, 2, lambda: Command(next(seconds)), time=5 * MINUTE))
    assert (simulation.errors, len(simulation.executions)) == (None, 3)
    assert simulation.world.now < HOUR + 7 * MINUTE


def test_whole_nodes_are_filled():
    simulation = play(Workflow(40, 1, lambda: Command(HOUR), time=2 * HOUR), node_cpus=16, nodes=9, slots=1)
    elements = [each for each in simulation.slurm.started.values() if each.job.spec.elements]
    assert (simulation.errors, len(elements)) == (None, 3)
    assert simulation.world.now < 2 * HOUR + 5 * MINUTE


def test_max_parallel_counts_the_shards_on_whole_nodes():
    workflow = Workflow(40, 1, lambda: Command(HOUR), time=2 * HOUR)
    simulation = play(workflow, node_cpus=16, nodes=9, slots=1, max_parallel=20, wait=0)
    assert 2 * HOUR < simulation.world.now < 2 * HOUR + 5 * MINUTE


@pytest.mark.parametrize("fault", [ErrorType.CONTAINER, ErrorType.COMMAND_FAILED])
def test_a_bad_node_fails_no_shard_and_takes_few(fault):
    workflow = Workflow(80, 1, lambda: Command(HOUR), time=2 * HOUR)
    simulation = play(workflow, before=lambda each: each.bad_nodes.update(node1=fault), nodes=4, wait=0)
    assert simulation.errors is None
    assert 0 < sum(node == "node1" for _, node in simulation.executions) <= 8 * 3


@pytest.mark.parametrize("nodes", [1, 3, 12])
def test_a_typo_is_not_run_for_every_shard(nodes):
    simulation = play(
        Workflow(600, 1, lambda: Command(0.1, failures=9), time=HOUR), nodes=nodes, slots=2, wait=0
    )
    causes = [entry["errorType"] for entry in simulation.errors["tasks"].values()]
    assert len(simulation.executions) < 400
    assert "step0 was paused" in simulation.errors["reason"]
    assert (len(causes), set(causes)) == (600, {"CommandFailed", "Cancelled"})


def test_a_few_bad_rows_among_long_shards_pause_nothing():
    commands = (Command(0.1, failures=9) if i % 4 == 0 else Command(HOUR) for i in range(600))
    simulation = play(Workflow(600, 1, commands.__next__, time=2 * HOUR), nodes=30, slots=16, wait=0)
    causes = [entry["errorType"] for entry in simulation.errors["tasks"].values()]
    assert causes == ["CommandFailed"] * 150


def test_a_run_outlives_its_element_and_its_helper_job():
    def strike(simulation):
        simulation.slurm.failing_prologs = 1
        [element] = simulation.slurm.running()
        simulation.world.kill(element.process)

    def before(simulation):
        simulation.world.after(HOUR / 2, strike, simulation)

    simulation = play(Workflow(1, 1, lambda: Command(HOUR), time=2 * HOUR), before=before, wait=0)
    assert (simulation.errors, simulation.slurm.failing_prologs) == (None, 0)
