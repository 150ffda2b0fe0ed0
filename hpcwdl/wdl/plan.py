"""Making the shards of a workflow as the results that they need arrive."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import msgspec

from hpcwdl.errors import PROBLEMS_SHOWN, ShardError
from hpcwdl.masking import reveals
from hpcwdl.model import CustomError, Failure, Json, Shard
from hpcwdl.store.seen import NotFetched, SeenFiles
from hpcwdl.store.values import digest
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.gathered import origin_of, parallel_arrays, scatter_labels
from hpcwdl.wdl.graph import Block, BoundFormula, Compute, Graph, Invoke, Scatter, Slot, Step
from hpcwdl.wdl.language.types import paths_in
from hpcwdl.wdl.partial_outputs import OutputsSoFar
from hpcwdl.wdl.places import PlanPlace
from hpcwdl.wdl.plan_state import Expansion, Frame, Index, PlanState
from hpcwdl.wdl.requirements import Requirements
from hpcwdl.wdl.shards import ShardMaker
from hpcwdl.wdl.stored import ProgramCopy
from hpcwdl.wdl.url_inputs import UrlInputs

ABSENT = ...  # in the slot of a column that a row leaves empty
_MOST_AWAITED = 2000  # downloads; further items wait, as they do behind the engine's window of shards


class WorkflowPlan:
    """A `Plan` for one WDL task or workflow, run once or once a row."""

    def __init__(
        self, copy: ProgramCopy, saved: bytes | None, seen: SeenFiles, time_unit: str | None = None
    ) -> None:
        self._copy = copy
        self._manifest = manifest = copy.manifest()
        self._target = copy.program().target(manifest.task)
        self._common = copy.inputs()
        self._graph = Graph(
            self._target, self._common, None if manifest.rows is None else manifest.columns, manifest.once
        )
        self._seen, self._urls = seen, UrlInputs(copy.run, seen, copy.urls() if manifest.has_urls else {})
        self._place = PlanPlace(copy.run, manifest.base, seen, self._urls)
        self._evaluator = Evaluator(self._place)
        requirements = Requirements(copy, seen, self._urls, time_unit)
        self._maker = ShardMaker(copy.run, requirements, self._urls, manifest.whole_values)
        self._invariants: dict[BoundFormula, tuple[Index, Json]] = {}
        self._rows: deque[bytes] = deque()
        self._row_labels = cache(lambda: copy.labels() if manifest.labelled else [])
        self._state: PlanState
        if saved:
            self._state = pickle.loads(saved)
        else:
            values = {slot: self._common[name] for name, slot in self._graph.common.items()}
            self._state = PlanState(_frame(self._graph.root, None, (), values))
            self._begin(self._state.root, self._graph.root)
        self._partial = OutputsSoFar(self._graph, self._state, self._evaluator, self._row_labels)

    def take(self, limit: int) -> list[Shard]:
        state, steps = self._state, self._graph.steps
        for source in [source for source in state.awaiting_download if source not in self._seen.awaited]:
            state.ready += state.awaiting_download.pop(source)
        shards: list[Shard] = []
        while len(shards) < limit:
            if state.ready:
                frame, number = state.ready.popleft()
                if shard := self._perform(frame, steps[number]):
                    shards.append(shard)
            elif state.opened and len(state.awaiting_download) < _MOST_AWAITED:
                self._make_item(state.opened[-1])
            else:
                break
        return shards

    @property
    def awaits_files(self) -> bool:
        return bool(self._state.awaiting_download)

    def succeeded(self, key: str, outputs: dict[str, Json], execution: str = "") -> None:
        frame, number = self._state.running.pop(key)
        step = self._graph.steps[number]
        assert isinstance(step, Invoke)
        values = [*map(outputs.get, step.outputs), execution]
        if step.once:
            self._state.shared[key] = values
        for each in (frame, *self._state.sharing.pop(key, ())):
            self._end(each, step, values)

    def faults(self) -> list[str]:
        return self._state.faults

    def blocked(self) -> str | None:
        return None

    def outputs(self) -> dict[str, Json] | None:
        state = self._state
        if state.root.unfinished or state.faults:
            return None
        outputs = self._graph.outputs.items()
        return {f"{self._graph.name}.{name}": state.root.values[slot] for name, slot in outputs}

    def finished_outputs(self) -> Iterator[tuple[str, str, Json]]:
        return self._partial.by_label()

    def partial_outputs(self) -> dict[str, Json]:
        return self._partial.with_nulls()

    def labels(self) -> dict[str, bool]:
        return self._partial.finished_labels()

    def newly_finished(self) -> list[tuple[str, tuple[int, ...], dict[str, Json]]]:
        return self._partial.take_newly_finished()

    def output_paths(self) -> Iterable[str]:
        types = {output.written_name: output.type for output in self._target.outputs}
        for name, values in (self.outputs() or {}).items():
            wdl_type = types[name.partition(".")[2]]
            for value in values if self._graph.rows else [values]:
                yield from (
                    path for path in paths_in(value, wdl_type) if path.startswith(self._copy.run.path + "/")
                )

    def finished(self) -> list[tuple[int, dict[str, Json]]]:
        """The instances that `take` has seen complete since the last time: each one's number and outputs."""
        finished, self._state.finished = self._state.finished, []
        return finished

    def custom_errors(self, shard: Shard) -> Iterable[CustomError]:
        return ()

    def stopped(self, read_error: Callable[[], Json]) -> None:
        pass

    def save(self) -> bytes:
        # Unlike JSON, pickle writes a large value once however many frames hold it.
        return pickle.dumps(self._state, pickle.HIGHEST_PROTOCOL)

    # What is ready.

    def _begin(self, frame: Frame, block: Block) -> None:
        for step in block.steps:
            self._consider(frame, step)
        if not block.steps:
            self._drop(frame, block)

    def _holder(self, frame: Frame, slot: Slot) -> dict[Slot, Json]:
        for _ in range(len(frame.index) - self._graph.depths[slot]):
            frame = frame.parent  # type: ignore[assignment]
        return frame.values

    def _filled(self, frame: Frame, slots: list[Slot]) -> bool:
        return all(slot in frame.values or slot in self._holder(frame, slot) for slot in slots)

    def _consider(self, frame: Frame, step: Step) -> None:
        if frame.started[step.position] or (step.guard is not None and step.guard not in frame.values):
            return
        if _skipped(frame, step) or self._filled(frame, step.needs):
            frame.started[step.position] = True
            self._state.ready.append((frame, step.number))

    def _frames_within(self, frame: Frame, block: Block) -> Iterator[Frame]:
        """The live frames of a block that are, or descend from, this frame."""
        if len(frame.index) == len(block.path):
            yield frame
        elif expansion := self._state.expansions.get((block.path[len(frame.index)].number, frame.index)):
            for item in expansion.live.values():
                yield from self._frames_within(item, block)

    def _fill(self, frame: Frame, block: Block, slot: Slot, value: Json) -> None:
        frame.values[slot] = value
        for step in self._graph.dependents.get(slot, ()):
            for each in (frame,) if step.block is block else self._frames_within(frame, step.block):
                self._consider(each, step)
        for scatter in self._graph.gated.get(slot, ()):
            for each in self._frames_within(frame, scatter.block):
                if expansion := self._state.expansions.get((scatter.number, each.index)):
                    self._open(expansion, scatter)
        if block.opener and slot in block.opener.gathers:
            expansion = self._state.expansions[block.opener.number, frame.index[:-1]]
            expansion.gathered[slot][frame.index[-1]] = value
            expansion.missing[slot] -= 1
            if not expansion.missing[slot]:
                self._fill(
                    expansion.frame, block.opener.block, block.opener.gathers[slot], expansion.gathered[slot]
                )

    def _end(self, frame: Frame, step: Step, values: Iterable[Json]) -> None:
        for slot, value in zip(step.fills, values, strict=False):
            self._fill(frame, step.block, slot, value)
        frame.unfinished -= 1
        if not frame.unfinished:
            self._drop(frame, step.block)

    def _drop(self, frame: Frame, block: Block) -> None:
        if not (scatter := block.opener):
            return
        if scatter is self._graph.rows and self._manifest.reports_instances:
            outputs = {name: frame.values[slot] for name, slot in self._graph.instance_outputs.items()}
            self._state.finished.append((frame.index[0], outputs))
        if frame.label and len(frame.index) == 1:
            self._state.newly_finished.setdefault(scatter.number, []).append(frame.index[0])
        key = scatter.number, frame.index[:-1]
        expansion = self._state.expansions[key]
        del expansion.live[frame.index[-1]]
        if not expansion.live and expansion.made == expansion.count:
            del self._state.expansions[key]
            self._end(expansion.frame, scatter, ())

    # Performing a step.

    def _perform(self, frame: Frame, step: Step) -> Shard | None:
        try:
            if _skipped(frame, step):
                self._end(frame, step, [None] * len(step.fills))
            elif isinstance(step, Invoke):
                return None if step.once and self._share(frame, step) else self._shard(frame, step)
            elif isinstance(step, Compute):
                self._end(frame, step, [self._compute(frame, step)])
            elif isinstance(step, Scatter):
                self._expand(frame, step)
        except NotFetched as missing:
            self._state.awaiting_download.setdefault(missing.source, []).append((frame, step.number))
        except ShardError as error:
            if len(self._state.faults) < PROBLEMS_SHOWN:
                item = "".join(f"[{number}]" for number in frame.index)
                self._state.faults.append(f"{error} (in item {item})" if item else str(error))
        return None

    def _evaluate(self, frame: Frame, bound: BoundFormula, what: str) -> Json:
        if bound.formula.copies:
            slot = bound.slots[bound.formula.copies]
            return self._holder(frame, slot)[slot]
        scope = frame.index[: bound.depth]
        if (known := self._invariants.get(bound)) and known[0] == scope:
            return known[1]
        values = {name: self._holder(frame, slot)[slot] for name, slot in bound.slots.items()}
        value = self._evaluator.evaluate(bound.formula, values, what)
        if bound.depth < len(frame.index):
            self._invariants[bound] = scope, value
        return value

    def _compute(self, frame: Frame, step: Compute) -> Json:
        if step.joins:
            return self._digest(frame, step.needs)
        value = ABSENT if step.source is None else self._holder(frame, step.source)[step.source]
        if value is ABSENT or (value is None and not step.optional):
            value = step.bound and self._evaluate(frame, step.bound, step.name)
        if step.result is not None:
            value, urls = self._urls.localise(value, step.result)
            self._urls.require(urls)
        return value

    def _digest(self, frame: Frame, slots: list[Slot]) -> str:
        return digest(msgspec.json.encode([self._holder(frame, slot)[slot] for slot in slots]))

    def _expand(self, frame: Frame, step: Scatter) -> None:
        items = self._evaluate(frame, step.bound, "scatter") if step.bound else []
        count = len(items) if step.bound else self._manifest.rows
        if not count:
            self._end(frame, step, [[] for _ in step.fills])
            return
        gathered: dict[Slot, list[Json]] = {slot: [None] * count for slot in step.gathers}
        expansion = Expansion(frame, step.number, items, count, gathered, dict.fromkeys(gathered, count))
        self._state.expansions[step.number, frame.index] = expansion
        if not (frame.label or self._graph.rows):
            expansion.labels = self._item_labels(frame, step, items)
        if not frame.index:
            self._state.labels[step.number] = expansion.labels
        self._open(expansion, step)

    def _item_labels(self, frame: Frame, step: Scatter, items: list[Json]) -> list[str]:
        """Items keep the labels of an earlier scatter that they come from; else they may be or have names."""
        slots = parallel_arrays(step)
        for origin in filter(None, (origin_of(self._graph, slot, self._state.root.values) for slot in slots)):
            labels = self._state.labels.get(origin.scatter.number, [])
            if origin.keeps_positions and len(labels) == len(items):
                return labels
        chosen = self._manifest.label
        for array in (items, *(self._holder(frame, slot)[slot] for slot in slots)):
            if isinstance(array, list) and (labels := scatter_labels(array, step, chosen)):
                return [] if reveals(labels, self._place.secrets) else labels
        return []

    def _open(self, expansion: Expansion, step: Scatter) -> None:
        if not expansion.is_open and self._filled(expansion.frame, step.gate):
            expansion.is_open = True
            self._state.opened.append(expansion)

    def _make_item(self, expansion: Expansion) -> None:
        step, number = self._graph.steps[expansion.step], expansion.made
        assert isinstance(step, Scatter)
        expansion.made += 1
        if expansion.made == expansion.count:
            self._state.opened.pop()
        values = {step.variable: expansion.items[number]} if step.bound else self._next_row()
        frame = _frame(step.body, expansion.frame, (*expansion.frame.index, number), values)
        labels = expansion.labels if step.bound else self._row_labels()
        frame.label = labels[number] if labels else expansion.frame.label
        expansion.live[number] = frame
        self._begin(frame, step.body)

    def _next_row(self) -> dict[Slot, Json]:
        if not self._rows:
            with open(self._copy.rows, "rb") as stream:
                stream.seek(self._state.rows_offset)
                self._rows.extend(stream.readlines(1 << 16))
        line = self._rows.popleft()
        self._state.rows_offset += len(line)
        row = msgspec.json.decode(line)
        columns = self._graph.columns.items()
        return {slot: row[name] if name in row else self._common.get(name, ABSENT) for name, slot in columns}

    def _given(self, frame: Frame, slots: dict[str, Slot]) -> dict[str, Json]:
        return {
            name: v for name, slot in slots.items() if (v := self._holder(frame, slot)[slot]) is not ABSENT
        }

    def _share(self, frame: Frame, step: Invoke) -> bool:
        """Let a row have the result of the shard that serves every row. False if there is none yet."""
        state, key = self._state, self._graph.name + step.key.format(*frame.index[1:])
        if key in state.running:
            state.sharing.setdefault(key, []).append(frame)
        elif key in state.shared:
            self._end(frame, step, state.shared[key])
        return key in state.running or key in state.shared

    def _shard(self, frame: Frame, step: Invoke) -> Shard:
        name = instance = self._graph.name
        index = frame.index
        if step.once:
            index = index[1:]
        elif self._graph.rows:
            prefixes = self._manifest.prefixes
            instance = prefixes[index[0]] if prefixes else f"{name}[{index[0]}]"
            name, index = instance.partition("[")[0], index[1:]
        task = step.task
        shard = Shard(instance + step.key.format(*index), name + step.call, task.name, "wdl", task.id, index)
        if not step.once:
            shard.index, shard.label = frame.index, frame.label
        self._state.running[shard.key] = frame, step.number
        if self._copy.run.read_only:  # whoever only looks needs its key, and may not have its inputs
            return shard
        inputs = self._given(frame, step.given)
        errors = []
        # The inputs that can be had tell `resubmit` whether a finished shard is still the same.
        for input_name, bound in step.inputs.items():
            try:
                inputs[input_name] = self._evaluate(frame, bound, f"input {input_name}")
            except ShardError as error:
                errors.append(error)
        try:
            self._maker.pack_inputs(shard, task, inputs)
            if not errors:
                self._maker.complete(shard, task, inputs, self._given(frame, step.overrides))
        except ShardError as error:
            errors.append(error)
        if errors and all(isinstance(error, NotFetched) for error in errors):
            del self._state.running[shard.key]
            raise errors[-1]
        if errors := [error for error in errors if not isinstance(error, NotFetched)]:
            shard.problem = Failure(errors[0].error_type, str(errors[0]))
        if step.after:
            shard.details["after"] = self._digest(frame, step.after)
        return shard


def _frame(block: Block, parent: Frame | None, index: Index, values: dict[Slot, Json]) -> Frame:
    return Frame(parent, index, values, bytearray(len(block.steps)), len(block.steps))


def _skipped(frame: Frame, step: Step) -> bool:
    return step.guard is not None and frame.values[step.guard] is not True
