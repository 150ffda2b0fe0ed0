"""Following a value back to the scatter that it was gathered from, so that it can be told item by item."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hpcwdl.model import Json
from hpcwdl.readers.labels import item_labels
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.graph import BoundFormula, Compute, Graph, Scatter, Slot
from hpcwdl.wdl.language.expressions import Apply, ArrayLiteral, Expr, IfElse, Name, unconverted


class GatherOrigin(NamedTuple):
    """The scatter that an array's items come from, and what has become of them since."""

    scatter: Scatter
    filtered: bool = False  # by select_all
    flattened: bool = False

    @property
    def keeps_positions(self) -> bool:
        return not (self.filtered or self.flattened)


def origin_of(graph: Graph, slot: Slot, known: Mapping[Slot, Json]) -> GatherOrigin | None:
    """`known` has the values outside all scatters, which tell what branch of an if was taken."""
    step = graph.fillers.get(slot)
    if isinstance(step, Scatter):
        return GatherOrigin(step)
    if isinstance(step, Compute) and step.bound and step.source is None:
        if taken := _branch_taken(graph, step.bound, known):
            return origin_of(graph, step.bound.slots[taken], known)
        return _origin(graph, step.bound.formula.expr, step.bound.slots, known)
    return None


def _branch_taken(graph: Graph, bound: BoundFormula, known: Mapping[Slot, Json]) -> str | None:
    """The name that `if defined(a) then a else b` stands for. The checker joins two branches in this way."""
    if not isinstance(expr := unconverted(bound.formula.expr), IfElse):
        return None
    first, second = unconverted(expr.chosen), unconverted(expr.otherwise)
    if not (isinstance(first, Name) and isinstance(second, Name)):
        return None
    step, condition = graph.fillers.get(bound.slots[first.name]), expr.condition
    if str(condition) != f"defined({first})" or not step or step.guard is None or step.guard not in known:
        return None
    return first.name if known[step.guard] is True else second.name


def _origin(
    graph: Graph, expr: Expr, slots: dict[str, Slot], known: Mapping[Slot, Json]
) -> GatherOrigin | None:
    if isinstance(expr := unconverted(expr), Name):
        return origin_of(graph, slots[expr.name], known)
    if not (isinstance(expr, Apply) and len(expr.arguments) == 1):
        return None
    function, argument = expr.function, unconverted(expr.arguments[0])
    parts = argument.items if isinstance(argument, ArrayLiteral) else []
    if function == "select_first" and parts and all(map(_is_empty_array, parts[1:])):
        return _origin(graph, parts[0], slots, known)
    if function == "flatten" and parts:
        scatters = {
            origin and origin.scatter for origin in (_origin(graph, part, slots, known) for part in parts)
        }
        return GatherOrigin(only, flattened=True) if len(scatters) == 1 and (only := scatters.pop()) else None
    if function in ("flatten", "select_all") and (origin := _origin(graph, argument, slots, known)):
        return origin._replace(flattened=True) if function == "flatten" else origin._replace(filtered=True)
    return None


def item_share(
    graph: Graph,
    evaluator: Evaluator,
    slot: Slot,
    gathered: Callable[[Slot], Json],
    known: Mapping[Slot, Json],
) -> list[Json]:
    """The value of a slot that has an origin, as if its scatter had just one item.

    `gathered` gives that item's part of a slot that the scatter fills.
    Raises KeyError for what is not known, and ShardError.
    """
    step = graph.fillers[slot]
    if step.guard is not None and known[step.guard] is not True:
        raise KeyError(slot)
    if not (isinstance(step, Compute) and step.bound):
        return [gathered(slot)]
    taken = _branch_taken(graph, step.bound, known)
    values = {
        name: item_share(graph, evaluator, each, gathered, known) if taken in (None, name) else None
        for name, each in step.bound.slots.items()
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
