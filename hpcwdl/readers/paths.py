"""Paths that users write in inputs files and tables."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

_for_nodes: ContextVar[tuple[Callable[[str], str], dict[str, str]] | None] = ContextVar("nodes", default=None)


@contextmanager
def for_nodes(rename: Callable[[str], str]) -> Iterator[dict[str, str]]:
    """Within the block, `rename` gives each resolved path the name that the nodes know.

    Yields a dict that collects one resolved path for each folder.
    """
    sample: dict[str, str] = {}
    token = _for_nodes.set((rename, sample))
    try:
        yield sample
    finally:
        _for_nodes.reset(token)


class PathResolver:
    """Looks for a relative path in the current folder, then beside the file that names it."""

    def __init__(self, source_file: Path | None) -> None:
        self._folders = [os.getcwd()]
        if source_file is not None:
            beside = os.path.dirname(_normalised(os.path.join(self._folders[0], source_file)))
            if os.path.realpath(beside) != self._folders[0]:
                self._folders.append(beside)
        # A table repeats its reference files on every row, and each look-up asks the file server.
        self._cached_find = lru_cache(maxsize=4096)(self._find)

    def resolve(self, text: str) -> str:
        """The absolute path, with links left as they are. Raises ValueError."""
        return self._cached_find(str(text))

    def _find(self, text: str) -> str:
        path = _local_path(text)
        places = (
            [_normalised(path)]
            if path[0] == "/"
            else [_normalised(f"{folder}/{path}") for folder in self._folders]
        )
        found = [place for place in places if os.access(place, os.F_OK)]
        if not found:
            raise ValueError(_why_missing(text, places))
        if len(found) == 2 and not os.path.samefile(*found):
            raise ValueError(f"{text!r} could be {found[0]} or {found[1]}; write the whole path")
        if not found[0].isascii() and found[0].encode(errors="replace").decode() != found[0]:
            raise ValueError(not_utf8(found[0]))
        if active := _for_nodes.get():
            rename, sample = active
            found[0] = rename(found[0])
            sample.setdefault(os.path.dirname(found[0]), found[0])
        return found[0]


def not_utf8(path: str) -> str:
    shown = os.fsencode(path).decode(errors="backslashreplace")
    return f"{shown} has a name that is not UTF-8; rename it, as convmv can, or use another place"


def _local_path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    if text[:7].lower() == "file://":
        host, slash, rest = text[7:].partition("/")
        if host not in ("", "localhost") or not slash:
            raise ValueError(f"{text!r} does not name a local file; write it like file:///data/reads.fq")
        return "/" + unquote(rest, errors="surrogateescape")
    return os.path.expanduser(text) if text[0] == "~" else text


def _normalised(path: str) -> str:
    if "/." not in path and "//" not in path and path[-1] != "/":
        return path
    # The parent of a link is its target's parent, which only the filesystem knows.
    head, up, tail = f"{path}/".rpartition("/../")
    if up:
        path = f"{os.path.realpath(head + up)}/{tail}"
    return os.path.normpath("/" + path.lstrip("/"))


def _why_missing(text: str, places: list[str]) -> str:
    for place in places:
        try:
            return f"{place} is a link to {os.readlink(place)}, which is missing"
        except PermissionError:
            return f"{place} cannot be reached: permission denied"
        except OSError:
            continue
    looked = "" if places == [text] else f" (looked for {' and '.join(places)})"
    advice = "; write / between folders" if "\\" in text else ""
    return f"{text!r} does not exist{looked}{advice}"
