"""What a run's state knows of each of its jobs and their elements. Times are on the run's clock."""

from enum import Enum

from msgspec import Struct

from hpcwdl.model import Allocation
from hpcwdl.scheduler.protocol import Ending, JobRef
from hpcwdl.store import journal, ledger


class Notice(Struct):
    """That the scheduler no longer has an element or a job, and since when that is known."""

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
    cancelled_at_work: int = 0  # elements
    cancels_outlived: int = 0  # of those, the ones after which a shard of this array still succeeded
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
        if self.phase in only_from or not only_from:
            self.phase, self.since = phase, now
