"""Cromwell's workflow options. The file may hold credentials, so only the options that work are kept."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.model import Json
from hpcwdl.readers import cells
from hpcwdl.readers.documents import read_document
from hpcwdl.wdl.attributes import BadAttribute, interpret, spellings_of
from hpcwdl.wdl.remarks import meant_attribute

_OUTPUTS_DIR = "final_workflow_outputs_dir"
_DEFAULTS, _RELATIVE, _FAILURE_MODE = (
    "default_runtime_attributes",
    "use_relative_output_paths",
    "workflow_failure_mode",
)
_KNOWN = (_OUTPUTS_DIR, _DEFAULTS, _RELATIVE, _FAILURE_MODE)
_FAILURE_MODES = ("ContinueWhilePossible", "NoNewCalls")
_NAMED = 30
_LONGEST_NAME = 60


@dataclass
class WorkflowOptions:
    """What an options file asks for."""

    source: str = ""  # the file, as messages name it
    default_attributes: dict[str, Json] = field(default_factory=dict)
    outputs_dir: str | None = None
    relative_paths: bool = False
    no_new_calls: bool = False
    ignored: list[str] = field(default_factory=list)  # names, never values

    def notice(self) -> str | None:
        more = f" and {len(self.ignored) - _NAMED:,} more" * (len(self.ignored) > _NAMED)
        names = ", ".join(self.ignored[:_NAMED]) + more
        return f"{self.source}: these options have no effect here: {names}" if names else None


def read_options(given: str | os.PathLike[str] | Mapping[str, Json]) -> WorkflowOptions:
    """From a file, or from Python its content. Raises BadInput."""
    source, document = (
        ("options", given) if isinstance(given, Mapping) else (given, read_document(Path(given)))
    )
    options, problems = WorkflowOptions(os.fspath(source)), Problems()
    if not isinstance(document, Mapping):
        raise BadInput(f'{source}: expected Cromwell\'s options, like {{"{_FAILURE_MODE}": "NoNewCalls"}}')
    for key, value in document.items():
        name = str(key).strip()
        try:
            if name not in _KNOWN:
                options.ignored.append(
                    _shown(name, next(iter(get_close_matches(name, _KNOWN, 1, 0.85)), None))
                )
            elif value not in (None, ""):
                _apply(options, name, value)
        except ValueError as error:
            problems.add(f"{source}: {name}: {error}")
    problems.raise_any()
    return options


def _apply(options: WorkflowOptions, name: str, value: Json) -> None:
    """Raises ValueError."""
    if name == _DEFAULTS:
        _set_defaults(options, value)
    elif name == _RELATIVE:
        options.relative_paths = cells.as_bool(value)
    elif name == _OUTPUTS_DIR:
        if not (isinstance(value, str | os.PathLike) and str(value).isprintable()):
            raise ValueError("expected the path of a folder")
        options.outputs_dir = str(value).strip()
    elif (mode := str(value).strip().lower()) in map(str.lower, _FAILURE_MODES):
        options.no_new_calls = mode == "nonewcalls"
    else:
        raise ValueError(f"expected {' or '.join(_FAILURE_MODES)}")


def _set_defaults(options: WorkflowOptions, attributes: Json) -> None:
    if not isinstance(attributes, Mapping):
        raise ValueError('expected attributes with their values, like {"memory": "4 GB"}')
    for key, value in attributes.items():
        if not spellings_of(name := str(key).strip()):
            options.ignored.append(_shown(f"{_DEFAULTS}.{name}", meant_attribute(name)))
            continue
        options.default_attributes[name] = value = _as_json(value)
        try:
            interpret({"gpu": True, name: value}, {}, {})  # some attributes are read only with a GPU
        except BadAttribute as error:
            raise ValueError(str(error).removeprefix("runtime attribute ")) from None


def _as_json(value: Json) -> Json:
    """YAML gives cells, and Python may give paths and tuples."""
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Mapping):
        return {}  # no attribute takes one, and the error must not quote it
    return str(value) if isinstance(value, str | os.PathLike) else value


def _shown(name: str, meant: str | None) -> str:
    shown = name[:_LONGEST_NAME] if name.isprintable() else repr(name[:_LONGEST_NAME])
    return f"{shown} (did you mean {meant}?)" if meant else shown
