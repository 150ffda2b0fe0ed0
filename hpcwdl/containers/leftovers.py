"""How long to wait for the processes that are still there when a command ends.

The `gzip` of `tee >(gzip > out.gz)` must finish, and a daemon must not hold the shard up. They differ in
their input: the first reads a pipe that nobody writes to any more, and `&` gives the other /dev/null.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from hpcwdl.containers.pipes import Pipes

if TYPE_CHECKING:
    from psutil import Process

READER_IDLE_SECONDS = 15.0  # a process that reads to the end of its input may be idle for this long
BACKGROUND_IDLE_SECONDS = 3.0  # any other that can still write to the logs may be idle for this long
BACKGROUND_SECONDS = 15.0  # and gets no more than this, even if it is busy
_BUSY_CPU_SECONDS = 0.1

File = tuple[int, int]  # a device and an inode


class Leftovers:
    """The processes that a command left running. `wait` gives True once none is worth waiting for."""

    def __init__(self, members: "Callable[[], list[Process]]", pipes: Pipes, session: int) -> None:
        """`session` is the id of the command's POSIX session. A process that has left it is a daemon."""
        self.members = members
        self._pipes = pipes
        self._session = session
        self._began = self._last_busy = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}
        self._recent_cpu_seconds = 0.0
        self._pause = 0.002
        self._stopped = False

    def wait(self, timeout: float) -> bool:
        self._pipes.wait(None, min(self._pause, timeout))
        self._pause *= 1.5
        processes = self.members()
        if self._stopped:
            return True
        self._note_activity(processes)
        now = time.monotonic()
        if self._has_reader([process.pid for process in processes]):
            return now - self._last_busy > READER_IDLE_SECONDS
        if self._pipes.ended:
            # One may have started another and ended since they were listed.
            return {each.pid for each in self.members()} <= {each.pid for each in processes} or (
                now - self._began > BACKGROUND_IDLE_SECONDS
            )
        return now - self._last_busy > BACKGROUND_IDLE_SECONDS or now - self._began > BACKGROUND_SECONDS

    def terminate(self) -> None:
        self._stopped = True

    kill = terminate  # the caller kills the processes after the wait

    def _note_activity(self, processes: "list[Process]") -> None:
        import psutil

        waits_for_disk = False
        for process in processes:
            with suppress(psutil.Error):
                used = sum(process.cpu_times()[:4])
                self._recent_cpu_seconds += used - self._cpu_seconds.get(process.pid, used)
                self._cpu_seconds[process.pid] = used
                waits_for_disk |= process.status() == psutil.STATUS_DISK_SLEEP
        if waits_for_disk or self._recent_cpu_seconds >= _BUSY_CPU_SECONDS:
            self._last_busy, self._recent_cpu_seconds = time.monotonic(), 0.0

    def _has_reader(self, pids: list[int]) -> bool:
        """Whether some process is still reading an input that will end."""
        files = {pid: _open_files(pid) for pid in pids}
        written = {
            (status.st_dev, status.st_ino)
            for own in files.values()
            for status, is_written in own.values()
            if is_written
        }
        for pid, own in files.items():
            with suppress(OSError):
                if own and os.getsid(pid) == self._session and _will_reach_end(own.get("0"), written):
                    return True
        return False


def _will_reach_end(stdin: tuple[os.stat_result, bool] | None, written: set[File]) -> bool:
    """Whether a process's standard input will end. None counts: many programs close it at its end."""
    if stdin is None or stat.S_ISREG(stdin[0].st_mode):
        return True
    return stat.S_ISFIFO(stdin[0].st_mode) and (stdin[0].st_dev, stdin[0].st_ino) not in written


def _open_files(pid: int) -> dict[str, tuple[os.stat_result, bool]]:
    """For each descriptor, its file and whether it is open for writing."""
    files = {}
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                files[entry.name] = entry.stat(), bool(os.lstat(entry.path).st_mode & stat.S_IWUSR)
    return files
