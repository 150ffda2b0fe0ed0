"""Queues: the attempts that wait for elements of one placement.

A queue is a folder of batches: files named FIRST-END, with one AttemptSpec a line, that never change. An
attempt belongs to the process that makes its folder. So that elements need not search for a free one, each
batch has a counter, from which they draw the next position by appending a byte. NFS may give two elements the
same position, which is harmless.
"""

import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import EarlierAttempt, Image, Request, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store.appending import APPEND, append
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder

BATCH_SIZE = 1000


class QueueKind(Struct, frozen=True, omit_defaults=True):
    """What the attempts of one queue have in common."""

    placement: Placement
    alone: bool = False  # each element runs one shard
    movable: bool = False  # the task left the partition, account, QOS and constraint to the site
    timed: bool = False  # the task itself says how long it may take
    avoid: tuple[str, ...] = ()  # nodes on which they have failed

    def may_take_from(self, queue: "QueueKind") -> bool:
        """Whether an element of this queue may take shards of the other, if their size and time fit."""
        own, other = self.placement, queue.placement
        if self.alone or queue.alone or other.tmp > own.tmp or other.gpu_type not in (None, own.gpu_type):
            return False
        is_ordinary = not (own.preemptible or own.gpus or other.gpus)
        return _terms(own) == _terms(other) or (self.movable and queue.movable and is_ordinary)


def _terms(placement: Placement) -> Placement:
    """A placement without its size: partition, account, QOS and the like."""
    return replace(placement, cpu=0, memory=0, time=None, gpus=0, gpu_type=None, tmp=0)


class Tries(Struct, frozen=True, omit_defaults=True):
    """Counts of a shard's earlier attempts."""

    attempt: int = 0  # as the task and the user count
    serial: int = 0  # also counts free tries; names the attempt's folder
    own: int = 0  # retries after its own failures
    cluster: int = 0  # after the cluster's
    preempted: int = 0  # after preemptions that the task allows
    avoid: tuple[str, ...] = ()  # nodes where it failed, and got a free try elsewhere
    # What `resubmit` asked for, in place of the task's own request.
    memory: int | None = None
    time: int | None = None
    previous: EarlierAttempt | None = None  # only for a shard that `sees_attempts`

    def applied_to(self, shard: Shard) -> Shard:
        asked = shard.request
        return replace(
            shard, request=replace(asked, memory=self.memory or asked.memory, time=self.time or asked.time)
        )


class AttemptSpec(Struct, omit_defaults=True):
    """All that an element needs to run one attempt."""

    shard: Shard
    digest: str  # of the task and inputs that the plan gave
    folder: str
    tries: Tries = Tries()
    images: tuple[Image, ...] = ()
    asked: Request | None = None  # the original request, if a retry or `resubmit` has raised it

    @property
    def requested(self) -> Request:
        return self.asked or self.shard.request


_decode_spec = msgspec.json.Decoder(AttemptSpec).decode


def encode_batch(specs: Sequence[AttemptSpec]) -> bytes:
    return msgspec.json.Encoder().encode_lines(specs)


class Queue:
    """The files of one queue."""

    def __init__(self, run: RunFolder, number: int) -> None:
        self.path = f"{run.queues}/{number}"
        self._loaded: tuple[range, list[bytes]] = (range(0), [])

    def batch_path(self, batch: range) -> str:
        return f"{self.path}/{batch.start}-{batch.stop}"

    def spec(self, batch: range, position: int) -> AttemptSpec:
        if self._loaded[0] != batch:
            self._loaded = (batch, read_bytes(self.batch_path(batch)).split(b"\n"))
        return _decode_spec(self._loaded[1][position - batch.start])

    def drawn(self, batch: range) -> range:
        """The positions that no element will try again."""
        with suppress(FileNotFoundError):
            return batch[: len(read_bytes(f"{self.batch_path(batch)}.drawn"))]
        return batch[:0]


class Claimer:
    """Claims attempts of one queue for an element. After an OSError, a call may be repeated."""

    def __init__(self, run: RunFolder, number: int, start: int) -> None:
        self._run = run
        self._queue = Queue(run, number)
        self._batches: list[range] = []
        self._position = start  # no position before it is worth trying
        self._is_drawn = False  # that position is ours to try
        self._counter: tuple[range, int] | None = None  # stays open, which spares a file server two requests
        self._look()

    def expect(self, position: int) -> None:
        """Make sure that the position's batch shows. NFS 3 can miss a change within the same second."""
        if _find_batch(self._batches, position) is None:
            os.utime(self._queue.path)
            self._look()

    def claim(self, position: int) -> tuple[int, AttemptSpec] | None:
        batch = _find_batch(self._batches, position)
        if batch is None:
            return None
        spec = self._queue.spec(batch, position)
        return (position, spec) if claim_folder(self._run, spec.folder) else None

    def claim_next(self, end: float = math.inf) -> tuple[int, AttemptSpec] | None:
        """Claim the next free attempt in the batches before `end`."""
        while self._position < end and (batch := self._current_batch()):
            if not self._is_drawn:
                self._position, self._is_drawn = min(self._draw(batch), batch.stop), True
            claimed = self.claim(self._position) if self._position < batch.stop else None
            self._is_drawn = False
            if claimed:
                return claimed
        return None

    def upcoming(self) -> AttemptSpec | None:
        """The attempt that is likely to be drawn next. None if all have been drawn."""
        while batch := self._current_batch():
            self._position = batch.start + len(self._queue.drawn(batch))
            if self._position < batch.stop:
                return self._queue.spec(batch, self._position)
        return None

    def _draw(self, batch: range) -> int:
        """The next position to try; past the batch's end once all are drawn."""
        if self._counter and self._counter[0] != batch:
            os.close(self._counter[1])
            self._counter = None
        if self._counter is None:
            self._counter = batch, os.open(f"{self._queue.batch_path(batch)}.drawn", APPEND, 0o666)
        try:
            return batch.start + append(self._counter[1], b".") - 1
        except OSError:  # a stale handle stays stale
            (_, descriptor), self._counter = self._counter, None
            os.close(descriptor)
            raise

    def _current_batch(self) -> range | None:
        return _find_batch(self._batches, self._position) or self._look()

    def _look(self) -> range | None:
        # A listing, unlike a look-up by name, makes an NFS client drop what it remembers of the folder.
        bounds = (name.partition("-") for name in os.listdir(self._queue.path) if "." not in name)
        self._batches = sorted((range(int(a), int(b)) for a, _, b in bounds), key=lambda batch: batch.start)
        return _find_batch(self._batches, self._position)


def claim_folder(run: RunFolder, name: str) -> bool:
    """Claim an attempt by making its folder. True for the one process that does."""
    try:
        os.mkdir(run.shard(name).path)
    except FileExistsError:
        return False
    return True


def _find_batch(batches: Sequence[range], position: int) -> range | None:
    after = bisect_right(batches, position, key=lambda batch: batch.start)
    return batches[after - 1] if after and position in batches[after - 1] else None
