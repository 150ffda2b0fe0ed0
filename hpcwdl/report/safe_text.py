"""Makes users' text safe to show: no terminal control, no secrets, no spreadsheet formulas."""

import re
from collections.abc import Iterable, Mapping

from hpcwdl.masking import SHORTEST_SECRET, mask
from hpcwdl.transfer.urls import redact

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# C0 and C1 but for tab and newline; direction overrides; bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]{0,15}://[^\s'\"]+")
_SECRET_NAME = r"password|passwd|secret|token|(?:api|access|secret|private)[_-]?key"
# A colon counts only after a name that is no ordinary word, so that "unexpected token: x" stays.
_LABELLED_SECRET = re.compile(
    rf"""(?ix)
    ( (?:{_SECRET_NAME}) (?: [ ]?= | ["']: ) [ ]? ["']?
    | \bpass= ["']?
    | (?:password | [_-](?:{_SECRET_NAME})) : [ ] ["']?
    | authorization ["']? : [ ]? ["']? (?:bearer|basic|token) [ ]
    ) [^\s"']+"""
)


def printable(text: str) -> str:
    """With colour codes dropped and other control characters spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


def one_line(text: str, width: int = 300) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def last_lines(log: str, count: int) -> list[str]:
    """As a terminal would have left them: of a progress meter, only its last state."""
    lines = (line.rstrip().rpartition("\r")[2] for line in log.split("\n"))
    return [printable(line) for line in lines if line][-count:]


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Hides URLs' credentials and queries, and values that are labelled as passwords, tokens or keys."""
    text = mask(text, known)
    if "://" in text:
        text = _URL.sub(lambda url: redact(url[0]), text)
    return _LABELLED_SECRET.sub(r"\1***", text)


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """A task may print them without their names."""
    values = (value for name, value in environment.items() if re.search(_SECRET_NAME, name, re.IGNORECASE))
    return [value for value in values if len(value) >= SHORTEST_SECRET]


def spreadsheet_cell(text: str) -> str:
    line = one_line(text, 1000)
    return f"'{line}" if line.startswith(("=", "+", "-", "@", '"')) else line
