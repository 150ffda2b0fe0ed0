"""The sheets of an xlsx workbook, read a row at a time, so that a far cell costs no more than a near one."""

import io
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from hpcwdl.readers.number_formats import BUILT_IN, Formatter, formatter, plain_number
from hpcwdl.readers.odd_rows import UNCALCULATED
from hpcwdl.readers.sheets import MOST_COLUMNS, NumberedCells, Sheet, fill_merged

_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)["']""")
_ESCAPE = re.compile(r"_x(?![dD][89a-fA-F])([0-9A-Fa-f]{4})_")


def main_part(archive: ZipFile) -> str:
    """The name of the workbook's own part, which ends in .bin in an xlsb file."""
    return next(
        (part for kind, part in _relations(archive, "").values() if kind == "officeDocument"),
        "xl/workbook.xml",
    )


class Workbook:
    """An xlsx file. Raises KeyError, IndexError, ValueError or SyntaxError where that is damaged."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._root = fromstring(_read(archive, main := main_part(archive)))
        self._relations = _relations(archive, main)
        self._from_1904 = self._is_set("workbookPr", "date1904")
        # Programs that cannot calculate set this, and some give every formula the result 0.
        self._awaits_calculation = self._is_set("calcPr", "fullCalcOnLoad")

    def sheets(self) -> Iterator[Sheet]:
        """The visible worksheets."""
        for sheet in self._root.iterfind("{*}sheets/{*}sheet"):
            kind, part = self._relations[{name[-3:]: value for name, value in sheet.items()}["}id"]]
            if kind == "worksheet" and sheet.get("state", "visible") == "visible":
                yield Sheet(sheet.get("name", ""), partial(self._records, part))

    def _is_set(self, element: str, attribute: str) -> bool:
        return any(found.get(attribute) in ("1", "true") for found in self._root.iterfind(f"{{*}}{element}"))

    def _part(self, kind: str) -> bytes:
        named = (part for its_kind, part in self._relations.values() if its_kind == kind)
        part = next(named, f"xl/{kind}.xml")
        with suppress(KeyError):
            return _read(self._archive, part)
        return b"<none/>"

    @cached_property
    def _strings(self) -> list[str]:
        strings = []
        for _, element in iterparse(io.BytesIO(self._part("sharedStrings"))):
            if element.tag.endswith("}si"):
                strings.append(_text_in(element))
                element.clear()
        return strings

    @cached_property
    def _formatters(self) -> dict[str, Formatter]:
        """The formatter of each cell style, by its number."""
        styles = fromstring(self._part("styles"))
        codes = {str(number): code for number, code in BUILT_IN.items()} | {
            each.get("numFmtId", ""): each.get("formatCode", "")
            for each in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        return {
            str(number): formatter(codes.get(style.get("numFmtId", ""), ""), self._from_1904)
            for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    def _records(self, part: str) -> Iterator[NumberedCells]:
        content = _read(self._archive, part)
        merged: dict[int, list[tuple[int, int]]] = {}
        for column, top, bottom in _MERGED.findall(content):
            merged.setdefault(int(top), []).append((_column(column.decode()), int(bottom)))
        return fill_merged(self._rows(content), merged)

    def _rows(self, content: bytes) -> Iterator[NumberedCells]:
        number = 0
        for _, row in iterparse(io.BytesIO(content)):
            if not row.tag.endswith("}row"):
                continue
            number, column, space = int(row.get("r", number + 1)), -1, row.tag.removesuffix("row")
            cells: list[str] = []
            for cell in row:
                column = _column(place.rstrip("0123456789")) if (place := cell.get("r")) else column + 1
                if len(cell) and (text := self._text(cell, space)) and not text.isspace():
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            row.clear()
            if cells:
                yield number, cells

    def _text(self, cell: Element, space: str) -> str:
        kind, value = cell.get("t"), cell.findtext(f"{space}v")
        if kind == "s":
            return self._strings[int(value)] if value else ""
        if kind == "inlineStr":
            return "".join(map(_text_in, cell.iterfind(f"{space}is")))
        if value in (None, "", "0") and cell.find(f"{space}f") is not None:
            has_result = value == "0" or (value == "" and kind == "str")
            if self._awaits_calculation or not has_result:
                return UNCALCULATED
        if not value:
            return ""
        if kind in (None, "n"):
            return self._formatters.get(cell.get("s", "0"), plain_number)(float(value))
        if kind == "b":
            return "false" if value in ("0", "false") else "true"
        return value.removesuffix("Z").removesuffix("T00:00:00") if kind == "d" else _unescaped(value)


def _read(archive: ZipFile, part: str) -> bytes:
    """A part's content. The case of its name does not matter, and some programs write backslashes."""
    names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    return archive.read(names.get(part.lower(), part))


def _relations(archive: ZipFile, part: str) -> dict[str, tuple[str, str]]:
    """The kind and the name of each part that this one refers to, by id."""
    folder, name = posixpath.split(part)
    return {
        each.attrib["Id"]: (
            posixpath.basename(each.attrib["Type"]),
            posixpath.normpath(posixpath.join("/", folder, each.attrib["Target"])).lstrip("/"),
        )
        for each in fromstring(_read(archive, posixpath.join(folder, "_rels", f"{name}.rels")))
    }


@cache
def _column(letters: str) -> int:
    """The number of a column such as AB, counted from 0."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    if not 0 < number <= MOST_COLUMNS:
        raise ValueError(f"there is no column {letters[:10]}")
    return number - 1


def _text_in(string: Element) -> str:
    """A string's text, whether plain or in several styles, without its phonetic guides."""
    if len(string) == 1 and string[0].tag.endswith("}t"):
        return _unescaped(string[0].text or "")
    pieces = (piece for part in string if not part.tag.endswith("}rPh") for piece in part.iter())
    return _unescaped("".join([piece.text or "" for piece in pieces if piece.tag.endswith("}t")]))


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text) if "_x" in text else text
