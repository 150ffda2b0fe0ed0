"""A batch as the run stores it, and the task of one index: the template with that row's variables."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from hpcwdl.json_values import texts_in
from hpcwdl.masking import secrets_among
from hpcwdl.model import Json, Shard
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import load_value
from hpcwdl.tes import dsub
from hpcwdl.tes.places import absolute_place, locate
from hpcwdl.tes.task import TesTask

INDEX = "TASK_INDEX"
PLACEHOLDER = re.compile(r"\{%\s*([A-Za-z_][\w.-]*)\s*%\}")
_IN_ARGUMENT = re.compile(rf"{PLACEHOLDER.pattern}|\$({INDEX})\b")
_MERGED_BY_POSITION = ("executors", "inputs", "outputs")

Form = Literal["task", "repeat", "vars", "partials"]
# Names that mean something to the shell, the loader or hpcwdl.
# Not every LD_ name, since LD_BLOCK and LD_SCORE are ordinary columns in genetics.
RESERVED = frozenset(
    {
        *("PATH", "HOME", "TMPDIR", "PWD", "OLDPWD", "SHELL", "IFS", "CDPATH", "PS4", "GLOBIGNORE"),
        *("BASH_ENV", "BASHOPTS", "SHELLOPTS", "BASH_XTRACEFD", "POSIXLY_CORRECT", "EXECIGNORE"),
        *("LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "LD_DEBUG", "LD_TRACE_LOADED_OBJECTS", "PYTHONHOME"),
        *("CUDA_VISIBLE_DEVICES", "HPCWDL_CPU", "HPCWDL_MEMORY", "HPCWDL_GPU", "HPCWDL_ATTEMPT"),
    }
)


class Batch(Struct, omit_defaults=True):
    """What all the indexes of a run share. Each index has a row: its variables or its partial."""

    name: str
    form: Form
    template: dict[str, Json]  # as schema.read_task gives it
    folders: list[str]  # for relative paths: the current folder, then those of the user's files
    count: int = 0
    variables: dict[str, str] = {}  # NAME=VALUE, for rows that do not set them
    file_columns: list[dsub.FileColumn] = []
    buckets: dict[str, str] = {}
    labelled: bool = False  # the rows have labels


def batch_file(run: RunFolder) -> str:
    return f"{run.documents}/batch.json"


def rows_file(run: RunFolder) -> str:
    return f"{run.documents}/rows.jsonl"


def labels_file(run: RunFolder) -> str:
    return f"{run.documents}/labels.json"


def read_batch(run: RunFolder) -> Batch:
    return read_record(batch_file(run), Batch)


def merge(base: Json, partial: Json, field: str = "") -> Json:
    """Merge a partial task into the template.

    Maps merge by key, and executors, inputs and outputs by position. Anything else is replaced.
    """
    if isinstance(base, dict) and isinstance(partial, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in partial.items()}
    if field in _MERGED_BY_POSITION and isinstance(base, list):
        common = min(len(base), len(partial))
        return [*map(merge, base, partial), *base[common:], *partial[common:]]
    return partial


def substitute(value: Json, variables: dict[str, str], pattern: re.Pattern[str] = PLACEHOLDER) -> Json:
    """Replace placeholders by their values, in one pass, so that a value is never expanded again."""
    if isinstance(value, str):
        return pattern.sub(lambda match: variables[match[match.lastindex or 1]], value)
    if isinstance(value, list):
        return [substitute(item, variables, pattern) for item in value]
    if isinstance(value, dict):
        return {
            substitute(key, variables): substitute(
                item, variables, _IN_ARGUMENT if key == "command" and isinstance(item, list) else PLACEHOLDER
            )
            for key, item in value.items()
        }
    return value


def variables_used(value: Json, field: str = "") -> Iterator[tuple[str, str]]:
    """Each variable that a template's placeholders name, with the field that has it."""
    if isinstance(value, str):
        if "{%" in value:
            yield from ((name, field) for name in PLACEHOLDER.findall(value))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from variables_used(item, f"{field}[{position}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from variables_used(key, field)
            yield from variables_used(item, f"{field}.{key}" if field else key)


def variables_of(batch: Batch, index: int, row: dict[str, Json]) -> dict[str, str]:
    own = row if batch.form == "vars" else {}
    variables = {**batch.variables, **own, INDEX: str(index)}
    for column in batch.file_columns:
        url = variables.get(column.name)
        variables[column.name] = dsub.staged_path(column, url) if url else ""
    return variables


def template_of(batch: Batch, row: dict[str, Json]) -> dict[str, Json]:
    return merge(batch.template, row) if batch.form == "partials" else batch.template


def shard_task(run: RunFolder, shard: Shard, batch: Callable[[], Batch]) -> TesTask:
    """The task of a shard. A Tibanna job's shard holds its own, since its run has no batch."""
    if "task" in shard.details:
        return msgspec.convert(load_value(run, shard.details["task"]), TesTask)
    return task_of(batch(), shard.index[-1] if shard.index else 0, shard.inputs)


def task_of(batch: Batch, index: int, row: dict[str, Json]) -> TesTask:
    """The task of one index, with its variables filled in and exported, and its URLs made absolute."""
    fields = template = template_of(batch, row)
    variables = {}
    if batch.form != "task":
        variables = variables_of(batch, index, row)
        fields = substitute(fields, variables)
    task = msgspec.convert(fields, TesTask)
    exported = {name: value for name, value in variables.items() if name.isidentifier() and name.isascii()}
    for name in kept_out_of_environment(exported, row if batch.form == "vars" else (), template):
        del exported[name]
    task.secrets = secrets_among(item for item in variables.items() if item[0] not in exported)
    for executor in task.executors:
        executor.env = exported | executor.env
    dsub.add_files(task, batch.file_columns, row)
    task.modules = fields.get("resources", {}).get("backend_parameters", {}).get("modules", "").split()
    task.shared_destinations = batch.count > 1
    for entry in task.inputs:
        if entry.url and not entry.content:
            entry.url = absolute_place(locate(entry.url, batch.buckets), batch.folders)
    for output in task.outputs:
        if output.url:
            output.url = absolute_place(locate(output.url, batch.buckets), batch.folders[:1])
    return task


def has_placeholder(name: str, template: dict[str, Json]) -> bool:
    return re.search(rf"\{{%\s*{name}\s*%\}}", "\n".join(texts_in(template))) is not None


def kept_out_of_environment(
    variables: Collection[str], row: Collection[str], template: dict[str, Json]
) -> list[str]:
    """The variables with reserved names that are not exported.

    One that is given to every index and stands in no placeholder is exported, since it can only be meant for
    the environment.
    """
    return [
        name for name in RESERVED.intersection(variables) if name in row or has_placeholder(name, template)
    ]


def is_read_by_command(name: str, template: dict[str, Json]) -> bool:
    """Whether the template has `$NAME`, other than to add to a search path."""
    return re.search(rf"(?<!:)\$(?:{name}\b|\{{{name}\}})(?!:)", "\n".join(texts_in(template))) is not None
