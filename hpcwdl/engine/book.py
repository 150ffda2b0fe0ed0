"""Makes decisions count: at once in the tally, and for everyone else when they are committed."""

import os
import time
from collections.abc import Iterable

from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store import ledger
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.queue import BATCH_SIZE, Ticket, encode_batch
from hpcwdl.store.reader import RunReader


class Book:
    """After any exception the tally may be ahead of the ledger, and must be thrown away."""

    def __init__(self, run: RunFolder, reader: RunReader) -> None:
        self._run = run
        self.reader = reader
        self.tally = reader.tally
        self._entry = ledger.Entry(0)
        self._tickets: dict[tuple[Placement, bool], list[Ticket]] = {}
        self._parents: set[str] = set()
        ledger.finish_moves(run, self.tally.last_moves)

    def decide(self, event: ledger.AnyEvent) -> None:
        self.tally.apply(event, time.time())
        self._entry.events.append(event)

    def publish(self, place: str, chunks: Iterable[bytes]) -> None:
        """A file that appears only if the commit succeeds."""
        self.move(os.path.join(self._run.path, ledger.write_draft(self._run, chunks)), place)

    def move(self, source: str, place: str) -> None:
        self._entry.moves.append((self._relative(source), self._relative(place)))

    def commit_folders(self) -> None:
        """Commit if something is waiting to be moved into place."""
        if self._entry.moves:
            self.commit()

    def enqueue(self, ticket: Ticket, placement: Placement, *, alone: bool = False) -> None:
        self._tickets.setdefault((placement, alone), []).append(ticket)

    def commit(self) -> None:
        if self._tickets:
            self._write_batches()
        if self._entry.events:
            entry, self._entry = self._entry, ledger.Entry(0)
            entry.time = time.time()
            ledger.commit(self._run, self.tally.entries, entry)
            self.tally.entries += 1
            self.tally.last_moves = entry.moves
            self.tally.opened = self.tally.opened or entry.time

    def _write_batches(self) -> None:
        numbers = {(q.placement, q.alone): q.number for q in self.tally.queues.values() if not q.halted}
        for (placement, alone), tickets in self._tickets.items():
            number = numbers.get((placement, alone), len(self.tally.queues))
            if number not in self.tally.queues:
                os.makedirs(self.reader.queue(number).path, exist_ok=True)
                self.decide(ledger.QueueOpened(number, placement, alone))
            for first in range(0, len(tickets), BATCH_SIZE):
                self._write_batch(number, tickets[first : first + BATCH_SIZE])
        self._tickets = {}

    def _write_batch(self, number: int, tickets: list[Ticket]) -> None:
        for parent in {ticket.folder.rpartition("/")[0] for ticket in tickets} - self._parents:
            os.makedirs(self._run.shard(parent).path, exist_ok=True)
            self._parents.add(parent)
        first = self.tally.queues[number].end
        event = ledger.Queued(number, first, first + len(tickets))
        self.publish(self.reader.queue(number).batch_path(range(first, event.end)), [encode_batch(tickets)])
        self.tally.add_tickets(event, tickets)
        self._entry.events.append(event)

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self._run.path}/")
