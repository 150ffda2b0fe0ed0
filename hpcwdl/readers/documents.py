"""JSON and YAML documents."""

import re
from pathlib import Path

import msgspec

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.text import read_text

MAX_DEPTH = 100
YAML_SUFFIXES = (".yaml", ".yml")


def read_document(path: Path) -> Json:
    """JSON or YAML, by the file's suffix and else by its first character. Of two equal keys the last wins."""
    return parse_document(read_text(path), path)


def parse_document(text: str, path: Path) -> Json:
    suffix = path.suffix.lower()
    if not text or text.isspace():
        raise BadInput(f"{path}: is empty")
    if suffix == ".json" or (suffix not in YAML_SUFFIXES and re.match(r"\s*[\[{]", text)):
        return parse_json(text, path)
    return parse_yaml(text, path)


def parse_json(text: str, source: object, *, first_line: int = 1, shape: object = Json) -> Json:
    try:
        value = msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise too_deep(source) from None
    except msgspec.DecodeError as error:
        raise _json_fault(str(error), text, source, first_line) from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value, source)
    return value


def parse_yaml(text: str, source: object) -> Json:
    """Plain scalars other than null become Cells, so NO, 007 and 12:30 stay as they were written."""
    from hpcwdl.readers.yaml_values import build_value  # PyYAML is slow to import

    value = build_value(text, source)
    _check_depth(value, source)  # an alias can nest deeper than the text does
    return value


def too_deep(source: object) -> BadInput:
    return BadInput(f"{source}: is nested deeper than the limit of {MAX_DEPTH} levels")


def _check_depth(value: Json, source: object) -> None:
    level: list[Json] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return
    raise too_deep(source)


def _json_fault(message: str, text: str, source: object, first_line: int) -> BadInput:
    cause = message.removeprefix("JSON is malformed: ")
    if found := re.search(r" \(byte (\d+)\)$", cause):
        cause, before = cause[: found.start()], text.encode()[: int(found[1])].decode(errors="ignore")
    elif "truncated" in cause:
        cause, before = "it ends with a bracket or a quote still open", text.rstrip()
    else:
        return BadInput(f"{source}: is not valid JSON: {cause}")
    if re.match(r"//|/\*|#", text[len(before) : len(before) + 2]):
        cause = "JSON has no comments; remove this one"
    elif text.startswith(("'", "\u201c", "\u201d", "\u2018", "\u201e"), len(before)):
        cause = 'JSON takes only straight double quotes (")'
    line, column = first_line + before.count("\n"), len(before) - before.rfind("\n")
    return BadInput(f"{source}, line {line}, column {column}: is not valid JSON: {cause}")
