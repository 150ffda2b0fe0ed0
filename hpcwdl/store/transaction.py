"""Collects decisions and commits them to the ledger, with their times on the run's clock."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import astuple

from hpcwdl import log
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store import ledger
from hpcwdl.store.queue import BATCH_SIZE, AttemptSpec, QueueKind, encode_batch
from hpcwdl.store.reader import RunReader
from hpcwdl.store.size_classes import into_classes
from hpcwdl.store.state import RunState

_LOGGED_OF_A_KIND = 20  # in one commit


class RunClock:
    """The run's own clock: the seconds that have surely passed since it was submitted.

    Hosts' clocks differ, so a process adds only what its own host has measured to what the ledger says. If
    another host wrote the last entry, the time since is not counted. So a wait on this clock is never too
    short.
    """

    def __init__(self, state: RunState) -> None:
        self.host = os.uname().nodename
        host, then = state.last_writer
        self.opened = state.clock + (max(0, time.time() - then) if host == self.host else 0)
        self._began = time.monotonic()

    def now(self) -> float:
        return self.opened + time.monotonic() - self._began


class Decision(NamedTuple):
    """A record for the ledger, and what the log says of it."""

    event: ledger.AnyEvent
    reason: str = ""


class Transaction:
    """The ledger's next entry. A decision changes this process's state at once, and others' once committed.

    After any exception the state is ahead of the ledger, and must not be used.
    """

    def __init__(self, reader: RunReader, fits: Callable[[Placement], bool] = lambda _: False) -> None:
        """`fits` says whether a partition can hold a placement that has been rounded up."""
        self.reader, self._fits = reader, fits
        self.run, self.state = reader.run, reader.state
        self.clock = RunClock(self.state)
        self._entry = ledger.Entry(0)
        self._reasons: list[Decision] = []
        self._specs: dict[QueueKind, list[AttemptSpec]] = {}
        self._parents: set[str] = set()

    def decide(self, event: ledger.AnyEvent, reason: str = "") -> None:
        self._entry.time, self._entry.clock = time.time(), self.clock.now()
        self.state.apply(event, self._entry)
        self._entry.events.append(event)
        if reason:
            self._reasons.append(Decision(event, reason))

    def decide_all(self, decisions: Iterable[Decision]) -> None:
        for decision in list(decisions):
            self.decide(*decision)

    def write_file(self, place: str, chunks: Iterable[bytes]) -> None:
        """Write a file that appears only if the commit succeeds."""
        self.move(os.path.join(self.run.path, ledger.write_draft(self.run, chunks)), place)

    def move(self, source: str, place: str) -> None:
        """Rename a file or folder if the commit succeeds."""
        own = f"{self.run.path}/"
        self._entry.moves.append((source.removeprefix(own), place.removeprefix(own)))

    @property
    def has_moves(self) -> bool:
        return bool(self._entry.moves)

    def enqueue(self, spec: AttemptSpec, kind: QueueKind) -> None:
        self._specs.setdefault(kind, []).append(spec)

    def commit(self, *, even_empty: bool = False) -> None:
        """An empty entry still records the run's clock, and how far the journals were read."""
        if self._specs:
            self._write_batches()
        if not (self._entry.events or even_empty):
            return
        entry, self._entry, state = self._entry, ledger.Entry(0), self.state
        entry.time, entry.clock, entry.host = time.time(), self.clock.now(), self.clock.host
        entry.read = {n: job.bytes_read for n, job in state.jobs.items() if job.bytes_read != job.bytes_known}
        ledger.commit(self.run, state.entries, entry)
        state.add_entry(entry)
        self._log_reasons()

    def _log_reasons(self) -> None:
        counts: Counter[str] = Counter()
        for event, reason in self._reasons:
            counts[kind := type(event).__name__] += 1
            if counts[kind] <= _LOGGED_OF_A_KIND:
                log.note(reason)
        for kind, count in counts.items():
            if count > _LOGGED_OF_A_KIND:
                log.note(f"and {count - _LOGGED_OF_A_KIND:,} more such decisions ({kind})")
        self._reasons = []

    def _write_batches(self) -> None:
        queues = self.state.queues
        usable = [queue for queue in queues.values() if not queue.halted]
        numbers = {queue.kind: queue.number for queue in usable}
        for kind, specs in into_classes(self._specs, usable, self._fits).items():
            number = numbers.get(kind, len(queues))
            if number not in queues:
                os.makedirs(self.reader.queue(number).path, exist_ok=True)
                self.decide(ledger.QueueOpened(number, *astuple(kind)))
            for first in range(0, len(specs), BATCH_SIZE):
                self._write_batch(number, specs[first : first + BATCH_SIZE])
        self._specs = {}

    def _write_batch(self, number: int, specs: list[AttemptSpec]) -> None:
        for parent in {spec.folder.rpartition("/")[0] for spec in specs} - self._parents:
            os.makedirs(self.run.shard(parent).path, exist_ok=True)
            self._parents.add(parent)
        first = self.state.queues[number].end
        event = ledger.Queued(number, first, first + len(specs))
        self.write_file(self.reader.queue(number).batch_path(range(first, event.end)), [encode_batch(specs)])
        self.state.add_specs(event, specs)
        self._entry.events.append(event)
        more = f" and {len(specs) - 1:,} more are" if len(specs) > 1 else " is"
        self._reasons.append(Decision(event, f"{specs[0].shard.key}{more} ready, in queue {number}"))
