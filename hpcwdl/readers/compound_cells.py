"""Lists and mappings that are written in one cell.

The `as_*` functions also take values that are typed already, and raise ValueError with the cause.
"""

import re

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.cells import Cell, SemicolonCell, show_cell
from hpcwdl.readers.documents import parse_json, parse_yaml


def as_list(cell: Json) -> list[Json]:
    """The list in a cell: ["a", "b"], [a, b], or items between line breaks, semicolons or commas."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        if isinstance(cell, SemicolonCell) and re.fullmatch(r"-?\d+,\d+", cell):
            raise ValueError(
                f"{show_cell(cell)} could be one number or two; "
                f"write [{cell.replace(',', '.')}] or [{cell.replace(',', ', ')}]"
            )
        kind = type(cell) if isinstance(cell, Cell) else Cell
        return [kind(item) for item in _split(cell)]
    value = _structure(cell)
    if not isinstance(value, list):
        raise ValueError(f'{show_cell(cell)} is not a list; write it like ["a", "b"] or a;b')
    return value


def as_mapping(cell: Json) -> dict[str, Json]:
    """The mapping in a cell: {"a": 1}, {a: 1}, or NAME=VALUE items separated as in a list."""
    value = None
    if isinstance(cell, str) and not cell.lstrip().startswith("{"):
        pairs = [item.partition("=") for item in _split(cell)]
        if all(name and equals for name, equals, _ in pairs):
            kind = type(cell) if isinstance(cell, Cell) else Cell
            value = {name.strip(): kind(text.strip()) for name, _, text in pairs}
    else:
        value = _structure(cell)
    if not isinstance(value, dict):
        raise ValueError(
            f'{show_cell(cell)} is not a set of named values; write it like {{"a": 1}} or a=1;b=2'
        )
    return value


def _split(text: str) -> list[str]:
    separator = next((mark for mark in "\n;" if mark in text.strip()), ",")
    return [item for item in map(str.strip, text.split(separator)) if item]


def _structure(cell: Json) -> Json:
    """Parse a cell as JSON, or failing that as YAML."""
    if not isinstance(cell, str):
        return cell
    try:
        return parse_json(str(cell), show_cell(cell))
    except BadInput as error:
        try:
            return parse_yaml(str(cell), show_cell(cell))
        except BadInput:
            raise ValueError(str(error)) from error
