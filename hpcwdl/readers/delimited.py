"""The rows of CSV, TSV and semicolon tables."""

import csv
import re
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice, tee, zip_longest
from pathlib import Path
from typing import TextIO

from hpcwdl.errors import BadInput
from hpcwdl.readers.cells import Cell, semicolon_column_kind
from hpcwdl.readers.grid import HEADER_SEARCH_ROWS, Grid
from hpcwdl.readers.headers import HeaderGuess, guess_header
from hpcwdl.readers.odd_rows import cell_fault
from hpcwdl.readers.sheets import NumberedCells
from hpcwdl.units import MIB, show_size

MAX_CELL_BYTES = 16 * MIB
# The fence around a pasted table, or the rule under its header.
_MARKDOWN = re.compile(r"(```|~~~)[`~\w]*\s*|\|? ?:?--+:? ?\|[-:| ]*\n?")
_NO_ROW = re.compile(rf"{_MARKDOWN.pattern}|sep=.\n?")
_SEPARATORS = "\t,;|"


def read_delimited(stream: TextIO, path: Path, known: Sequence[str]) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    lines = [line.lstrip("\ufeff") for line in islice(stream, HEADER_SEARCH_ROWS)]
    if lines and (declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)) and declared[1] != '"':
        separators, lines[0] = declared[1], "\n"
    else:
        separators = ",\t;|" if path.suffix.lower() == ".csv" else _SEPARATORS
    try:
        readings = [found for mark in separators if (found := _Reading.of(lines, mark, known))]
    except csv.Error as error:
        raise BadInput(f"{path}: {_explain(error)}") from error
    if not readings:
        raise BadInput(f"{path}: is empty")
    best = max(readings, key=_Reading.likelihood)  # of equals, the first
    return Grid(path, "line", best.top, known, partial(_records, stream, path, best), best.kinds())


class _Reading:
    """A table's first lines, split at one separator."""

    def __init__(self, separator: str, guess: HeaderGuess, rows: list[NumberedCells]) -> None:
        self.separator = separator
        self.guess = guess
        self.top, self.header = rows[: guess.position + 1], rows[guess.position][1]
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


def _records(stream: TextIO, path: Path, reading: _Reading, after: int) -> Iterator[NumberedCells]:
    latest = ""
    taken: list[str] = []  # the lines of the record that is being read
    separator, width = reading.separator, len(reading.header)

    def lines() -> Iterator[str]:
        nonlocal latest
        stream.seek(0)
        [source] = tee(islice(stream, after, None), 1)  # which can be copied, to look ahead
        for line in source:
            if not taken:
                line = line.lstrip("\ufeff") or "\n"  # each of several joined files may have this mark
                if '"' in line and _has_ditto(line, separator, width, source):
                    line = line.replace('"', '""""')
            taken.append(latest := line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    number = after + 1
    try:
        for row in reader:
            if latest[0] == "#" and row[0][:1] == "#" and not cell_fault(row[0]):
                skipped = _is_comment(row, reading, f"{path}, line {number}")
            else:
                skipped = latest[0] in "`~|-:s" and bool(_NO_ROW.fullmatch(latest))
            if not skipped:
                if (len(row) == 1 or len(taken) > 1) and (fault := _misreading(row, taken, separator, width)):
                    raise BadInput(f"{path}, line {number}: {fault}")
                yield number, list(map(_without_formula, row)) if '="' in latest else row
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadInput(f"{path}, line {number}: {_explain(error)}") from error


def _has_ditto(line: str, separator: str, width: int, following: Iterator[str]) -> bool:
    """Whether its quotes are cells by themselves, where a quoted cell would swallow whole rows."""

    def are_cells(text: str) -> bool:
        return [cell.strip() for cell in text.split(separator)].count('"') == text.count('"')

    if line.count(separator) >= width or not are_cells(line):
        return False
    if line.count('"') % 2 == 0:
        return line.count(separator) == width - 1
    are_rows = True
    for other in copy(following):
        are_rows &= separator in other or other.isspace()
        if other.count('"') % 2:
            return are_cells(other) and 0 < other.count(separator) < width
        if '"' in other:
            return are_rows and other.partition('"')[0].rstrip(" ")[-1:] in (separator, "")
    return True


def _misreading(row: list[str], lines: list[str], separator: str, width: int) -> str | None:
    if "\ufeff" in row[0]:
        return "another file starts within this line; end each file with a line break before joining them"
    if width == 1:
        return None
    if separator == "\t" and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines):
        return f"a quote opens here and takes in the next {len(lines) - 1} of the rows; remove it"
    if len(row) == 1 and lines[0][0] != '"':
        for other in _SEPARATORS.replace(separator, ""):
            if row[0].count(other) == width - 1:
                return f"its cells are separated by {other!r}, and the header's by {separator!r}; use one"
    return None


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
