"""What is in an input folder, found once for the many short shards of a process that share a large one."""

import os
import select
import stat
import time
from heapq import nlargest

from hpcwdl import log
from hpcwdl.store.outages import passing_over_absence

MOST_MEMBERS = 20_000
MOST_LEASES = 400  # each takes a file descriptor
_FEW_MEMBERS = 100  # a folder with no more is gone through for every shard
_SECONDS_KEPT = 60  # the kernel does not tell of what other hosts change
_MOST_KEPT = 4
# From <sys/inotify.h>: MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, and both of _SELF.
_ANY_CHANGE = 0xFCE

State = tuple[int, int, int]


def state_of(status: os.stat_result) -> State:
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns


class Survey:
    """The files and folders in a folder at one moment."""

    def __init__(self, folder: str, most: int) -> None:
        self.states: dict[str, State] = {}
        self.names: dict[str, set[str]] = {}  # by folder
        self._expiry = time.monotonic() + _SECONDS_KEPT
        self._events: int | None = None  # an inotify descriptor
        self._links: list[str] = []
        entries = self._list(folder)
        for count, entry in enumerate(entries):  # which grows meanwhile
            if count == most:
                break
            with passing_over_absence():
                if entry.is_file() or entry.is_dir():
                    self.states[entry.path] = state_of(entry.stat())
                    if entry.is_symlink():
                        self._links.append(entry.path)
                    elif entry.is_dir():
                        entries += self._list(entry.path)
        files = (path for path, state in self.states.items() if stat.S_ISREG(state[0]))
        self.largest = nlargest(MOST_LEASES, files, key=lambda path: self.states[path][1])

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        with passing_over_absence(), os.scandir(folder) as listing:
            entries = list(listing)
            self.names[folder] = {entry.name for entry in entries}
            return entries
        return []

    def listen(self) -> None:
        """Have the kernel tell of any change that a process on this host makes."""
        import ctypes

        libc = ctypes.CDLL(None, use_errno=True)
        with log.tolerating("watch an input folder with inotify", OSError, AttributeError):
            events = libc.inotify_init1(os.O_CLOEXEC)
            for path in (*self.names, *self._links):
                if events < 0 or libc.inotify_add_watch(events, os.fsencode(path), _ANY_CHANGE) < 0:
                    error = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                    if events >= 0:
                        os.close(events)
                    raise error
            self._events = events

    def is_current(self) -> bool:
        """Whether nothing has changed, as far as that is known without looking."""
        if self._events is None or time.monotonic() > self._expiry:
            return False
        poller = select.poll()
        poller.register(self._events, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        if self._events is not None:
            os.close(self._events)
            self._events = None


_kept: dict[str, Survey] = {}


def survey(folder: str, most: int) -> Survey:
    """Of up to `most` members; an earlier one, while that is current."""
    if folder in _kept and _kept[folder].is_current():
        return _kept[folder]
    found = Survey(folder, most)
    if len(found.states) > _FEW_MEMBERS:
        # Only a folder that comes again is listened to, so a lone shard's check rests on looking alone.
        if earlier := _kept.pop(folder, None):
            earlier.close()
            found.listen()
        _kept[folder] = found
        if len(_kept) > _MOST_KEPT:
            _kept.pop(next(iter(_kept))).close()
    return found
