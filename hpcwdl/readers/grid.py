"""Rows of cells under a header, from a text file or a workbook."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.model import Json
from hpcwdl.readers import odd_rows
from hpcwdl.readers.cells import Cell
from hpcwdl.readers.headers import bare, column_names, could_be_name, distinct, spellings
from hpcwdl.readers.sheets import NumberedCells

HEADER_SEARCH_ROWS = 200
_ROWS_KEPT = 10_000  # to check a total against
_HOW_TO_KEEP = "if it is a row, give the table as JSON"
_HOW_TO_JOIN = "give the joined tables the same columns, under one header"

Row = tuple[int, dict[str, Json]]


class Grid:
    """A table's header and the records under it, which it gives as rows of named cells."""

    def __init__(
        self,
        path: Path,
        unit: str,
        top: Sequence[NumberedCells],
        known: Sequence[str],
        records: Callable[[int], Iterable[NumberedCells]],
        kinds: list[type[Cell]] | None = None,
    ) -> None:
        """`top` has the records down to the header. `records` gives those after a line or row number."""
        self.path = path
        self.unit = unit
        self.known = known
        self.notice = ""  # for whoever reads the rows
        self.records = records
        self.start, header = top[-1]
        if faults := [
            fault for cell in header if cell.startswith("#") and (fault := odd_rows.cell_fault(cell))
        ]:
            raise BadInput(f"{self.place(self.start)}: a column has no name: {faults[0]}")
        self.names = self.names_in(header)
        self.columns = [name for name in self.names if name]
        self.kinds = dict(zip(self.names, kinds or [Cell] * len(header), strict=False))
        if twice := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise BadInput(f"{self.place(self.start)}: two columns are named {twice[0]!r}; rename one")
        self._by_word = {bare(name): name for name in reversed(self.columns)}
        above = [record for record in top[:-1] if "".join(record[1]).strip()]
        above = [record for record in above if not record[1][0].startswith(("#", "sep="))]
        self.first_names = self.names
        self._find_earlier_header(above[:-1])
        self.has_title = any(number < self.start for number, _ in above)

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def names_in(self, header: Sequence[str]) -> list[str]:
        names = distinct(column_names(header), self.known)
        while names and not names[-1]:
            names.pop()
        return names

    def _find_earlier_header(self, above: list[NumberedCells]) -> None:
        """Start at a header further up if there is one, since the best may head a second table."""
        for number, cells in above:
            names = [name for name in column_names(cells) if name]
            if all(map(could_be_name, names)) and any(bare(name) in self._by_word for name in names):
                if not (own := self.as_header(cells)) or len(names) < 2:
                    raise BadInput(
                        f"{self.place(number)}: looks like a header, and so does {self.unit} {self.start}; "
                        f"{_HOW_TO_JOIN}, or delete what stands above the table"
                    )
                self.start, self.first_names = number, own
                return

    def as_header(self, cells: Sequence[str]) -> list[str] | None:
        """The columns that a record names, if it is the header again, perhaps shorter or in another order."""
        names = self.names_in(cells)
        if list(map(bare, names)) == list(map(bare, self.names)):
            return self.names
        own = [name if name in self.kinds else self._by_word.get(bare(name), "") for name in names]
        found = {name for name in own if name}
        is_whole = len(found) == sum(map(bool, names)) > 1
        return own if is_whole and self.columns[0] in found else None

    def resembles_header(self, cells: Sequence[str]) -> bool:
        """Whether a record looks like the header of a table with other columns."""
        words = [bare(name) for name in column_names(cells)]
        own = [bare(name) for name in self.names]
        shared, first = self._by_word.keys() & words, bare(self.columns[0])
        if not all(could_be_name(cell) or bare(cell) in shared for cell in column_names(cells) if cell):
            return False
        if words and _stem(words[0]) == _stem(first) != "":  # sample, and then sample_id
            return True
        in_place = {word for word, its in zip(words, own, strict=False) if word == its}
        if first in shared:
            return first in in_place or len(shared | (set(map(bare, self.known)) & set(words))) > 1
        return len(shared) > 2 or (len(shared) == 2 and not shared <= in_place)

    def rows(self, used: Collection[str] | None, notify: Callable[[str], None]) -> Iterator[Row]:
        """The numbered rows. Those that cannot be read are left out, and raise BadInput at the end.

        A failed formula or a ditto mark is an error only in the `used` columns. None means all columns.
        """
        if self.notice:
            notify(self.notice)
        return _RowReader(self, used, notify).rows()


