"""Untyped text, and how it is read once the target's type is known.

The `as_*` functions also take values that are typed already, and raise ValueError with the cause.
"""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from hpcwdl.model import Json

_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?", re.ASCII
)
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_TYPOGRAPHY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_TYPOGRAPHY |= {0xFEE0 + ord(plain): ord(plain) for plain in "0123456789+-.,"}  # their full-width forms
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+([eE][+-]?[0-9]{1,2})?|e-[0-9]{1,2})")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1", "wahr", "vrai", "verdadero"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0", "falsch", "faux", "falso"), False)


class Cell(str):
    """Text whose type the target decides: 007 is a String as written, or the Int 7."""

    __slots__ = ()
    ambiguous_marks = ","  # with these, a Float such as 1,234 could be near one or near a thousand


class SemicolonCell(Cell):
    """A cell of a semicolon table, whose author may write one thousand as 1.000."""

    __slots__ = ()
    ambiguous_marks = ",."


class DecimalCommaCell(SemicolonCell):
    """A cell of a semicolon table, in a column whose other numbers show that commas are decimal marks."""

    __slots__ = ()
    ambiguous_marks = "."


class FormattedNumber(Cell):
    """A spreadsheet's number that its format shows as other text, like 007 or S7."""

    number: float | None  # None for a part of such a cell

    def __new__(cls, text: str, number: float | None = None) -> "FormattedNumber":
        cell = super().__new__(cls, text)
        cell.number = number
        return cell


def semicolon_column_kind(cells: Iterable[str]) -> type[Cell]:
    """The class for a column's cells, by its numbers whose decimal mark is clear, like 0,25."""
    numbers = (cell for cell in map(str.strip, cells) if _DECIMAL.fullmatch(cell))
    unambiguous = "".join(number for number in numbers if not _THOUSANDS_OR_DECIMALS.fullmatch(number))
    if ("," in unambiguous) == ("." in unambiguous):
        return SemicolonCell
    return DecimalCommaCell if "," in unambiguous else Cell


def as_int(cell: Json) -> int:
    if isinstance(cell, str) and cell.isascii() and cell.isdigit() and len(cell) < 19:
        return int(cell)
    number = _number(cell, "a whole number", ambiguous_marks=",.")
    if number != number.to_integral_value():
        raise ValueError(f"{show_cell(cell)} is not a whole number")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{show_cell(cell)} is too large for a whole number of 64 bits")
    return int(number)


def as_float(cell: Json) -> float:
    number = float(_number(cell, "a number", getattr(cell, "ambiguous_marks", ",")))
    if not math.isfinite(number):
        raise ValueError(f"{show_cell(cell)} is too large a number")
    return number


def as_bool(cell: Json) -> bool:
    value = _BOOLEANS.get(str(cell).strip().lower())
    if value is None:
        raise ValueError(f"{show_cell(cell)} is neither true nor false")
    return value


def plain(value: Json) -> Json:
    """The value with every Cell in it as an ordinary string, ready to be encoded."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def guess(value: Json) -> Json:
    """The value for a target with no type: a Cell that is plainly a number or a Boolean becomes one."""
    if isinstance(value, Cell):
        if _PLAIN_INTEGER.fullmatch(value):
            return int(value)
        if _PLAIN_FLOAT.fullmatch(value):
            return float(value)
        return {"true": True, "false": False}.get(value.lower(), str(value))
    if isinstance(value, dict):
        return {plain(key): guess(item) for key, item in value.items()}
    return [guess(item) for item in value] if isinstance(value, list) else value


def _number(cell: Json, wanted: str, ambiguous_marks: str) -> Decimal:
    if isinstance(cell, FormattedNumber) and cell.number is not None:
        cell = cell.number
    if isinstance(cell, int | float) and not isinstance(cell, bool) and cell == cell:
        return Decimal(cell)
    text = cell.strip().translate(_TYPOGRAPHY) if isinstance(cell, str) else ""
    ambiguous = _THOUSANDS_OR_DECIMALS.fullmatch(text)
    if ambiguous and ambiguous[1] in ambiguous_marks:
        whole, decimals = text.split(ambiguous[1])
        fraction = f"{whole}.{decimals}0" if int(decimals) else whole
        raise ValueError(
            f"{show_cell(cell)} could hold thousands or decimals; write {whole}{decimals} or {fraction}"
        )
    if not _DECIMAL.fullmatch(text):
        grouped = _GROUPED.fullmatch(text)
        if not grouped:
            raise ValueError(f"{show_cell(cell)} is not {wanted}")
        text = text.replace(grouped["mark"], "")
    return Decimal(text.replace(",", "."))


def show_cell(cell: Json) -> str:
    """A cell for a message: quoted, and shortened if it is long."""
    text = repr(cell)
    return text if len(text) <= 60 else f"{text[:57]}..."
