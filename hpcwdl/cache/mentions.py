"""Finding and rewriting the paths of a run that its outputs hold, as in a list of files.

A path in a header or comment, such as a tool's record of its command line, is left alone.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import cycle

from msgspec import Struct

from hpcwdl.cache.run_paths import RunPaths, spellings
from hpcwdl.model import Json
from hpcwdl.store import outages
from hpcwdl.store.companions import data_names
from hpcwdl.store.files import read_bytes

SEARCHED_BYTES = 4 << 20  # at the start of a text
REWRITTEN_BYTES = 64 << 20
FIRST_BYTES = 64 << 10
# Comments, and the headers of SAM and FASTA. No tool opens a path there, and an index may count their bytes.
_HEADER = re.compile(r"#|@[A-Z]{2}\t|>\S")
_FIELD_ENDS = re.compile(r"[\t,\"'\0]")
_WORD_ENDS = re.compile(r"[\s=,;\"']")
_WORDS_OF_AN_ENTRY = 3  # as in "-I PATH" or "SAMPLE LANE PATH"; a longer line is a sentence
CHECKSUM = re.compile(r"\b[0-9a-f]{32,64}\b")

Relocate = Callable[[re.Match[str]], str | None]  # a mention -> what follows the new run's path in its place


class FileStart(Struct):
    """The start of a file, unpacked if it is gzipped."""

    text: str
    is_plain: bool  # it is text, and not packed


def read_start(path: str, searched: int = SEARCHED_BYTES) -> FileStart:
    with open(path, "rb") as stream:
        start = stream.read(FIRST_BYTES)
        if start.startswith(b"\x1f\x8b"):
            with suppress(zlib.error):
                start = zlib.decompressobj(wbits=31).decompress(start, searched)
            return FileStart(os.fsdecode(start), False)
        if b"\0" in start:
            return FileStart(os.fsdecode(start), False)
        return FileStart(os.fsdecode(start + stream.read(searched - len(start))), True)


def lines_with_run_paths(run_paths: RunPaths, path: str, start: FileStart) -> list[str]:
    """The lines at a file's start in which a later command could find a path of the run."""
    if not start.is_plain and data_names(os.path.basename(path)):
        return []  # an index records where its data was, but is found beside it
    if not any(spelling in start.text for spelling in run_paths.root_spellings):
        return []
    return [line for line in start.text.split("\n") if _has_run_path(run_paths, line)]


def _has_run_path(run_paths: RunPaths, line: str) -> bool:
    return bool(run_paths.mention.search(line)) and not _HEADER.match(line)


def listed_paths(run_paths: RunPaths, lines: Iterable[str]) -> list[str]:
    """The paths of the run that are entries of a list or a table in these lines, and not in a sentence."""
    paths: list[str] = []
    for line in lines:
        words = line.replace("=", " ").split()
        fields = [*_FIELD_ENDS.split(line), *(words if len(words) <= _WORDS_OF_AN_ENTRY else ())]
        paths += filter(run_paths.is_own, map(str.strip, fields))
    return paths


def listed_in(run_paths: RunPaths, path: str, searched: int = SEARCHED_BYTES) -> Iterator[str]:
    """The paths of the run that a file lists. A text that starts as a list is read to its end."""
    with outages.ignoring_absence():
        if outages.isfile(path):
            start = read_start(path, searched)
            listed = listed_paths(run_paths, lines_with_run_paths(run_paths, path, start))
            if listed and start.is_plain and os.path.getsize(path) > searched:
                start = read_start(path, REWRITTEN_BYTES)
                listed = listed_paths(run_paths, lines_with_run_paths(run_paths, path, start))
            yield from listed


def paths_in_value(run_paths: RunPaths, value: Json) -> Iterator[str]:
    """The paths of the run in a value's strings, whatever their type: a File may become a String."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from paths_in_value(run_paths, item)
    elif isinstance(value, str) and run_paths.run.path in value:
        words = [value, *value.splitlines(), *_WORD_ENDS.split(value)]
        yield from filter(run_paths.is_own, dict.fromkeys(words))


def relocated(run_paths: RunPaths, text: str, new_run: str, relocate: Relocate) -> str | None:
    """The text with the new run's paths; None if one has no counterpart there."""
    new_spelling = dict(reversed(list(zip(run_paths.root_spellings, cycle(spellings(new_run))))))
    pieces, end = [], 0
    for found in run_paths.mention.finditer(text):
        if (part := relocate(found)) is None:
            return None
        pieces += [text[end : found.start()], new_spelling[found["run"]], part]
        end = found.end()
    return "".join([*pieces, text[end:]])


def rewritten(run_paths: RunPaths, path: str, new_run: str, relocate: Relocate) -> bytes | None:
    """A text file as the new run would have made it, but for its headers; None if that cannot be told."""
    if os.path.getsize(path) > REWRITTEN_BYTES or b"\0" in (content := read_bytes(path)):
        return None
    lines = os.fsdecode(content).split("\n")
    for number, line in enumerate(lines):
        if _has_run_path(run_paths, line):
            if (new := relocated(run_paths, line, new_run, relocate)) is None:
                return None
            lines[number] = new
    return os.fsencode("\n".join(lines))


def checksums(path: str) -> list[str]:
    """A file's MD5, SHA-1 and SHA-256, which another output may quote."""
    content = read_bytes(path)
    return [
        hashlib.new(name, content, usedforsecurity=False).hexdigest() for name in ("md5", "sha1", "sha256")
    ]