class _RowReader:
    """Reads a grid's rows once.

    Each row is held back until the next is read, since the last row of a table may be a total or a note.
    """

    def __init__(self, grid: Grid, used: Collection[str] | None, notify: Callable[[str], None]) -> None:
        self._grid, self._used, self._notify = grid, used, notify
        self._problems = Problems()
        self._held: Row | None = None
        self._above: list[dict[str, Json]] = []  # the rows before that one, since the header
        self._since_total = 0  # where in those the latest total stood

    def rows(self) -> Iterator[Row]:
        grid = self._grid
        headings = [*grid.columns, *(f"{_stem(bare(grid.columns[0]))} {end}" for end in ("", "id", "name"))]
        suspect = odd_rows.SUSPECT_WORDS | {word for name in headings for word in spellings(name)}
        names, kinds, gaps = self._columns_of(grid.first_names)
        for number, cells in grid.records(grid.start):
            row = {
                name: kind(text) if type(cell) is str else cell
                for name, kind, cell in zip(names, kinds, cells, strict=False)
                if name and (text := cell.strip())
            }
            problem = (gaps or len(cells) > len(names)) and self._unnamed_cell_problem(
                cells, len(names), gaps
            )
            words = list(map(str.lower, row.values()))
            if problem or not suspect.isdisjoint(words) or (words and "total" in words[0]):
                if header := grid.as_header(cells):
                    yield from self._end_table(number)
                    names, kinds, gaps = self._columns_of(header)
                    continue
                yield from self._release()
                if not self._check_row(number, cells, row, problem or ""):
                    continue
            if row and not (self._held or self._above) and odd_rows.is_units(row):
                self._problems.add(
                    f"{grid.place(number)}: looks like a row of units; delete it, or {_HOW_TO_KEEP}"
                )
            elif row:
                yield from self._release()
                self._held = number, row
        yield from self._end_table(None)
        self._problems.raise_any()

    def _columns_of(self, names: list[str]) -> tuple[list[str], list[type[Cell]], list[int]]:
        """The names, their cells' classes, and the positions of unnamed columns among them.

        Unnamed columns at the start do not count: they hold the row numbers that R and pandas add.
        """
        first = next(position for position, name in enumerate(names) if name)
        gaps = [position for position, name in enumerate(names) if position > first and not name]
        return names, [self._grid.kinds.get(name, Cell) for name in names], gaps

    def _release(self) -> list[Row]:
        """The row that was held back, if there is one."""
        held, self._held = self._held, None
        if held and len(self._above) < _ROWS_KEPT:
            self._above.append(held[1])
        return [held] if held else []

    def _unnamed_cell_problem(self, cells: list[str], width: int, gaps: list[int]) -> str | None:
        for position in (*gaps, *range(width, len(cells))):
            if position < len(cells) and cells[position].strip():
                advice = ", or put quotes around a value that holds the separator"
                advice = advice if self._grid.unit == "line" else ", or empty the cell"
                return f"{cells[position][:40]!r} is under no name; name column {position + 1}{advice}"
        return None

    def _check_row(self, number: int, cells: list[str], row: dict[str, Json], problem: str) -> bool:
        """Whether a suspect row is data. If not, report it or say that it is skipped."""
        grid, before = self._grid, self._problems.count
        place = grid.place(number)
        if grid.resembles_header(cells):
            self._problems.add(
                f"{place}: looks like the header of a table with other columns; {_HOW_TO_JOIN}"
            )
        elif problem:
            self._problems.add(f"{place}: {problem}")
        elif self._skip_total(number, row) or (len(self._above) > 1 and self._refuse_total(number, row)):
            return False
        else:
            for column, cell in row.items():
                if (self._used is None or column in self._used) and (fault := odd_rows.cell_fault(cell)):
                    self._problems.add(f"{place}, column {column}: {fault}")
        return self._problems.count == before

    def _skip_total(self, number: int, row: dict[str, Json]) -> bool:
        """Whether the row sums up those above it. If so, tell the user that it is skipped."""
        if not any(odd_rows.sums_up(row, self._above[start:]) for start in {0, self._since_total}):
            return False
        self._since_total = len(self._above)
        self._notify(f"{self._grid.place(number)}: skipping this row, which sums up those above it")
        return True

    def _refuse_total(self, number: int, row: dict[str, Json]) -> bool:
        if found := odd_rows.looks_like_total(row, self._since_total == len(self._above)):
            self._problems.add(
                f"{self._grid.place(number)}: looks like a total; delete it, or {_HOW_TO_KEEP}"
            )
        return found

    def _end_table(self, next_header: int | None) -> list[Row]:
        grid = self._grid
        if next_header and len(grid.columns) == 1:
            self._notify(f"{grid.place(next_header)}: skipping this row, which repeats the header")
        if self._held and self._above:
            number, row = self._held
            is_title = next_header and grid.has_title and len(row) == 1
            if self._skip_total(number, row) or self._refuse_total(number, row):
                self._held = None
            elif is_title or odd_rows.is_note(row, self._above):
                self._problems.add(
                    f"{grid.place(number)}: looks like a title or a note; delete it, or {_HOW_TO_KEEP}"
                )
        last = self._release()
        self._above, self._since_total = [], 0
        return last


def _stem(word: str) -> str:
    return word.removesuffix("id").removesuffix("name")
