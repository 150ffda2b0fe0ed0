"""Starting processes, measuring them, and seeing that none outlives its shard or its element."""

import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from hpcwdl.attempt import Command
from hpcwdl.containers.leftovers import Leftovers
from hpcwdl.containers.pipes import Pipes

if TYPE_CHECKING:
    from psutil import Process

FIRST_SAMPLE_SECONDS = 0.2  # tiny commands end before psutil is even imported
LONGEST_SAMPLE_GAP = 5.0
GRACE_SECONDS = 1.5  # from TERM to KILL
_TICK = 0.2  # how soon an interruption is noticed
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_PR_SET_CHILD_SUBREAPER = 36
# The watchdog. It kills the process groups last named to it once its input closes, even after SIGKILL.
_KILL_ON_EXIT = """trap '' TERM INT HUP
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done"""


class CommandResult(Struct, frozen=True):
    """How a command ended, and what it used."""

    exit_code: int  # 128 + N after signal N
    peak_memory: int  # bytes; 0 if it ended before it could be measured
    cpu_seconds: float


class Running(Protocol):
    """A command that has been started, on the host or in a container."""

    def wait(self, timeout: float) -> bool:
        """Whether it has ended."""

    def members(self) -> "list[Process]":
        """The processes whose memory is the command's."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Supervisor:
    """Starts, measures and kills all the processes of one element."""

    def __init__(self) -> None:
        self.interrupted = False
        self._live: list[Child] = []
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._own_children: _ChildList | None = None  # set once we adopt orphans
        # Given the peak memory at each sample.
        self.on_sample: Callable[[int], None] = lambda memory: None
        self.must_stop: Callable[[], bool] = lambda: False  # asked while a command runs; True kills it

    def start(self, argv: Sequence[str], interactive: bool = False, **options: Any) -> "Child":
        """Start a process in a group of its own, so that its `kill 0` does not reach us."""
        if self._watchdog is None:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _KILL_ON_EXIT],
                bufsize=0,
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        process = subprocess.Popen(argv, start_new_session=not interactive, **options)
        self._live.append(child := Child(process, leads_group=not interactive))
        self._update_watchdog()
        return child

    def include_child_groups(self, child: "Child") -> None:
        """Kill with a child the process groups that its own children lead, as squashfuse does."""
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{child.pid}/task"):
                with closing(_ChildList(child.pid, thread)) as children:
                    child.groups |= {pid for pid in children.read() if os.getpgid(pid) == pid}
        self._update_watchdog()

    def finish(self, child: "Child") -> None:
        child.finish()
        self._live.remove(child)
        self._update_watchdog()

    def run(self, argv: Sequence[str], command: Command | None, **options: Any) -> CommandResult:
        """Run a process with a command's streams, or else our terminal, and kill what it leaves running."""
        if self._own_children is None:
            self._own_children = _ChildList(os.getpid(), os.getpid())
            _adopt_orphans(True)
        children, to_close = self._own_children, list[int]()
        before = children.read()
        with closing(Pipes()) as pipes:
            try:
                streams = _connect(command, pipes, to_close) if command else {}
                child = self.start(argv, command is None, **streams, **options)
            finally:
                for descriptor in to_close:
                    os.close(descriptor)
            ours = before | {child.pid, self._watchdog.pid if self._watchdog else 0}
            child.orphans, child.pipes = lambda: children.read() - ours, pipes
            try:
                sampled = self.watch(child)
                if command and (
                    child.orphans() or not (pipes.ended or pipes.wait(None, 0) or pipes.wait(None, 0))
                ):
                    sampled = max(sampled, self.watch(Leftovers(child.members, pipes, child.pid)))
            finally:
                self.finish(child)
        return CommandResult(child.exit_code, max(sampled, child.peak_memory), child.cpu_seconds)

    def watch(self, running: Running, measure: bool = True) -> int:
        """Wait for something to end, stopping it if we are interrupted. Gives its peak memory."""
        started = now = time.monotonic()
        next_sample = started + FIRST_SAMPLE_SECONDS if measure else float("inf")
        peak, deadline = 0, None
        while not running.wait(min(_TICK, max(0.0, next_sample - now))):
            now = time.monotonic()
            if self.interrupted and deadline is None:
                running.terminate()
                deadline = now + GRACE_SECONDS
            elif (deadline is not None and now > deadline) or self.must_stop():
                running.kill()
            if now >= next_sample:
                peak = max(peak, _memory_of(running.members()))
                self.on_sample(peak)
                now = time.monotonic()
                next_sample = now + min(FIRST_SAMPLE_SECONDS + (now - started) / 8, LONGEST_SAMPLE_GAP)
        return peak

    def close(self) -> None:
        if self._watchdog is not None:
            self._watchdog.communicate()
            self._watchdog = None
        if self._own_children is not None:
            self._own_children.close()
            self._own_children = None
            _adopt_orphans(False)

    def _update_watchdog(self) -> None:
        groups = [group for child in self._live for group in child.groups]
        if self._watchdog is not None and self._watchdog.stdin is not None:
            with suppress(OSError):
                self._watchdog.stdin.write(f"{' '.join(map(str, groups))}\n".encode())


