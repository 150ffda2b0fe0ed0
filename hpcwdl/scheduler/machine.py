"""This machine's resources, and finding and stopping the processes of local jobs."""

import glob
import os
import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil
from msgspec import Struct

from hpcwdl import liveness

KILL_WAIT = 10  # seconds between TERM and KILL
_CLOCK_DRIFT = 2  # a process's start time is derived from the boot time, which moves with the clock


class Share(Struct, frozen=True):
    """CPUs, memory and GPUs of this machine: all of them, or those of one element."""

    cpu: int
    memory: int
    gpu_ids: tuple[str, ...] = ()


def whole_machine(env: Mapping[str, str]) -> Share:
    cpu = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    gpu_ids = [str(index) for index in range(len(glob.glob("/dev/nvidia[0-9]*")))]
    if gpu_ids and "CUDA_VISIBLE_DEVICES" in env:
        gpu_ids = [each for each in env["CUDA_VISIBLE_DEVICES"].split(",") if each not in ("", "-1")]
    return Share(cpu, psutil.virtual_memory().total, tuple(gpu_ids))


class ProcessId(Struct, frozen=True):
    """A process's pid with its start time, since pids are used again."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, psutil.Process(pid).create_time())

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.started) < _CLOCK_DRIFT and _is_alive(process):
                return process
        return None

    def is_at_work(self) -> bool:
        """Whether it is alive and not suspended, as by Ctrl-Z."""
        with suppress(psutil.Error):
            return bool((process := self.find()) and process.status() != psutil.STATUS_STOPPED)
        return False


def stop(leaders: Iterable[ProcessId]) -> None:
    """TERM for these processes and all that they started, then KILL for whichever stay."""
    remaining = _families(filter(None, (leader.find() for leader in leaders)))
    _signal(remaining, signal.SIGTERM)
    deadline = time.monotonic() + KILL_WAIT
    while (remaining := list(filter(_is_alive, remaining))) and time.monotonic() < deadline:
        time.sleep(0.02)
    _signal(_families(remaining), signal.SIGKILL)


def _families(parents: Iterable[psutil.Process]) -> list[psutil.Process]:
    members = []
    for parent in parents:
        with suppress(psutil.Error):
            members += [parent, *parent.children(recursive=True)]
    return members


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and liveness.is_alive(process.pid)
    return False
