"""What hpcwdl needs of a scheduler."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from hpcwdl.errors import ErrorType, HpcwdlError


class NodeShape(Struct, frozen=True, omit_defaults=True):
    """The resources and features of one kind of node."""

    cpu: int
    memory: int  # bytes that jobs can have
    gpus: tuple[tuple[str, int], ...] = ()  # type ("" if untyped) and count
    features: tuple[str, ...] = ()
    tmp: int = 0  # bytes


class Bound(Struct, frozen=True, omit_defaults=True):
    """One limit of a QOS or an account, as it applies to a single job."""

    limit: str  # Slurm's name for it
    owner: str  # such as "the QOS small"
    resource: Literal["cpu", "memory", "time", "gpus", "jobs"]
    amount: int  # memory in bytes, time in seconds
    gpu_type: str = ""  # where it counts one type only

    @property
    def is_minimum(self) -> bool:
        return self.limit.startswith("Min")


class Access(Struct, frozen=True, omit_defaults=True):
    """How one of the user's accounts, with one of its QOS, fares on a partition."""

    account: str
    qos: str | None  # None where the database did not say
    default_account: bool = True
    default_qos: bool = True
    barred: str | None = None  # why no job of it runs there
    doubtful: bool = False  # it may be admitted after all, through an account above it
    bounds: tuple[Bound, ...] = ()


class Partition(Struct, frozen=True, omit_defaults=True):
    """A partition's nodes and limits, and what this user needs to run there."""

    name: str
    shapes: tuple[NodeShape, ...]  # its distinct kinds of node
    default: bool = False
    max_time: int | None = None  # seconds
    default_time: int | None = None  # to ask for outright: left to itself, Slurm may choose too much
    exclusive: bool = False
    preemptible: bool = False
    closed: str | None = None  # why this user cannot run there
    max_submit_jobs: int | None = None  # of this user, by the partition's own QOS
    needs_account: tuple[str, ...] = ()  # where the user's default account is not admitted, those that are
    needs_qos: tuple[str, ...] = ()  # the same for QOS
    accesses: tuple[Access, ...] = ()  # none where Slurm enforces or shows no accounts
    doubtful: bool = False  # closed by a rule that sbatch checks, so sbatch may accept a job after all
    paused: str | None = None  # why it starts no jobs for now
    hidden: bool = False
    needs_reservation: bool = False
    outside_reservation: bool = False  # it has no node of the run's reservation
    nodes_unknown: bool = False  # Slurm does not show them, so `shapes` is empty
    foreign_nodes: tuple[str, ...] = ()  # of another architecture than this Python; not in `shapes`
    nodes: int = 0  # 0 where that is not known
    has_other_hosts: bool = False  # some node is not the machine that asked


class Cluster(Struct, frozen=True, omit_defaults=True):
    """A cluster as this user sees it."""

    name: str
    partitions: tuple[Partition, ...]
    max_array_size: int  # elements in one array
    max_job_count: int | None = None  # of all users
    max_submit_jobs: int | None = None  # of this user, by association or QOS
    booted: int = 0  # when the controller last started, in epoch seconds
    controller: str = ""  # its host and port, which tell two clusters of one name apart
    has_submit_plugin: bool = False  # so a job may get another partition than it names


class Placement(Struct, frozen=True, omit_defaults=True):
    """A request fitted to a partition. Shards with equal placements can share elements."""

    partition: str
    cpu: int
    memory: int  # bytes; whole MiB
    time: int | None = None  # seconds; whole minutes. None leaves it to the partition
    gpus: int = 0
    gpu_type: str | None = None
    tmp: int = 0  # bytes to ask for with --tmp
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    memory_option: Literal["mem", "mem-per-cpu", "none"] = "mem"
    gpu_option: Literal["gres", "gpus", "gpus-per-node", "none"] = "gres"
    options: tuple[str, ...] = ()  # the site's further sbatch options
    preemptible: bool = False
    reservation: str | None = None
    names_partition: bool = True  # if not, Slurm chooses, and `partition` is what it is expected to choose
    excluded_nodes: tuple[str, ...] = ()


