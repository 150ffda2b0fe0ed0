"""The files in which the engine instructs elements: the array's manifest, waiting work, the helper job."""

from typing import Literal

from msgspec import Struct, field

from hpcwdl.model import NodeSettings
from hpcwdl.scheduler.protocol import JobRef, Placement
from hpcwdl.store.queue import QueueKind

WakeOn = Literal["anything", "results", "trouble"]


class Manifest(Struct, omit_defaults=True):
    """What the elements of one array need to know."""

    name: str
    executor: Literal["slurm", "local"]
    queue: int
    start: int  # the first position that was free at submission
    base: int = field(name="home")  # element i tries position base + i first
    elements: int
    placement: Placement  # what each element asked for
    settings: NodeSettings
    kind: QueueKind | None = None  # of its queue; in format 1 None, and shards have the placement above
    whole_node: bool = False
    most_shards: int | None = None  # at once, in one element
    epoch: int = 0
    may_submit: bool = False
    leaves_bad_nodes: bool = False  # after one element has given up on a node, later ones there leave
    stops_at_failure: bool = False  # after a failure the element claims no more, as NoNewCalls asks


class WaitingQueue(Struct, omit_defaults=True):
    """A queue whose shards an element of another may take."""

    number: int
    kind: QueueKind
    start: int
    end: int  # what follows is said of the shards before this position
    limit: int | None  # the seconds that a shard would have in a job of its own
    is_quick: bool = False  # judging by the finished shards of the same calls
    array: JobRef | None = None  # its newest array, which a person may have cancelled since


class WaitingWork(Struct, omit_defaults=True):
    """The run as the engine last saw it. It may be out of date, so only speed depends on it."""

    epoch: int = 0
    # The offset in `run.updates` that the engine has acted on.
    acknowledged: int = field(default=0, name="heard")
    queues: list[WaitingQueue] = []
    results_matter: bool = False  # a success may call for a new submission
    elements: int = 1  # that are pending or running
    engine_memory: int = 0  # that an element must have free to move the run on; 0 if that is not known
    has_ended: bool = False


class PendingHelper(Struct):
    """The helper job that waits in the queue, and when an element is to start it early."""

    job: JobRef
    number: int
    setting: str = field(name="sleep")  # new each time its start is set; one element wakes it for each
    wake_on: WakeOn
    pause: float = 0  # the least seconds from the setting of its start to the start
