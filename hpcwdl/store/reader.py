"""Keeps a tally up to date by reading only what is new in the run folder."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from hpcwdl.store import journal, ledger
from hpcwdl.store.files import Damaged, publish, read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import release_tag
from hpcwdl.store.queue import Queue, Ticket
from hpcwdl.store.tally import ElementTally, JobTally, Tally


class _Header(Struct):
    release: str
    tally: Tally


class RunReader:
    def __init__(self, run: RunFolder, *, snapshot: bool = True) -> None:
        self.run = run
        self.tally = Tally()
        self._queues: dict[int, Queue] = {}
        self._plan: tuple[int, bytes] | None = None
        if snapshot:
            self._load_snapshot()
        self.resumed = self._plan is not None  # from a snapshot
        self.read_ledger()
        self.read_journals(everything=True)

    def read_ledger(self) -> bool:
        """True if there were new decisions."""
        tally, known = self.tally, self.tally.entries
        for entry in ledger.read_entries(self.run, known):
            tally.opened = tally.opened or entry.time
            for event in entry.events:
                if isinstance(event, ledger.Queued):
                    tally.add_tickets(event, read_batch(self.run, event, entry))
                else:
                    tally.apply(event, entry.time)
            tally.entries += 1
            tally.last_moves = entry.moves
        return tally.entries > known

    def read_journals(self, *, everything: bool = False) -> bool:
        """True if there were new records. Without `everything`, only from elements that rang."""
        tally = self.tally
        rings, offset = journal.read_bell(self.run, tally.bell_offset)
        tally.bell_offset = offset
        news = False
        for number, job in list(tally.jobs.items()):
            if job.intent.queue is not None and (everything or job.closed):
                names, job.trimmed = journal.list_elements(self.run.job(number))
                rings.update((number, name) for name in names)
        for number, name in sorted(rings):
            if number in tally.jobs and name.count(".") >= 2:
                news |= self._read_journal(tally.jobs[number], name)
        tally.jobs = {number: job for number, job in tally.jobs.items() if not job.closed}
        return news

    def _read_journal(self, job: JobTally, name: str) -> bool:
        element = job.elements.get(name) or ElementTally()
        if element.left:
            return False
        records, element.offset = journal.read_records(self.run.job(job.intent.job), name, element.offset)
        for record in records:
            job.elements[name] = element
            self.tally.report(job, name, record)
        return bool(records)

    def queue(self, number: int) -> Queue:
        if number not in self._queues:
            # Each holds a batch in memory.
            self._queues = {number: Queue(self.run, number)}
        return self._queues[number]

    def ticket(self, queue: int, position: int) -> Ticket:
        return self.queue(queue).ticket(self.tally.queues[queue].batch_of(position), position)

    def saved_plan(self) -> bytes | None:
        """What `save` was given, unless a result has stopped counting since."""
        plan, self._plan = self._plan, None
        return plan[1] if plan and plan[0] == self.tally.plans else None

    def save(self, plan: bytes) -> None:
        header = msgspec.msgpack.encode(_Header(release_tag(), self.tally))
        sizes = len(header).to_bytes(8, "big") + len(plan).to_bytes(8, "big")
        os.makedirs(self.run.cache, exist_ok=True)
        publish(self.run.snapshot, b"".join([sizes, header, plan]))

    def _load_snapshot(self) -> None:
        with suppress(OSError, msgspec.DecodeError):
            content = memoryview(read_bytes(self.run.snapshot))
            split, plan_size = 16 + int.from_bytes(content[:8], "big"), int.from_bytes(content[8:16], "big")
            header = msgspec.msgpack.decode(content[16:split], type=_Header)
            if header.release == release_tag() and len(content) == split + plan_size:
                self.tally, self._plan = header.tally, (header.tally.plans, bytes(content[split:]))


def read_batch(run: RunFolder, event: ledger.Queued, entry: ledger.Entry) -> list[Ticket]:
    place = Queue(run, event.queue).batch_path(range(event.first, event.end))
    # The committer may not have moved it yet, and may do so at any moment.
    drafts = [f"{run.path}/{draft}" for draft, target in entry.moves if f"{run.path}/{target}" == place]
    for path in (place, *drafts, place):
        try:
            tickets = msgspec.json.Decoder(Ticket).decode_lines(read_bytes(path))
        except FileNotFoundError:
            continue
        except msgspec.DecodeError as error:
            raise Damaged(place, error) from None
        if len(tickets) == event.end - event.first:
            return tickets
    raise Damaged(place, ValueError("it is missing or cut short"))
