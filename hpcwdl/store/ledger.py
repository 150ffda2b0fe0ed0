"""The engine's decisions, as numbered files that never change.

An entry is committed by linking it to the next free number, which only one process can do. So an engine
that was paused, and has been replaced meanwhile, fails at its next commit, before it acts.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct, field

from hpcwdl import log
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Allocation, EarlierAttempt, Failure, Image, Shard
from hpcwdl.scheduler.protocol import Ending, Placement
from hpcwdl.store.files import Damaged, unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec, QueueKind, Tries
from hpcwdl.store.visibility import read_fresh

Outcome = Literal["succeeded", "failed", "cancelled"]


class Event(Struct, omit_defaults=True):
    """One decision. Its tag is in stored runs, and stays when its class is renamed."""


class BoundToCluster(Event, tag="Settled"):
    """The run belongs to this cluster, and no other may move it on."""

    name: str
    controller: str


class QueueOpened(Event, tag="QueueOpened"):
    """Attempts of this kind wait in a new queue."""

    queue: int
    placement: Placement
    alone: bool = False
    movable: bool = False
    timed: bool = False
    avoid: tuple[str, ...] = ()

    @property
    def kind(self) -> QueueKind:
        return QueueKind(self.placement, self.alone, self.movable, self.timed, self.avoid)


class Queued(Event, tag="Queued"):
    """A batch of attempts takes these positions in a queue."""

    queue: int
    first: int
    end: int


class Halted(Event, tag="Halted"):
    """The queue gets no more arrays. Shards that its present elements do not take get this failure."""

    queue: int
    failure: Failure


class JobEvent(Event):
    """A decision on one job, which is given by its number in the run."""

    job: int


class Submitting(JobEvent, tag="Submitting"):
    """A job is about to be submitted. This is committed before sbatch, so that no job is ever unknown."""

    name: str
    queue: int | None = None  # None for a helper job
    elements: int = 1
    max_parallel: int | None = None
    base: int = field(default=0, name="home")  # as in Manifest
    booted: int = 0  # as in Cluster; if that differs later, the controller may have lost the job
    slots: int = 1  # shards of its queue that one element runs at once
    avoids_nodes: bool = False
    avoids_many: bool = False  # a quarter of its partition or more
    in_reserve: bool = False  # a helper job that comes by a timer, in case the pending one cannot start


class Submitted(JobEvent, tag="Submitted"):
    """The scheduler has taken a job."""

    id: str


class Renamed(JobEvent, tag="Renamed"):
    """A person or the site has given a job another name."""

    name: str


class Trimmed(JobEvent, tag="Trimmed"):
    """hpcwdl itself cancels an array's pending elements."""


class PartlyCancelled(JobEvent, tag="PartlyCancelled"):
    """An array's pending elements were cancelled, and it is not yet known by whom."""


class EndSeen(JobEvent, tag="Noticed"):
    """The scheduler shows that an element has ended without leaving; or, with no element, the whole array."""

    element: str = ""
    ending: Ending | None = None  # for the array, that of its elements without a journal
    node: str = ""
    at_work: bool = False  # the element had started a shard
    started: int = -1  # how many of the array's elements did start, if that is known
    elapsed: int = 0  # the seconds that the element ran, if that is known


class Closed(JobEvent, tag="Closed"):
    """Nothing that a job does counts any more, and what is left of it is cancelled."""

    started_nothing: bool = field(default=False, name="barren")  # its elements died before any shard
    cancelled: bool = False  # a person cancelled this helper job


class HelperStarted(JobEvent, tag="Woke"):
    """A helper job has begun its work."""

    cpus: int = 1


class HelperLeft(JobEvent, tag="Rested"):
    """A helper job has finished its work."""

    requeued: bool = False
    progress: int = 0  # as in RunState


class QuickFailure(Struct, frozen=True):
    """A failure that may be its node's fault."""

    key: str
    call: str
    node: str
    started: float  # on that node's clock
    tries: Tries


