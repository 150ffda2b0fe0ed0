"""Getting past the errors that a file server gives during an outage: ESTALE and EIO.

`os.path` answers False on any error, which would turn an outage into a missing file. The functions of the
same names here try again, and then raise the error.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar

from hpcwdl import log
from hpcwdl.errors import ErrorType, ShardError

PATIENCE = 180  # seconds; a file server's failover and grace period take about this long
_BRIEF_PATIENCE = 2  # where a person may be waiting, or the caller will try again
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5

P = ParamSpec("P")
T = TypeVar("T")


def is_outage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO)


def reraise_outage(error: BaseException) -> None:
    """Call this first in a handler that takes an error to mean that a file is missing or wrong."""
    if is_outage(error):
        raise error


@contextmanager
def ignoring_absence() -> Iterator[None]:
    """Like `suppress(OSError)` for a file that may be missing or unreadable, but an outage is raised."""
    try:
        yield
    except OSError as error:
        reraise_outage(error)


def node_failure(error: OSError) -> ShardError:
    """A shard's error after an outage that did not end. The task may succeed on another node."""
    where = f" for {error.filename}" if isinstance(error.filename, str) else ""
    reason = f"the filesystem failed on {os.uname().nodename}{where}: {error.strerror}"
    return ShardError(ErrorType.NODE_FAILURE, reason)


def with_retries(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Call an action that is safe to repeat, and repeat it during an outage, for up to PATIENCE seconds."""
    return _repeat(PATIENCE, action, *arguments, **options)


def with_brief_retries(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Like `with_retries`, for two seconds."""
    return _repeat(_BRIEF_PATIENCE, action, *arguments, **options)


def _repeat(patience: float, action: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            return action(*arguments, **options)
        except OSError as error:
            if not is_outage(error) or (deadline is not None and time.monotonic() >= deadline):
                raise
            if deadline is None:  # counted from here, since the action itself may take hours
                deadline = time.monotonic() + patience
                log.note(f"trying again after an error of the filesystem: {error}")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def rename(old: str, new: str) -> None:
    """os.rename that allows for a request having been carried out although it ended in an outage."""
    try:
        os.rename(old, new)
    except OSError as error:
        if not is_outage(error):
            raise
        with suppress(FileNotFoundError):
            with_retries(os.rename, old, new)


def _unless_absent(look: Callable[[str], T], path: str) -> T | None:
    try:
        return with_brief_retries(look, path)
    except (OSError, ValueError) as error:
        reraise_outage(error)
        return None


def status(path: str, *, follow: bool = True) -> os.stat_result | None:
    """os.stat, or None if nothing can be found at the path."""
    return _unless_absent(os.stat if follow else os.lstat, path)


def exists(path: str) -> bool:
    return status(path) is not None


def is_gone(path: str) -> bool:
    """Whether the path is known not to exist. False during an outage."""
    with suppress(OSError):
        return not exists(path)
    return False


def lexists(path: str) -> bool:
    return status(path, follow=False) is not None


def isdir(path: str) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def isfile(path: str) -> bool:
    return (found := status(path)) is not None and stat.S_ISREG(found.st_mode)


def islink(path: str) -> bool:
    return (found := status(path, follow=False)) is not None and stat.S_ISLNK(found.st_mode)


def link_text(path: str) -> str | None:
    return _unless_absent(os.readlink, path)


def make_folders(path: str) -> None:
    """os.makedirs, which by itself reports an existing folder as a file in the way during an outage."""
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:
        if not isdir(path):
            raise


def matched_twice(match: Callable[[], list[str]], folder: str) -> list[str]:
    """The longer of two answers of a glob below `folder`, since a glob silently skips what it cannot read."""
    first = match()
    _unless_absent(os.listdir, folder)
    return max(first, match(), key=len)
