"""Watching the originals of a shard's inputs on the host, where nothing makes them read-only.

When one shard after another is given the same many files, inotify spares each from checking them all.
"""

import fcntl
import os
import re
import select
import signal
import stat
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from heapq import nlargest
from itertools import chain, islice

from hpcwdl import log
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.paths import is_within
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes
from hpcwdl.store.outages import ignoring_absence

_MOST_REFUSALS = 8  # refused leases in a row, after which the filesystem is taken to grant none
MOST_MEMBERS = 20_000
MOST_LEASES = 400  # each takes a file descriptor
_FEW_MEMBERS = 100  # up to this many files are checked one by one for every shard
_MOST_WATCHES = 4096  # a user may have as few as 8,192
_SECONDS_KEPT = 60  # the kernel does not tell of what other hosts change
_MOST_KEPT = 4
# From <sys/inotify.h>: MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, and both of _SELF.
_ANY_CHANGE = 0xFCE

_FileState = tuple[int, int, int]


class Originals:
    """Records files before a command starts, and tells afterwards whether they have changed.

    Where Linux grants a file lease (not the run's lease), a process that opens the file for writing has to
    wait, so the command can be stopped in time. Only the owner and root get one, and not on every filesystem.
    """

    def __init__(
        self,
        paths: Iterable[str],
        others: Iterable[str],
        run_path: str,
        strict: bool,
        hard_linked: Container[str] = (),
    ) -> None:
        """If `strict`, leases are taken, and a file that is added to a folder counts as a change.

        The `others` get only leases: somebody else may change them. The `hard_linked` paths are always
        checked one by one, since inotify does not tell a folder of a write through a link elsewhere.
        """
        self.wanted: list[str] = []  # the originals that the command tried to open for writing
        self._strict = strict
        self._states: dict[str, _FileState] = {}
        self._folder_scans: list[_FileStates] = []
        self._members: dict[str, _FileState] = {}  # the largest files that the scans found
        self._changed_by_others: set[str] = set()
        self._leases: dict[int, str] = {}
        self._paths = dict.fromkeys(paths)
        self._file_scan = _scan_files([path for path in self._paths if path not in hard_linked])
        room = MOST_MEMBERS
        self._members |= {
            path: self._file_scan.states[path] for path in self._file_scan.largest if path in self._paths
        }
        for path in [
            path for path in self._paths if path not in self._file_scan.states or path in hard_linked
        ]:
            # A folder that holds the run changes all the time.
            if self._record(path) and not is_within(os.path.realpath(run_path), os.path.realpath(path)):
                self._folder_scans.append(found := _scan_folder(path, max(room, 0)))
                self._members |= {member: found.states[member] for member in found.largest}
                room -= len(found.states)
        if strict and hasattr(fcntl, "F_SETLEASE"):
            states = self._states | self._members
            files = (path for path, state in states.items() if stat.S_ISREG(state[0]))
            largest = nlargest(MOST_LEASES, files, key=lambda path: states[path][1])
            self._take_leases(islice(chain(largest, filter(os.path.isfile, others)), MOST_LEASES))

    @staticmethod
    def refusal(wanted: list[str]) -> ShardError:
        """The error for a command that was stopped, and may not be started again."""
        return ShardError(
            ErrorType.INPUT,
            f"the command was stopped before it could change the input {wanted[0]}; have it change a copy, "
            'or set inputs = "copy" under [tasks.NAME] in a --site file',
        )

    def is_write_waiting(self) -> bool:
        """Whether the command is waiting to write to an original. Other writers are let through."""
        for descriptor, path in list(self._leases.items()):
            if path not in self.wanted and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                writers = _waiting_writers()
                # Some programs give up rather than wait.
                if any(map(_is_ours, writers)) or (
                    not writers and (path in self._paths or path in self._members)
                ):
                    self.wanted.append(path)
                else:
                    del self._leases[descriptor]
                    self._changed_by_others.add(path)
                    os.close(descriptor)
        return bool(self.wanted)

    def close(self) -> None:
        """Raises ShardError if any has changed."""
        self.is_write_waiting()
        try:
            outages.with_retries(self._check)
        finally:
            while self._leases:
                with suppress(OSError):  # nothing was written through it
                    os.close(self._leases.popitem()[0])

    def _check(self) -> None:
        changes = []
        states, names = dict(self._states), dict[str, set[str]]()
        if not self._file_scan.is_current():
            states |= {path: state for path, state in self._file_scan.states.items() if path in self._paths}
        for found in self._folder_scans:
            if not found.is_current():
                states |= found.states
                names |= found.names
        for path, before in states.items():
            if path in self._changed_by_others:
                continue
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                changes.append(f"{path} was moved or removed")
                continue
            # `touch` sets the time even when it cannot open the file.
            if path in self.wanted and _state_of(status)[:2] == before[:2]:
                os.utime(path, ns=(status.st_atime_ns, before[2]))
            elif _state_of(status) != before:
                changes.append(f"{path} was changed")
            elif self._strict and path in names:
                added = set(os.listdir(path)) - names[path]
                changes += [f"{path}/{name} was added" for name in sorted(added)]
        if changes:
            more = f" and {len(changes) - 3:,} more" * (len(changes) > 3)
            raise ShardError(
                ErrorType.INPUT,
                f"while the command ran, the input {', '.join(changes[:3])}{more}. Check or restore it. "
                'If the command does this, set inputs = "copy" under [tasks.NAME] in a --site file',
            )

    def _record(self, path: str) -> bool:
        """Record a path's state. True if it is a folder that was not recorded before."""
        if path in self._states:
            return False
        if (status := outages.status(path)) is None:
            return False
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return False
        self._states[path] = _state_of(status)
        return stat.S_ISDIR(status.st_mode)

    def _take_leases(self, paths: Iterable[str]) -> None:
        refusals = 0
        for path in paths:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                continue
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default, SIGIO, would kill us
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                self._leases[descriptor], refusals = path, 0
            except OSError:
                os.close(descriptor)
                if (refusals := refusals + 1) == _MOST_REFUSALS:
                    return


