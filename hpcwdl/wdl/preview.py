"""What can be told of a run's calls before anything has run: their images, requests and numbers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from hpcwdl.containers.references import anchored
from hpcwdl.errors import BadInput, ShardError
from hpcwdl.model import Json, Shard
from hpcwdl.readers.labels import label_columns
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.transfer.urls import is_url
from hpcwdl.wdl.attributes import (
    IMAGES,
    NO_DEFAULTS,
    TIMES_OF_NO_FIXED_UNIT,
    BadAttribute,
    Defaults,
    RuntimeRequest,
    interpret,
)
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.gathered import parallel_arrays, scatter_labels
from hpcwdl.wdl.graph import Compute, Graph, Invoke, Scatter, Slot, Step
from hpcwdl.wdl.language.program import Declaration, Formula, Task
from hpcwdl.wdl.language.types import Kind, Type, paths_in
from hpcwdl.wdl.places import PlanPlace
from hpcwdl.wdl.provided_values import task_before_start
from hpcwdl.wdl.url_inputs import urls_in

# Leaving one of these out cannot make a request look impossible that is not.
_SAFE_TO_OMIT = {
    *IMAGES,
    "cpu",
    "cpus",
    "memory",
    "memory_mb",
    "disks",
    "time",
    "time_minutes",
    "runtime_minutes",
}


class _PreviewPlace(PlanPlace):
    """A place that fetches and writes nothing."""

    def readable(self, path: str) -> str:
        if is_url(path := self.buckets.mapped(path)):
            raise ValueError("not fetched yet")
        return self.locate(path)

    def write(self, content: bytes, suffix: str) -> str:
        raise ValueError("not written yet")


class Preview:
    """Works out the images, requests and numbers of a run's calls from its inputs alone."""

    def __init__(
        self,
        graph: Graph,
        common: dict[str, Json],
        base: str,
        rows: int | None = None,
        defaults: Defaults = NO_DEFAULTS,
        buckets: Mapping[str, str] | None = None,
    ) -> None:
        self.graph = graph
        self.rows = rows
        self._base = base
        self._defaults = defaults
        self._place = _PreviewPlace(RunFolder(""), base, SeenFiles(RunFolder("", read_only=True)))
        self._place.buckets.places = buckets or {}
        self._evaluator = Evaluator(self._place)
        self._known = {slot: common[name] for name, slot in graph.common.items()}
        self._tried: set[Slot] = set()
        self._calls = [step for step in graph.steps if isinstance(step, Invoke) and self._count(step) != 0]

    def images(self) -> list[tuple[str, ...]]:
        found = [needs.images for step in self._calls if (needs := self._needs(step)[0])]
        return list(dict.fromkeys(names for images in found for names in images))

    def urls(self) -> list[str]:
        """Those in the calls' inputs, in their tasks' declarations, and in what they are scattered over."""
        bounds = {scatter.bound: None for step in self._calls for scatter in step.block.path}
        typed = [
            (value, bound.formula.type)
            for bound in bounds
            if bound and bound.formula.type.holds_paths
            for value in self._evaluate(bound.formula, self._values(bound.slots))
        ]
        return [
            url for value, wdl_type in (*typed, *self._files(self._calls)) for url in urls_in(value, wdl_type)
        ]

    def needed_files(self) -> Iterator[str]:
        """The paths and URLs that are given to the calls which are sure to run."""
        for value, wdl_type in self._files(filter(self._count, self._calls)):
            yield from paths_in(value, wdl_type)

    def to_fetch(self, urls: Iterable[str]) -> Iterator[str]:
        """The URLs as `[buckets]` has them, without those that it makes local."""
        for url in urls:
            with suppress(ShardError):  # the shard that takes it will say what is wrong
                yield from filter(is_url, [self._place.buckets.mapped(url)])

    def unitless(self) -> Iterator[tuple[Task, dict[str, Json]]]:
        """The task of each call that may run, with its attributes that lack a unit, if they can be told."""
        for step in self._calls:
            needs, unknown = self._needs(step)
            if needs and needs.unitless:
                yield step.task, needs.unitless
            for name in (
                unknown.intersection(TIMES_OF_NO_FIXED_UNIT) if needs and not needs.request.time else ()
            ):
                if self._lacks_unit(step, name):
                    yield step.task, {name: None}

    def _lacks_unit(self, step: Invoke, name: str) -> bool:
        """Of a time that is computed from numbers alone, any values for them show whether it has a unit."""
        formula = step.task.runtime.get(name) or step.task.hints.get(name)
        if (
            not formula
            or step.overrides
            or not all(each.kind in (Kind.INT, Kind.FLOAT) for each in formula.needs.values())
        ):
            return False
        with suppress(BadAttribute):
            tried = self._evaluate(formula, dict.fromkeys(formula.needs, 1))
            return any(interpret({name: value}, {}, {}, self._defaults).unitless.get(name) for value in tried)
        return False

    def _files(self, calls: Iterable[Invoke]) -> Iterator[tuple[Json, Type]]:
        for step in calls:
            task = step.task
            files = [
                d for d in task.declarations if d in task.for_paths or (d.is_input and d.type.holds_paths)
            ]
            known = self._declared(step, files)
            yield from ((known[each.name], each.type) for each in files if each.name in known)

    def uses_images(self) -> bool:
        for step in self._calls:
            needs, unknown = self._needs(step)
            if (needs and needs.images) or unknown.intersection(IMAGES):
                return True
        return False

    def totals(self) -> dict[str, int]:
        return {self.graph.name + step.call: count for step in self._calls if (count := self._count(step))}

    def foreseen(self) -> Iterator[Shard]:
        """An example shard for each call that is sure to run."""
        for step in self._calls:
            needs, unknown = self._needs(step)
            if needs and self._count(step) and unknown <= _SAFE_TO_OMIT:
                call = self.graph.name + step.call
                shard = Shard(call, call, step.task.name, "wdl", step.task.id, request=needs.request)
                if unknown.isdisjoint(IMAGES):
                    shard.images = anchored(needs.images, self._base)
                yield shard

    def require_labels(self, chosen: str) -> None:
        """Raises BadInput unless some scatter has, or may turn out to have, labels by this name."""
        for step in self.graph.steps:
            if not (isinstance(step, Scatter) and step.bound):
                continue
            known = self._evaluate(step.bound.formula, self._values(step.bound.slots))
            arrays = known + [self._known[slot] for slot in parallel_arrays(step) if self._learn(slot)]
            if any(isinstance(array, list) and scatter_labels(array, step, chosen) for array in arrays):
                return
            types = [step.bound.formula.type, *step.bound.formula.needs.values()]
            if not any(known) and (chosen == step.name or any(_may_have(each, chosen) for each in types)):
                return
        raise BadInput(
            f"--label: no scatter of {self.graph.name} has a variable or a member {chosen} with a name of "
            "its own for each item; name another, or leave --label out"
        )

    def _count(self, step: Step) -> int | None:
        """How many times a step will be performed, if that can be told."""
        factors: list[int | None] = []
        for each in (step, *step.block.path):
            if each.guard is not None:
                factors.append(int(self._known[each.guard] is True) if self._learn(each.guard) else None)
        rows = 1 if isinstance(step, Invoke) and step.once else self.rows
        for scatter in step.block.path:
            items = (
                self._evaluate(scatter.bound.formula, self._values(scatter.bound.slots))
                if scatter.bound
                else []
            )
            factors.append(len(items[0] or ()) if items else None if scatter.bound else rows)
        if 0 in factors or None not in factors:
            return math.prod(factor or 0 for factor in factors)
        return None

    def _learn(self, slot: Slot) -> bool:
        step = self.graph.fillers.get(slot)
        if slot not in self._tried and isinstance(step, Compute) and step.source is None:
            self._tried.add(slot)
            if step.guard is None or self._learn(step.guard):
                if step.bound is None or (step.guard is not None and self._known[step.guard] is not True):
                    self._known[slot] = None
                else:
                    for value in self._evaluate(step.bound.formula, self._values(step.bound.slots)):
                        self._known[slot] = value
        return slot in self._known

    def _values(self, slots: dict[str, Slot]) -> dict[str, Json]:
        return {name: self._known[slot] for name, slot in slots.items() if self._learn(slot)}

    def _evaluate(self, formula: Formula, values: dict[str, Json]) -> list[Json]:
        """The value, or nothing where it cannot be told."""
        if formula.needs.keys() <= values.keys():
            with suppress(ShardError):
                return [self._evaluator.evaluate(formula, values, "")]
        return []

    def _declared(self, step: Invoke, declarations: list[Declaration]) -> dict[str, Json]:
        """The values of those of a task's declarations that can be told."""
        values = self._values(step.given)
        if step.task.per_attempt:
            values["task"] = task_before_start(step.task, self.graph.name + step.call, 0, None)
        for name in step.inputs.keys() & {declaration.name for declaration in declarations}:
            bound = step.inputs[name]
            for value in self._evaluate(bound.formula, self._values(bound.slots)):
                values[name] = value
        for declaration in declarations:
            name = declaration.name
            if name in values and values[name] is None and not declaration.type.optional:
                del values[name]
            elif name in step.inputs or name in step.given or declaration.required:
                continue
            for value in self._evaluate(declaration.formula, values) if declaration.formula else [None]:
                values[name] = value
        return values

    def _needs(self, step: Invoke) -> tuple[RuntimeRequest | None, set[str]]:
        """What a call asks for, and the attributes that had to be left out of that."""
        task = step.task
        values = self._declared(step, task.for_runtime)
        runtime, hints = (
            {name: value for name, formula in formulas.items() for value in self._evaluate(formula, values)}
            for formulas in (task.runtime, task.hints)
        )
        overrides = self._values(step.overrides)
        unknown = (task.runtime.keys() - runtime.keys()) | (task.hints.keys() - hints.keys())
        for name in step.overrides.keys() - overrides.keys():
            unknown.add(attribute := name.partition(".")[2])
            runtime.pop(attribute, None)
        try:
            return interpret(runtime, hints, overrides, self._defaults.without(unknown)), unknown
        except BadAttribute as error:
            if self._count(step):
                raise BadInput(f"{task.where_set(error.name)}: {error}") from None
            return None, unknown | (runtime.keys() & IMAGES)


def _may_have(wdl_type: Type, member: str) -> bool:
    if wdl_type.kind in (Kind.MAP, Kind.OBJECT, Kind.ANY) or label_columns(wdl_type.members, member):
        return True
    return any(_may_have(part, member) for part in wdl_type.parameters)
