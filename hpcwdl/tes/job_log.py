"""A job's log, its record and the markers of its outcome, sent to where the job asks for them."""

import glob
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import msgspec

from hpcwdl.masking import copy_masked, mask
from hpcwdl.model import Json
from hpcwdl.store.folder import ShardFolder
from hpcwdl.tes.task import JobLog
from hpcwdl.transfer.deliver import deliver
from hpcwdl.transfer.urls import is_url


def now() -> str:
    return time.strftime("%Y%m%d-%H:%M:%S-UTC", time.gmtime())


def record_start(book: JobLog) -> None:
    _send(book, "run.json", _pretty(book.description))
    for outcome in ("success", "error"):
        _withdraw(f"{book.stem}.{outcome}")
    _send(book, "job_started", b"")


def record_end(book: JobLog, logs: list[str], facts: dict[str, Json], failure: str | None) -> None:
    """The marker goes last, so that whoever sees it finds the rest."""
    failure = mask(failure, book.secrets)
    with _sending(f"{book.stem}.log") as log:
        for key, first in book.calls.items():
            for folder in map(ShardFolder, [first, *sorted(glob.glob(f"{glob.escape(first)}.try*"))]):
                log.write(f"## {key}\n".encode())
                _append(log, [folder.stdout, folder.stderr], book.secrets)
        _append(log, logs, book.secrets)
        if failure:
            log.write(f"hpcwdl: {failure}\n".encode(errors="replace"))
    outcome = {"end_time": now(), "status": 1 if failure else 0, "error": failure}
    record = book.description | {"Job": {**book.description.get("Job", {}), **facts, **outcome}}
    _send(book, "postrun.json", _pretty(record))
    marker, stale = ("error", "success") if failure else ("success", "error")
    _send(book, marker, (failure or "").encode(errors="replace"))
    _withdraw(f"{book.stem}.{stale}")


def _append(log: BinaryIO, paths: list[str], secrets: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb") as part:
            copy_masked(part, log, secrets)


def _pretty(record: Json) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def _send(book: JobLog, suffix: str, content: bytes) -> None:
    with _sending(f"{book.stem}.{suffix}") as stream:
        stream.write(content)


@contextmanager
def _sending(place: str) -> Iterator[BinaryIO]:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/record", "wb") as stream:
            yield stream
        deliver(stream.name, place)


def _withdraw(place: str) -> None:
    """Remove the marker of an earlier attempt."""
    with suppress(OSError):
        if is_url(place):
            import fsspec

            filesystem, path = fsspec.core.url_to_fs(place)
            filesystem.rm_file(path)
        else:
            os.unlink(place)
