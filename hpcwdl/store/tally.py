"""Where a run stands: the ledger's decisions and the journals' reports, added up."""

from bisect import bisect_right

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, Json
from hpcwdl.scheduler.protocol import Ending, JobRef, Placement
from hpcwdl.store import journal, ledger
from hpcwdl.store.queue import Ticket, Tries

WHOLE_JOB = ""  # in place of an element's name
NODE_FAULTS = (ErrorType.NODE_FAILURE, ErrorType.LOST)


class Slot(Struct, array_like=True, gc=False):
    """An attempt that has neither succeeded nor been judged. The rest of it is in its ticket."""

    key: str
    call: str
    digest: str
    serial: int
    folder: str = ""
    job: int = -1
    element: str = ""
    started: float = 0
    finished: journal.Finished | None = None


class Success(Struct, array_like=True, gc=False):
    call: str
    digest: str
    serial: int
    outputs: dict[str, Json]
    folder: str
    fingerprint: str  # its key, if it may be reused
    origin: str = ""
    reused: bool = False
    finished: journal.Finished | None = None  # kept where it makes outputs again


class QueueTally(Struct):
    number: int
    placement: Placement
    alone: bool
    bounds: list[int] = []  # where each batch ends
    waiting: dict[int, Slot] = {}
    started: dict[int, Slot] = {}
    halted: Failure | None = None
    strikes: int = 0  # barren arrays in a row
    homes_end: int = 0
    submissions: list[float] = []  # the times of the last few arrays

    @property
    def end(self) -> int:
        return self.bounds[-1] if self.bounds else 0

    def batch_of(self, position: int) -> range:
        after = bisect_right(self.bounds, position)
        return range(self.bounds[after - 1] if after else 0, self.bounds[after])


class ElementTally(Struct):
    offset: int = 0
    began: float = 0
    allocation: Allocation | None = None
    shards: int = 0
    idle: bool = False
    left: journal.Left | None = None


class Notice(Struct):
    time: float
    ending: Ending | None
    node: str


class JobTally(Struct):
    intent: ledger.Submitting
    time: float
    id: str | None = None
    elements: dict[str, ElementTally] = {}
    notices: dict[str, Notice] = {}
    trimmed: bool = False
    closed: bool = False
    awake: bool = False
    requeued: bool = False

    @property
    def ref(self) -> JobRef | None:
        return None if self.id is None else JobRef(self.id, self.intent.name)

    def alive(self) -> dict[str, ElementTally]:
        return {n: e for n, e in self.elements.items() if e.left is None and n not in self.notices}


class CallTally(Struct):
    succeeded: int = 0
    reused: int = 0
    retries: int = 0
    seconds: float = 0  # taken by those that succeeded, here or in the run that they came from


