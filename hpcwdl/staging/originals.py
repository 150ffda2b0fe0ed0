"""Watching the originals of a shard's inputs on the host, where nothing makes them read-only."""

import fcntl
import os
import re
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress
from heapq import nlargest
from itertools import chain, islice

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.staging.surveys import MOST_LEASES, MOST_MEMBERS, State, Survey, state_of, survey, survey_files
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes

_MOST_REFUSALS = 8  # in a row, after which the filesystem is taken to grant none


class Originals:
    """Notes files before a command starts, and tells afterwards whether they have changed.

    Where Linux grants a read lease, whoever opens the file for writing is made to wait, and the command can
    be stopped before it has done harm. That takes the file's owner or root, and a filesystem with leases.
    """

    def __init__(self, paths: Iterable[str], others: Iterable[str], run_path: str, strict: bool) -> None:
        """If `strict`, leases are taken, and a file that is added to a folder counts as a change.

        The `others` get only leases: somebody else may change them.
        """
        self.wanted: list[str] = []  # those that something tried to open for writing
        self._strict = strict
        self._states: dict[str, State] = {}
        self._surveys: list[Survey] = []
        self._members: dict[str, State] = {}  # the largest files of those
        self._excused: set[str] = set()  # what happens to these is somebody else's doing
        self._leases: dict[int, str] = {}
        self._paths = dict.fromkeys(paths)
        self._files, room = survey_files(list(self._paths)), MOST_MEMBERS
        self._members |= {
            path: self._files.states[path] for path in self._files.largest if path in self._paths
        }
        for path in [path for path in self._paths if path not in self._files.states]:
            # A folder that holds the run changes all the time.
            if self._note(path) and not f"{os.path.realpath(run_path)}/".startswith(
                os.path.realpath(path).rstrip("/") + "/"
            ):
                self._surveys.append(found := survey(path, max(room, 0)))
                self._members |= {member: found.states[member] for member in found.largest}
                room -= len(found.states)
        if strict and hasattr(fcntl, "F_SETLEASE"):
            states = self._states | self._members
            files = (path for path, state in states.items() if stat.S_ISREG(state[0]))
            largest = nlargest(MOST_LEASES, files, key=lambda path: states[path][1])
            self._take_leases(islice(chain(largest, filter(os.path.isfile, others)), MOST_LEASES))

    @staticmethod
    def refusal(wanted: list[str]) -> ShardError:
        """For when no try is left."""
        return ShardError(
            ErrorType.INPUT,
            f"the command was stopped before it could change the input {wanted[0]}; have it change a copy, "
            'or set inputs = "copy" under [tasks.NAME] in a --site file',
        )

    def is_write_waiting(self) -> bool:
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
                    self._excused.add(path)
                    os.close(descriptor)
        return bool(self.wanted)

    def close(self) -> None:
        """Raises ShardError if any has changed."""
        self.is_write_waiting()
        try:
            outages.outlast(self._check)
        finally:
            while self._leases:
                with suppress(OSError):  # nothing was written through it
                    os.close(self._leases.popitem()[0])

    def _check(self) -> None:
        changes = []
        states, names = dict(self._states), dict[str, set[str]]()
        if not self._files.is_current():
            states |= {path: state for path, state in self._files.states.items() if path in self._paths}
        for found in self._surveys:
            if not found.is_current():
                states |= found.states
                names |= found.names
        for path, before in states.items():
            if path in self._excused:
                continue
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                changes.append(f"{path} was moved or removed")
                continue
            # `touch` sets the time even when it cannot open the file.
            if path in self.wanted and state_of(status)[:2] == before[:2]:
                os.utime(path, ns=(status.st_atime_ns, before[2]))
            elif state_of(status) != before:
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

    def _note(self, path: str) -> bool:
        """Whether it is a folder that is new to us."""
        if path in self._states:
            return False
        if (status := outages.status(path)) is None:
            return False
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return False
        self._states[path] = state_of(status)
        return stat.S_ISDIR(status.st_mode)

    def _take_leases(self, paths: Iterable[str]) -> None:
        refusals = 0
        for path in paths:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                continue
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual one would kill us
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
