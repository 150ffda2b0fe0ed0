"""Makes users' text safe to show: no terminal control, no secrets, no spreadsheet formulas."""

import re
from collections.abc import Iterable

from hpcwdl.masking import SECRET_WORDS, mask, redact_urls

FORMULA_STARTS = ("=", "+", "-", "@", '"')  # for a spreadsheet
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# C0 and C1 but for tab and newline; direction overrides; bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A colon counts only after a name that is no ordinary word, so that "unexpected token: x" stays.
_LABELLED_SECRET = re.compile(
    rf"""(?ix)
    ( (?:{SECRET_WORDS}) (?: [ ]?= | ["']: ) [ ]? ["']?
    | \bpass= ["']?
    | (?:password | [_-](?:{SECRET_WORDS})) : [ ] ["']?
    | authorization ["']? : [ ]? ["']? (?:bearer|basic|token) [ ]
    ) [^\s"']+"""
)


def printable(text: str) -> str:
    """The text with colour codes dropped and other control characters spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


def one_line(text: str, width: int = 300) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def last_lines(log: str, count: int) -> list[str]:
    """A log's last lines as a terminal would show them: of a progress meter, only its last state."""
    lines = (line.rstrip().rpartition("\r")[2] for line in log.split("\n"))
    return [printable(line) for line in lines if line][-count:]


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Hides URLs' credentials and queries, and values that are labelled as passwords, tokens or keys."""
    return _LABELLED_SECRET.sub(r"\1***", redact_urls(mask(text, known)))


def spreadsheet_cell(text: str) -> str:
    line = one_line(text, 1000)
    return f"'{line}" if line.startswith(FORMULA_STARTS) else line


def tsv_line(values: Iterable[str | float | None]) -> str:
    return "\t".join(map(_tsv_cell, values)) + "\n"


def _tsv_cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return spreadsheet_cell(value)
    return "" if value is None else f"{value:f}".rstrip("0").removesuffix(".")


def show_labels(labels: Iterable[str], most: int = 12) -> str:
    names = list(dict.fromkeys(filter(None, labels)))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(one_line(name, 60) for name in names[:most]) + more


def with_label(key: str, label: str) -> str:
    """A shard's key with its label, as messages name it."""
    return f"{key} ({one_line(label, 60)})" if label else key
