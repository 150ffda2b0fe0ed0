"""Reading a TES task in any of its spellings into one plain form, with today's field names."""

import re
from collections.abc import Callable
from functools import lru_cache

import msgspec

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Json
from hpcwdl.readers.cells import Cell, as_bool

Complain = Callable[[str, str], None]  # the field's path, and what is wrong with it
Reader = Callable[[Json, str, Complain], Json]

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
    return str(value) if isinstance(value, str) else msgspec.json.encode(value).decode()


def _text(value: Json, where: str, complain: Complain) -> str:
    text = _content(value, where, complain)
    if "\0" in text:
        complain(where, "has a NUL character")
    return text


def _content(value: Json, where: str, complain: Complain) -> str:
    if isinstance(value, (dict, list)) or value is None:
        hint = "; in YAML, put quotes around text that starts with {%" if isinstance(value, dict) else ""
        complain(where, f"must be text{hint}")
    return as_text(value)


def _flag(value: Json, where: str, complain: Complain) -> bool:
    try:
        return as_bool(Cell(as_text(value)))
    except ValueError:
        complain(where, f"must be true or false, not {value!r}")
        return False


def _kind(value: Json, where: str, complain: Complain) -> str:
    kind = as_text(value).upper()
    if kind not in ("FILE", "DIRECTORY"):
        complain(where, f"must be FILE or DIRECTORY, not {value!r}")
    return kind


def _list_of(read: Reader, example: str = "") -> Reader:
    def read_list(value: Json, where: str, complain: Complain) -> list[Json]:
        if not isinstance(value, list):
            complain(where, f"must be a list{example}")
            return []
        return [read(item, f"{where}[{position}]", complain) for position, item in enumerate(value)]

    return read_list


def _text_map(value: Json, where: str, complain: Complain) -> dict[str, str]:
    if not isinstance(value, dict):
        complain(where, "must be a map of names to text")
        return {}
    return {
        str(key): _text(item, f"{where}.{key}", complain) for key, item in value.items() if item is not None
    }


def _backend_parameters(value: Json, where: str, complain: Complain) -> dict[str, str]:
    given = _text_map(value, where, complain)
    return {_snake_case(key).replace("-", "_").removeprefix("slurm_"): text for key, text in given.items()}


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _object(ignored: tuple[str, ...] = (), **fields: Reader) -> Reader:
    def read_object(value: Json, where: str, complain: Complain) -> dict[str, Json]:
        found: dict[str, Json] = {}
        if not isinstance(value, dict | None):
            complain(where, "must be an object")
            return found
        for key, item in (value or {}).items():
            name = _snake_case(key)
            name = _OLD_SPELLINGS.get(name, name)
            path = f"{where}.{key}" if where else key
            if name in ignored or item is None or (item == "" and name != "content"):
                continue
            if name not in fields:
                complain(path, f"is not a field of a TES task{did_you_mean(name, list(fields))}")
            elif name in found:
                complain(path, f"repeats {name} in another spelling; keep one")
            else:
                found[name] = fields[name](item, path, complain)
        return found

    return read_object


_LABELS = ("name", "description")
_executor = _object(
    ("ports",),
    command=_list_of(_text, ' of arguments, such as ["sh", "-c", "..."]'),
    image=_text,
    workdir=_text,
    stdin=_text,
    stdout=_text,
    stderr=_text,
    env=_text_map,
    ignore_error=_flag,
)
_resources = _object(
    cpu_cores=_text,
    ram_gb=_text,
    disk_gb=_text,
    preemptible=_flag,
    zones=_list_of(_text),
    backend_parameters=_backend_parameters,
    backend_parameters_strict=_flag,
)
read_task = _object(
    ("id", "state", "logs", "creation_time", "project", "description"),
    name=_text,
    executors=_list_of(_executor),
    inputs=_list_of(_object((*_LABELS, "streamable"), path=_text, url=_text, content=_content, type=_kind)),
    outputs=_list_of(_object(_LABELS, path=_text, url=_text, path_prefix=_text, type=_kind)),
    resources=_resources,
    volumes=_list_of(_text),
    tags=_text_map,
)
