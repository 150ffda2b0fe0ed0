"""What can be told of a workflow's outputs and labels before it has ended."""

from collections.abc import Callable, Iterator

from hpcwdl.errors import ShardError
from hpcwdl.model import Json
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.gathered import GatherOrigin, item_share, origin_of
from hpcwdl.wdl.graph import Graph, Scatter, Slot
from hpcwdl.wdl.plan_state import PlanState


class OutputsSoFar:
    """Reads a plan's state for the outputs that are known, whole or item by item."""

    def __init__(
        self, graph: Graph, state: PlanState, evaluator: Evaluator, row_labels: Callable[[], list[str]]
    ) -> None:
        self._graph, self._state, self._evaluator, self._row_labels = graph, state, evaluator, row_labels
        self._scatters = [step for step in graph.root.steps if isinstance(step, Scatter)]
        self._gathers = {outer: inner for step in self._scatters for inner, outer in step.gathers.items()}

    def _outputs(self) -> list[tuple[str, Slot, GatherOrigin | None]]:
        graph, known = self._graph, self._state.root.values
        return [
            (f"{graph.name}.{name}", slot, origin_of(graph, slot, known))
            for name, slot in graph.outputs.items()
        ]

    def by_label(self) -> Iterator[tuple[str, str, Json]]:
        for name, slot, origin in self._outputs():
            if origin and (labels := self._labels(origin.scatter)):
                for item, label in enumerate(labels):
                    yield from ((label, name, value) for value in self._item_value(slot, origin, item))
            elif slot in self._state.root.values:
                yield "", name, self._state.root.values[slot]
            elif (value := self._partial(slot, origin)) and any(item is not None for item in value):
                yield "", name, value

    def with_nulls(self) -> dict[str, Json]:
        known = self._state.root.values
        return {
            name: known[slot] if slot in known else self._partial(slot, origin)
            for name, slot, origin in self._outputs()
        }

    def finished_labels(self) -> dict[str, bool]:
        finished: dict[str, bool] = {}
        for scatter in self._scatters:
            expansion = self._state.expansions.get((scatter.number, ()))
            for item, label in enumerate(self._labels(scatter)):
                ended = expansion.is_finished(item) if expansion else scatter.number in self._state.labels
                finished[label] = finished.get(label, True) and ended
        return finished

    def take_newly_finished(self) -> list[tuple[str, tuple[int, ...], dict[str, Json]]]:
        newly_finished, self._state.newly_finished = self._state.newly_finished, {}
        found: list[tuple[str, tuple[int, ...], dict[str, Json]]] = []
        traced = self._outputs() if newly_finished else []
        for number, scatter in enumerate(self._scatters):
            own = [(name, slot, at) for name, slot, at in traced if at and at.scatter is scatter]
            for item in newly_finished.get(scatter.number, ()):
                outputs = {name: v for name, slot, at in own for v in self._item_value(slot, at, item)}
                index = (item, number) if len(self._scatters) > 1 else (item,)
                found.append((self._labels(scatter)[item], index, outputs))
        return found

    def _labels(self, scatter: Scatter) -> list[str]:
        return (
            self._row_labels() if scatter is self._graph.rows else self._state.labels.get(scatter.number, [])
        )

    def _item_value(self, slot: Slot, origin: GatherOrigin, item: int) -> list[Json]:
        """One item's value of an output, or nothing."""
        share = self._share(slot, origin, item)
        return [] if not share else [share] if origin.flattened else share

    def _partial(self, slot: Slot, origin: GatherOrigin | None) -> list[Json] | None:
        expansion = origin and self._state.expansions.get((origin.scatter.number, ()))
        if not (origin and expansion):
            return None
        gap = [None] * origin.keeps_positions
        return [value for item in range(expansion.count) for value in self._share(slot, origin, item) or gap]

    def _share(self, slot: Slot, origin: GatherOrigin, item: int) -> list[Json] | None:
        root = self._state.root.values
        expansion = self._state.expansions.get((origin.scatter.number, ()))

        def gathered(outer: Slot) -> Json:
            if expansion is None:
                return root[outer][item]
            inner = self._gathers[outer]
            if expansion.is_finished(item):
                return expansion.gathered[inner][item]
            return expansion.live[item].values[inner]

        try:
            return item_share(self._graph, self._evaluator, slot, gathered, root)
        except (KeyError, ShardError):  # not known yet; or wrong, which the whole output will report
            return None
