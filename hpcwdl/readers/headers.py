"""Finding a table's header, and matching its columns to the names that are wanted."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

_NOISE = re.compile(r"[\s_\-\u200b\ufeff]+")
_VALUE = re.compile(r"^[\d+.]|/|\.[a-z]\w{0,4}$")
_DSUB_HEADER = re.compile(r"--(env|label|(in|out)put(-recursive)?)(\s|$)")


@dataclass
class ColumnMatch:
    """Which of a table's columns stand for known names, which do not, and what is wrong with them."""

    matched: dict[str, str] = field(default_factory=dict)  # column -> known name
    unused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class HeaderGuess(NamedTuple):
    """The evidence that a row is a table's header. Of two guesses, the greater is the likelier."""

    known_names: int
    uncommented: bool
    several_columns: bool
    earliness: int

    @property
    def position(self) -> int:
        return -self.earliness


def match_columns(columns: Sequence[str], known: Sequence[str]) -> ColumnMatch:
    """Match columns to known names, and report likely misspellings.

    Case, spaces, hyphens and underscores do not matter, unless two known names differ only in those.
    """
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(known):
        spellings.setdefault(bare(name), []).append(name)
    match = ColumnMatch()
    column_of: dict[str, str] = {}
    unmatched = []
    for column in columns:
        names = spellings.get(bare(column), [])
        names = [column] if column in names else names
        if not names:
            unmatched.append(column)
        elif len(names) > 1:
            match.problems.append(
                f"column {column!r} could be {' or '.join(map(repr, names))}; spell it exactly"
            )
        elif names[0] in column_of:
            match.problems.append(
                f"columns {column_of[names[0]]!r} and {column!r} both give {names[0]!r}; keep one"
            )
        else:
            column_of[names[0]] = column
            match.matched[column] = names[0]
    unfilled = {word: name for word, names in spellings.items() for name in names if name not in column_of}
    for column in unmatched:
        if near := _nearest(bare(column), list(unfilled)):
            match.problems.append(
                f"column {column!r} looks like a misspelling of {unfilled[near]!r}; correct it or remove it"
            )
        else:
            match.unused.append(column)
    return match


def guess_header(rows: Sequence[Sequence[str]], known: Sequence[str]) -> HeaderGuess | None:
    """Which of a table's first rows names its columns, below any title or comments. None if all are empty."""
    wanted = {bare(name) for name in known} - {""}
    guesses = []
    for position, row in enumerate(rows):
        if names := [name for name in column_names(row) if name]:
            hits = sum(bare(name) in wanted or bool(_DSUB_HEADER.match(name)) for name in set(names))
            comment = re.match(r"\s*#[# ]" if len(names) > 1 else r"\s*#", row[0])
            guesses.append(HeaderGuess(hits, not comment, len(names) > 1, -position))
    return max(guesses, default=None)


def column_names(row: Sequence[str]) -> list[str]:
    """A header's names, without the # that BED and VCF files put before the first."""
    names = [cell.strip() for cell in row]
    if names and names[0].strip("# "):
        names[0] = names[0].lstrip("# ")
    return names


def distinct(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """The names, with spaces added to repeats where those are allowed.

    That is for columns that are not wanted, and for dsub's flags without a name.
    """
    wanted = set(map(bare, known))
    repeats: Counter[str] = Counter()
    result = []
    for name in names:
        result.append(name + " " * repeats[name])
        if name.startswith("--"):
            repeats[name] += bool(_DSUB_HEADER.fullmatch(name))
        elif name and known and bare(name) not in wanted:
            repeats[name] += 1
    return result


def bare(name: str) -> str:
    """A name for comparing: in lower case, without spaces, hyphens and underscores."""
    return _NOISE.sub("", name).casefold()


def spellings(name: str) -> set[str]:
    """The common ways to write a name, in lower case, for a test that is quicker than `bare`."""
    words = _NOISE.split(name.strip().lower())
    return {name.strip().lower(), *(mark.join(words) for mark in ("", "_", " ", "-"))}


def could_be_name(text: str) -> bool:
    """Whether a text could name a column, and so looks like neither a number nor a file."""
    return not _VALUE.search(text)


def _nearest(word: str, names: list[str]) -> str | None:
    shuffled = [name for name in names if sorted(name) == sorted(word) and len(name) > 2]
    return next(iter(get_close_matches(word, names, n=1, cutoff=0.8) or shuffled), None)
