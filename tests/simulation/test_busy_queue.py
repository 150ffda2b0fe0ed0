"""Runs with no `wait`, where every job waits an hour."""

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


def test_a_rack_of_bad_nodes_fails_nothing_while_long_shards_run_on_the_others():
    def spoil(simulation):
        simulation.bad_nodes.update({f"node{number}": ErrorType.CONTAINER for number in range(6)})

    workflow = Workflow(120, 1, lambda: Command(HOUR), time=2 * HOUR)
    assert play(workflow, before=spoil, nodes=20, slots=2, wait=0).errors is None


def test_the_last_retry_is_not_spent_on_the_node_of_the_others():
    def spoil(simulation):
        simulation.bad_nodes.update(node0=ErrorType.COMMAND_FAILED)

    workflow = Workflow(2, 3, lambda: Command(MINUTE), time=HOUR, max_retries=2)
    assert play(workflow, before=spoil, nodes=2, wait=0).errors is None


def test_a_long_shard_that_needs_all_its_time_runs_once():
    seconds = iter([5 * MINUTE, 24 * HOUR - MINUTE, 1])
    simulation = play(Workflow(1, 2, lambda: Command(next(seconds)), time=24 * HOUR), wait=0)
    assert (simulation.errors, len(simulation.executions)) == (None, 3)


def test_a_slow_shard_does_not_keep_its_nodes_other_cpus_idle():
    commands = (Command(10 * HOUR if i % 16 == 0 else 20 * MINUTE) for i in range(64))
    workflow = Workflow(64, 1, commands.__next__, time=12 * HOUR)
    assert play(workflow, node_cpus=16, nodes=9, slots=1, max_parallel=16, wait=0).world.now < 12 * HOUR


def test_steps_that_become_ready_one_by_one_stay_on_their_whole_node():
    commands = iter([*(Command(HOUR + MINUTE * i) for i in range(16)), *[Command(2 * HOUR)] * 16, Command(1)])
    simulation = play(
        Workflow(16, 2, commands.__next__, time=3 * HOUR), node_cpus=16, nodes=9, slots=1, wait=MINUTE
    )
    assert sum(bool(each.job.spec.elements) for each in simulation.slurm.started.values()) <= 2


def test_no_element_runs_the_shards_of_an_array_that_a_person_has_cancelled():
    def cancel(simulation):
        [array] = [job for job in simulation.slurm.jobs.values() if job.spec.elements and job.pending]
        simulation.slurm.cancel(array.ref)

    commands = iter([Command(1), Command(5 * MINUTE), Command(1), Command(1), Command(1)])
    workflow = Workflow(2, 2, commands.__next__, time=8 * MINUTE, cpus=(4, 1))

    def before(simulation):
        # With its other element gone, the small step has to be submitted.
        simulation.site.node.linger = 0
        simulation.world.after(HOUR + 2 * MINUTE, cancel, simulation)

    simulation = play(workflow, before=before)
    assert simulation.errors["tasks"]["step1[0]"]["errorType"] == "Cancelled"


def test_a_free_try_is_given_once_even_if_no_other_node_is_to_be_had():
    def before(simulation):
        simulation.bad_nodes.update(node0=ErrorType.COMMAND_FAILED)
        simulation.slurm.fail_node("node1", 1000 * HOUR)

    simulation = play(Workflow(3, 1, lambda: Command(1), time=HOUR), before=before, nodes=2, wait=0)
    assert (len(simulation.errors["tasks"]), len(simulation.executions)) == (3, 6)
