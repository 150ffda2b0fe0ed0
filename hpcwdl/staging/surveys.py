"""The states of many input files, found once for the short shards of a process that share them."""

import os
import select
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from heapq import nlargest

from hpcwdl import log
from hpcwdl.store.outages import passing_over_absence

MOST_MEMBERS = 20_000
MOST_LEASES = 400  # each takes a file descriptor
_FEW_MEMBERS = 100  # no more than these are gone through for every shard
_MOST_WATCHES = 4096  # a user may have as few as 8,192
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
    """Some files and folders at one moment."""

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self.names: dict[str, set[str]] = {}  # by folder
        self._expiry = time.monotonic() + _SECONDS_KEPT
        self._events: int | None = None  # an inotify descriptor
        self._beyond_folders: list[str] = []  # what must be listened to besides the folders in `names`

    def add_folder(self, folder: str, most: int) -> None:
        entries = self._list(folder)
        for count, entry in enumerate(entries):  # which grows meanwhile
            if count == most:
                break
            with passing_over_absence():
                if entry.is_file() or entry.is_dir():
                    self.states[entry.path] = state_of(entry.stat())
                    if entry.is_symlink():
                        self._beyond_folders.append(entry.path)
                    elif entry.is_dir():
                        entries += self._list(entry.path)

    def add_files(self, paths: Sequence[str]) -> None:
        """Leaves out those that are no plain files."""
        for path in paths:
            with suppress(OSError):
                if is_link := stat.S_ISLNK((status := os.lstat(path)).st_mode):
                    status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    self.states[path] = state_of(status)
                    self._beyond_folders += [path] * is_link
        self._beyond_folders += {path.rpartition("/")[0] or "/" for path in self.states}

    @cached_property
    def largest(self) -> list[str]:
        files = (path for path, state in self.states.items() if stat.S_ISREG(state[0]))
        return nlargest(MOST_LEASES, files, key=lambda path: self.states[path][1])

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        with passing_over_absence(), os.scandir(folder) as listing:
            entries = list(listing)
            self.names[folder] = {entry.name for entry in entries}
            return entries
        return []

    def listen(self) -> None:
        """Have the kernel tell of any change that a process on this host makes."""
        if len(self.names) + len(self._beyond_folders) > _MOST_WATCHES:
            return
        import ctypes

        libc = ctypes.CDLL(None, use_errno=True)
        with log.tolerating("watch an input folder with inotify", OSError, AttributeError):
            events = libc.inotify_init1(os.O_CLOEXEC)
            for path in (*self.names, *self._beyond_folders):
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


_kept: dict[str, Survey] = {}  # by folder, or "" for a list of files


def survey(folder: str, most: int) -> Survey:
    """Of up to `most` members; an earlier one, while that is current."""
    if folder in _kept and _kept[folder].is_current():
        return _kept[folder]
    (found := Survey()).add_folder(folder, most)
    return _keep(folder, found)


def survey_files(paths: Sequence[str]) -> Survey:
    """Of nearly all of a long list, and perhaps of a few other files; of none of a short one."""
    earlier = _kept.get("")
    if len(paths) <= _FEW_MEMBERS:
        return Survey()
    if earlier and len(earlier.states.keys() ^ paths) > _FEW_MEMBERS:
        _kept.pop("").close()
    elif earlier and earlier.is_current():
        return earlier
    (found := Survey()).add_files(paths)
    return _keep("", found)


def _keep(key: str, found: Survey) -> Survey:
    if len(found.states) > _FEW_MEMBERS:
        # Only what comes again is listened to, so a lone shard's check rests on looking alone.
        if earlier := _kept.pop(key, None):
            earlier.close()
            found.listen()
        _kept[key] = found
        if len(_kept) > _MOST_KEPT:
            _kept.pop(next(iter(_kept))).close()
    return found
