"""Sending a Tibanna job's log, its JSON records and the marker of its outcome to its log bucket."""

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
from hpcwdl.transfer.urls import TransferError, is_url


def now() -> str:
    return time.strftime("%Y%m%d-%H:%M:%S-UTC", time.gmtime())


def record_start(job_log: JobLog) -> None:
    """Send run.json and job_started, and remove the markers of an earlier attempt."""
    _send(job_log, "run.json", _formatted(job_log.description))
    for outcome in ("success", "error"):
        _remove_marker(f"{job_log.stem}.{outcome}")
    _send(job_log, "job_started", b"")


def record_end(job_log: JobLog, logs: list[str], facts: dict[str, Json], failure: str | None) -> None:
    """Send the log, postrun.json and last the marker, so that whoever sees it finds the others."""
    failure = mask(failure, job_log.secrets)
    with _sending(f"{job_log.stem}.log") as log:
        for key, first in job_log.calls.items():
            retries = sorted(glob.glob(f"{glob.escape(first)}.try*"), key=lambda path: (len(path), path))
            for folder in map(ShardFolder, [first, *retries]):
                log.write(f"## {key}\n".encode())
                _append(log, [folder.stdout, folder.stderr], job_log.secrets)
        _append(log, logs, job_log.secrets)
        if failure:
            log.write(f"hpcwdl: {failure}\n".encode(errors="replace"))
    outcome = {"end_time": now(), "status": 1 if failure else 0, "error": failure}
    record = job_log.description | {"Job": {**job_log.description.get("Job", {}), **facts, **outcome}}
    _send(job_log, "postrun.json", _formatted(record))
    marker, other = ("error", "success") if failure else ("success", "error")
    _send(job_log, marker, (failure or "").encode(errors="replace"))
    _remove_marker(f"{job_log.stem}.{other}")


def _append(log: BinaryIO, paths: list[str], secrets: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb") as part:
            copy_masked(part, log, secrets)


def _formatted(record: Json) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def _send(job_log: JobLog, suffix: str, content: bytes) -> None:
    with _sending(f"{job_log.stem}.{suffix}") as stream:
        stream.write(content)


@contextmanager
def _sending(place: str) -> Iterator[BinaryIO]:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/record", "wb") as stream:
            yield stream
        deliver(stream.name, place)


def _remove_marker(place: str) -> None:
    """Remove the marker of an earlier attempt."""
    with suppress(OSError, TransferError):  # there may be none, or no right to delete
        if is_url(place):
            from hpcwdl.transfer.s3 import S3Object

            S3Object(place, None).remove()
        else:
            os.unlink(place)
