"""The parts of a `RunState`: jobs, elements, nodes, queues, attempts and counts.

Times are on the run's clock, unless they are said to be a node's.
"""

from bisect import bisect_right
from enum import Enum

from msgspec import Struct

from hpcwdl.model import Allocation, Failure, Json
from hpcwdl.scheduler.protocol import Ending, JobRef, Placement
from hpcwdl.store import journal, ledger
from hpcwdl.store.queue import QueueKind, Tries


class Notice(Struct):
    """How an element ended according to the scheduler, and when that was first seen."""

    time: float
    ending: Ending | None
    node: str


class ElementState(Struct):
    """What is known of an element that has a journal."""

    offset: int = 0
    allocation: Allocation | None = None
    shards: int = 0
    first_started: float = 0  # on its node's clock
    idle: bool = False
    trimmed: bool = False  # it cancelled its array's pending elements
    left: journal.Left | None = None

    @property
    def node(self) -> str:
        return self.allocation.node if self.allocation else ""


class Phase(Enum):
    """The stages of a job. It only ever moves down this list, but for a helper job that is requeued."""

    SUBMITTING = "submitting"  # sbatch may or may not have taken it
    QUEUED = "queued"  # the scheduler has it; for a helper job, pending
    PARTLY_CANCELLED = "partly cancelled"  # someone cancelled an array's pending elements; maybe we did
    TRIMMED = "trimmed"  # we did
    RUNNING = "running"  # a helper job has started
    REQUEUED = "requeued"  # and has put itself back in the queue
    ENDED = "ended"  # the scheduler has no element of an array left, but records may still show
    CLOSED = "closed"  # nothing that it does counts any more


class TrackedJob(Struct):
    """An array or a helper job of the run."""

    intent: ledger.Submitting
    since: float  # when it entered its phase
    phase: Phase = Phase.SUBMITTING
    id: str | None = None
    submitted: float = 0
    renamed: str = ""
    elements: dict[str, ElementState] = {}
    notices: dict[str, Notice] = {}  # of its elements
    end: ledger.EndSeen | None = None
    cancelled_at_work: int = 0  # elements that were cancelled after starting a shard
    cancels_outlived: int = 0  # of those, how many were followed by a success in this array
    bytes_read: int = 0  # of its journals
    bytes_known: int = 0  # as many had been read when the last decision was taken

    @property
    def number(self) -> int:
        return self.intent.job

    @property
    def ref(self) -> JobRef | None:
        return None if self.id is None else JobRef(self.id, self.renamed or self.intent.name)

    @property
    def is_in_reserve(self) -> bool:
        return self.intent.in_reserve and self.phase in (Phase.SUBMITTING, Phase.QUEUED)

    @property
    def has_all_begun(self) -> bool:
        return len(self.elements) >= self.intent.elements

    @property
    def trimmed_itself(self) -> bool:
        return any(element.trimmed for element in self.elements.values())

    def alive(self) -> dict[str, ElementState]:
        return {n: e for n, e in self.elements.items() if e.left is None and n not in self.notices}

    def enter(self, phase: Phase, now: float, *only_from: Phase) -> None:
        """Change the phase; with `only_from`, only if it is one of those now."""
        if self.phase in only_from or not only_from:
            self.phase, self.since = phase, now


