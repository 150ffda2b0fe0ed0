"""Following a value back to the scatter that it was gathered from, so that it can be told item by item."""

from collections.abc import Callable
from typing import NamedTuple

from hpcwdl.model import Json
from hpcwdl.readers.labels import item_labels
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.graph import Compute, Graph, Scatter, Slot
from hpcwdl.wdl.language.expressions import Apply, ArrayLiteral, Expr, Name, unconverted


class GatherOrigin(NamedTuple):
    """The scatter that an array's items come from, and what has become of them since."""

    scatter: Scatter
    filtered: bool = False  # by select_all
    flattened: bool = False

    @property
    def keeps_positions(self) -> bool:
        return not (self.filtered or self.flattened)


def origin_of(graph: Graph, slot: Slot) -> GatherOrigin | None:
    step = graph.fillers.get(slot)
    if isinstance(step, Scatter):
        return GatherOrigin(step)
    if isinstance(step, Compute) and step.bound and step.source is None:
        return _origin(graph, step.bound.formula.expr, step.bound.slots)
    return None


def _origin(graph: Graph, expr: Expr, slots: dict[str, Slot]) -> GatherOrigin | None:
    if isinstance(expr := unconverted(expr), Name):
        return origin_of(graph, slots[expr.name])
    if not (isinstance(expr, Apply) and len(expr.arguments) == 1):
        return None
    function, argument = expr.function, unconverted(expr.arguments[0])
    parts = argument.items if isinstance(argument, ArrayLiteral) else []
    if function == "select_first" and parts and all(map(_is_empty_array, parts[1:])):
        return _origin(graph, parts[0], slots)
    if function == "flatten" and parts:
        scatters = {origin and origin.scatter for origin in (_origin(graph, part, slots) for part in parts)}
        return GatherOrigin(only, flattened=True) if len(scatters) == 1 and (only := scatters.pop()) else None
    if function in ("flatten", "select_all") and (origin := _origin(graph, argument, slots)):
        return origin._replace(flattened=True) if function == "flatten" else origin._replace(filtered=True)
    return None


def item_share(
    graph: Graph,
    evaluator: Evaluator,
    slot: Slot,
    gathered: Callable[[Slot], Json],
    is_on: Callable[[Slot], bool],
) -> list[Json]:
    """The value of a slot that has an origin, as if its scatter had just one item.

    `gathered` gives that item's part of a slot that the scatter fills, and `is_on` the value of a condition.
    Raises KeyError where these do, and ShardError.
    """
    step = graph.fillers[slot]
    if step.guard is not None and not is_on(step.guard):
        raise KeyError(slot)
    if not (isinstance(step, Compute) and step.bound):
        return [gathered(slot)]
    values = {
        name: item_share(graph, evaluator, each, gathered, is_on) for name, each in step.bound.slots.items()
    }
    return evaluator.evaluate(step.bound.formula, values, step.name)  # type: ignore[no-any-return]


def parallel_arrays(scatter: Scatter) -> list[Slot]:
    """The named arrays that a scatter goes along: `a`, `zip(a, b)` or `range(length(a))`."""
    if not scatter.bound:
        return []
    slots, pending, found = scatter.bound.slots, [scatter.bound.formula.expr], []
    while pending:
        if isinstance(expr := unconverted(pending.pop(0)), Name):
            found.append(slots[expr.name])
        elif isinstance(expr, Apply) and expr.function == "zip":
            pending += expr.arguments
        elif isinstance(expr, Apply) and expr.function == "range":
            inner = unconverted(expr.arguments[0])
            pending += inner.arguments if isinstance(inner, Apply) and inner.function == "length" else []
    return found


def scatter_labels(items: list[Json], scatter: Scatter, chosen: str | None) -> list[str]:
    """`chosen` is what --label names: a member of the items, or the scatter's variable."""
    return item_labels(items, chosen) or (item_labels(items) if chosen == scatter.name else [])


def _is_empty_array(expr: Expr) -> bool:
    return isinstance(expr := unconverted(expr), ArrayLiteral) and not expr.items
