"""What decides the result of a WDL shard."""

from functools import partial

import msgspec

from hpcwdl.description import Description, Given
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.wdl.language.types import holds_paths, paths_in
from hpcwdl.wdl.language.versions import BEFORE_1_2
from hpcwdl.wdl.program import Task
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


class Describer:
    """Describes the WDL shards of one run."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tasks: dict[str, Task] = {}

    def task(self, shard: Shard) -> Task:
        if shard.task not in self._tasks:
            self._tasks[shard.task] = load_task(self._run, shard.task)
        return self._tasks[shard.task]

    def describe(self, shard: Shard) -> Description:
        task = self.task(shard)
        meaning, declared = task.meaning, shard.details.get("declared", {})
        facts = {"index": shard.index[-1:], "key": shard.key, "hints": shard.hints}
        facts = {name: fact for name, fact in facts.items() if name in meaning.sees}
        facts |= {shown: shard.details[name] for name, shown in _DETAILS.items() if name in shard.details}
        settings = {name: digest(msgspec.json.encode(fact)) for name, fact in facts.items()}
        settings["task text"] = meaning.digest
        inputs = {}
        for declaration in task.declarations:
            name, find = declaration.name, partial(paths_in, wdl_type=declaration.type)
            if name in meaning.inputs and name in shard.inputs:
                inputs[f"input {name}"] = Given(shard.inputs[name], find)
            elif meaning.inputs.get(name):
                settings[f"input {name}"] = meaning.inputs[name]
            if name in declared and holds_paths(declaration.type):
                inputs[f"file {name}"] = Given(declared[name], find)
        return Description(
            settings,
            inputs,
            resources=tuple(name for name in _RESOURCES if name in meaning.sees),
            never_reused="its task is volatile" if task.meta.get("volatile") is True else "",
            names_folders=task.command.version not in BEFORE_1_2,
        )

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        return []