class NodeRecords(Struct):
    """The failures and successes on each node, from which engine.bad_nodes finds bad nodes."""

    lost_elements: dict[str, dict[int, float]] = {}  # when each array last lost an element there
    suspects: dict[str, dict[str, float]] = {}  # by call: since when each node is suspected
    failed_elsewhere: dict[str, int] = {}  # by call: the shards that a try on another node did not help
    # The quick failures that started after the node's last success did, each with its queue and position.
    in_a_row: dict[str, list[tuple[ledger.QuickFailure, int, int]]] = {}
    last_success: dict[str, float] = {}  # its start, on the node's clock
    avoidance_lifted_at: float = -1

    def add_success(self, call: str, node: str, started: float) -> None:
        self.last_success[node] = max(started, self.last_success.get(node, 0))
        if call in self.suspects:
            self.suspects[call].pop(node, None)
        if node in self.in_a_row:
            self.in_a_row[node] = [each for each in self.in_a_row[node] if each[0].started > started]

    def add_failure(self, failure: ledger.QuickFailure, queue: int, position: int) -> None:
        if failure.tries.avoid:
            self.failed_elsewhere[failure.call] = self.failed_elsewhere.get(failure.call, 0) + 1
        elif not failure.tries.own and failure.started > self.last_success.get(failure.node, 0):
            self.in_a_row.setdefault(failure.node, []).append((failure, queue, position))

    def add_suspect(self, event: ledger.Suspected, now: float) -> None:
        self.suspects.setdefault(event.call, {})[event.node] = now
        others = [each for each in self.in_a_row.get(event.node, ()) if each[0].call != event.call]
        self.in_a_row[event.node] = others


class OpenAttempt(Struct, array_like=True, gc=False):
    """An attempt that has neither succeeded nor been judged. The rest of it is in its AttemptSpec."""

    key: str
    call: str
    digest: str
    serial: int
    folder: str = ""
    job: int = -1
    element: str = ""
    started: float = 0  # on its node's clock
    finished: journal.Finished | None = None
    seen: float = 0  # the earliest that it can have started, on the run's clock
    share: Allocation | None = None  # None is its element's whole allocation
    label: str = ""


class Success(Struct, array_like=True, gc=False):
    """A result that the plan has yet to be given."""

    call: str
    digest: str
    serial: int
    outputs: dict[str, Json]
    folder: str
    fingerprint: str  # its key, if it may be reused
    origin: str = ""
    reused: bool = False
    finished: journal.Finished | None = None  # kept where it makes outputs again


class QueueState(Struct):
    """The open attempts that share one placement."""

    number: int
    kind: QueueKind
    calls: set[str] = set()  # that have had shards in it
    batch_ends: list[int] = []  # where each batch ends
    waiting: dict[int, OpenAttempt] = {}
    started: dict[int, OpenAttempt] = {}
    halted: Failure | None = None
    failed_arrays: int = 0  # in a row, whose elements died before they started any shard
    assigned_end: int = 0  # after the last position that some element tries first
    submissions: list[float] = []  # the times of the last few arrays

    @property
    def placement(self) -> Placement:
        return self.kind.placement

    @property
    def end(self) -> int:
        return self.batch_ends[-1] if self.batch_ends else 0

    def batch_of(self, position: int) -> range:
        after = bisect_right(self.batch_ends, position)
        return range(self.batch_ends[after - 1] if after else 0, self.batch_ends[after])


class CallCounts(Struct):
    """How the shards of one call have fared."""

    succeeded: int = 0
    reused: int = 0
    retries: int = 0
    seconds: float = 0  # taken by those that succeeded, here or in the run that they came from
    longest: float = 0  # of those that ran here
    quick_failures: int = 0
    paused: bool = False
    was_paused: bool = False  # a user who resubmits after that wants every shard to be tried


class HelperCounts(Struct):
    """How the helper jobs have fared since the run was last submitted or resubmitted."""

    starts: int = 0
    deaths: int = 0  # in a row
    quiet: int = 0  # those in a row that found no progress
    progress: int = -1  # as the last one found it


class Repairs(Struct):
    """What --reuse and `resubmit` have to remember."""

    plans: int = 0  # how often a result that a plan may have taken has stopped counting
    taken: dict[str, str] = {}  # the folder of each execution that came from another run
    outdated_checksums: set[str] = set()
    gone: dict[str, int] = {}  # outputs that no command can be given until they are made again; their sizes
    remaking: dict[str, ledger.Withdrawn] = {}
    redo: dict[str, Tries] = {}  # the shards that are to run again and are not queued yet
    unchecked: set[str] = set()
    keep_finished: bool = False
    left_failed: int = 0  # failures that the last resubmission left as they were
