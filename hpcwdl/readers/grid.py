"""Rows of cells under a header, from a text file or a workbook."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.model import Json
from hpcwdl.readers.cells import Cell
from hpcwdl.readers.headers import column_names, distinct

HEADER_SEARCH_ROWS = 200


class Grid:
    """A table's header and the records under it, which it gives as rows of named cells."""

    def __init__(
        self,
        path: Path,
        unit: str,
        header_number: int,
        header: list[str],
        known: Sequence[str],
        records: Callable[[], Iterable[tuple[int, list[str]]]],
        kinds: list[type[Cell]] | None = None,
    ) -> None:
        self.path = path
        self.unit = unit
        self._names = distinct(column_names(header), known)
        while not self._names[-1]:
            self._names.pop()
        self._records = records
        self._kinds = kinds or [Cell] * len(header)
        self.columns = [name for name in self._names if name]
        if twice := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise BadInput(f"{path}, {unit} {header_number}: two columns are named {twice[0]!r}; rename one")

    def rows(self) -> Iterator[tuple[int, dict[str, Json]]]:
        """Rows with a cell outside every column are left out, and named together at the end."""
        names, kinds, width = self._names, self._kinds, len(self._names)
        # An unnamed first column is the row numbers that R and pandas add.
        gaps = [position for position, name in enumerate(names) if position and not name]
        header = {name: name.rstrip() for name in self.columns} if len(self.columns) > 1 else None
        problems = Problems()
        for number, cells in self._records():
            if (gaps or len(cells) > width) and (stray := self._stray(cells, gaps)):
                problems.add(f"{self.path}, {self.unit} {number}: {stray}")
                continue
            row = {
                name: kind(text)
                for name, kind, cell in zip(names, kinds, cells, strict=False)
                if name and (text := cell.strip())
            }
            if row and row != header:  # tables joined with cat repeat their header
                yield number, row
        problems.raise_any()

    def _stray(self, cells: list[str], gaps: list[int]) -> str | None:
        for position in (*gaps, *range(len(self._names), len(cells))):
            if position < len(cells) and cells[position].strip():
                advice = ", or put quotes around a value that holds the separator" * (self.unit == "line")
                return f"{cells[position][:40]!r} is under no name; name column {position + 1}{advice}"
        return None
