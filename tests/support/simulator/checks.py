"""Compares what a simulated run says with what really happened."""

import json

from hpcwdl.errors import ErrorType
from hpcwdl.store import journal, ledger
from hpcwdl.store.reader import RunReader


def check(scenario):
    simulation = scenario.simulation
    run, files = simulation.run, simulation.files
    assert scenario.has_ended, "the run never ended"
    # Once its record is closed, nothing tells that a held job whose whole name was replaced is the run's.
    # And if the controller is away when the run ends, the user is asked to cancel a held job.
    log = files.nodes.get(f"{run.path}/engine.log")
    told = log.data.decode() if log else ""
    held = [job for job in scenario.slurm.jobs.values() if job.is_held]
    excused = sum(job.live for job in held if job.ref.name == "job" or f"`scancel {job.ref.id}`" in told)
    assert scenario.slurm.in_queue == excused, "jobs were left in the queue"
    files.lag, scenario.world.now = 0, scenario.world.now + 3600
    with simulation.installed():
        state, resumed = RunReader(run, snapshot=False).state, RunReader(run).state
        entries = list(ledger.read_entries(run))
        finished = _successes(run, state.job_count)
    assert (resumed.outcome, resumed.failed) == (state.outcome, state.failed), "the snapshot tells otherwise"
    for each in (state, resumed):
        counted = sum(call.succeeded for call in each.calls.values())
        assert counted == len(finished), f"{len(finished)} shards finished, but {counted} were counted"
    _check_results(scenario, state, finished)
    _check_causes(scenario, entries)


def _successes(run, job_count):
    finished = {}
    for job in map(run.job, range(job_count)):
        for name in journal.list_elements(job):
            for record in journal.read_records(job, name)[0]:
                if isinstance(record, journal.Finished) and not record.failure:
                    key = record.outputs["key"]
                    assert key not in finished, f"{key} had finished, and ran again"
                    finished[key] = record.outputs
    return finished


def _check_results(scenario, state, finished):
    simulation = scenario.simulation
    workflow, run, nodes = simulation.workflow, simulation.run, simulation.files.nodes
    folders = {key: outputs["folder"] for key, outputs in finished.items()}
    for key, outputs in finished.items():
        assert outputs["from"] == [folders[each] for each in workflow.needs(key)], f"{key} got a wrong input"
    if state.outcome == "succeeded":
        assert json.loads(nodes[run.outputs].data) == folders, "the outputs are not those that were made"
        assert folders.keys() == workflow.commands.keys(), "it succeeded without every shard"
        return
    failed = json.loads(nodes[run.error].data)["tasks"]
    assert not failed.keys() & finished.keys(), "a finished shard is said to have failed"
    assert scenario.was_cancelled or (failed and state.outcome == "failed"), "nobody cancelled it"
    for key in workflow.commands if not state.stopped else ():
        if all(each in finished for each in workflow.needs(key)):
            assert key in finished or key in failed, f"{key} was ready, and has neither result nor error"


def _check_causes(scenario, entries):
    simulation, names = scenario.simulation, {}
    run, nodes = simulation.run, simulation.files.nodes
    for number, entry in enumerate(entries):
        moment = nodes[f"{run.ledger}/{number}.json"].made
        for event in entry.events:
            if isinstance(event, ledger.Submitting):
                names[event.job] = event.name
            elif isinstance(event, ledger.EndSeen) and event.element:
                element = scenario.slurm.started[event.element, names[event.job]]
                _check_cause(scenario, element, event.ending.cause, moment)
            elif isinstance(event, ledger.Failed):
                _check_failure(scenario, event, moment)


def _true_cause(element):
    return ErrorType.NODE_FAILURE if element.fate == "PROLOG" else element.ending.cause


def _check_cause(scenario, element, cause, moment):
    truth = _true_cause(element)
    unknowable = cause is ErrorType.LOST and not scenario.slurm.can_tell(element, moment)
    in_its_log = element.fate not in (None, "NODE_FAIL")
    assert cause is truth or (unknowable and not in_its_log), f"{cause} was given for {element.ending}"


def _check_failure(scenario, failed, moment):
    cause, key = failed.failure.error_type, failed.shard.key
    command = scenario.simulation.workflow.commands[key]
    if failed.failure.reason == "on a bad node":
        # One failed command tells nothing of its node, and with no other node to be had it must run there.
        is_excusable = (
            cause is ErrorType.COMMAND_FAILED or failed.tries.avoid or scenario.slurm.has_lost_a_node
        )
        assert is_excusable, f"{key} got no try on another node"
    elif cause is ErrorType.COMMAND_FAILED:
        assert failed.tries.own < command.failures, f"the command of {key} is blamed, though it did not fail"
    elif cause is ErrorType.OUT_OF_MEMORY:
        assert command.memory > failed.allocation.memory, f"{key} is blamed for another's memory"
    elif cause is ErrorType.TIMEOUT:
        assert command.seconds > failed.placement.time - 200, f"{key} would have ended within its time"
    elif cause is ErrorType.CANCELLED:
        assert scenario.was_cancelled, f"{key} is said to be cancelled, though nobody did that"
    else:
        own = [each for (name, _), each in scenario.slurm.started.items() if name == failed.element]
        for_some = own or scenario.slurm.started.values()  # one that never started is given an element's
        assert any(
            cause is _true_cause(each)
            or (cause is ErrorType.LOST and not scenario.slurm.can_tell(each, moment))
            for each in for_some
        ), f"no element of {key} ended with {cause}"
