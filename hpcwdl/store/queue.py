"""The attempts that wait for elements of one placement.

A queue is a folder of batches, files named FIRST-END with one ticket a line, that never change. A ticket
belongs to whoever makes its shard's folder. So that elements need not search for a free one, each batch has
a counter that they draw numbers from by appending a byte. NFS may hand out a number twice, which is harmless.
"""

import os
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import Image, Request, Shard
from hpcwdl.store.files import mark, read_bytes
from hpcwdl.store.folder import RunFolder

BATCH_SIZE = 1000


class Tries(Struct, frozen=True, omit_defaults=True):
    """What a shard's earlier attempts have used up."""

    attempt: int = 0  # as the task and the user count
    serial: int = 0  # also counts those that were nobody's fault; names the folder
    own: int = 0
    cluster: int = 0
    preempted: int = 0
    # What `resubmit` asked for, in place of the task's own request.
    memory: int | None = None
    time: int | None = None

    def applied_to(self, shard: Shard) -> Shard:
        asked = shard.request
        return replace(
            shard, request=replace(asked, memory=self.memory or asked.memory, time=self.time or asked.time)
        )


class Ticket(Struct, omit_defaults=True):
    """An attempt as it waits in a queue."""

    shard: Shard
    digest: str  # of the task and inputs that the plan gave
    folder: str
    tries: Tries = Tries()
    images: tuple[Image, ...] = ()
    asked: Request | None = None  # by the task and the site, where a retry or `resubmit` has raised that

    @property
    def requested(self) -> Request:
        return self.asked or self.shard.request


_decode_ticket = msgspec.json.Decoder(Ticket).decode


def encode_batch(tickets: Sequence[Ticket]) -> bytes:
    return msgspec.json.Encoder().encode_lines(tickets)


class Queue:
    """The files of one queue."""

    def __init__(self, run: RunFolder, number: int) -> None:
        self.path = f"{run.queues}/{number}"
        self._loaded: tuple[range, list[bytes]] = (range(0), [])

    def batch_path(self, batch: range) -> str:
        return f"{self.path}/{batch.start}-{batch.stop}"

    def ticket(self, batch: range, position: int) -> Ticket:
        if self._loaded[0] != batch:
            self._loaded = (batch, read_bytes(self.batch_path(batch)).split(b"\n"))
        return _decode_ticket(self._loaded[1][position - batch.start])

    def draw(self, batch: range) -> int:
        """The next position to try; past the batch's end once all are drawn."""
        counter = os.open(f"{self.batch_path(batch)}.drawn", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            os.write(counter, b".")
            return batch.start + os.lseek(counter, 0, os.SEEK_CUR) - 1
        finally:
            os.close(counter)

    def drawn(self, batch: range) -> range:
        """The positions that no element will try again."""
        with suppress(FileNotFoundError):
            return batch[: len(read_bytes(f"{self.batch_path(batch)}.drawn"))]
        return batch[:0]

    def dismiss(self, end: int) -> None:
        """Tell lingering elements that nothing will follow position `end` soon."""
        mark(f"{self.path}/rest.{end}")


class Claimer:
    """An element's view of its queue."""

    def __init__(self, run: RunFolder, number: int, start: int) -> None:
        self._run = run
        self._queue = Queue(run, number)
        self._batches: list[range] = []
        self._position = start  # no ticket before it is worth trying
        self.dismissed = False
        self._look()

    def claim(self, position: int) -> tuple[int, Ticket] | None:
        batch = _find_batch(self._batches, position)
        if batch is None:
            return None
        ticket = self._queue.ticket(batch, position)
        try:
            os.mkdir(self._run.shard(ticket.folder).path)
        except FileExistsError:
            return None
        return position, ticket

    def claim_next(self) -> tuple[int, Ticket] | None:
        while batch := _find_batch(self._batches, self._position) or self._look():
            self._position = min(self._queue.draw(batch), batch.stop)
            if self._position < batch.stop and (claimed := self.claim(self._position)):
                return claimed
        return None

    def _look(self) -> range | None:
        # A listing, unlike a look-up by name, makes an NFS client drop what it remembers of the folder.
        names = os.listdir(self._queue.path)
        bounds = (name.partition("-") for name in names if "." not in name)
        self._batches = sorted((range(int(a), int(b)) for a, _, b in bounds), key=lambda batch: batch.start)
        self.dismissed = not self._batches or f"rest.{self._batches[-1].stop}" in names
        return _find_batch(self._batches, self._position)


def _find_batch(batches: Sequence[range], position: int) -> range | None:
    after = bisect_right(batches, position, key=lambda batch: batch.start)
    return batches[after - 1] if after and position in batches[after - 1] else None
