"""The errors of one document, each with its place and its line of the text."""

from collections.abc import Iterable
from functools import cached_property

from hpcwdl.errors import PROBLEMS_SHOWN, Problems, did_you_mean
from hpcwdl.wdl.language.expressions import Position

_WIDTH = 100  # of the part of a line that is shown
_MOST_SUGGESTIONS = 30  # each compares a word with every name


class Diagnostics:
    """Collects a document's errors."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self._text = name, text
        self._found: dict[tuple[Position, str], None] = {}

    def __len__(self) -> int:
        return len(self._found)

    def empty_copy(self) -> "Diagnostics":
        return Diagnostics(self.name, self._text)

    def add(self, at: Position, message: str) -> None:
        self._found[at, message] = None

    def add_unknown(self, at: Position, message: str, word: str, known: Iterable[str]) -> None:
        """With the known name that is nearest to the word."""
        near = did_you_mean(word[:_WIDTH], list(known)) if len(self) < _MOST_SUGGESTIONS else ""
        self.add(at, message + near)

    def report(self, problems: Problems) -> None:
        for message in self.messages():
            problems.add(message)

    def messages(self) -> list[str]:
        return [
            f"{self.name}:{line}:{column}: {message[:1000]}{self._excerpt(line, column)}"
            if number < PROBLEMS_SHOWN
            else ""  # only counted
            for number, ((line, column), message) in enumerate(sorted(self._found))
        ]

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def _excerpt(self, line: int, column: int) -> str:
        text = self._lines[line - 1]
        start = max(min(len(text) - len(text.lstrip()), column - 1), column - _WIDTH * 3 // 4)
        shown = "".join(mark if mark.isprintable() else " " for mark in text[start : start + _WIDTH]).rstrip()
        return f"\n    {shown}\n    {' ' * (column - 1 - start)}^" if shown else ""
