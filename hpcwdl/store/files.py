"""Reading and writing a run's files, so that a reader on another host sees all of a file or none of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

import msgspec

from hpcwdl import log
from hpcwdl.errors import HpcwdlError
from hpcwdl.paths import ancestors, is_within
from hpcwdl.store.outages import with_brief_retries

T = TypeVar("T")


class Damaged(HpcwdlError):
    """One of a run's records cannot be read."""

    def __init__(self, path: str, cause: Exception) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Restore it, or submit again with --reuse to keep what finished"
        )


def unique_name() -> str:
    return os.urandom(8).hex()


@contextmanager
def writing_atomically(path: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` only if the block ends without an exception."""
    draft = os.path.join(os.path.dirname(path), f".draft-{unique_name()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
        os.replace(draft, path)
    except BaseException:
        with log.tolerating(f"remove {draft}", OSError):
            os.unlink(draft)
        raise


def write_atomically(path: str, content: bytes, mode: int = 0o666) -> None:
    with writing_atomically(path, mode) as stream:
        stream.write(content)


def read_bytes(path: str, offset: int = 0) -> bytes:
    return with_brief_retries(_read_bytes, path, offset)


def _read_bytes(path: str, offset: int) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        if offset:
            stream.seek(offset)
        return stream.read()


def write_record(path: str, record: object, mode: int = 0o666) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n", mode)


def read_record(path: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_bytes(path), type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(path, error) from None


def read_tail(path: str, size: int) -> str:
    """The end of a log; empty if there is none."""
    try:
        return read_bytes(path, max(0, os.path.getsize(path) - size))[-size:].decode(errors="replace")
    except OSError:
        return ""


def absence_hint(path: str) -> str:
    """A suffix for the message about a missing input, where its disk may not be mounted on this host."""
    folders = [folder for folder in ancestors(path) if not os.path.exists(folder)]
    is_temporary = any(is_within(path, top) for top in ("/tmp", "/var/tmp", "/dev/shm"))
    if os.path.lexists(path) or not (path.startswith("/") and (folders or is_temporary)):
        return ""
    lacks = f"{os.uname().nodename} has no {folders[-1] if folders else path}"
    return f"; {lacks}: unless it was removed, it is on a disk that only the submitting machine has"


def mark(path: str) -> bool:
    """Create an empty file unless it exists. True for the one caller that created it."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except FileExistsError:
        return False
    return True
