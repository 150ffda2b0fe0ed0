"""Choosing labels: the sample names by which a table's rows or a scatter's items are shown and delivered."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from hpcwdl.errors import BadInput, did_you_mean
from hpcwdl.model import Json
from hpcwdl.readers.cells import Cell
from hpcwdl.readers.headers import bare
from hpcwdl.readers.odd_rows import cell_fault

DEFAULT_COLUMNS = ("sample", "sample_id", "sample_name", "name", "id")
MAX_LENGTH = 200
_QUALIFIER = re.compile(r"^--[\w-]+\s+|^.*\.")  # as in dsub's `--env SAMPLE`, or `workflow.sample`
_FILE = re.compile(r"/|\w+://|.*/[^/]+\.[A-Za-z]\w*$")
_URL_EXTRAS = re.compile(r"(?<=://)[^/]*@|[?#].*")  # they may hold a password or a signature
_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z]\w*)+$")


def label_of(value: Json) -> str | None:
    """The label that a value gives, or None. A file gives its name without folder and extensions."""
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        return None
    text = str(value).strip()
    text = _URL_EXTRAS.sub("", text) if "://" in text else text
    if "/" in text and _FILE.match(text):
        text = _EXTENSIONS.sub("", text.rstrip("/").rpartition("/")[2])
    if not text.isprintable():
        text = " ".join(text.split())
    return text if 0 < len(text) <= MAX_LENGTH and text.isprintable() else None


def label_columns(columns: Iterable[str], chosen: str | None) -> list[str]:
    """The columns or members that could give labels, the best first."""
    columns = list(columns)
    if chosen in columns:
        return [chosen]
    return [
        column
        for name in ([chosen] if chosen else DEFAULT_COLUMNS)
        for column in columns
        if bare(name) in (bare(column), bare(_QUALIFIER.sub("", column)))
    ]


class RowLabels:
    """Collects labels while a table is read, from each column that is still complete and unique."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = chosen
        self._why_not_best: str | None = None  # why the best column gives no labels
        self._numbers: dict[str, dict[str, int]] = {}  # by column: each label, and the number of its row

    def chosen_among(self, columns: Sequence[str]) -> list[str]:
        return label_columns(columns, self._chosen) if self._chosen else []

    def first_choice(self, columns: Sequence[str]) -> list[str]:
        """The column that gives the labels unless it proves unfit, if there is one."""
        return label_columns(columns, self._chosen)[:1]

    def watch(
        self, rows: Iterable[tuple[int, Json]], place: Callable[[int], str], columns: Sequence[str] = ()
    ) -> Iterator[tuple[int, Json]]:
        """Yield the rows, and collect their labels. Raises BadInput if a chosen column cannot give them."""
        for count, (number, row) in enumerate(rows):
            cells = row if isinstance(row, dict) else {}
            if not count:
                self._begin(columns or [str(name) for name in cells], place(number))
            for column, numbers in list(self._numbers.items()):
                cell = cells.get(column)
                cell_problem = isinstance(cell, Cell) and cell_fault(cell)
                label = None if cell_problem else label_of(cell)
                if label is not None and label not in numbers:
                    numbers[label] = number
                    continue
                fault = f"{place(number)}, column {column}: " + (
                    cell_problem or f"a label must be one line of 1 to {MAX_LENGTH} characters"
                    if label is None
                    else f"{label!r} is also the label of {place(numbers[label])}"
                )
                if self._chosen:
                    raise BadInput(f"{fault}; correct it, or choose another --label")
                if column == next(iter(self._numbers)):
                    self._why_not_best = self._why_not_best or fault
                del self._numbers[column]
            yield number, row

    def _begin(self, columns: Sequence[str], place: str) -> None:
        self._numbers = {column: {} for column in label_columns(columns, self._chosen)}
        if self._chosen and not self._numbers:
            near = did_you_mean(self._chosen, columns) or f"; there are {', '.join(columns[:20]) or 'none'}"
            raise BadInput(f"--label: {place} has no column {self._chosen}{near}")

    def labels(self, notify: Callable[[str], None] = lambda _: None) -> list[str]:
        """A label for each row, or none at all. `notify` is told if the best column was unfit."""
        if self._why_not_best:
            instead = next((f"are labelled by {column}" for column in self._numbers), "have no labels")
            notify(f"{self._why_not_best}, so the rows {instead}; --label names a column")
        return list(next(iter(self._numbers.values()), ()))


def item_labels(items: Sequence[Json], chosen: str | None = None) -> list[str]:
    """A label for each item, or none at all. With `chosen`, only a member of that name counts."""
    for values in _candidates(items, chosen):
        labels = dict.fromkeys(map(label_of, values))
        if len(labels) == len(items) and None not in labels:
            return list(labels)  # type: ignore[arg-type]
    return []


def _candidates(items: Sequence[Json], chosen: str | None) -> Iterator[Sequence[Json]]:
    """The lists of values, with one for each item, that may be the items' names."""
    first = items[0] if items else None
    if isinstance(first, dict):
        for member in label_columns(first, chosen):
            yield _members(items, member)
        for side in ("left", "right") if first.keys() == {"left", "right"} else ():
            yield from _candidates(_members(items, side), chosen)
    elif isinstance(first, list) and first:  # such as a row from read_tsv
        yield from _candidates(
            [item[0] if isinstance(item, list) and item else None for item in items], chosen
        )
    elif isinstance(first, str) and not chosen:
        yield items


def _members(items: Sequence[Json], name: str) -> list[Json]:
    return [item.get(name) if isinstance(item, dict) else None for item in items]
