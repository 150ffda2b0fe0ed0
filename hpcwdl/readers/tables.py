"""Tables as people save them: CSV, TSV, spreadsheets, JSON, JSON Lines and YAML."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.delimited import read_delimited
from hpcwdl.readers.documents import YAML_SUFFIXES, LazyList, parse_json, parse_yaml
from hpcwdl.readers.grid import Row
from hpcwdl.readers.headers import ColumnMatch, match_columns
from hpcwdl.readers.text import open_text, read_content

__all__ = ["MAX_ROWS", "ColumnMatch", "Row", "Rows", "Table", "match_columns", "read_table"]

MAX_ROWS = 10_000_000
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Notify = Callable[[str], None]
Rows = Path | Sequence[Mapping[str, Json]]  # a file, or from Python the rows themselves


@dataclass(frozen=True)
class Table:
    """A table. Each iteration streams the numbered rows, and raises BadInput for those that are broken."""

    source: Path | str
    columns: list[str]
    unit: str  # what a row's number counts, for messages: "line" or "row"
    _rows: Callable[[Collection[str] | None, Notify], Iterable[Row]]

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"

    def __iter__(self) -> Iterator[Row]:
        return self.rows(None, lambda _: None)

    def rows(self, used: Collection[str] | None, notify: Notify) -> Iterator[Row]:
        """The numbered rows. A ditto mark or a failed formula is an error only in the `used` columns."""
        for count, row in enumerate(self._rows(used, notify), 1):
            _check_row_limit(self.source, count)
            yield row


def read_table(path: Rows, known: Sequence[str] = ()) -> Table:
    """Open a table of any format. `known` has the wanted columns, which tell the header from a title."""
    if not isinstance(path, Path):
        _check_row_limit("rows", len(path))
        return _object_table("rows", "item", lambda: enumerate(path))
    content = read_content(path)
    if content.startswith(_WORKBOOK_MAGIC):
        from hpcwdl.readers.workbook import read_workbook

        grid = read_workbook(content, path, known)
        return Table(path, grid.columns, grid.unit, grid.rows)
    stream = open_text(content, path)
    start = stream.read(4096).lstrip()
    stream.seek(0)
    suffix = path.suffix.lower()
    if not start and len(content) < 4096:
        raise BadInput(f"{path}: is empty")
    is_array = re.match(r"\[\s*[{\]]", start)
    if suffix in YAML_SUFFIXES:
        text = stream.read()
        _check_row_limit(path, text.count("\n- ") + text.startswith("- "))
        items = _items(parse_yaml(text, path), path)
        return _object_table(path, "row", lambda: enumerate(items, 1))
    if (suffix in (".jsonl", ".ndjson") and not is_array) or _starts_json_lines(start, suffix):
        _check_row_limit(path, _count_lines(stream, len(content)))
        return _object_table(path, "line", lambda: _json_lines(stream, path))
    if is_array or suffix == ".json":
        text = stream.read()
        pieces = LazyList(text, path) if start.startswith("[") else _items(parse_json(text, path), path)
        _check_row_limit(path, len(pieces))
        return _object_table(path, "row", lambda: enumerate(pieces, 1))
    grid = read_delimited(stream, path, known)
    _check_row_limit(path, _count_lines(stream, len(content)) - grid.start)
    return Table(path, grid.columns, grid.unit, grid.rows)


def _check_row_limit(source: Path | str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(f"{source}: has more than the limit of {MAX_ROWS:,} rows; split it")


def _count_lines(stream: TextIO, size: int) -> int:
    """The number of the last line that is not empty; 0 if the file is too small to exceed the limit."""
    stream.seek(0)
    breaks = lines = 0
    while size > MAX_ROWS and (piece := stream.read(1 << 20)):
        if filled := piece.rstrip():
            lines = breaks + filled.count("\n") + 1
        breaks += piece.count("\n")
    return lines


def _starts_json_lines(start: str, suffix: str) -> bool:
    """Whether the text starts as JSON Lines. A .json file that starts with { may be a plain object."""
    return bool(re.match(r"\{.*\}\s*(\n|$)" if suffix == ".json" else r"\{", start))


def _json_lines(stream: TextIO, path: Path) -> Iterator[tuple[int, Json]]:
    stream.seek(0)
    for number, line in enumerate(stream, 1):
        if not line.isspace():
            yield number, parse_json(line.lstrip("\ufeff"), path, first_line=number)


def _items(document: Json, path: Path) -> list[Json]:
    if not isinstance(document, list):
        raise BadInput(f'{path}: is not a list of rows; write it like [{{"sample": "a"}}, {{"sample": "b"}}]')
    return document


def _object_table(path: Path | str, unit: str, objects: Callable[[], Iterable[tuple[int, Json]]]) -> Table:
    columns: dict[str, Json] = {}
    for number, item in objects():
        if not isinstance(item, Mapping):
            raise BadInput(
                f'{path}, {unit} {number}: is not an object; write each row like {{"sample": "a"}}'
            )
        columns.update(item)
    if odd := [name for name in columns if not isinstance(name, str)]:
        raise BadInput(f"{path}: the name of a column must be text, not {odd[0]!r}")

    def rows(used: Collection[str] | None, notify: Notify) -> Iterator[Row]:
        for number, item in objects():
            yield number, {name: value for name, value in item.items() if _is_given(value)}

    return Table(path, list(columns), unit, rows)


def _is_given(value: Json) -> bool:
    """Whether a cell has a value. pandas has NaN for an empty one."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))
