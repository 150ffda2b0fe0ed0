"""Which calls of a run's workflow follow which, worked out from the text of its documents."""

from hpcwdl.store.folder import RunFolder
from hpcwdl.wdl.graph import Graph, Invoke, Scatter, Slot, Step
from hpcwdl.wdl.stored import ProgramCopy


def call_graph(run: RunFolder, most_calls: int) -> dict[str, list[str]]:
    """Each call of a task, with those that it waits for. Empty if there are more than `most_calls`."""
    copy = ProgramCopy(RunFolder(run.path, read_only=True), "wdl")
    graph = Graph(copy.program().target(copy.manifest().task), (), None)
    calls = [step for step in graph.steps if isinstance(step, Invoke)]
    if len(calls) > most_calls:
        return {}
    scatters = (step for step in graph.steps if isinstance(step, Scatter))
    gathered = {outer: inner for step in scatters for inner, outer in step.gathers.items()}
    found: dict[str, list[str]] = {}
    for step in calls:  # the branches of an if may each have a call of one name
        name = graph.name + step.call
        found[name] = list(dict.fromkeys([*found.get(name, ()), *_awaited(graph, step, gathered)]))
    return found


def _awaited(graph: Graph, call: Invoke, gathered: dict[Slot, Slot]) -> list[str]:
    found, seen, pending = {}, set(), _needs(call)
    while pending:
        if (slot := pending.pop()) in seen:
            continue
        seen.add(slot)
        step = graph.fillers.get(slot)
        if slot in gathered:
            pending.append(gathered[slot])
        elif isinstance(step, Invoke):
            found[step.number] = graph.name + step.call
        elif step:
            pending += _needs(step)
    return [found[number] for number in sorted(found)]


def _needs(step: Step) -> list[Slot]:
    """Its own, and those of the scatters and conditions around it."""
    return [
        slot for each in (step, *step.block.path) for slot in (*each.needs, each.guard) if slot is not None
    ]
