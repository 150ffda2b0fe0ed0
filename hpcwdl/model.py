"""The plain records that every layer shares."""

from typing import Any, Literal

from msgspec import Struct

from hpcwdl.errors import ErrorType

Json = Any
Staging = Literal["link", "copy", "in-place"]  # how a command gets its input files
Source = tuple[str, str | None]  # a URL, and the AWS profile to fetch it with
FETCH_CALL = "hpcwdl-fetch"  # of the shards that fetch URLs and images for the others
PUBLISH_CALL = "hpcwdl-publish"  # of the shards of --publish


class Request(Struct, frozen=True, omit_defaults=True):
    """What a task asks for. None leaves the choice to the site."""

    cpu: int | None = None
    memory: int | None = None  # bytes
    time: int | None = None  # seconds
    gpus: int = 0
    gpu_type: str | None = None
    disks: tuple[tuple[str, int], ...] = ()  # mount point ("" is the working folder) and bytes
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    preemptible: int = 0  # attempts that may go to a preemptible partition


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a shard failed: the type of error, and the reason in words."""

    error_type: ErrorType
    reason: str


class EarlierAttempt(Struct, frozen=True):
    """What an attempt had, which WDL's `task.previous` tells the next."""

    cpu: int
    memory: int
    gpu_ids: tuple[str, ...]
    image: str | None
    disks: tuple[tuple[str, int], ...]
    max_retries: int


class Shard(Struct, omit_defaults=True):
    """One execution of one task, with all that a node needs besides the run's documents."""

    key: str  # as in the error JSON: wf.sub[3].align[17]
    call: str  # the key without its indexes: wf.sub.align
    name: str  # the task's name
    kind: Literal["wdl", "tes", "results", "fetcher"]  # whose runner carries it out
    task: str  # tells that runner which task of the run's documents this is
    index: tuple[int, ...] = ()
    inputs: dict[str, Json] = {}  # a large value is a reference: see store.values
    request: Request = Request()
    images: tuple[tuple[str, ...], ...] = ()  # for each image it needs, the acceptable names, best first
    max_retries: int = 0
    hints: dict[str, Json] = {}
    details: dict[str, Json] = {}  # private to the plan and its runner
    problem: Failure | None = None  # set where the plan could not make it ready; it then never runs
    staging: Staging | None = None  # None leaves the choice to the node
    label: str = ""  # the name of the sample that it works on; no part of its identity
    # Lists of the Sources to fetch first; a long one is a reference. Empty once the shard is queued.
    downloads: tuple[Json, ...] = ()
    remarks: dict[str, str] | None = None  # warnings about its attributes, by subject. None once it is queued
    sees_attempts: bool = False  # its task can compute each attempt's request, and ask for `previous`
    previous: EarlierAttempt | None = None
    retry_images: tuple[tuple[str, ...], ...] = ()  # fetched with `images`, in case its retries name them

    @property
    def is_task(self) -> bool:
        """False for the shards that hpcwdl adds to fetch or publish files."""
        return self.kind in ("wdl", "tes")


class Image(Struct, frozen=True):
    """A container image that is ready to use."""

    reference: str  # always with a protocol: docker://ubuntu:22.04, file:///images/tools.sif
    path: str  # the local copy


def digest_in_name(reference: str) -> str | None:
    """The sha256:... of an image that is named by its digest in a registry. A path may have an @ too."""
    in_registry = reference.startswith(("docker://", "oras://"))
    return reference.rpartition("@")[2] if in_registry and "@" in reference else None


class Allocation(Struct, frozen=True, omit_defaults=True):
    """What an element was really granted."""

    cpu: int
    memory: int  # bytes
    source: Literal["scontrol", "environment", "request", "local"]
    gpu_ids: tuple[str, ...] = ()  # one for each GPU
    end_time: int | None = None  # epoch seconds
    node: str = ""
    partition: str = ""
    time_limit: int | None = None  # seconds, where the scheduler tells
    age: int = 0  # seconds that the job had run when this was read


class NodeSettings(Struct, frozen=True, omit_defaults=True):
    """The site's settings that apply inside an allocation on one partition."""

    scratch: str | None = None  # may hold $VARIABLES; None is the node's $TMPDIR, else /tmp
    setup: str = ""  # shell text, run before each command that has no container
    modules: tuple[str, ...] = ()
    runtime: str | None = None  # the container program; None finds apptainer or singularity
    container_options: tuple[str, ...] = ()
    binds: tuple[str, ...] = ()
    pack_window: int = 600  # seconds after its start in which an element may take another shard
    linger: int = 2  # seconds that it waits for a later call's shard


class CustomError(Struct, frozen=True, omit_defaults=True):
    """Renames a failure whose logs match a pattern."""

    error_type: str
    pattern: str
    multiline: bool = False
