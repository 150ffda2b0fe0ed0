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
    """Read a table with the separator that gives the likeliest header and the most regular rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    lines = [line.lstrip("\ufeff") for line in islice(stream, HEADER_SEARCH_ROWS)]
    if lines and (declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)) and declared[1] != '"':
        separators, lines[0] = declared[1], "\n"
    else:
        separators = ",\t;|" if path.suffix.lower() == ".csv" else _SEPARATORS
    try:
        splits = [found for mark in separators if (found := _Split.of(lines, mark, known))]
    except csv.Error as error:
        raise BadInput(f"{path}: {_explain(error)}") from error
    if not splits:
        raise BadInput(f"{path}: is empty")
    best = max(splits, key=_Split.likelihood)  # of equals, the first
    return Grid(path, "line", best.top, known, partial(_records, stream, path, best), best.kinds())


class _Split:
    """A table's first lines, split at one separator."""

    def __init__(self, separator: str, guess: HeaderGuess, rows: list[NumberedCells]) -> None:
        self.separator = separator
        self.guess = guess
        self.top, self.header = rows[: guess.position + 1], rows[guess.position][1]
        self.below = [row for _, row in rows[guess.position + 1 :] if row]

    @classmethod
    def of(cls, lines: list[str], separator: str, known: Sequence[str]) -> "_Split | None":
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


def _records(stream: TextIO, path: Path, split: _Split, after: int) -> Iterator[NumberedCells]:
    """The records after line `after`, without comments and Markdown. Raises BadInput for a broken one."""
    latest = ""
    taken: list[str] = []  # the lines of the record that is being read
    separator, width = split.separator, len(split.header)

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
                skipped = _is_comment(row, split, f"{path}, line {number}")
            else:
                skipped = latest[0] in "`~|-:s" and bool(_NO_ROW.fullmatch(latest))
            if not skipped:
                if (len(row) == 1 or len(taken) > 1) and (
                    fault := _record_problem(row, taken, separator, width)
                ):
                    raise BadInput(f"{path}, line {number}: {fault}")
                yield number, list(map(_without_formula, row)) if '="' in latest else row
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadInput(f"{path}, line {number}: {_explain(error)}") from error


def _has_ditto(line: str, separator: str, width: int, following: Iterator[str]) -> bool:
    """Whether a line's quotes are ditto marks. Read as quoting, they would join several rows in one cell."""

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


def _record_problem(row: list[str], lines: list[str], separator: str, width: int) -> str | None:
    """Why a record of one cell or of several lines has probably been misread, if it has."""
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
    """The text of a cell like ="007", which programs write so that Excel keeps the zeros."""
    return match[1] if (match := re.fullmatch(r'="([^"]*)"', cell)) else cell


def _is_comment(row: list[str], split: _Split, place: str) -> bool:
    """Whether a line that starts with # is a comment. Raises BadInput if it could be a row."""
    width = len(split.header)
    prose = row[0].startswith(("# ", "##")) or row[0] == "#"
    if (prose and (width == 1 or len(row) != width)) or (width > 1 and not any(row[1:])):
        return True
    if row[0].lstrip("# ") == split.header[0].lstrip("# ") and row[1:] == split.header[1:]:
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
