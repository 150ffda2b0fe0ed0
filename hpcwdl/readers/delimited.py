"""The rows of CSV, TSV and semicolon tables."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from hpcwdl.errors import BadInput
from hpcwdl.readers.cells import Cell, semicolon_column_kind
from hpcwdl.readers.grid import HEADER_SEARCH_ROWS, Grid
from hpcwdl.readers.headers import HeaderGuess, guess_header
from hpcwdl.units import MIB, show_size

MAX_CELL_BYTES = 16 * MIB
# The fence around a pasted table, or the rule under its header.
_MARKDOWN = re.compile(r"(```|~~~)[`~\w]*\s*|\|? ?:?--+:? ?\|[-:| ]*\n?")


def read_delimited(stream: TextIO, path: Path, known: Sequence[str]) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    lines = list(islice(stream, HEADER_SEARCH_ROWS))
    if lines and (declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)) and declared[1] != '"':
        separators, lines[0] = declared[1], "\n"
    else:
        separators = ",\t;|" if path.suffix.lower() == ".csv" else "\t,;|"
    try:
        readings = [found for mark in separators if (found := _Reading.of(lines, mark, known))]
    except csv.Error as error:
        raise BadInput(f"{path}: {_explain(error)}") from error
    if not readings:
        raise BadInput(f"{path}: is empty")
    best = max(readings, key=_Reading.likelihood)  # of equals, the first
    return Grid(
        path, "line", best.header_line, best.header, known, lambda: _records(stream, path, best), best.kinds()
    )


class _Reading:
    """A table's first lines, split at one separator."""

    def __init__(self, separator: str, guess: HeaderGuess, rows: list[tuple[int, list[str]]]) -> None:
        self.separator = separator
        self.guess = guess
        self.header_line, self.header = rows[guess.position]
        self.below = [row for _, row in rows[guess.position + 1 :] if row]

    @classmethod
    def of(cls, lines: list[str], separator: str, known: Sequence[str]) -> "_Reading | None":
        reader = csv.reader(
            ["\n" if _MARKDOWN.fullmatch(line) else line for line in lines],
            delimiter=separator,
            skipinitialspace=True,
        )
        rows = [(reader.line_num, row) for row in reader]
        guess = guess_header([row for _, row in rows], known)
        return cls(separator, guess, rows) if guess else None

    def kinds(self) -> list[type[Cell]] | None:
        if self.separator != ";":
            return None
        columns = islice(zip_longest(self.header, *self.below, fillvalue=""), len(self.header))
        return [semicolon_column_kind(column[1:]) for column in columns]

    def likelihood(self) -> tuple[int, bool, int, int]:
        width = len(self.header)
        regular = 1 + sum(len(row) == width for row in self.below) if width > 1 else 0
        return self.guess.known_names, self.guess.several_columns, regular, self.guess.earliness


def _records(stream: TextIO, path: Path, reading: _Reading) -> Iterator[tuple[int, list[str]]]:
    latest = ""

    def lines() -> Iterator[str]:
        nonlocal latest
        stream.seek(0)
        for line in islice(stream, reading.header_line, None):
            latest = line
            yield line

    reader = csv.reader(lines(), delimiter=reading.separator, skipinitialspace=True, strict=True)
    number = first = reading.header_line + 1
    try:
        for row in reader:
            if latest[0] == "#" and row[0][:1] == "#":
                skipped = _is_comment(row, reading, f"{path}, line {number}")
            else:
                skipped = latest[0] in "`~|-:" and bool(_MARKDOWN.fullmatch(latest))
            if not skipped:
                yield number, list(map(_without_formula, row)) if '="' in latest else row
            number = first + reader.line_num
    except csv.Error as error:
        raise BadInput(f"{path}, line {number}: {_explain(error)}") from error


def _without_formula(cell: str) -> str:
    """Programs write ="007" so that Excel keeps the zeros."""
    return match[1] if (match := re.fullmatch(r'="([^"]*)"', cell)) else cell


def _is_comment(row: list[str], reading: _Reading, place: str) -> bool:
    """For a line that starts with #, which could also be a row about sample #3."""
    width = len(reading.header)
    prose = row[0].startswith(("# ", "##")) or row[0] == "#"
    if (prose and (width == 1 or len(row) != width)) or (width > 1 and not any(row[1:])):
        return True
    if row[0].lstrip("# ") == reading.header[0].lstrip("# ") and row[1:] == reading.header[1:]:
        return True
    raise BadInput(
        f"{place}: starts with # but looks like a row; delete it, or quote its first cell to keep it"
    )


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell is larger than the limit of {show_size(MAX_CELL_BYTES)}; is a quote left open?"
    if "end of data" in str(error):
        return "a quote opens here and is never closed"
    return 'text follows a closing quote; put the whole cell in quotes, and write each " in it as ""'
