"""What decides the result of a WDL shard."""

from functools import cache, lru_cache, partial

import msgspec

from hpcwdl.description import Description, Given
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest, has_parts, members, reference, stored_value, with_members
from hpcwdl.wdl.language.program import Task
from hpcwdl.wdl.language.types import Type, paths_in, type_at
from hpcwdl.wdl.meaning import files_read
from hpcwdl.wdl.stored import load_task

# The details that can change a result, and what the user knows them as.
_DETAILS = {
    "env": "environment",
    "modules": "modules",
    "return_codes": "return codes",
    "fail_on_stderr": "failOnStderr",
    "after": "the calls that it runs after",
}
_RESOURCES = ("cpu", "memory", "time", "disks")


class WdlDescriber:
    """Describes the WDL shards of one run."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tasks: dict[str, Task] = {}
        self._files_read = cache(files_read)
        self._stored_value = lru_cache(16)(partial(stored_value, run))

    def task(self, shard: Shard) -> Task:
        if shard.task not in self._tasks:
            self._tasks[shard.task] = load_task(self._run, shard.task)
        return self._tasks[shard.task]

    def describe(self, shard: Shard) -> Description:
        task = self.task(shard)
        meaning, declared = task.meaning, shard.details.get("declared", {})
        facts: dict[str, Json] = {"index": shard.index[-1:], "key": shard.key, "hints": shard.hints}
        if shard.sees_attempts:
            facts["max_retries"] = shard.max_retries
        facts = {name: fact for name, fact in facts.items() if name in meaning.sees}
        facts |= {shown: shard.details[name] for name, shown in _DETAILS.items() if name in shard.details}
        settings = {name: digest(msgspec.json.encode(fact)) for name, fact in facts.items()}
        settings["task text"] = meaning.digest
        inputs: dict[str, Given] = {}
        for declaration in task.declarations:
            name = declaration.name
            if name in meaning.inputs and name in shard.inputs:
                self._add(inputs, f"input {name}", shard.inputs[name], declaration.type)
            elif meaning.inputs.get(name):
                settings[f"input {name}"] = meaning.inputs[name]
            if name in declared and declaration.type.holds_paths:
                self._add(inputs, f"file {name}", declared[name], declaration.type)
        if read := self._files_read(task):
            inputs["files that it reads"] = Given(read, list)
        return Description(
            settings,
            inputs,
            resources=tuple(name for name in _RESOURCES if name in meaning.sees),
            never_reused="its task is volatile" if task.meta.get("volatile") is True else "",
            names_folders=task.command.dialect.paths_beside_document,
        )

    def _add(self, inputs: dict[str, Given], name: str, value: Json, wdl_type: Type) -> None:
        """Each large part counts as an input of its own, so that shards which share it sum it up once."""
        if (stored := reference(value)) and has_parts(stored) and wdl_type.members:
            value = self._stored_value(stored)
        elif stored:
            inputs[name] = Given(value, partial(paths_in, wdl_type=wdl_type))
            return
        rest = self._without_parts(inputs, name, value, wdl_type)
        inputs[name] = Given(rest, partial(paths_in, wdl_type=wdl_type))

    def _without_parts(self, inputs: dict[str, Given], name: str, value: Json, wdl_type: Type) -> Json:
        changed: dict[Json, Json] = {}
        for place, member in members(value) if isinstance(value, (list, dict)) else ():
            if isinstance(member, (list, dict)):
                inner = f"{name}.{place}" if wdl_type.members else f"{name}[{place!r}]"
                if reference(member):
                    self._add(inputs, inner, member, type_at(wdl_type, place))
                    changed[place] = None
                else:
                    changed[place] = self._without_parts(inputs, inner, member, type_at(wdl_type, place))
        return with_members(value, changed)

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        return []