class Judged(Event, tag="Judged"):
    """An attempt is over without a success, whatever it reports later. A retry or a Failed comes with it."""

    queue: int
    position: int
    failure: Failure | None = None  # None if it never started, or was killed because of another shard
    quick: QuickFailure | None = None


class Suspected(Event, tag="Suspected"):
    """A call's shards fail on this node in a way that may be the node's fault."""

    call: str
    node: str


class AvoidanceLifted(Event, tag="Excused"):
    """Arrays avoid no node for now, since no other is to be had."""


class Paused(Event, tag="Paused"):
    """A call fails wherever it runs, so no more of its shards start until the run is resubmitted."""

    call: str
    reason: str


class Failed(Event, tag="Failed"):
    """A shard's last attempt, with all that the error JSON says of it."""

    shard: Shard
    failure: Failure
    tries: Tries
    folder: str | None = None
    custom_type: str | None = field(default=None, name="label")  # of the custom error that its logs match
    images: tuple[Image, ...] = ()
    placement: Placement | None = None
    allocation: Allocation | None = None
    element: str | None = None
    finished: Finished | None = None
    duration: float = -1

    @property
    def shown_type(self) -> str:
        """The error JSON's `errorType`."""
        return self.custom_type or self.failure.error_type.value

    def as_previous(self) -> EarlierAttempt | None:
        """For the attempt after this one, if its task can ask."""
        shard, granted = self.shard, self.allocation or self.placement
        if not (shard.sees_attempts and granted and self.element):
            return self.tries.previous
        gpu_ids = self.allocation.gpu_ids if self.allocation else ()
        image = self.images[0].reference if self.images else None
        return EarlierAttempt(
            granted.cpu, granted.memory, gpu_ids, image, shard.request.disks, shard.max_retries
        )


class Result(Struct, omit_defaults=True):
    """A shard's success, with what was measured of it."""

    spec: AttemptSpec = field(name="ticket")
    finished: Finished
    placement: Placement | None = None
    allocation: Allocation | None = None
    started: float = 0
    origin: str = ""  # its execution, if that was in another run
    reused: bool = False


def _no_result() -> Result:
    return Result(AttemptSpec(Shard("", "", "", "wdl", ""), "", ""), Finished(0, 0), reused=True)


class Reused(Event, tag="Reused"):
    """A shard takes another run's result."""

    result: Result = field(default_factory=_no_result)
    gone: dict[str, int] = {}  # its outputs that no command can be given, with their sizes
    checksums: list[str] = []  # of its outputs that were rewritten, as they were before
    # Format 1 has only these. The shard of its result has no task.
    key: str = ""
    call: str = ""
    digest: str = ""
    folder: str = ""
    finished: Finished | None = None

    def __post_init__(self) -> None:
        if self.finished:
            spec = AttemptSpec(Shard(self.key, self.call, "", "wdl", ""), self.digest, self.folder)
            self.result = Result(spec, self.finished, reused=True)


class Withdrawn(Event, tag="Withdrawn"):
    """A success no longer counts, so its shard runs again."""

    key: str
    call: str
    serial: int
    reused: bool
    # Set where the result is sound, but these outputs of it are gone and needed.
    result: Result | None = None
    needed: list[str] = []

    @classmethod
    def of(cls, result: Result) -> "Withdrawn":
        shard = result.spec.shard
        return cls(shard.key, shard.call, result.spec.tries.serial, result.reused)


class Remade(Event, tag="Remade"):
    """A shard has made its outputs again. If they are the same as before, its earlier result counts again."""

    key: str
    result: Result | None = None
    restored: list[str] = []  # the paths of those that are back in their places


class Irreparable(Event, tag="Irreparable"):
    """No shard can make these outputs again, so a shard that needs one will fail."""

    paths: list[str]


class Faulted(Event, tag="Faulted"):
    """A failure outside any task."""

    reason: str


class HeldUp(Event, tag="HeldUp"):
    """What keeps ready shards from being submitted; nothing, if the list is empty."""

    reasons: list[str] = []


