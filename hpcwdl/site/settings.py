"""The site's settings. Each struct is a table of the site file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from hpcwdl.model import CustomError
from hpcwdl.units import GIB, MIB

# Files spell these with units; here they are plain numbers.
Seconds = Annotated[int, Meta(ge=0, extra={"unit": "time"})]
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]


class Table(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Defaults(Table):
    cpu: int = 1
    memory: Bytes = 2 * GIB
    time: Seconds | None = None


class Limits(Table):
    max_submitted_jobs: int | None = None
    min_memory: Bytes = 256 * MIB
    poll_interval: Seconds = 1  # the least time between two queries of one run
    submit_interval: Seconds = 0  # the least time between two submissions of one run
    filesystem_delay: Seconds = 60  # how late a file written on a node may show elsewhere


class Retries(Table):
    cluster: int = 3  # for each shard: preemptions, node failures and lost jobs
    node_failures: int = 2  # after this many on one node, the run avoids it


class Helper(Table):
    enabled: bool = True  # false where compute nodes may not call sbatch
    partition: str | None = None
    memory: Bytes = 2 * GIB
    time: Seconds = 1200


class Containers(Table):
    runtime: str | None = None
    cache: str | None = None  # None is hpcwdl/images in the user's cache folder
    read_only_caches: list[str] = []
    offline: bool = False
    options: list[str] = []
    pull_options: list[str] = []
    binds: list[str] = []
    images: dict[str, str] = {}


class InstanceType(Table):
    cpu: int
    memory: Bytes
    gpus: int = 0


class Site(Table):
    executor: Literal["slurm", "local"] | None = None
    client: Literal["commands", "pyslurm"] = "commands"
    templates: str | None = None  # a folder whose templates extend ours
    notify: list[str] = []  # a command, run once when a run ends
    defaults: Defaults = field(default_factory=Defaults)
    limits: Limits = field(default_factory=Limits)
    retries: Retries = field(default_factory=Retries)
    helper: Helper = field(default_factory=Helper)
    containers: Containers = field(default_factory=Containers)
    buckets: dict[str, str] = {}
    instance_types: dict[str, InstanceType] = {}
    custom_errors: list[CustomError] = []
