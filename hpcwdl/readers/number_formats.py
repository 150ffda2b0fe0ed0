"""A spreadsheet's number as text, going by the format that it is shown in."""

import datetime
import re
from collections.abc import Callable

from hpcwdl.readers.cells import FormattedNumber

Formatter = Callable[[float], str]

# The built-in formats of ECMA-376 that matter here. Those from 27 on are dates in East Asian locales.
BUILT_IN = {2: "0.00", 46: "[h]:mm:ss"} | dict.fromkeys(
    (*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)), "yyyy"
)
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|.', re.DOTALL | re.IGNORECASE)
_DURATION = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)
_DECIMALS = re.compile(r"0+\.(0+)")


def plain_number(number: float) -> str:
    return repr(number).removesuffix(".0")


def show_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def show_moment(moment: datetime.date | datetime.time) -> str:
    return moment.isoformat().removesuffix("T00:00:00")


def formatter(code: str, from_1904: bool = False) -> Formatter:
    """A function that gives a number as text, for a cell with this format code.

    Dates come in ISO 8601. Zeros and text that the format adds are kept, but nothing is rounded.
    """
    tokens = _TOKEN.findall(code)
    tokens = tokens[: tokens.index(";")] if ";" in tokens else tokens
    if any(map(_DURATION.fullmatch, tokens)):
        return lambda days: show_duration(days * 86400)
    if any(token.lower() in ("d", "m", "y", "h", "s") for token in tokens):
        return lambda days: _show_date(days, from_1904)
    tokens = ["#" if token.lower() == "general" else token for token in tokens if token[0] not in "[_*"]
    if decimals := _DECIMALS.fullmatch("".join(tokens)):
        return lambda number: _show_decimals(number, len(decimals[1]))
    if tokens in (["#"], ["0"]) or {"0", "#"}.isdisjoint(tokens) or not set("?,.%Ee@").isdisjoint(tokens):
        return plain_number
    return lambda number: _show_digits(number, tokens)


def _show_date(days: float, from_1904: bool) -> str:
    # Spreadsheets count a 29 February 1900, which there was not.
    start = datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 30 + (days < 60))
    try:
        moment = start + datetime.timedelta(milliseconds=round(days * 86_400_000))
    except OverflowError:
        return plain_number(days)
    return show_moment(moment.time() if 0 <= days < 1 else moment)


def _show_decimals(number: float, places: int) -> str:
    """Keep trailing zeros, since 1.10 may be a name. A whole number gets no decimals."""
    text = f"{number:.{places}f}"
    return FormattedNumber(text, number) if float(text) == number != int(number) else plain_number(number)


def _show_digits(number: float, tokens: list[str]) -> str:
    """Fill a whole number into a format of digits and text, such as "S"000."""
    if number < 0 or number != int(number):
        return plain_number(number)
    digits, pieces = list(str(int(number))), []
    first = next(place for place, token in enumerate(tokens) if token in "0#")
    for place, token in reversed(list(enumerate(tokens))):
        if token not in "0#":
            pieces.append(token[1:] if token[0] == "\\" else token.strip('"'))
        elif digits:
            pieces.append("".join(digits) if place == first else digits.pop())
        else:
            pieces.append(token.strip("#"))
    return FormattedNumber("".join(reversed(pieces)).strip(), number)