class Start(Struct, frozen=True, omit_defaults=True):
    """When a job may start: once any one of some jobs or elements has ended, and after a delay."""

    after_any: tuple[str, ...] = ()
    delay: int = 0  # seconds from now
    # Stands in for an ending in `after_any`: an element, and minutes since it started.
    or_running_for: tuple[str, int] | None = None


class Job(Struct, frozen=True):
    """A job or job array to submit."""

    name: str  # unique, of letters, digits and ._-
    script: str
    log_folder: str  # exists; element i logs to i.log in it, and a job that is no array to 0.log
    placement: Placement
    elements: int | None = None  # None for a job that is no array
    max_parallel: int | None = None
    start: Start = Start()
    avoid_nodes: tuple[str, ...] = ()
    requeue: bool = False


class JobRef(Struct, frozen=True):
    """A submitted job's id with its name, since ids repeat after the controller loses its state."""

    id: str
    name: str


class Ending(Struct, frozen=True, omit_defaults=True):
    """How a job or element ended, according to the scheduler."""

    cause: ErrorType | None  # None where the script exited with 0; LOST where nothing tells why it died
    detail: str = ""  # the scheduler's own words

    @property
    def may_have_gone_on(self) -> bool:
        """Whether the job may have outlived this ending: the kernel kills only one process for lack of
        memory.
        """
        return self.cause is ErrorType.OUT_OF_MEMORY and "exceeded" not in self.detail.lower()


class JobState(Struct, frozen=True, omit_defaults=True):
    """What the scheduler reports of one element, or of several that have not started."""

    job: JobRef  # the array's id
    phase: Literal["pending", "running", "ended"]
    index: int | None = None  # None for elements that never started and share a row; 0 if no array
    count: int = 1  # 0 where the scheduler no longer tells how many
    node: str = ""
    waiting_for: str = ""  # why it is pending, in plain words
    stuck: bool = False  # it will never start
    held: bool = False  # since Slurm failed to launch it; another job may well start
    lacks_nodes: bool = False  # all that it could use are down, drained or reserved
    ending: Ending | None = None
    running_for: int = 0  # seconds; in all, once it has ended
    is_ending: bool = False  # it has been stopped, and is not gone yet


class Refused(HpcwdlError):
    """The job was not accepted and never will be."""


class Full(HpcwdlError):
    """The job was not accepted for now: a quota or the job table is full, or its partition is drained."""


class Unreachable(HpcwdlError):
    """No answer. A job that was being submitted may exist."""


class Scheduler(Protocol):
    """Submits, watches and cancels jobs, on Slurm or on this machine.

    Made by `scheduler.connect`. Every call that asks the controller may raise Unreachable.
    """

    def describe(self) -> Cluster: ...

    def directives(self, job: Job) -> list[str]:
        """The options for the script's #SBATCH lines, each safely quoted."""

    def command(self, job: Job) -> list[str]:
        """The command line that `submit` runs."""

    def submit(self, job: Job) -> str:
        """The new job's id. Raises Refused, Full or Unreachable, and never blocks for long."""

    def test(self, job: Job) -> str:
        """The partition that the job would get, or "" if that is not said. It raises what `submit` would."""

    def poll(self) -> list[JobState]:
        """All jobs of this user that the scheduler still knows, in one query."""

    def recall(self, jobs: Sequence[JobRef], since: float) -> list[JobState]:
        """What accounting knows of jobs submitted after `since`; nothing where there is none."""

    def cancel(self, job: JobRef, *, pending_only: bool = False) -> None:
        """Cancel a job or its pending elements. With no name, the id is taken on trust."""

    def reschedule(self, job: JobRef, start: Start) -> bool:
        """Replace a pending job's start condition. False if it is no longer pending.

        With no name, the job is taken on trust, and need not show in `poll` yet.
        """

    def requeue(self, job: JobRef) -> bool:
        """Send a running job back to the queue, which needs no room in a quota.

        With no name, the job is taken on trust, as in `reschedule`.
        """

    def jobs_within(self, folder: str) -> list[JobRef]:
        """This user's jobs that log to this folder or to one in it, whatever they are called now."""

    def is_node_out(self, node: str) -> bool:
        """Whether it is down or drained."""

    def has_news(self) -> bool:
        """Whether a job is known to have ended since the last poll, where that costs no query."""
