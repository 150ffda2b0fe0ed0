"""Tables as people save them: CSV, TSV, spreadsheets, JSON, JSON Lines and YAML."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.delimited import read_delimited
from hpcwdl.readers.documents import YAML_SUFFIXES, LazyList, parse_json, parse_yaml
from hpcwdl.readers.headers import ColumnMatch, match_columns
from hpcwdl.readers.text import open_text, read_content

__all__ = ["MAX_ROWS", "ColumnMatch", "Table", "match_columns", "read_table"]

MAX_ROWS = 10_000_000
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Row = tuple[int, dict[str, Json]]


@dataclass(frozen=True)
class Table:
    """A table in a file. Each iteration streams the numbered rows, and raises BadInput at a broken one."""

    path: Path
    columns: list[str]
    unit: str  # what a row's number counts, for messages: "line" or "row"
    rows: Callable[[], Iterable[Row]]

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def __iter__(self) -> Iterator[Row]:
        for count, row in enumerate(self.rows()):
            if count == MAX_ROWS:
                raise BadInput(f"{self.path}: has more than the limit of {MAX_ROWS:,} rows; split it")
            yield row


def read_table(path: Path, known: Sequence[str] = ()) -> Table:
    """`known` holds the column names that the caller wants; they tell the header from a title above it."""
    content = read_content(path)
    if content.startswith(_WORKBOOK_MAGIC):
        from hpcwdl.readers.workbook import read_workbook

        grid = read_workbook(content, path, known)
        return Table(path, grid.columns, grid.unit, grid.rows)
    stream = open_text(content, path)
    start = stream.read(4096).lstrip()
    stream.seek(0)
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        items = _items(parse_yaml(stream.read(), path), path)
        return _object_table(path, "row", lambda: enumerate(items, 1))
    if suffix in (".jsonl", ".ndjson") or _starts_json_lines(start, suffix):
        return _object_table(path, "line", lambda: _json_lines(stream, path))
    if re.match(r"\[\s*[{\]]", start) or suffix == ".json":
        text = stream.read()
        pieces = LazyList(text, path) if start.startswith("[") else _items(parse_json(text, path), path)
        return _object_table(path, "row", lambda: enumerate(pieces, 1))
    grid = read_delimited(stream, path, known)
    return Table(path, grid.columns, grid.unit, grid.rows)


def _starts_json_lines(start: str, suffix: str) -> bool:
    """A .json file that starts with { may be JSON Lines, or a document that is no table."""
    return bool(re.match(r"\{.*\}\s*(\n|$)" if suffix == ".json" else r"\{", start))


def _json_lines(stream: TextIO, path: Path) -> Iterator[tuple[int, Json]]:
    stream.seek(0)
    for number, line in enumerate(stream, 1):
        if not line.isspace():
            yield number, parse_json(line, path, first_line=number)


def _items(document: Json, path: Path) -> list[Json]:
    if not isinstance(document, list):
        raise BadInput(f'{path}: is not a list of rows; write it like [{{"sample": "a"}}, {{"sample": "b"}}]')
    return document


def _object_table(path: Path, unit: str, objects: Callable[[], Iterable[tuple[int, Json]]]) -> Table:
    columns: dict[str, Json] = {}
    for number, item in objects():
        if not isinstance(item, dict):
            raise BadInput(
                f'{path}, {unit} {number}: is not an object; write each row like {{"sample": "a"}}'
            )
        columns.update(item)

    def rows() -> Iterator[Row]:
        for number, item in objects():
            yield number, {name: value for name, value in item.items() if value is not None}

    return Table(path, list(columns), unit, rows)
