"""Recognising rows and cells that are not data: totals, notes, ditto marks and failed formulas."""

import math
import re
from collections.abc import Mapping, Sequence

from hpcwdl.readers.cells import as_float

Cells = Mapping[str, str]  # by column, without the empty ones

UNCALCULATED = "#UNCALCULATED!"  # what a workbook's reader gives for a formula that has no result
# As Excel and LibreOffice show them, also in other languages.
_FAILED_FORMULAS = {
    *("#n/a", "#ref!", "#div/0!", "#value!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!"),
    *("#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nom?", "#nombre!", "#n/d", "#¡valor!", "#¡ref!"),
    *("#naam?", "#waarde!", "#verw!", "#n/b", "#valore!", "#rif!", "#nome?"),
    *("#field!", "#blocked!", "#connect!", "#busy!", "#unknown!", "#getting_data"),
    *("#" * width for width in range(3, 30)),  # a number that was too wide for its column
    *(f"err:{number}" for number in range(501, 541)),
}
_DITTOS = {
    '"',
    "''",
    "\u3003",
    "\u201c",
    "\u201d",
    "\u201e",
    '-"-',
    "-//-",
    "ditto",
    "same as above",
    "as above",
}
_TOTALS = ("total", "totals", "subtotal", "grand total", "summe", "gesamt", "totaal", "totale")
_OTHER_SUMMARIES = ("sum", "average", "mean")  # these may as well name a method
_TOTAL = re.compile(
    rf"({'|'.join(_TOTALS)})( samples| rows)?:?( ?\(?(n ?= ?)?\d+( \w+)?\)?)?(?<![a-z]\d)", re.IGNORECASE
)
_SUBTOTAL = re.compile(r".+ (sub)?total:?", re.IGNORECASE)  # such as Batch 1 total
# What a total's row has besides: 30, 30x, 100%, 2 samples, or a mark for nothing.
_FIGURE = re.compile(r"\d[\d., ]*(%|x|[kmgt]i?b?| [a-z]+)?|[-\u2013]+|n/?a", re.IGNORECASE)
_NOTE = re.compile(r" .+ |: |^[*(].* |^\d+ (row|sample|record)s", re.IGNORECASE)
_UNIT = re.compile(r"\([^\d,]+\)|[-\u2013]+")
_SUMMARY_WORDS = {word + end for word in (*_TOTALS, *_OTHER_SUMMARIES) for end in ("", ":")}

SUSPECT_WORDS = frozenset(
    {UNCALCULATED.lower(), *_FAILED_FORMULAS, *_DITTOS, *_SUMMARY_WORDS}
)  # in lower case


def cell_fault(text: str) -> str | None:
    """Why a cell has no value that could be used."""
    if text == UNCALCULATED:
        return "its formula was never calculated; recalculate and save the workbook, or type the value"
    if text.lower() in _FAILED_FORMULAS:
        return f"its formula has failed with {text}; correct it, or empty the cell"
    return f"{text} is a ditto mark; write the value out" if text.lower() in _DITTOS else None


def looks_like_total(row: Cells, follows_total: bool) -> bool:
    """Whether a row starts with a word like Total, or Mean under a total, and then has only figures."""
    first, *others = row.values()
    is_named = bool(_TOTAL.fullmatch(first)) or (follows_total and first.lower() in _SUMMARY_WORDS)
    return is_named and all(_number(cell) is not None or _FIGURE.fullmatch(cell) for cell in others)


def sums_up(row: Cells, above: Sequence[Cells]) -> bool:
    """Whether a row is named as a total or a mean, and its numbers are those of the rows above."""
    (_, first), *others = row.items()
    is_named = first.lower() in _SUMMARY_WORDS or _TOTAL.fullmatch(first) or _SUBTOTAL.fullmatch(first)
    if len(above) < 2 or not (others and is_named):
        return False
    for column, cell in others:
        number, numbers = _number(cell), [_number(each.get(column, "0")) or 0 for each in above]
        if first.lower().startswith(("average", "mean")):
            fitting = [sum(numbers) / len(numbers)] if len(set(numbers)) > 1 else []
        else:
            fitting = [sum(numbers), *[len(above)] * (not any(numbers))]
        if not (number and any(math.isclose(number, each, rel_tol=1e-6) for each in fitting)):
            return False
    return True


def is_units(row: Cells) -> bool:
    """Whether a row has only cells like (bp) and -, as a line of units under a header does."""
    return len(row) > 1 and all(map(_UNIT.fullmatch, row.values()))


def is_note(row: Cells, above: Sequence[Cells]) -> bool:
    """Whether a row is one cell of several words, under fuller rows that have no such cell."""
    column, text = next(iter(row.items()))
    alone = len(row) == 1 and bool(above and _NOTE.search(text))
    return alone and all(len(each) > 1 and " " not in each.get(column, "") for each in above)


def _number(cell: str) -> float | None:
    for text in (cell, re.sub(r"[,.]", "", cell)):  # the second for 1,234
        try:
            return as_float(text)
        except ValueError:
            continue
    return None
