"""Calls that are the same in every row, which `--once` runs a single time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from hpcwdl.errors import Problems, did_you_mean
from hpcwdl.model import Json
from hpcwdl.wdl.graph import Compute, Graph, Invoke, Scatter, Slot, Step

_MOST_SUGGESTED = 10
_MOST_STEPS_SEARCHED = 5000  # for suggestions, whose cost grows faster than a workflow


class Variation:
    """Finds, while a table is read, the columns whose values are not the same in every row."""

    def __init__(self, columns: Iterable[str], common: dict[str, Json], place: Callable[[int], str]) -> None:
        self.varying: dict[str, str] = {}  # each with the first row in which it differs from those before
        self._place = place
        self._defaults = {name: repr(common.get(name, ...)) for name in columns}
        self._same: dict[str, str] | None = None

    def watch(self, rows: Iterable[tuple[int, dict[str, Json]]]) -> Iterator[dict[str, Json]]:
        for number, row in rows:
            if self._same is None:
                self._same = {name: self._value(row, name) for name in self._defaults}
            for name in [name for name, value in self._same.items() if self._value(row, name) != value]:
                self.varying[name] = self._place(number)
                del self._same[name]
            yield row

    def _value(self, row: dict[str, Json], name: str) -> str:
        """As text, since two Maps are equal in Python whatever their order."""
        return repr(row[name]) if name in row else self._defaults[name]


def choose_calls(graph: Graph, names: Sequence[str], varying: dict[str, str]) -> list[str]:
    """The calls of tasks that the names stand for, as in `Invoke.call`. Raises BadInput."""
    problems, chosen = Problems(), dict[Invoke, None]()
    calls = [step for step in graph.steps if isinstance(step, Invoke) and step.call]
    for name in names:
        spellings = (f".{name}.", f".{name.removeprefix(f'{graph.name}.')}.")
        if not (found := [step for step in calls if f"{step.call}.".startswith(spellings)]):
            known = [step.call[1:] for step in calls]
            near = did_you_mean(name, known) or f"; its calls are {', '.join(known[:20])}" * bool(known)
            problems.add(f"--once: {graph.name} has no call {name}{near}")
        chosen |= dict.fromkeys(found)
    problems.raise_any()
    search = _InputTracer(graph, varying)
    causes = {step.call[1:]: cause for step in chosen if (cause := search.difference(step, chosen))}
    for name, cause in causes.items():
        problems.add(f"--once: the inputs of {name} differ among the rows: {cause}")
    problems.raise_any()
    return list(dict.fromkeys(step.call for step in chosen))


def suggestion(graph: Graph, once: Collection[str], varying: dict[str, str], rows: int) -> str | None:
    if rows < 2 or len(graph.steps) > _MOST_STEPS_SEARCHED:
        return None
    calls = [step for step in graph.steps if isinstance(step, Invoke) and step.call]
    search, same = _InputTracer(graph, varying), {step for step in calls if step.call in once}
    names: list[str] = []  # each after those that it needs
    while len(names) < _MOST_SUGGESTED:
        rest = [step for step in calls if step not in same]
        unfit = {
            step.call
            for step in rest
            if step.task.meta.get("volatile") is True or search.difference(step, same)
        }
        if not (more := [step for step in rest if step.call not in unfit]):
            break
        same.update(more)
        names += list(dict.fromkeys(step.call[1:] for step in more))[: _MOST_SUGGESTED - len(names)]
    if not names:
        return None
    verb, each = ("gets", "it") if len(names) == 1 else ("get", "each")
    return (
        f"{', '.join(names)} {verb} the same inputs in all {rows:,} rows; unless these are replicates, "
        f"{' '.join(f'--once {name}' for name in names)} runs {each} a single time"
    )


class _InputTracer:
    """Follows a call's inputs back to what they are made from."""

    def __init__(self, graph: Graph, varying: dict[str, str]) -> None:
        self._graph = graph
        self._varying = {
            slot: (name, varying[name]) for name, slot in graph.columns.items() if name in varying
        }
        self._namesakes = Counter(step.call for step in graph.steps if isinstance(step, Invoke))
        scatters = [step for step in graph.steps if isinstance(step, Scatter)]
        self._variables = {step.variable: step for step in scatters}
        self._gathers = {outer: inner for step in scatters for inner, outer in step.gathers.items()}

    def difference(self, call: Invoke, once: Collection[Invoke]) -> str | None:
        """Why its inputs may differ from row to row, if they may."""
        pending = [*call.needs, *call.given.values(), *call.overrides.values()]
        seen = self._conditions(call)  # which all hold wherever it runs
        if self._namesakes[call.call] > 1:  # one shard cannot stand for the calls of several branches
            pending, seen = [*pending, *seen], set()
        while pending:
            if (slot := pending.pop()) in seen:
                continue
            seen.add(slot)
            if slot in self._varying:
                return "they depend on the column {}, which changes at {}".format(*self._varying[slot])
            step = self._graph.fillers.get(slot) or self._variables.get(slot)
            if isinstance(step, Invoke) and step not in once:
                name = step.call[1:]
                return f"it needs {name}, which runs for each row; if it need not, add --once {name}"
            if isinstance(step, (Compute, Scatter)):
                pending += step.needs
            if slot in self._gathers:
                pending.append(self._gathers[slot])
            if step and step.guard is not None:
                pending.append(step.guard)
        return None

    def _conditions(self, call: Invoke) -> set[Slot]:
        found: set[Slot] = set()
        around: list[Step] = [call, *call.block.path]
        for step in around:  # which grows meanwhile
            if step.guard is not None:
                found.add(step.guard)
                around.append(self._graph.fillers[step.guard])
        return found
