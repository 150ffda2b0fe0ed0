"""The rows of a spreadsheet: xlsx, xls or ods."""

import datetime
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import python_calamine
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.readers import ods, xlsx
from hpcwdl.readers.grid import HEADER_SEARCH_ROWS, Grid
from hpcwdl.readers.headers import guess_header
from hpcwdl.readers.number_formats import plain_number, show_duration, show_moment
from hpcwdl.readers.sheets import NumberedCells, Sheet, fill_merged
from hpcwdl.readers.text import MAX_FILE_BYTES
from hpcwdl.units import show_size

# Python 3.10 gets a release of calamine that has neither option.
_HAS_OPTIONS = hasattr(python_calamine, "CellError")
_KEEP_ERRORS: dict[str, Json] = {"preserve_errors": True} if _HAS_OPTIONS else {}
_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError)
_BAD_CONTENT = (SyntaxError, LookupError, ValueError, OverflowError)


def read_workbook(content: bytes, path: Path, known: Sequence[str]) -> Grid:
    """Open the visible sheet with the most known columns, or the first if none has any."""
    candidates = []
    with _reading(path):
        for sheet in _sheets(content, path):
            top = list(islice(sheet.records(), HEADER_SEARCH_ROWS))
            if guess := guess_header([cells for _, cells in top], known):
                has_rows = len(top) > guess.position + 1
                candidates.append(
                    ((has_rows and guess.known_names, has_rows), sheet, top[: guess.position + 1])
                )
    if not candidates:
        raise BadInput(f"{path}: is empty")
    best, chosen, top = max(candidates, key=lambda candidate: candidate[0])
    equally_good = [repr(sheet.name) for score, sheet, _ in candidates if score == best]
    if best[0] and len(equally_good) > 1:
        raise BadInput(
            f"{path}: sheets {' and '.join(equally_good)} each hold such a table; hide all but one"
        )

    def records(after: int) -> Iterator[NumberedCells]:
        with _reading(path):
            yield from (record for record in chosen.records() if record[0] > after)

    grid = Grid(path, "row", top, known, records)
    if others := [repr(sheet.name) for score, sheet, _ in candidates if score[0] and sheet is not chosen]:
        grid.notice = f"{path}: reading the sheet {chosen.name!r} alone, and not {' or '.join(others)}"
    return grid


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *_BAD_CONTENT) as error:
        raise BadInput(
            f"{path}: cannot be read as a spreadsheet ({error}); save it as xlsx or CSV"
        ) from error


def _sheets(content: bytes, path: Path) -> Iterator[Sheet]:
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise BadInput(f"{path}: unpacks to more than the limit of {show_size(MAX_FILE_BYTES)}")
        if "content.xml" in archive.namelist():
            return ods.sheets(archive)
        if not xlsx.main_part(archive).endswith(".bin"):
            return xlsx.Workbook(archive).sheets()
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    return (
        Sheet(sheet.name, partial(_binary_records, _load(book, sheet.name)))
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    )


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
    if not _HAS_OPTIONS:
        return book.get_sheet_by_name(name)
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except python_calamine.MergedCellsNotSupported:  # xlsb
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _binary_records(sheet: CalamineSheet) -> Iterator[NumberedCells]:
    if sheet.start is None:
        return iter(())
    merged: dict[int, list[tuple[int, int]]] = {}
    with suppress(CalamineError):  # xlsb
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            if left >= sheet.start[1]:
                merged.setdefault(top + 1, []).append((left - sheet.start[1], bottom + 1))
    rows: Iterator[Sequence[object]] = sheet.iter_rows(**_KEEP_ERRORS)
    texts = ([value if isinstance(value, str) else _text(value) for value in values] for values in rows)
    return fill_merged((record for record in enumerate(texts, 1) if any(record[1])), merged)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return plain_number(value)
    if isinstance(value, datetime.date | datetime.time):
        return show_moment(value)
    if isinstance(value, datetime.timedelta):
        return show_duration(value.total_seconds())
    return str(getattr(value, "value", value))  # an error cell's value is its text, like #N/A
