"""Remembers the sizes and texts of the files that a workflow's own expressions have read.

`resubmit` evaluates the workflow again. By then an input may have been archived, or an intermediate file
cleaned away.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec import Struct

from hpcwdl import log
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Failure, Json, Source
from hpcwdl.paths import lineage
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import load_value, store_if_large

_RECENT = 1024
SIZE_WANTED = -1  # in place of that of an output which is gone, until it is made again


class NotFetched(ShardError):
    """An expression cannot be evaluated until this URL has been fetched."""

    def __init__(self, source: Source) -> None:
        super().__init__(ErrorType.INPUT, "a download that it reads is not there")
        self.source = source


class Seen(Struct, omit_defaults=True):
    """What an expression learnt of a file. Of a file that the run made, only the path is kept."""

    path: str
    size: int | None = None
    text: Json = None


def read_seen(run: RunFolder) -> dict[str, Seen]:
    """The latest that is known of each file."""
    known: dict[str, Seen] = {}
    with suppress(FileNotFoundError):
        for line in read_bytes(run.seen).splitlines():
            with log.tolerating(
                f"read a line of {run.seen}", msgspec.DecodeError
            ):  # cut short by a full disk
                new = msgspec.json.decode(line, type=Seen)
                old = known.setdefault(new.path, new)
                old.size = old.size if new.size is None else new.size
                old.text = old.text if new.text is None else new.text
    return known


def add_seen(run: RunFolder, looks: list[Seen]) -> None:
    with open(run.seen, "ab") as stream:
        stream.write(b"\n" + msgspec.json.Encoder().encode_lines(looks))


def changed_since_seen(run: RunFolder) -> Iterator[str]:
    for path, seen in read_seen(run).items():
        with log.tolerating(f"see whether {path} has changed", OSError):
            resized = seen.size not in (None, SIZE_WANTED) and disk_size(path) != seen.size
            if resized or (seen.text is not None and read_text(path) != load_value(run, seen.text)):
                yield path


def disk_size(path: str) -> int:
    if not outages.isdir(path):
        return os.path.getsize(path)
    walk = os.walk(path, onerror=outages.reraise_outage)
    members = (f"{folder}/{name}" for folder, _, names in walk for name in names)
    return sum(map(os.path.getsize, filter(outages.exists, members)))


def read_text(path: str) -> str:
    return read_bytes(path).decode(errors="replace")


class SeenFiles:
    """How a plan reads files. `gone` has the sizes of the outputs that are known to be missing."""

    def __init__(self, run: RunFolder, gone: Mapping[str, int] | None = None) -> None:
        self._run = run
        self.gone = {} if gone is None else gone
        self.wanted: set[str] = set()  # those of `gone` that an expression needs
        self.awaited: set[Source] = set()  # the URLs that expressions wait for
        self.has_news = False  # one of those waits has ended
        self._unfetchable: dict[Source, Failure] = {}
        self._unsaved: list[Seen] = []
        self._recent: set[tuple[str, str]] = set()

    def exists(self, path: str) -> bool:
        """Whether the file exists, or did when an expression last looked for it."""
        if outages.exists(path):
            self._note(path, "exists", lambda: Seen(path))
            return True
        return path in self._known

    def size(self, path: str) -> int:
        if self.gone.get(path, -1) >= 0:
            return self.gone[path]
        try:
            size = disk_size(path)
        except FileNotFoundError:
            if (known := self._known.get(path, Seen(path)).size) is not None and known != SIZE_WANTED:
                return known
            self.wanted.update(gone_around(path, self.gone))
            if path in self.gone:
                self._note(path, "size", lambda: Seen(path, SIZE_WANTED))
            raise
        if not self._is_made(path):
            self._note(path, "size", lambda: Seen(path, size))
        return size

    def text(self, path: str) -> str:
        try:
            text = read_text(path)
        except FileNotFoundError:
            if (known := self._recall(path).text) is None:
                raise
            return str(load_value(self._run, known))
        self._note(
            path,
            "text",
            lambda: Seen(path, text=None if self._is_made(path) else store_if_large(self._run, text)),
        )
        return text

    def require(self, copies: Mapping[Source, str]) -> None:
        """Raises NotFetched until the copies of these URLs are there, and ShardError if one never will be."""
        missing = [url for url, path in copies.items() if url in self.awaited or not _shows(path)]
        for failure in filter(None, map(self._unfetchable.get, missing)):
            raise ShardError(failure.error_type, failure.reason)
        if missing:
            self.awaited.update(missing)
            raise NotFetched(missing[-1])

    def end_wait(self, source: Source, failure: Failure | None) -> None:
        if source in self.awaited:
            self.awaited.remove(source)
            self._unfetchable |= {source: failure} if failure else {}
            self.has_news = True

    def save(self) -> None:
        if self._unsaved:
            add_seen(self._run, self._unsaved)
            self._unsaved = []

    @cached_property
    def _known(self) -> dict[str, Seen]:
        return read_seen(self._run)

    def _is_made(self, path: str) -> bool:
        return path.startswith((f"{self._run.calls}/", f"{self._run.written}/"))

    def _recall(self, path: str) -> Seen:
        self.wanted.update(gone_around(path, self.gone))
        return self._known.get(path) or Seen(path)

    def _note(self, path: str, what: str, seen: Callable[[], Seen]) -> None:
        if (path, what) not in self._recent:
            if len(self._recent) >= _RECENT:
                self._recent.clear()
            self._recent.add((path, what))
            self._unsaved.append(seen())


def _shows(copy: str) -> bool:
    """Whether the copy exists, after opening its folders to make NFS forget that it was missing."""
    if os.path.exists(copy):
        return True
    for folder in (os.path.dirname(os.path.dirname(copy)), os.path.dirname(copy)):
        with suppress(FileNotFoundError):
            os.scandir(folder).close()
    return os.path.exists(copy)


def gone_around(path: str, gone: Mapping[str, int]) -> Iterator[str]:
    """The path, or the output folder that holds it, if that is gone."""
    return (each for each in lineage(path if gone else "") if each in gone)


def lacking(path: str, gone: Mapping[str, int]) -> list[str]:
    """Those of `gone_around` that must be made again for the path to be whole.

    An output that is all there counts as gone only for a command, as when it names another run's files.
    """
    if outages.isfile(path):
        return []
    around = gone_around(path, gone)
    return [each for each in around if not outages.exists(each) or disk_size(each) < gone[each]]