class Stopped(Event, tag="Stopped"):
    """Nothing more is submitted, and all that is under way is cancelled."""

    reason: str
    cancelled: bool


class Ended(Event, tag="Ended"):
    """The run has its result."""

    outcome: Outcome = field(name="state")
    # By call: the successes that the outputs do not rest on, as after a scatter has become shorter, and
    # how many of those were reused.
    unused: dict[str, tuple[int, int]] = {}


class Reopened(Event, tag="Reopened"):
    """The user resubmitted these shards."""

    keys: list[str]
    memory: int | None = None
    time: int | None = None
    gone: dict[str, int] = {}  # as in Reused, for the whole run
    unchecked: list[str] = []  # shards that were under way, and may have read what was repaired
    keep_finished: bool = False


AnyEvent = (
    BoundToCluster
    | QueueOpened
    | Queued
    | Halted
    | Submitting
    | Submitted
    | Renamed
    | Suspected
    | AvoidanceLifted
    | Paused
    | EndSeen
    | Closed
    | Trimmed
    | PartlyCancelled
    | HelperStarted
    | HelperLeft
    | HeldUp
    | Judged
    | Failed
    | Reused
    | Withdrawn
    | Remade
    | Irreparable
    | Faulted
    | Stopped
    | Ended
    | Reopened
)


class Entry(Struct, omit_defaults=True):
    """The decisions of one commit."""

    time: float  # on its host's clock
    events: list[AnyEvent] = []
    # Drafts and their places, relative to the run. A draft can be moved only once, so anyone may do it.
    moves: list[tuple[str, str]] = []
    host: str = ""
    clock: float = 0  # see RunClock in store.transaction
    read: dict[int, int] = {}  # the bytes of each job's journals that had been read, where that has changed


class Superseded(HpcwdlError):
    """Another process has moved the run on since this one last read it."""


_decode_entry = msgspec.json.Decoder(Entry).decode


def read_entries(run: RunFolder, first: int = 0) -> Iterator[Entry]:
    while True:
        path = f"{run.ledger}/{first}.json"
        try:
            entry = _decode_entry(read_fresh(path))
        except FileNotFoundError:
            return
        except msgspec.DecodeError as error:
            raise Damaged(path, error) from None
        yield entry
        first += 1


def write_draft(run: RunFolder, chunks: Iterable[bytes], folder: str = "") -> str:
    """A durable file that an entry can move into place; relative to the run."""
    path = f"{folder or run.state}/draft-{unique_name()}"
    try:
        with open(path, "xb") as stream:
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        with log.tolerating(f"remove {path}", OSError):
            os.unlink(path)
        raise
    return os.path.relpath(path, run.path)


def commit(run: RunFolder, number: int, entry: Entry) -> None:
    """Write the entry under this number, then move its drafts. Raises Superseded if the number is taken."""
    # BeeGFS and AFS make hard links only within one folder.
    draft = f"{run.path}/{write_draft(run, [msgspec.json.encode(entry)], run.ledger)}"
    try:
        os.link(draft, f"{run.ledger}/{number}.json")
    except FileExistsError:
        # NFS reports this also when it repeats a request that had succeeded.
        if os.stat(draft).st_nlink == 1:
            for unused, _ in entry.moves:
                if os.path.basename(unused).startswith((".draft-", "draft-")):
                    (shutil.rmtree if os.path.isdir(path := f"{run.path}/{unused}") else os.unlink)(path)
            raise Superseded("another process is moving this run on") from None
    finally:
        os.unlink(draft)
    finish_moves(run, entry.moves)


def finish_moves(run: RunFolder, moves: Iterable[tuple[str, str]]) -> None:
    """Move an entry's drafts into place. Any process may repeat this, in case the committer died."""
    for draft, place in moves:
        with suppress(FileNotFoundError):
            os.replace(f"{run.path}/{draft}", f"{run.path}/{place}")
