"""The file of one local job. Its driver, the process that submitted it, appends; any process may read."""

import os
import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from hpcwdl import log
from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.machine import ProcessId, Share
from hpcwdl.scheduler.protocol import Ending, JobRef, JobState
from hpcwdl.store.files import mark, read_bytes

CANCELLED = Ending(ErrorType.CANCELLED, "CANCELLED")


class LocalJobHeader(Struct, frozen=True, tag="Submitted"):
    """The first record in a local job's file: what the job is, and which process submitted it."""

    name: str
    elements: int
    log_folder: str
    driver: ProcessId


class ElementStarted(Struct, frozen=True, tag="Started"):
    """The record that an element has started, with its process and its resources."""

    index: int
    process: ProcessId
    share: Share
    end_time: int | None


class ElementEnded(Struct, frozen=True, tag="Ended"):
    """The record that an element has ended, and how."""

    index: int
    ending: Ending


_decode = msgspec.json.Decoder(LocalJobHeader | ElementStarted | ElementEnded).decode


class LocalJob:
    """One local job's file, and the state of its elements as that file's records give it."""

    def __init__(self, path: str, header: LocalJobHeader) -> None:
        self.path = path
        self.header = header
        self.job = JobRef(os.path.basename(path), header.name)
        self.running: dict[int, ElementStarted] = {}
        self.ended: dict[int, Ending] = {}
        self.next_index = 0
        self.driven = True  # whether its driver is at work
        self.changed = time.time()

    @classmethod
    def create(cls, folder: str, header: LocalJobHeader) -> "LocalJob":
        os.makedirs(folder, exist_ok=True)
        job_id = max(map(int, job_ids(folder)), default=0) + 1
        while not mark(path := os.path.join(folder, str(job_id))):
            job_id += 1
        _append(path, header)
        return cls(path, header)

    @classmethod
    def load(cls, path: str) -> "LocalJob | None":
        """Read a job's file, up to any line that was cut short."""
        record = None
        with log.tolerating(f"read all of {path}", OSError, msgspec.DecodeError):
            for event in map(_decode, read_bytes(path).splitlines()):
                if isinstance(event, LocalJobHeader):
                    record = cls(path, event)
                    record.changed = os.path.getmtime(path)
                elif record:
                    record._apply(event)
        if record and not record.header.driver.is_at_work():
            # Nobody will start the rest, nor record how those ended that ran on.
            record.driven = False
            record.running = {index: each for index, each in record.running.items() if each.process.find()}
        return record

    def add(self, event: ElementStarted | ElementEnded) -> None:
        self._apply(event)
        self.changed = time.time()
        with log.tolerating("record a local job", OSError):  # the driver still knows
            _append(self.path, event)

    def cancel(self, pending_only: bool) -> None:
        """Mark the job as cancelled, in files that its driver looks for."""
        mark(f"{self.path}.closed")
        if not pending_only:
            mark(f"{self.path}.cancelled")

    def is_closed(self) -> bool:
        return os.path.exists(f"{self.path}.closed")

    def is_cancelled(self) -> bool:
        return os.path.exists(f"{self.path}.cancelled")

    def has_pending(self) -> bool:
        return self.next_index < self.header.elements and not self.is_closed()

    def log(self, index: int) -> str:
        return os.path.join(self.header.log_folder, f"{index}.log")

    def note_stop(self, index: int, cause: str = "") -> None:
        """Log why an element is stopped, in Slurm's wording, so that `read_ending` serves both schedulers."""
        words = f"JOB {self.job.id}_{index} ON local CANCELLED AT {time.strftime('%Y-%m-%dT%H:%M:%S')}"
        with log.tolerating("note why an element was stopped", OSError), open(self.log(index), "a") as stream:
            print("***", *filter(None, [words, cause]), "***", file=stream)

    def states(self) -> Iterator[JobState]:
        node = os.uname().nodename
        for index, ending in self.ended.items():
            yield JobState(self.job, "ended", index, node=node, ending=ending)
        for index in self.running:
            yield JobState(self.job, "running", index, node=node)
        rest = self.header.elements - self.next_index
        if rest and self.is_closed():
            yield JobState(self.job, "ended", count=rest, ending=CANCELLED)
        elif rest and self.driven:
            yield JobState(self.job, "pending", count=rest, waiting_for="other shards must end first")

    def _apply(self, event: ElementStarted | ElementEnded) -> None:
        self.next_index = max(self.next_index, event.index + 1)
        if isinstance(event, ElementStarted):
            self.running[event.index] = event
        else:
            self.running.pop(event.index, None)
            self.ended[event.index] = event.ending


def job_ids(folder: str) -> list[str]:
    try:
        return sorted(filter(str.isdecimal, os.listdir(folder)), key=int)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _append(path: str, event: Struct) -> None:
    with open(path, "ab", buffering=0) as stream:
        stream.write(msgspec.json.encode(event) + b"\n")
