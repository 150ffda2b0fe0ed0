"""From the inputs of one call to a shard: its request, its images, and values fit to send to a node."""

from functools import cache, partial

from hpcwdl.containers.references import anchored
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.values import FEW_ITEMS, INLINE_BYTES, ByIdentity, Stower, members, stow, with_members
from hpcwdl.transfer.urls import is_url
from hpcwdl.wdl.attributes import BadAttribute, Needs, interpret
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.language.types import holds_paths, members_of, type_at
from hpcwdl.wdl.places import PrivatePlace, fetch_within
from hpcwdl.wdl.program import Declaration, Task

_REMEMBERED = 256
_UNSET = object()


class ShardMaker:
    """Fills in a shard's inputs, request and images from the values of one call."""

    def __init__(
        self, run: RunFolder, evaluator: Evaluator, base: str, seen: SeenFiles, whole_values: bool
    ) -> None:
        """With `whole_values`, the parts of a large value are not stored apart."""
        self.run = run
        self.base = base
        self.evaluator = evaluator
        self._private = Evaluator(PrivatePlace(run, "", seen))
        # Each entry holds on to the values whose id() is in its key.
        self._needs: dict[tuple[object, ...], tuple[Needs, dict[str, Json], list[Json]]] = {}
        self._packed: ByIdentity[Json] = ByIdentity()
        self._fetched: ByIdentity[Json] = ByIdentity()
        self._stow = partial(stow, run) if whole_values else Stower(run).stow
        self._deciding = cache(_deciding_inputs)

    def pack_inputs(self, shard: Shard, task: Task, inputs: dict[str, Json]) -> None:
        """Raises ShardError."""
        for name, declaration in task.inputs.items():
            if name in inputs:
                if inputs[name] is None and not declaration.type.optional:
                    del inputs[name]  # None asks for the default
                else:
                    shard.inputs[name] = self.pack(inputs[name], declaration)

    def complete(self, shard: Shard, task: Task, inputs: dict[str, Json], overrides: dict[str, Json]) -> None:
        """Add its request, its images and its other files. Raises ShardError."""
        needs, declared = self._settle(task, inputs, overrides)
        shard.request, shard.images, shard.max_retries = needs.request, needs.images, needs.max_retries
        shard.hints, shard.details = needs.hints, dict(needs.details)
        if task.for_paths:
            values = inputs | declared
            self._declare(task.for_paths, values)
            files = {d.name: self.pack(values[d.name], d) for d in task.for_paths if d.name not in inputs}
            shard.details["declared"] = needs.details.get("declared", {}) | files

    def _declare(self, declarations: list[Declaration], values: dict[str, Json]) -> None:
        for declaration in declarations:
            (self.evaluator if declaration.is_input else self._private).declare([declaration], values)

    def _settle(
        self, task: Task, inputs: dict[str, Json], overrides: dict[str, Json]
    ) -> tuple[Needs, dict[str, Json]]:
        """The runtime section, evaluated once for each set of the values that decide it."""
        deciding = [inputs.get(name, _UNSET) for name in self._deciding(task)] + list(overrides.values())
        key = (
            task,
            *overrides,
            *(id(v) if isinstance(v, (list, dict)) else (v, type(v)) for v in deciding),
        )
        if key not in self._needs:
            values = dict(inputs)
            self._declare(task.for_runtime, values)
            needs = self._interpret(task, values, overrides)
            needs.images = anchored(needs.images, self.base)
            declared = {d: values[d.name] for d in task.for_runtime if d.name not in inputs}
            if declared:
                needs.details["declared"] = {d.name: self.pack(value, d) for d, value in declared.items()}
            if len(self._needs) >= _REMEMBERED:
                self._needs.clear()
            self._needs[key] = needs, {d.name: value for d, value in declared.items()}, deciding
        return self._needs[key][:2]

    def _interpret(self, task: Task, values: dict[str, Json], overrides: dict[str, Json]) -> Needs:
        runtime, hints = (
            {
                name: self.evaluator.evaluate(formula, values, f"runtime attribute {name}")
                for name, formula in formulas.items()
                if f"{section}.{name}" not in overrides
            }
            for section, formulas in (("runtime", task.runtime), ("hints", task.hints))
        )
        try:
            return interpret(runtime, hints, overrides)
        except BadAttribute as error:
            raise ShardError(ErrorType.EVALUATION, f"{task.where_set(error.name)}: {error}") from None

    def pack(self, value: Json, declaration: Declaration) -> Json:
        """A value as a shard carries it: with its URLs fetched, and stored once if it is large."""
        if isinstance(value, str):
            if len(value) < INLINE_BYTES:
                return fetch_within(value, declaration.type, self.run) if is_url(value) else value
        elif not isinstance(value, (list, dict)):
            return value
        return self._packed.get(value, declaration, lambda: self._stow(self._local(value, declaration.type)))

    def _local(self, value: Json, wdl_type: Type.Base) -> Json:
        """With its URLs fetched. A long array that many values hold is gone through once."""
        if value is None or not holds_paths(wdl_type):
            return value
        if isinstance(value, str):
            return fetch_within(value, wdl_type, self.run) if is_url(value) else value
        keyed_by_paths = isinstance(wdl_type, Type.Map) and holds_paths(wdl_type.item_type[0])
        if keyed_by_paths or (len(value) > FEW_ITEMS and not members_of(wdl_type)):
            return self._fetched.get(value, id(wdl_type), lambda: fetch_within(value, wdl_type, self.run))
        changed = {
            place: local
            for place, member in members(value)
            if (local := self._local(member, type_at(wdl_type, place))) is not member
        }
        return with_members(value, changed)


def _deciding_inputs(task: Task) -> list[str]:
    return [declaration.name for declaration in task.for_runtime if declaration.is_input]