class Tally(Struct):
    entries: int = 0
    last_moves: list[tuple[str, str]] = []
    bell_offset: int = 0
    epoch: int = 0  # how often it was resubmitted
    opened: float = 0  # when it was submitted or last resubmitted
    progressed: float = 0  # when a shard last started or ended
    queues: dict[int, QueueTally] = {}
    jobs: dict[int, JobTally] = {}  # those not yet closed and read
    job_count: int = 0
    calls: dict[str, CallTally] = {}
    open: dict[str, tuple[int, int]] = {}  # each slot's queue and position, by key
    successes: dict[str, Success] = {}  # those that the plan has not taken yet
    unjudged: set[tuple[int, int]] = set()  # slots whose element reported a failure
    failed: dict[str, ledger.Failed] = {}
    redo: dict[str, Tries] = {}  # resubmitted, and not yet queued again
    plans: int = 0  # how often a result that a plan may have taken has stopped counting
    taken: dict[str, str] = {}  # the folder of each execution that came from another run
    outdated_checksums: set[str] = set()
    gone: dict[str, int] = {}  # outputs that no command can be given until they are made again; their sizes
    remaking: dict[str, ledger.Withdrawn] = {}
    unchecked: set[str] = set()
    keep_finished: bool = False
    faults: list[str] = []
    node_failures: dict[str, dict[int, float]] = {}  # when each array last lost an element there
    left_failed: int = 0  # failures that the last resubmission did not take back
    helper_deaths: int = 0  # in a row
    holdups: list[str] = []  # as the last engine saw them; only a snapshot has these
    stopped: ledger.Stopped | None = None
    state: ledger.FinalState | None = None
    ended: float | None = None

    def call(self, name: str) -> CallTally:
        return self.calls.get(name) or self.calls.setdefault(name, CallTally())

    def add_tickets(self, event: ledger.Queued, tickets: list[Ticket]) -> None:
        queue = self.queues[event.queue]
        queue.bounds.append(event.end)
        for position, ticket in enumerate(tickets, event.first):
            shard = ticket.shard
            self._supersede(shard.key, shard.call)
            queue.waiting[position] = Slot(
                shard.key, shard.call, ticket.digest, ticket.tries.serial, ticket.folder
            )
            self.open[shard.key] = (event.queue, position)
            self.calls[shard.call].retries += ticket.tries.attempt > 0

    def _supersede(self, key: str, call: str) -> None:
        """Only the latest word on a shard counts."""
        self.call(call)
        self.redo.pop(key, None)
        if key in self.open:
            self._drop(*self.open[key])
        if success := self.successes.pop(key, None):
            self.calls[call].succeeded -= 1
            self.calls[call].reused -= success.reused

    def _drop(self, number: int, position: int) -> Slot | None:
        queue = self.queues[number]
        slot = queue.started.pop(position, None) or queue.waiting.pop(position, None)
        if slot:
            del self.open[slot.key]
            self.unjudged.discard((number, position))
        return slot

    def apply(self, event: ledger.AnyEvent, time: float) -> None:
        """Add a decision. Queued goes to `add_tickets` instead."""
        match event:
            case ledger.QueueOpened():
                self.queues[event.queue] = QueueTally(event.queue, event.placement, event.alone)
            case ledger.Halted():
                self.queues[event.queue].halted = event.failure
            case ledger.Judged():
                self._drop(event.queue, event.position)
            case ledger.Failed():
                self._supersede(event.shard.key, event.shard.call)
                self.failed[event.shard.key] = event
            case ledger.Reused():
                self._add_result(result := event.result)
                self.calls[result.ticket.shard.call].seconds += max(0, result.finished.duration)
                self.taken[result.origin] = result.ticket.folder
                self.gone.update(event.gone)
                self.outdated_checksums.update(event.checksums)
            case ledger.Withdrawn():
                self._withdraw(event)
            case ledger.Remade():
                del self.remaking[event.key]
                if event.result:
                    self._add_result(event.result)
                    for path in event.restored:
                        self.gone.pop(path, None)
            case ledger.Faulted():
                self.faults.append(event.reason)
            case ledger.Stopped():
                self.stopped = event
                self._halt_all(Failure(ErrorType.CANCELLED, event.reason))
            case ledger.Ended():
                self.state, self.ended, self.holdups = event.state, time, []
            case ledger.Reopened():
                self._reopen(event, time)
            case ledger.Submitting():
                self.jobs[event.job] = JobTally(event, time)
                self.job_count = event.job + 1
            case ledger.Submitted() | ledger.Noticed() | ledger.Closed() | ledger.Woke() | ledger.Rested():
                if event.job in self.jobs:
                    self._apply_to_job(self.jobs[event.job], event, time)

    def _apply_to_job(self, job: JobTally, event: ledger.AnyEvent, time: float) -> None:
        queue = None if job.intent.queue is None else self.queues[job.intent.queue]
        match event:
            case ledger.Submitted():
                job.id = event.id
                if queue:
                    queue.homes_end = max(queue.homes_end, job.intent.home + job.intent.elements)
                    queue.submissions = [*queue.submissions[-7:], time]
            case ledger.Noticed():
                job.notices[event.element] = Notice(time, event.ending, event.node)
                if event.node and event.ending and event.ending.cause in NODE_FAULTS:
                    self.node_failures.setdefault(event.node, {})[event.job] = time
            case ledger.Closed():
                job.closed = True
                if queue and job.id:
                    queue.strikes = queue.strikes + 1 if event.barren else 0
            case ledger.Woke():
                job.awake, job.requeued = True, False
                self.helper_deaths += 1
            case ledger.Rested():
                job.awake, job.requeued, job.closed = False, event.requeued, not event.requeued
                self.helper_deaths = 0

    def _add_result(self, result: ledger.Result) -> None:
        ticket, finished = result.ticket, result.finished
        key, call = ticket.shard.key, ticket.shard.call
        self._supersede(key, call)
        facts = ticket.digest, ticket.tries.serial, finished.outputs, ticket.folder, _key(finished)
        self.successes[key] = Success(call, *facts, result.origin, result.reused)
        self.calls[call].succeeded += 1
        self.calls[call].reused += result.reused

    def _withdraw(self, event: ledger.Withdrawn) -> None:
        # A reader that replays the ledger has not read the journal yet; to any other it is a success.
        if event.key in self.open:
            self._drop(*self.open[event.key])
        else:
            self.successes.pop(event.key, None)
            self.calls[event.call].succeeded -= 1
            self.calls[event.call].reused -= event.reused
        self.plans += 1
        self.redo[event.key] = Tries(serial=event.serial + 1)
        self.unchecked.discard(event.key)
        self.remaking.pop(event.key, None)
        if event.result:
            self.remaking[event.key] = event

    def _halt_all(self, failure: Failure) -> None:
        for queue in self.queues.values():
            queue.halted = queue.halted or failure

    def _reopen(self, event: ledger.Reopened, time: float) -> None:
        if self.state:
            # An element that still lingers must find nothing new in its queue.
            self._halt_all(Failure(ErrorType.CANCELLED, "the run had ended"))
            for job in self.jobs.values():
                job.closed = True
        self.epoch += 1
        self.plans += 1
        self.gone.clear()
        self.gone.update(event.gone)
        self.unchecked.update(event.unchecked)
        self.keep_finished = event.keep_finished
        self.opened = time
        self.state = self.ended = self.stopped = None
        self.faults, self.node_failures = [], {}
        self.left_failed = len(self.failed) - len(event.keys)
        self.helper_deaths = 0
        for key in event.keys:
            failed = self.failed.pop(key)
            self.redo[key] = Tries(
                attempt=failed.tries.attempt + (failed.element is not None),
                serial=failed.tries.serial + 1,
                memory=event.memory or failed.tries.memory,
                time=event.time or failed.tries.time,
            )

    def report(self, job: JobTally, name: str, record: journal.AnyRecord) -> None:
        """Add what an element wrote."""
        assert job.intent.queue is not None
        queue, element = self.queues[job.intent.queue], job.elements[name]
        self.progressed = max(self.progressed, record.time)
        match record:
            case journal.Started():
                element.idle = False
                element.shards += 1
                if slot := queue.waiting.pop(record.position, None):
                    slot.job, slot.element, slot.started = job.intent.job, name, record.time
                    queue.started[record.position] = slot
            case journal.Finished():
                self._finish(queue, record)
            case journal.Began():
                element.began = record.time
            case journal.Allocated():
                element.allocation = record.allocation
            case journal.Idle():
                element.idle = True
            case journal.Left():
                element.left = record

    def _finish(self, queue: QueueTally, record: journal.Finished) -> None:
        if record.failure is None:
            if slot := self._drop(queue.number, record.position):
                success = Success(
                    slot.call, slot.digest, slot.serial, record.outputs, slot.folder, _key(record)
                )
                success.finished = record if slot.key in self.remaking else None
                self.successes[slot.key] = success
                call = self.calls[slot.call]
                call.succeeded += 1
                call.seconds += record.time - (slot.started or record.time)
        elif slot := queue.started.get(record.position):
            slot.finished = record
            self.unjudged.add((queue.number, record.position))


def _key(finished: journal.Finished) -> str:
    fingerprint = finished.fingerprint
    return fingerprint.key if fingerprint and not fingerprint.never_reused else ""
