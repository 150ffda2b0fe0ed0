"""Where a run stands: the result of applying the ledger's decisions and the journals' records.

Only the methods here change it. Times are on the run's clock, unless they are said to be a node's.
"""

from typing import Literal

from msgspec import Struct, field

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.store import journal, ledger
from hpcwdl.store.queue import AttemptSpec, Tries
from hpcwdl.store.state_parts import (
    CallCounts,
    ElementState,
    HelperCounts,
    NodeRecords,
    Notice,
    OpenAttempt,
    Phase,
    QueueState,
    Repairs,
    Success,
    TrackedJob,
)

NODE_FAULTS = (ErrorType.NODE_FAILURE, ErrorType.LOST)
_ARRAYS_REMEMBERED = 8


class RunState(Struct):
    """Everything that the engine bases its decisions on."""

    entries: int = 0
    last_moves: list[tuple[str, str]] = []
    updates_offset: int = 0
    clock: float = 0
    last_writer: tuple[str, float] = ("", 0)  # the host of the last entry, and its own time then
    cluster: ledger.BoundToCluster | None = None
    epoch: int = 0  # how often it was resubmitted
    opened: float = 0  # when that last was
    queues: dict[int, QueueState] = {}
    jobs: dict[int, TrackedJob] = {}  # those not yet closed and read
    job_count: int = 0
    calls: dict[str, CallCounts] = {}
    open: dict[str, tuple[int, int]] = {}  # each open attempt's queue and position, by key
    successes: dict[str, Success] = {}
    unjudged: set[tuple[int, int]] = set()  # open attempts whose element reported a failure
    failed: dict[str, ledger.Failed] = {}
    faults: list[str] = []
    nodes: NodeRecords = field(default_factory=NodeRecords)
    cancels: dict[Literal["element", "array", "helper"], float] = {}  # when a person last cancelled one
    helpers: HelperCounts = field(default_factory=HelperCounts)
    repairs: Repairs = field(default_factory=Repairs)
    holdups: list[str] = []
    stopped: ledger.Stopped | None = None
    outcome: ledger.Outcome | None = None
    ended: float | None = None  # on the clock of the host that ended it
    unused: dict[str, tuple[int, int]] = {}  # as in `ledger.Ended`

    def arrays(self) -> list[TrackedJob]:
        return [j for j in self.jobs.values() if j.intent.queue is not None and j.phase is not Phase.CLOSED]

    def helper_jobs(self) -> list[TrackedJob]:
        return [j for j in self.jobs.values() if j.intent.queue is None and j.phase is not Phase.CLOSED]

    def queue_of(self, job: TrackedJob) -> QueueState:
        assert job.intent.queue is not None
        return self.queues[job.intent.queue]

    def element_of(self, attempt: OpenAttempt) -> ElementState | None:
        job = self.jobs.get(attempt.job)
        return job.elements[attempt.element] if job else None

    def node_of(self, attempt: OpenAttempt) -> str:
        return element.node if (element := self.element_of(attempt)) else ""

    @property
    def has_new_failure(self) -> bool:
        """Whether something has failed for good since the run was last submitted or resubmitted."""
        return len(self.failed) > self.repairs.left_failed or bool(self.faults)

    @property
    def has_idle_element(self) -> bool:
        return any(element.idle for job in self.arrays() for element in job.alive().values())

    @property
    def is_behind(self) -> bool:
        """Whether another process has decided on records that have not shown here yet."""
        return any(job.bytes_read < job.bytes_known for job in self.jobs.values())

    @property
    def progress(self) -> int:
        """Changes whenever a shard starts or ends."""
        ended = len(self.failed) + sum(call.succeeded + call.retries for call in self.calls.values())
        return 2 * ended + sum(len(queue.started) for queue in self.queues.values())

    # The ledger.

    def add_entry(self, entry: ledger.Entry) -> None:
        """Count an entry whose events have been applied."""
        self.entries += 1
        self.last_moves = entry.moves
        self.clock = max(self.clock, entry.clock)
        self.last_writer = entry.host, entry.time
        for number, size in entry.read.items():
            if number in self.jobs:
                self.jobs[number].bytes_known = size

    def add_specs(self, event: ledger.Queued, specs: list[AttemptSpec]) -> None:
        queue = self.queues[event.queue]
        queue.batch_ends.append(event.end)
        for position, spec in enumerate(specs, event.first):
            key, call = spec.shard.key, spec.shard.call
            self._supersede(key, call)
            queue.calls.add(call)
            queue.waiting[position] = OpenAttempt(
                key, call, spec.digest, spec.tries.serial, spec.folder, label=spec.shard.label
            )
            self.open[key] = (event.queue, position)
            self.calls[call].retries += spec.tries.attempt > 0

    def apply(self, event: ledger.AnyEvent, entry: ledger.Entry) -> None:
        """Add a decision. Queued goes to `add_specs` instead."""
        match event:
            case ledger.BoundToCluster():
                self.cluster = event
            case ledger.QueueOpened():
                self.queues[event.queue] = QueueState(event.queue, event.kind)
            case ledger.Halted():
                self.queues[event.queue].halted = event.failure
                if event.failure.error_type is ErrorType.CANCELLED:
                    self.cancels["array"] = entry.clock
            case ledger.Judged():
                self._drop(event.queue, event.position)
                if event.quick:
                    self.calls[event.quick.call].quick_failures += 1
                    self.nodes.add_failure(event.quick, event.queue, event.position)
            case ledger.Suspected():
                self.nodes.add_suspect(event, entry.clock)
            case ledger.AvoidanceLifted():
                self.nodes.avoidance_lifted_at = entry.clock
            case ledger.Paused():
                self.calls[event.call].paused = self.calls[event.call].was_paused = True
                self.faults.append(event.reason)
            case ledger.Failed():
                self._supersede(event.shard.key, event.shard.call)
                self.failed[event.shard.key] = event
            case ledger.Reused() | ledger.Withdrawn() | ledger.Remade():
                self._apply_repair(event)
            case ledger.Irreparable():
                for path in event.paths:
                    self.repairs.gone.pop(path, None)
            case ledger.Faulted():
                self.faults.append(event.reason)
            case ledger.HeldUp():
                self.holdups = event.reasons
            case ledger.Stopped():
                self.stopped = event
                self._halt_all(Failure(ErrorType.CANCELLED, event.reason))
            case ledger.Ended():
                self.outcome, self.ended, self.holdups = event.outcome, entry.time, []
                self.unused = event.unused
            case ledger.Reopened():
                self._reopen(event, entry.clock)
            case ledger.Submitting():
                self.jobs[event.job] = TrackedJob(event, entry.clock)
                self.job_count = max(self.job_count, event.job + 1)
            case ledger.JobEvent() if event.job in self.jobs:
                self._apply_to_job(self.jobs[event.job], event, entry.clock)

    def _apply_to_job(self, job: TrackedJob, event: ledger.JobEvent, now: float) -> None:
        match event:
            case ledger.Submitted():
                job.id, job.submitted = event.id, now
                job.enter(Phase.QUEUED, now, Phase.SUBMITTING)
                if job.intent.queue is not None:
                    queue = self.queue_of(job)
                    queue.assigned_end = max(queue.assigned_end, job.intent.base + job.intent.elements)
                    queue.submissions = [*queue.submissions, now][-_ARRAYS_REMEMBERED:]
            case ledger.Renamed():
                job.renamed = event.name
            case ledger.PartlyCancelled():
                job.enter(Phase.PARTLY_CANCELLED, now, Phase.QUEUED)
            case ledger.Trimmed():
                self._trim(job, now)
            case ledger.EndSeen(element=""):
                job.end = event
                job.enter(Phase.ENDED, now)
            case ledger.EndSeen():
                job.elements.setdefault(event.element, ElementState())  # its journal may not show here yet
                job.notices[event.element] = Notice(now, event.ending, event.node)
                cause = event.ending and event.ending.cause
                if event.node and cause in NODE_FAULTS:
                    self.nodes.lost_elements.setdefault(event.node, {})[event.job] = now
                if cause is ErrorType.CANCELLED and event.at_work:
                    self.cancels["element"] = now
                    job.cancelled_at_work += 1
            case ledger.Closed():
                job.enter(Phase.CLOSED, now)
                if job.intent.queue is not None and job.id:
                    queue = self.queue_of(job)
                    queue.failed_arrays = queue.failed_arrays + 1 if event.started_nothing else 0
                if event.cancelled:
                    self.cancels["helper"] = now
            case ledger.HelperStarted():
                job.enter(Phase.RUNNING, now)
                self.helpers.starts += 1
                self.helpers.deaths += 1
            case ledger.HelperLeft():
                job.enter(Phase.REQUEUED if event.requeued else Phase.CLOSED, now)
                helpers = self.helpers
                helpers.quiet = helpers.quiet + 1 if event.progress == helpers.progress else 0
                helpers.deaths, helpers.progress = 0, event.progress

    def _trim(self, job: TrackedJob, now: float) -> None:
        job.enter(Phase.TRIMMED, now, Phase.SUBMITTING, Phase.QUEUED, Phase.PARTLY_CANCELLED)

    def _apply_repair(self, event: ledger.Reused | ledger.Withdrawn | ledger.Remade) -> None:
        repairs = self.repairs
        if isinstance(event, ledger.Reused):
            self._add_result(result := event.result)
            self.calls[result.spec.shard.call].seconds += max(0, result.finished.duration)
            repairs.taken[result.origin] = result.spec.folder
            repairs.gone.update(event.gone)
            repairs.outdated_checksums.update(event.checksums)
        elif isinstance(event, ledger.Withdrawn):
            self._withdraw(event)
        else:
            del repairs.remaking[event.key]
            if event.result:
                self._add_result(event.result)
            for path in event.restored:
                repairs.gone.pop(path, None)

    def _add_result(self, result: ledger.Result) -> None:
        spec, finished = result.spec, result.finished
        key, call = spec.shard.key, spec.shard.call
        self._supersede(key, call)
        facts = spec.digest, spec.tries.serial, finished.outputs, spec.folder, _key(finished)
        self.successes[key] = Success(call, *facts, result.origin, result.reused)
        self.calls[call].succeeded += 1
        self.calls[call].reused += result.reused

    def _withdraw(self, event: ledger.Withdrawn) -> None:
        # A reader that replays the ledger has not read the success in the journal yet, so to it the shard is
        # open.
        if event.key in self.open:
            self._drop(*self.open[event.key])
        else:
            self.successes.pop(event.key, None)
            self.calls[event.call].succeeded -= 1
            self.calls[event.call].reused -= event.reused
        repairs = self.repairs
        repairs.plans += 1
        repairs.redo[event.key] = Tries(serial=event.serial + 1)
        repairs.unchecked.discard(event.key)
        repairs.remaking.pop(event.key, None)
        if event.result:
            repairs.remaking[event.key] = event

    def _supersede(self, key: str, call: str) -> None:
        """Forget what was known of a shard, since only the latest decision on it counts."""
        counts = self.calls.get(call) or self.calls.setdefault(call, CallCounts())
        self.repairs.redo.pop(key, None)
        self.failed.pop(key, None)
        if key in self.open:
            self._drop(*self.open[key])
        if success := self.successes.pop(key, None):
            counts.succeeded -= 1
            counts.reused -= success.reused

    def _drop(self, number: int, position: int) -> OpenAttempt | None:
        queue = self.queues[number]
        attempt = queue.started.pop(position, None) or queue.waiting.pop(position, None)
        if attempt:
            del self.open[attempt.key]
            self.unjudged.discard((number, position))
        return attempt

    def _halt_all(self, failure: Failure) -> None:
        for queue in self.queues.values():
            queue.halted = queue.halted or failure

    def _reopen(self, event: ledger.Reopened, now: float) -> None:
        if self.outcome:
            # An element that still lingers must find nothing new in its queue.
            self._halt_all(Failure(ErrorType.CANCELLED, "the run had ended"))
            for job in self.jobs.values():
                job.enter(Phase.CLOSED, now)
        self.epoch, self.opened = self.epoch + 1, now
        self.outcome = self.ended = self.stopped = None
        self.unused = {}
        self.faults, self.nodes, self.cancels, self.helpers = [], NodeRecords(), {}, HelperCounts()
        for call in self.calls.values():
            call.quick_failures, call.paused = 0, False
        repairs = self.repairs
        repairs.plans += 1
        repairs.gone.clear()
        repairs.gone.update(event.gone)
        repairs.unchecked.update(event.unchecked)
        repairs.keep_finished, repairs.left_failed = event.keep_finished, len(self.failed) - len(event.keys)
        for key in event.keys:
            failed = self.failed.pop(key)
            repairs.redo[key] = Tries(
                attempt=failed.tries.attempt + (failed.element is not None),
                serial=failed.tries.serial + 1,
                memory=event.memory or failed.tries.memory,
                time=event.time or failed.tries.time,
                previous=failed.as_previous(),
            )

    # The journals.

    def add_reports(self, job: TrackedJob, name: str, records: list[journal.AnyRecord], offset: int) -> bool:
        """Apply an element's records up to `offset`, or return False if one is of an unread batch."""
        for record in records:
            if isinstance(record, journal.Started):
                queue = self._queue_in(record, job)
                if queue is None or record.position >= queue.end:
                    return False
        element = job.elements.setdefault(name, ElementState())
        job.bytes_read, element.offset = job.bytes_read + offset - element.offset, offset
        for record in records:
            match record:
                case journal.Started() if queue := self._queue_in(record, job):
                    element.idle, element.first_started = False, element.first_started or record.time
                    element.shards += 1
                    if attempt := queue.waiting.pop(record.position, None):
                        attempt.job, attempt.element, attempt.started = job.number, name, record.time
                        attempt.share, attempt.seen = record.share, self.clock
                        queue.started[record.position] = attempt
                case journal.Finished() if queue := self._queue_in(record, job):
                    self._finish(queue, record, element.node)
                    if not (record.failure or name in job.notices):
                        job.cancels_outlived = job.cancelled_at_work
                case journal.Allocated():
                    element.allocation = record.allocation
                case journal.Idle():
                    element.idle = True
                case journal.Trimming():
                    element.trimmed = True
                    self._trim(job, self.clock)
                case journal.Left():
                    element.left = record
        return True

    def _queue_in(self, record: journal.Started | journal.Finished, job: TrackedJob) -> QueueState | None:
        return self.queue_of(job) if record.queue is None else self.queues.get(record.queue)

    def _finish(self, queue: QueueState, record: journal.Finished, node: str) -> None:
        if record.failure is None:
            if done := self._drop(queue.number, record.position):
                success = Success(
                    done.call, done.digest, done.serial, record.outputs, done.folder, _key(record)
                )
                success.finished = record if done.key in self.repairs.remaking else None
                self.successes[done.key] = success
                call, seconds = self.calls[done.call], record.time - (done.started or record.time)
                call.succeeded, call.seconds = call.succeeded + 1, call.seconds + seconds
                call.longest = max(call.longest, seconds)
                self.nodes.add_success(done.call, node, done.started)
        elif attempt := queue.started.get(record.position):
            attempt.finished, call = record, self.calls[attempt.call]
            call.longest = max(call.longest, record.duration)
            self.unjudged.add((queue.number, record.position))

    def set_updates_offset(self, offset: int) -> None:
        self.updates_offset = offset

    # Dropping what is no longer needed. None of this changes where the run stands.

    def forget_closed_jobs(self) -> None:
        """Drop the closed jobs whose journals have been read as far as the engine that closed them had."""
        kept = (j for j in self.jobs.values() if j.phase is not Phase.CLOSED or j.bytes_read < j.bytes_known)
        self.jobs = {job.number: job for job in kept}

    def pop_success(self, key: str) -> Success:
        """Remove a success, to give it to the plan."""
        return self.successes.pop(key)

    def forget_successes(self) -> None:
        """Drop them all, in a reader that has no plan to give them to."""
        self.successes.clear()

    def recover_successes(self, replayed: "RunState") -> None:
        """Take back the successes that earlier plans were given, from a state read from the start."""
        for key, success in replayed.successes.items():
            if key not in self.open and key not in self.successes:
                success.fingerprint = ""  # it went to the index when it was first handed over
                self.successes[key] = success


def _key(finished: journal.Finished) -> str:
    fingerprint = finished.fingerprint
    return fingerprint.key if fingerprint and not fingerprint.never_reused else ""
