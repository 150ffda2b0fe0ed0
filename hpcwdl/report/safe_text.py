"""Makes users' text safe to show: no terminal control, no secrets, no spreadsheet formulas."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# C0 and C1 but for tab and newline; direction overrides; bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_USER = re.compile(r"(?<=://)[^\s/'\"]+@")
_URL_QUERY = re.compile(r"(://[^\s?'\":]*(?::[^\s?'\":/][^\s?'\":]*)?\?)[^\s'\"]+")
_NAMED_SECRET = re.compile(
    r"""(?ix)
    ( (?:password|passwd|secret|token|(?:api|access|secret)[_-]?key) ["']? [ ]? [=:] [ ]? ["']?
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


def without_secrets(text: str) -> str:
    """Hides URLs' credentials and queries, and values that are labelled as passwords, tokens or keys."""
    if "://" in text:
        text = _URL_QUERY.sub(r"\1***", _URL_USER.sub("***@", text))
    return _NAMED_SECRET.sub(r"\1***", text)


def spreadsheet_cell(text: str) -> str:
    line = one_line(text, 1000)
    return f"'{line}" if line.startswith(("=", "+", "-", "@", '"')) else line
