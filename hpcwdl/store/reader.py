"""Keeps a run's state up to date by reading only what is new in its folder."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from hpcwdl import log, timing
from hpcwdl.store import journal, ledger
from hpcwdl.store.files import Damaged, read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import release_tag
from hpcwdl.store.queue import AttemptSpec, Queue
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase, TrackedJob
from hpcwdl.store.visibility import read_fresh


class _Header(Struct):
    """The first part of a snapshot. The plan's own state follows it."""

    release: str
    state: RunState


class RunReader:
    """Reads a run's ledger and journals into `state`. Only `save` writes anything."""

    def __init__(self, run: RunFolder, *, snapshot: bool = True) -> None:
        self.run = run
        self.state = RunState()
        self.departures: list[journal.Left] = []  # read since the caller last emptied it
        self._queues: dict[int, Queue] = {}
        self._plan: tuple[int, bytes] | None = None
        if snapshot:
            self._load_snapshot()
        self.resumed = self._plan is not None  # from a snapshot
        self.read_ledger()
        self.read_journals(everything=True)

    def read_ledger(self) -> bool:
        """True if there were new decisions."""
        state, known = self.state, self.state.entries
        for entry in ledger.read_entries(self.run, known):
            for event in entry.events:
                if isinstance(event, ledger.Queued):
                    state.add_specs(event, read_batch(self.run, event, entry))
                else:
                    state.apply(event, entry)
            state.add_entry(entry)
        return state.entries > known

    def read_journals(self, *, everything: bool = False) -> bool:
        """True if there were new records. Without `everything`, only journals listed as updated are read."""
        state = self.state
        updated, offset = journal.read_updates(self.run, state.updates_offset)
        state.set_updates_offset(offset)
        for number, job in state.jobs.items():
            if job.intent.queue is not None and (everything or job.phase is Phase.CLOSED):
                updated.update((number, name) for name in journal.list_elements(self.run.job(number)))
        news = False
        for number, name in sorted(updated):
            if number in state.jobs and name.count(".") >= 2:
                news |= self._read_journal(state.jobs[number], name)
        state.forget_closed_jobs()
        return news

    def read_elements(self, job: TrackedJob, indexes: Iterable[int]) -> None:
        """Read these elements' journals by name, since on NFS a folder's listing may be a minute old."""
        for index in indexes if job.id else ():
            self._read_journal(job, journal.element_name(str(job.id), index, 0))

    def catch_up(self, patience: float) -> None:
        """Wait until the records that another host has acted on show here, for up to `patience` seconds."""
        deadline = time.monotonic() + patience
        while self.state.is_behind and time.monotonic() < deadline:
            time.sleep(timing.CATCH_UP_PAUSE)
            self.read_journals(everything=True)
        if self.state.is_behind:
            log.note("some journals are shorter than they were; the shards whose records are gone run again")

    def _read_journal(self, job: TrackedJob, name: str) -> bool:
        known = job.elements.get(name)
        if known and known.left:
            return False
        records, offset = journal.read_records(self.run.job(job.number), name, known.offset if known else 0)
        if not (records and self.state.add_reports(job, name, records, offset)):
            return False
        self.departures += [record for record in records[-2:] if isinstance(record, journal.Left)]
        return True

    def queue(self, number: int) -> Queue:
        if number not in self._queues:
            # Each holds a batch in memory.
            self._queues = {number: Queue(self.run, number)}
        return self._queues[number]

    def spec(self, queue: int, position: int) -> AttemptSpec:
        return self.queue(queue).spec(self.state.queues[queue].batch_of(position), position)

    def saved_plan(self) -> bytes | None:
        """What `save` was given, unless a result has stopped counting since."""
        plan, self._plan = self._plan, None
        return plan[1] if plan and plan[0] == self.state.repairs.plans else None

    def save(self, plan: bytes) -> None:
        """Write a snapshot of the state, with the plan's own."""
        header = msgspec.msgpack.encode(_Header(release_tag(), self.state))
        sizes = len(header).to_bytes(8, "big") + len(plan).to_bytes(8, "big")
        os.makedirs(self.run.cache, exist_ok=True)
        write_atomically(self.run.snapshot, b"".join([sizes, header, plan]))

    def _load_snapshot(self) -> None:
        # Without it, the ledger and the journals give the same state.
        with log.tolerating("use the snapshot", OSError, msgspec.DecodeError), suppress(FileNotFoundError):
            content = memoryview(read_bytes(self.run.snapshot))
            split, plan_size = 16 + int.from_bytes(content[:8], "big"), int.from_bytes(content[8:16], "big")
            header = msgspec.msgpack.decode(content[16:split], type=_Header)
            if header.release == release_tag() and len(content) == split + plan_size:
                self.state, self._plan = header.state, (header.state.repairs.plans, bytes(content[split:]))


def read_batch(run: RunFolder, event: ledger.Queued, entry: ledger.Entry) -> list[AttemptSpec]:
    place = Queue(run, event.queue).batch_path(range(event.first, event.end))
    # The committer may not have moved it yet, and may do so at any moment.
    drafts = [f"{run.path}/{draft}" for draft, target in entry.moves if f"{run.path}/{target}" == place]
    for path in (place, *drafts, place):
        try:
            specs = msgspec.json.Decoder(AttemptSpec).decode_lines(read_fresh(path))
        except FileNotFoundError:
            continue
        except msgspec.DecodeError as error:
            raise Damaged(place, error) from None
        if len(specs) == event.end - event.first:
            return specs
    raise Damaged(place, ValueError("it is missing or cut short"))
