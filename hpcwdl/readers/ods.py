"""The sheets of an OpenDocument spreadsheet, without the empty cells that it repeats by the million."""

import io
import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from hpcwdl.readers.cells import FormattedNumber
from hpcwdl.readers.number_formats import plain_number, show_duration
from hpcwdl.readers.odd_rows import UNCALCULATED
from hpcwdl.readers.sheets import MOST_COLUMNS, NumberedCells, Sheet, fill_merged

_TABLE, _OFFICE, _TEXT, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office", "text", "style")
)
_DURATION = re.compile(r"PT(\d+)H(\d+)M([\d.]+)S")
_NAME_WITH_DIGITS = re.compile(r"0\d+|[A-Za-z][A-Za-z_-]*\d+")
_MOST_ROWS = 1 << 24


def sheets(archive: ZipFile) -> Iterator[Sheet]:
    """The visible sheets. Raises KeyError, ValueError or SyntaxError for a damaged file."""
    hidden: set[str | None] = set()  # styles
    runs: list[tuple[range, list[str]]] = []  # of equal rows
    merged: dict[int, list[tuple[int, int]]] = {}
    number = 1
    for _, element in iterparse(io.BytesIO(archive.read("content.xml"))):
        if element.tag == f"{_TABLE}table-row":
            rows = range(number, number := number + int(element.get(f"{_TABLE}number-rows-repeated", 1)))
            if cells := _cells(element, rows.start, merged):
                if number > _MOST_ROWS + 1:
                    raise ValueError(f"there is no row {number - 1}")
                runs.append((rows, cells))
            element.clear()
        elif element.tag == f"{_TABLE}table":
            if element.get(f"{_TABLE}style-name") not in hidden:
                yield Sheet(element.get(f"{_TABLE}name", ""), partial(_records, runs, merged))
            runs, merged, number = [], {}, 1
        elif element.tag == f"{_STYLE}style" and any(e.get(f"{_TABLE}display") == "false" for e in element):
            hidden.add(element.get(f"{_STYLE}name"))


def _records(
    runs: list[tuple[range, list[str]]], merged: dict[int, list[tuple[int, int]]]
) -> Iterator[NumberedCells]:
    return fill_merged(((number, list(cells)) for rows, cells in runs for number in rows), merged)


def _cells(row: Element, number: int, merged: dict[int, list[tuple[int, int]]]) -> list[str]:
    cells: list[str] = []
    column = 0
    for cell in row:
        count = int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        if cell.tag == f"{_TABLE}table-cell" and (text := _text(cell)) and not text.isspace():
            if column + count > MOST_COLUMNS:
                raise ValueError(f"there is no column {column + count}")
            cells += [""] * (column - len(cells)) + [text] * count
            if (down := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                merged.setdefault(number, []).append((column, number + down - 1))
        column += count
    return cells


def _text(cell: Element) -> str:
    kind = cell.get(f"{_OFFICE}value-type")
    paragraphs = cell.findall(f"{_TEXT}p")
    shown = "\n".join(map(_text_in, paragraphs))
    if shown.startswith(("#", "Err:")):
        return (
            shown
            if shown.strip("#") or kind == "string"
            else plain_number(float(cell.attrib[f"{_OFFICE}value"]))
        )
    if kind in ("float", "percentage", "currency") and (value := cell.get(f"{_OFFICE}value")):
        number = float(value)
        is_name = _NAME_WITH_DIGITS.fullmatch(shown) and number.is_integer()
        has_more_zeros = "." in value and shown.rstrip("0") == value
        return FormattedNumber(shown, number) if is_name or has_more_zeros else plain_number(number)
    if kind in ("date", "boolean"):
        return cell.get(f"{_OFFICE}{kind}-value", shown).removesuffix("T00:00:00")
    if kind == "time" and (time := _DURATION.fullmatch(cell.get(f"{_OFFICE}time-value", ""))):
        return show_duration(3600 * int(time[1]) + 60 * int(time[2]) + float(time[3])).zfill(8)
    text = cell.get(f"{_OFFICE}string-value")
    return UNCALCULATED if text is None and not paragraphs and cell.get(f"{_TABLE}formula") else text or shown


def _text_in(element: Element) -> str:
    if element.tag == f"{_TEXT}s":
        return " " * min(int(element.get(f"{_TEXT}c", 1)), 1000)
    own = {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag) or element.text or ""
    return own + "".join(_text_in(part) + (part.tail or "") for part in element)
