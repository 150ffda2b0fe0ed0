"""From the inputs of one call to a shard: its request, its images, and values fit to send to a node."""

from functools import cache, partial

from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import (
    FEW_ITEMS,
    INLINE_BYTES,
    ByIdentity,
    ValueStore,
    members,
    store_if_large,
    with_members,
)
from hpcwdl.wdl.attributes import RuntimeRequest
from hpcwdl.wdl.language.program import Declaration, Task
from hpcwdl.wdl.language.types import Kind, Type, type_at
from hpcwdl.wdl.language.versions import EARLY_TASK
from hpcwdl.wdl.provided_values import task_before_start
from hpcwdl.wdl.remarks import unit_remarks
from hpcwdl.wdl.requirements import Requirements
from hpcwdl.wdl.url_inputs import UrlInputs

_REMEMBERED = 256
_UNSET = object()


class ShardMaker:
    """Fills in a shard's inputs, request and images from the values of one call."""

    def __init__(
        self, run: RunFolder, requirements: Requirements, urls: UrlInputs, whole_values: bool
    ) -> None:
        """With `whole_values`, the parts of a large value are not stored apart."""
        self.run = run
        self._requirements = requirements
        self._urls = urls
        # Each entry holds on to the values whose id() is in its key.
        self._requests: dict[tuple[object, ...], tuple[RuntimeRequest, dict[str, Json], list[Json]]] = {}
        self._packed: ByIdentity[tuple[Json, list[Json]]] = ByIdentity()
        self._localised: ByIdentity[tuple[Json, Json]] = ByIdentity()
        self._store_value = partial(store_if_large, run) if whole_values else ValueStore(run).store
        self._deciding = cache(_deciding_inputs)

    def pack_inputs(self, shard: Shard, task: Task, inputs: dict[str, Json]) -> None:
        """Raises ShardError."""
        for name, declaration in task.inputs.items():
            if name in inputs:
                if inputs[name] is None and not declaration.type.optional:
                    del inputs[name]  # None asks for the default
                else:
                    shard.inputs[name] = self.pack(shard, inputs[name], declaration)

    def complete(self, shard: Shard, task: Task, inputs: dict[str, Json], overrides: dict[str, Json]) -> None:
        """Add its request, its images and its other files. Raises ShardError."""
        asked, declared = self._request_of(shard, task, inputs, overrides)
        shard.request, shard.images, shard.max_retries = asked.request, asked.images, asked.max_retries
        shard.hints, shard.details = asked.hints, dict(asked.details)
        if "task" in task.provided and task.command.dialect.has(EARLY_TASK):
            shard.sees_attempts, shard.details["overrides"] = True, overrides
            shard.retry_images = self._requirements.retry_images(shard, task, inputs, overrides)
        if asked.unitless:
            shard.remarks = unit_remarks([(task, asked.unitless)])
        packed = {
            d.name: self.pack(shard, declared[d.name], d) for d in task.for_runtime if d.name in declared
        }
        if task.for_paths:
            values = inputs | declared
            self._requirements.declare(task.for_paths, values)
            packed |= {
                d.name: self.pack(shard, values[d.name], d) for d in task.for_paths if d.name not in inputs
            }
        if packed or task.for_paths:
            shard.details["declared"] = packed

    def _request_of(
        self, shard: Shard, task: Task, inputs: dict[str, Json], overrides: dict[str, Json]
    ) -> tuple[RuntimeRequest, dict[str, Json]]:
        """The runtime section, evaluated once for each set of the values that decide it."""
        deciding = [inputs.get(name, _UNSET) for name in self._deciding(task)] + list(overrides.values())
        key = (
            task,
            task.per_attempt and shard.key,  # which is `task.id`
            *overrides,
            *(id(v) if isinstance(v, (list, dict)) else (v, type(v)) for v in deciding),
        )
        if key not in self._requests:
            values = dict(inputs)
            if task.per_attempt:
                values["task"] = task_before_start(task, shard.key, 0, None)
            asked = self._requirements.request(task, values, overrides)
            lasting = (d.name for d in task.for_runtime if d.name not in task.per_attempt)
            declared = {name: values[name] for name in lasting if name not in inputs}
            if len(self._requests) >= _REMEMBERED:
                self._requests.clear()
            self._requests[key] = asked, declared, deciding
        return self._requests[key][:2]

    def pack(self, shard: Shard, value: Json, declaration: Declaration) -> Json:
        """A value as a shard carries it: with the paths of its downloads, and stored once if it is large."""
        if isinstance(value, str):
            if len(value) < INLINE_BYTES and not self._urls.may_name_one(value):
                return value
        elif not isinstance(value, (list, dict)):
            return value
        packed, downloads = self._packed.get(value, declaration, lambda: self._pack(value, declaration.type))
        shard.downloads += tuple(downloads)
        return packed

    def _pack(self, value: Json, wdl_type: Type) -> tuple[Json, list[Json]]:
        downloads: list[Json] = []
        return self._store_value(self._local(value, wdl_type, downloads)), downloads

    def _local(self, value: Json, wdl_type: Type, downloads: list[Json]) -> Json:
        """Adds to `downloads`. A long array that many values hold is gone through once."""
        if not (isinstance(value, (str, list, dict)) and (wdl_type.holds_paths or self._urls.may_be_in_text)):
            return value
        keyed_by_paths = wdl_type.kind is Kind.MAP and wdl_type.key.holds_paths
        is_short = wdl_type.kind in (Kind.ARRAY, Kind.MAP) and len(value) <= FEW_ITEMS
        if isinstance(value, str):
            local, sources = (
                self._localise(value, wdl_type) if self._urls.may_name_one(value) else (value, [])
            )
        elif keyed_by_paths or not (is_short or wdl_type.members):
            local, sources = self._localised.get(value, id(wdl_type), lambda: self._localise(value, wdl_type))
        else:
            changed = {
                place: local
                for place, member in members(value)
                if (local := self._local(member, type_at(wdl_type, place), downloads)) is not member
            }
            return with_members(value, changed)
        downloads += [sources] if sources else []
        return local

    def _localise(self, value: Json, wdl_type: Type) -> tuple[Json, Json]:
        local, urls = self._urls.localise(value, wdl_type)
        return local, urls and store_if_large(self.run, [(url, None) for url in urls])


def _deciding_inputs(task: Task) -> list[str]:
    return [declaration.name for declaration in task.for_runtime if declaration.is_input]
