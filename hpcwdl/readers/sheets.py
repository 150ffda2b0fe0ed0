"""One sheet of a workbook, whatever the file's format."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

MOST_COLUMNS = 16_384

NumberedCells = tuple[int, list[str]]  # the number of a line or row, and its cells


class Sheet(NamedTuple):
    """A sheet's name, and a way to go through its rows that are not empty."""

    name: str
    records: Callable[[], Iterator[NumberedCells]]


def fill_merged(
    records: Iterable[NumberedCells], merged: dict[int, list[tuple[int, int]]]
) -> Iterator[NumberedCells]:
    """Repeat the text of a cell that is merged down a column, which is stored in its first row only.

    `merged` has the column and the last row of each such cell, by its first row.
    """
    carried: dict[int, tuple[str, int]] = {}  # by column: the text, and the last row that shows it
    for number, cells in records:
        for column, last in merged.get(number, ()):
            if column < len(cells):
                carried[column] = cells[column], last
        for column, (text, last) in carried.items():
            if number <= last:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        yield number, cells
