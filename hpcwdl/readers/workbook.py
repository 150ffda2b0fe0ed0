"""The rows of a spreadsheet: xlsx, xls or ods."""

import datetime
import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import python_calamine
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers.grid import HEADER_SEARCH_ROWS, Grid
from hpcwdl.readers.headers import guess_header
from hpcwdl.readers.text import MAX_FILE_BYTES
from hpcwdl.units import show_size

# Python 3.10 gets a release of calamine that has neither option.
_HAS_OPTIONS = hasattr(python_calamine, "CellError")
_KEEP_ERRORS: dict[str, Json] = {"preserve_errors": True} if _HAS_OPTIONS else {}


def read_workbook(content: bytes, path: Path, known: Sequence[str]) -> Grid:
    """The visible sheet with the most known columns; the first, where none has any."""
    candidates = []
    for sheet in _sheets(content, path):
        top = list(islice(_records(sheet), HEADER_SEARCH_ROWS))
        if guess := guess_header([cells for _, cells in top], known):
            has_rows = any(any(cells) for _, cells in top[guess.position + 1 :])
            candidates.append(((has_rows and guess.known_names, has_rows), sheet, *top[guess.position]))
    if not candidates:
        raise BadInput(f"{path}: is empty")
    best, chosen, number, header = max(candidates, key=lambda candidate: candidate[0])
    rivals = [repr(sheet.name) for score, sheet, *_ in candidates if score == best]
    if best[0] and len(rivals) > 1:
        raise BadInput(f"{path}: sheets {' and '.join(rivals)} each hold such a table; hide all but one")
    return Grid(path, "row", number, header, known, lambda: islice(_records(chosen), number, None))


def _sheets(content: bytes, path: Path) -> list[CalamineSheet]:
    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                    raise BadInput(f"{path}: unpacks to more than the limit of {show_size(MAX_FILE_BYTES)}")
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        return [
            _load(book, sheet.name)
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise BadInput(
            f"{path}: cannot be read as a spreadsheet ({error}); save it as xlsx or CSV"
        ) from error


def _records(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    if sheet.start is None:
        return
    merged = _merged_down(sheet, first_column=sheet.start[1])
    carried: dict[int, tuple[str, int]] = {}  # column -> text, and the last row that shows it
    rows: Iterator[Sequence[object]] = sheet.iter_rows(**_KEEP_ERRORS)
    for position, values in enumerate(rows):
        cells = [value if isinstance(value, str) else _text(value) for value in values]
        if merged and any(cells):
            carried |= {column: (cells[column], last) for column, last in merged.get(position, ())}
            for column, (text, last) in carried.items():
                if position <= last:
                    cells[column] = text
        yield position + 1, cells


def _merged_down(sheet: CalamineSheet, first_column: int) -> dict[int, list[tuple[int, int]]]:
    """A cell merged down a column is stored in its first row only. By that row: its column and last row."""
    merged: dict[int, list[tuple[int, int]]] = {}
    with suppress(CalamineError):  # ods
        for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
            if left == right and 0 <= left - first_column < sheet.width:
                merged.setdefault(top, []).append((left - first_column, bottom))
    return merged


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
    if not _HAS_OPTIONS:
        return book.get_sheet_by_name(name)
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except python_calamine.MergedCellsNotSupported:  # ods
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(getattr(value, "value", value))  # an error cell's value is its text, like #N/A
