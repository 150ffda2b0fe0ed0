"""Making a file or folder once, when processes on several hosts want it at the same moment.

A lock folder only saves the others the work. The result appears by rename, so it is whole even if the lock
is taken from a process that was merely paused.
"""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from hpcwdl import liveness, timing
from hpcwdl.store.files import mark, unique_name
from hpcwdl.store.lease import ChangeWatch, Heartbeat

_held: set[str] = set()  # this process's own folder in each lock that it holds


def name_digest(text: str) -> str:
    """A short digest for a file's name. Caches on disk are named by it, so it must not change."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


def make_once(
    path: str, produce: Callable[[str], None], waiting: Callable[[], None] = lambda: None, lock: str = ""
) -> None:
    """See that `path` exists. `produce` makes it at the draft path it is given, in a folder of its own.

    Calls that name the same `lock` take turns, whatever they make.
    """
    folder, name = os.path.split(path)
    lock = lock or f"{folder}/.lock-{name_digest(name)}"
    while not os.path.exists(path):
        try:
            os.mkdir(lock)
        except FileExistsError:
            waiting()
            _wait_for_holder(lock)
        else:
            _produce_under(lock, path, produce)


def _produce_under(lock: str, path: str, produce: Callable[[str], None]) -> None:
    own = f"{lock}/{liveness.own_name()}"
    token = f"{own}/held"  # gone if another process decided that we had died, and cleared the lock

    def is_still_ours() -> bool:
        return os.path.exists(token) and not os.path.exists(path)

    with suppress(OSError):  # whoever may write beside the lock may clear it
        os.chmod(lock, stat.S_IMODE(os.stat(os.path.dirname(lock)).st_mode))
    _held.add(own)
    try:
        with suppress(FileNotFoundError):
            os.mkdir(own)
            mark(token)
        heartbeat = Heartbeat(lock)
        try:
            if is_still_ours():
                produce(f"{own}/draft")
            if is_still_ours():
                os.rename(f"{own}/draft", path)
        except Exception:
            if is_still_ours():
                raise
        finally:
            heartbeat.stop()
    finally:
        _release(own)


def release_all() -> None:
    """Release the locks of a process that exits while its threads work, so that others need not wait."""
    for own in list(_held):
        _release(own)


def _release(own: str) -> None:
    _held.discard(own)
    shutil.rmtree(own, ignore_errors=True)
    with suppress(OSError):
        os.rmdir(os.path.dirname(own))


def _wait_for_holder(lock: str) -> None:
    """Return once the lock is gone, clearing it if its holder is dead. Hosts' clocks are never compared."""
    watch, pause = ChangeWatch(), 0.02
    with suppress(FileNotFoundError):
        while watch.unchanged_for(os.stat(lock).st_mtime_ns) < timing.LOCK_SILENCE:
            if (holders := os.listdir(lock)) and all(map(liveness.has_exited, holders)):
                break
            time.sleep(pause)
            pause = min(pause * 1.5, 2.0)
        stale = f"{lock}-{unique_name()}"
        os.rename(lock, stale)
        shutil.rmtree(stale, ignore_errors=True)
