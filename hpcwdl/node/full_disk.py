"""Waiting for room in the run's folder. A quota is often reached only for a moment."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from hpcwdl import timing
from hpcwdl.store.outages import is_outage

T = TypeVar("T")
FULL = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL_BYTES = 1 << 20


def retry_while_full(action: Callable[[], T], is_stopped: Callable[[], bool]) -> T:
    """Call the action, and repeat it while the disk is full or the file server has an outage."""
    deadline = None
    while True:
        try:
            return action()
        except OSError as error:
            deadline = deadline or time.monotonic() + timing.FULL_DISK_PATIENCE
            may_pass = error.errno in FULL or is_outage(error)
            if not may_pass or is_stopped() or time.monotonic() > deadline:
                raise
            time.sleep(timing.FULL_DISK_PAUSE)


def require_space(folder: str) -> None:
    """Raises OSError if a few files cannot be made there. Only trying shows a user's quota."""
    paths = [f"{folder}/.room{number}" for number in range(8)]
    try:
        for path in paths:
            with open(path, "wb") as stream:
                stream.write(b".")
    finally:
        for path in filter(os.path.exists, paths):
            os.unlink(path)


def is_full(folder: str, *, try_it: bool) -> bool:
    """With `try_it` it writes a few files, which also finds a full quota."""
    try:
        if try_it:
            require_space(folder)
        disk = os.statvfs(folder)
    except OSError as error:
        return error.errno in FULL
    return disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES or bool(disk.f_files and not disk.f_favail)
