"""Every attempt that a run has made, for reports, logs and reuse."""

from collections.abc import Iterator
from sys import intern

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store import journal, ledger
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.queue import Queue, Ticket
from hpcwdl.store.reader import read_batch


class Visit(Struct, gc=False):
    """What an element reported of an attempt."""

    job: int
    element: str
    started: float
    allocation: Allocation | None = None
    finished: journal.Finished | None = None
    ended: float | None = None  # also where it was killed


class PastAttempt(Struct, gc=False):
    ticket: Ticket
    placement: Placement
    queued: float
    visit: Visit | None  # None if it has not started
    verdict: ledger.Judged | None  # set if it does not count
    judged: float | None

    @property
    def finished(self) -> journal.Finished | None:
        return self.visit.finished if self.visit else None

    @property
    def succeeded(self) -> bool:
        finished = self.finished
        return self.verdict is None and finished is not None and finished.failure is None

    @property
    def failure(self) -> Failure | None:
        finished = self.finished
        return self.verdict.failure if self.verdict else finished.failure if finished else None


class Listed(Struct):
    """An attempt that was queued or reused."""

    key: str
    attempt: int
    folder: str


class History:
    def __init__(self, run: RunFolder, *, brief: bool = False) -> None:
        """`brief` drops inputs, output values and fingerprints, which are most of a large run's records."""
        self._run = run
        self._brief = brief
        self.reused: list[ledger.Reused] = []
        self._placements: dict[int, Placement] = {}
        self._batches: list[tuple[ledger.Queued, ledger.Entry]] = []
        self._verdicts: dict[tuple[int, int], tuple[ledger.Judged, float]] = {}
        self._visits: dict[tuple[int, int], Visit] = {}
        for entry in ledger.read_entries(run):
            for event in entry.events:
                match event:
                    case ledger.QueueOpened():
                        self._placements[event.queue] = event.placement
                    case ledger.Queued():
                        self._batches.append((event, ledger.Entry(entry.time, moves=entry.moves)))
                    case ledger.Judged():
                        self._verdicts[event.queue, event.position] = (event, entry.time)
                    case ledger.Reused():
                        self.reused.append(event)
                    case ledger.Submitting(queue=int(queue)):
                        for element in journal.list_elements(run.job(event.job))[0]:
                            self._read_visits(queue, event.job, element)

    def _read_visits(self, queue: int, job: int, element: str) -> None:
        allocation = visit = None
        for record in journal.read_records(self._run.job(job), element)[0]:
            match record:
                case journal.Started():
                    visit = Visit(job, element, record.time, allocation)
                    self._visits[queue, record.position] = visit
                case journal.Allocated() if visit:
                    allocation = visit.allocation = record.allocation
                case journal.Finished() if visit and self._visits.get((queue, record.position)) is visit:
                    visit.finished, visit.ended = (
                        _brief_result(record) if self._brief else record,
                        record.time,
                    )
                case journal.Left() if visit and visit.ended is None:
                    visit.ended = record.time

    def attempts(self) -> Iterator[PastAttempt]:
        """In the order they were queued, so a shard's last attempt comes last."""
        for event, entry in self._batches:
            placement = self._placements[event.queue]
            for position, ticket in enumerate(read_batch(self._run, event, entry), event.first):
                verdict, judged = self._verdicts.get((event.queue, position), (None, None))
                visit = self._visits.get((event.queue, position))
                kept = _brief_ticket(ticket) if self._brief else ticket
                yield PastAttempt(kept, placement, entry.time, visit, verdict, judged)


# Shared by all brief records, since even empty values add up.
_BLANK_RESULT = journal.Finished(0, 0)
_BLANK_TICKET = Ticket(Shard("", "", "", "wdl", ""), "", "")


def _brief_result(result: journal.Finished) -> journal.Finished:
    result.outputs, result.fingerprint = _BLANK_RESULT.outputs, _BLANK_RESULT.fingerprint
    result.output_stamp = ""
    result.output_paths = list(map(intern, result.output_paths))
    return result


def _brief_ticket(ticket: Ticket) -> Ticket:
    shard, blank = ticket.shard, _BLANK_TICKET
    names = replace(
        blank.shard, key=shard.key, call=intern(shard.call), name=intern(shard.name), index=shard.index
    )
    return Ticket(names, "", ticket.folder, blank.tries if ticket.tries == blank.tries else ticket.tries)


def newest_first(run: RunFolder, containing: str) -> Iterator[Listed]:
    """The attempts whose keys contain a text. It reads no journal, and decodes no batch without that text."""
    needle = msgspec.json.encode(containing)[1:-1]
    for entry in reversed(list(ledger.read_entries(run))):
        for event in reversed(entry.events):
            if isinstance(event, ledger.Reused) and containing in event.key:
                yield Listed(event.key, 0, event.folder)
            elif isinstance(event, ledger.Queued) and _may_hold(run, event, needle):
                for ticket in reversed(read_batch(run, event, entry)):
                    if containing in ticket.shard.key:
                        yield Listed(ticket.shard.key, ticket.tries.attempt, ticket.folder)


def _may_hold(run: RunFolder, event: ledger.Queued, needle: bytes) -> bool:
    try:
        return needle in read_bytes(Queue(run, event.queue).batch_path(range(event.first, event.end)))
    except FileNotFoundError:
        return True  # it is still a draft
