"""Reading a TES task in any of its spellings into one plain form, with today's field names."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

import msgspec

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Json
from hpcwdl.readers.cells import as_bool
from hpcwdl.readers.validation import FieldPath, ListOf, MapOf, RecordOf, Validator

ReportProblem = Callable[[str, str], None]  # the field's path, and what is wrong with it

_OLD_SPELLINGS = {
    "cmd": "command",
    "environ": "env",
    "image_name": "image",
    "contents": "content",
    "cpus": "cpu_cores",
    "size_gb": "disk_gb",
}


def as_text(value: Json) -> str:
    """A JSON value as a command would see it."""
    return str(value) if isinstance(value, str | os.PathLike) else msgspec.json.encode(value).decode()


def read_task(document: Json, where: str, report: ReportProblem) -> dict[str, Json]:
    """The task with today's field names and its values as text.

    `where` is the field that holds the task, if any. If a problem was reported, the result is incomplete.
    """
    return _TaskValidator(report).read(document, _TASK, (where,) if where else ()) or {}


class _TaskValidator(Validator):
    """Takes every spelling of a TES field, and names a bad one like executors[0].image."""

    def __init__(self, report: ReportProblem) -> None:
        self._report_problem = report

    def field_name(self, key: str, value: Json) -> str | None:
        name = _snake_case(key)
        name = _OLD_SPELLINGS.get(name, name)
        return None if value == "" and name != "content" else name

    def explain_shape(self, value: Json, shape: ListOf | MapOf | RecordOf, path: FieldPath) -> str:
        if isinstance(shape, ListOf):
            return f"must be a list{shape.example}"
        return "must be a map of names to text" if isinstance(shape, MapOf) else "must be an object"

    def report(self, path: FieldPath, problem: str) -> None:
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        self._report_problem(field.removeprefix("."), problem)

    def report_unknown(self, path: FieldPath, name: str, value: Json, record: RecordOf) -> None:
        self.report(path, f"is not a field of a TES task{did_you_mean(name, list(record.fields))}")


def _text(value: Json) -> str:
    text = _content(value)
    if "\0" in text:
        raise ValueError("has a NUL character")
    return text


def _content(value: Json) -> str:
    if isinstance(value, (dict, list)) or value is None:
        hint = "; in YAML, put quotes around text that starts with {%" if isinstance(value, dict) else ""
        raise ValueError(f"must be text{hint}")
    return as_text(value)


def _flag(value: Json) -> bool:
    try:
        return as_bool(value)
    except ValueError:
        raise ValueError(f"must be true or false, not {value!r}") from None


def _kind(value: Json) -> str:
    kind = str(value).upper()
    if kind not in ("FILE", "DIRECTORY"):
        raise ValueError(f"must be FILE or DIRECTORY, not {value!r}")
    return kind


def _parameter_name(key: str) -> str:
    return _snake_case(key).replace("-", "_").removeprefix("slurm_")


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


_LABELS = ("name", "description")
_EXECUTOR = RecordOf(
    {
        "command": ListOf(_text, ' of arguments, such as ["sh", "-c", "..."]'),
        **dict.fromkeys(("image", "workdir", "stdin", "stdout", "stderr"), _text),
        "env": MapOf(_text),
        "ignore_error": _flag,
    },
    ignored=("ports",),
)
_INPUT = RecordOf(
    {"path": _text, "url": _text, "content": _content, "type": _kind}, ignored=(*_LABELS, "streamable")
)
_OUTPUT = RecordOf({"path": _text, "url": _text, "path_prefix": _text, "type": _kind}, ignored=_LABELS)
_RESOURCES = RecordOf(
    {
        **dict.fromkeys(("cpu_cores", "ram_gb", "disk_gb"), _text),
        "preemptible": _flag,
        "zones": ListOf(_text),
        "backend_parameters": MapOf(_text, _parameter_name),
        "backend_parameters_strict": _flag,
    }
)
_TASK = RecordOf(
    {
        "name": _text,
        "executors": ListOf(_EXECUTOR),
        "inputs": ListOf(_INPUT),
        "outputs": ListOf(_OUTPUT),
        "resources": _RESOURCES,
        "volumes": ListOf(_text),
        "tags": MapOf(_text),
    },
    ignored=("id", "state", "logs", "creation_time", "project", "description"),
)
