"""JSON and YAML documents."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.depth import MAX_DEPTH, check_depth, too_deep
from hpcwdl.readers.pasted import paste_advice
from hpcwdl.readers.text import read_text

YAML_SUFFIXES = (".yaml", ".yml")


class LazyList:
    """A JSON array whose items are decoded on iteration, since as objects they take five times the memory."""

    def __init__(self, text: str, source: object) -> None:
        self._source = source
        self._pieces = parse_json(text, source, shape=list[msgspec.Raw])

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[Json]:
        return (parse_json(str(piece, "utf-8"), self._source) for piece in self._pieces)


def read_document(path: Path, lazy: Collection[str] = ()) -> Json:
    """JSON or YAML, by the file's suffix and else by its first character. Of two equal keys the last wins.

    In a JSON object, an array under one of the keys in `lazy` comes as a LazyList.
    """
    return parse_document(read_text(path), path, lazy)


def parse_document(text: str, path: Path, lazy: Collection[str] = ()) -> Json:
    suffix = path.suffix.lower()
    if not text or text.isspace():
        raise BadInput(f"{path}: is empty")
    if suffix in YAML_SUFFIXES or (suffix != ".json" and not re.match(r"\s*[\[{]", text)):
        return parse_yaml(text, path)
    if not (lazy and re.match(r"\s*\{", text)):
        return parse_json(text, path)
    document = {}
    for key, piece in parse_json(text, path, shape=dict[str, msgspec.Raw]).items():
        member = str(piece, "utf-8")
        document[key] = (
            LazyList(member, path) if key in lazy and member[0] == "[" else parse_json(member, path)
        )
    return document


def parse_json(text: str, source: object, *, first_line: int = 1, shape: object = Json) -> Json:
    try:
        value = msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise too_deep(source) from None
    except msgspec.DecodeError as error:
        raise _json_fault(str(error), text, source, first_line) from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value, source)
    return value


def parse_yaml(text: str, source: object) -> Json:
    """Parse YAML. Plain scalars other than null become Cells, so NO, 007 and 12:30 stay as written."""
    from hpcwdl.readers.yaml_values import build_value  # PyYAML is slow to import

    value = build_value(text, source)
    check_depth(value, source)  # an alias can nest deeper than the text does
    return value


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
    elif text.startswith(("NaN", "Infinity"), len(before)):
        cause = "JSON has no NaN or Infinity; write a number, or null for no value"
    elif text.startswith(("'", "\u201c", "\u201d", "\u2018", "\u201e"), len(before)):
        cause = 'JSON takes only straight double quotes (")'
    else:
        cause += paste_advice(text[len(before) : len(before) + 3])
    line, column = first_line + before.count("\n"), len(before) - before.rfind("\n")
    return BadInput(f"{source}, line {line}, column {column}: is not valid JSON: {cause}")