class Child:
    """A process that we started, with all that descends from it."""

    def __init__(self, process: "subprocess.Popen[bytes]", leads_group: bool) -> None:
        self.pid = process.pid
        self.groups = {self.pid} if leads_group else set()
        self.orphans: Callable[[], set[int]] = set
        self.pipes = Pipes()
        self.exit_code = -1
        self.peak_memory = 0
        self.cpu_seconds = 0.0
        self._process = process
        self._pause = 0.0002
        self._pidfd: int | None = None
        with suppress(AttributeError, OSError):  # Linux 5.3 and later
            self._pidfd = os.pidfd_open(self.pid)

    def wait(self, timeout: float) -> bool:
        if self.exit_code < 0:
            if self._pidfd is not None:
                self.pipes.wait(self._pidfd, timeout)
            else:
                self.pipes.wait(None, min(self._pause, timeout))
                self._pause = min(self._pause * 1.3, 0.05)
            self._reap(self.pid, os.WNOHANG)
        return self.exit_code >= 0

    def members(self) -> "list[Process]":
        roots = [*[self.pid] * (self.exit_code < 0), *self.orphans()]
        return [process for pid in roots for process in process_tree(pid)]

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def finish(self) -> None:
        """Kill what is left of it, daemons that left its group included."""
        self.kill()
        if self.exit_code < 0:
            self._reap(self.pid)
        unkillable: set[int] = set()
        while orphans := self.orphans() - unkillable:
            for pid in orphans:
                try:
                    os.kill(pid, signal.SIGKILL)
                    self._reap(pid)
                except OSError:  # it became another user's
                    unkillable.add(pid)
        if self._pidfd is not None:
            os.close(self._pidfd)

    def _signal(self, number: int) -> None:
        for target in [-group for group in self.groups] or [self.pid] * (self.exit_code < 0):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)

    def _reap(self, pid: int, flags: int = 0) -> None:
        ended, status, usage = os.wait4(pid, flags)
        if not ended:
            return
        self.cpu_seconds += usage.ru_utime + usage.ru_stime
        # A child's high-water mark starts at its parent's, so only a clearly higher one is its own.
        if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.1:
            self.peak_memory = max(self.peak_memory, usage.ru_maxrss * _RSS_UNIT)
        if pid == self.pid:
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
            self.exit_code = code if code >= 0 else 128 - code


class _ChildList:
    """Linux's list of one thread's children. The file is kept open, since every command needs it."""

    def __init__(self, pid: int, thread: int | str) -> None:
        self._descriptor: int | None = None
        with suppress(OSError):
            self._descriptor = os.open(f"/proc/{pid}/task/{thread}/children", os.O_RDONLY)

    def read(self) -> set[int]:
        text = b""
        while self._descriptor is not None and (more := os.pread(self._descriptor, 4096, len(text))):
            text += more
        return set(map(int, text.split()))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _connect(command: Command, pipes: Pipes, to_close: list[int]) -> dict[str, int]:
    """The command's streams as options of Popen. Our copies of them are added to `to_close`, to be closed."""
    to_close.append(stdin := os.open(command.stdin or os.devnull, os.O_RDONLY))
    ends = {}
    for path in {command.stdout, command.stderr}:
        reading, ends[path] = os.pipe()
        to_close.append(ends[path])
        pipes.add(reading, path)
    return {"stdin": stdin, "stdout": ends[command.stdout], "stderr": ends[command.stderr]}


def is_readable(descriptor: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def process_tree(pid: int) -> "list[Process]":
    """A process and its descendants, parents first."""
    import psutil

    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _memory_of(processes: "list[Process]") -> int:
    """Their resident memory together, or one's own peak if that is more."""
    import psutil

    together = single = 0
    for process in processes:
        with suppress(psutil.Error, OSError, IndexError):
            together += process.memory_info().rss
            with open(f"/proc/{process.pid}/status", "rb") as status:
                single = max(single, int(status.read().split(b"VmHWM:")[1].split()[0]) * 1024)
    return max(together, single)


def _adopt_orphans(adopt: bool) -> None:
    """Have Linux make us, not init, the parent of a command's orphans."""
    with suppress(ImportError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)