def _waiting_writers() -> list[int]:
    with suppress(OSError):
        return list(map(int, re.findall(rb"-> LEASE +BREAKER +\w+ +(\d+)", read_bytes("/proc/locks"))))
    return []


def _is_ours(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    return False


def _state_of(status: os.stat_result) -> _FileState:
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns


class _FileStates:
    """The modes, sizes and times of some files and folders at one moment."""

    def __init__(self) -> None:
        self.states: dict[str, _FileState] = {}
        self.names: dict[str, set[str]] = {}  # by folder
        self._expiry = time.monotonic() + _SECONDS_KEPT
        self._events: int | None = None  # an inotify descriptor
        self._also_watched: list[str] = []  # the paths to watch besides the folders in `names`

    def add_folder(self, folder: str, most: int) -> None:
        entries = self._list(folder)
        for count, entry in enumerate(entries):  # the list grows during the loop
            if count == most:
                break
            with ignoring_absence():
                if entry.is_file() or entry.is_dir():
                    self.states[entry.path] = _state_of(entry.stat())
                    if entry.is_symlink():
                        self._also_watched.append(entry.path)
                    elif entry.is_dir():
                        entries += self._list(entry.path)

    def add_files(self, paths: Sequence[str]) -> None:
        """Leaves out those that are no plain files."""
        for path in paths:
            with suppress(OSError):
                if is_link := stat.S_ISLNK((status := os.lstat(path)).st_mode):
                    status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    self.states[path] = _state_of(status)
                    self._also_watched += [path] * is_link
        self._also_watched += {path.rpartition("/")[0] or "/" for path in self.states}

    @cached_property
    def largest(self) -> list[str]:
        files = (path for path, state in self.states.items() if stat.S_ISREG(state[0]))
        return nlargest(MOST_LEASES, files, key=lambda path: self.states[path][1])

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        with ignoring_absence(), os.scandir(folder) as listing:
            entries = list(listing)
            self.names[folder] = {entry.name for entry in entries}
            return entries
        return []

    def watch(self) -> None:
        """Have inotify report any change that a process on this host makes."""
        if len(self.names) + len(self._also_watched) > _MOST_WATCHES:
            return
        import ctypes

        libc = ctypes.CDLL(None, use_errno=True)
        with log.tolerating("watch an input folder with inotify", OSError, AttributeError):
            events = libc.inotify_init1(os.O_CLOEXEC)
            for path in (*self.names, *self._also_watched):
                if events < 0 or libc.inotify_add_watch(events, os.fsencode(path), _ANY_CHANGE) < 0:
                    error = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                    if events >= 0:
                        os.close(events)
                    raise error
            self._events = events

    def is_current(self) -> bool:
        """True only if inotify shows that nothing has changed."""
        if self._events is None or time.monotonic() > self._expiry:
            return False
        poller = select.poll()
        poller.register(self._events, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        if self._events is not None:
            os.close(self._events)
            self._events = None


_recent_scans: dict[str, _FileStates] = {}  # by folder, or "" for a list of files


def _scan_folder(folder: str, most: int) -> _FileStates:
    """The states of up to `most` entries below a folder. An earlier scan is used while it is current."""
    if folder in _recent_scans and _recent_scans[folder].is_current():
        return _recent_scans[folder]
    (found := _FileStates()).add_folder(folder, most)
    return _remember(folder, found)


def _scan_files(paths: Sequence[str]) -> _FileStates:
    """The states of nearly all of a long list of files, and maybe of others. Empty for a short list."""
    earlier = _recent_scans.get("")
    if len(paths) <= _FEW_MEMBERS:
        return _FileStates()
    if earlier and len(earlier.states.keys() ^ paths) > _FEW_MEMBERS:
        _recent_scans.pop("").close()
    elif earlier and earlier.is_current():
        return earlier
    (found := _FileStates()).add_files(paths)
    return _remember("", found)


def _remember(key: str, found: _FileStates) -> _FileStates:
    if len(found.states) > _FEW_MEMBERS:
        # Only what is scanned a second time is watched, so a single shard never depends on inotify.
        if earlier := _recent_scans.pop(key, None):
            earlier.close()
            found.watch()
        _recent_scans[key] = found
        if len(_recent_scans) > _MOST_KEPT:
            _recent_scans.pop(next(iter(_recent_scans))).close()
    return found
