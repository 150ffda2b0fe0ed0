"""The site's settings. Each struct is a table of the site file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from hpcwdl.model import CustomError, Staging
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.units import GIB, MIB

# "unit" names the function of site.value_readers that reads the value from a file.
Seconds = Annotated[int, Meta(ge=0, extra={"unit": "time"})]
TimeLimit = Annotated[int, Meta(ge=1, extra={"unit": "time"})]
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Name = Annotated[str, Meta(extra={"unit": "name"})]  # goes on an #SBATCH line
SbatchOption = Annotated[str, Meta(extra={"unit": "sbatch option"})]
LocalPath = Annotated[str, Meta(extra={"unit": "path"})]
NodePath = Annotated[str, Meta(extra={"unit": "node path"})]  # its $VARIABLES wait for the node
Location = Annotated[str, Meta(extra={"unit": "path or url"})]
Program = Annotated[str, Meta(extra={"unit": "program"})]
CommandLine = Annotated[list[str], Meta(extra={"unit": "command"})]
ImageName = Annotated[str, Meta(extra={"unit": "image"})]
Bind = Annotated[str, Meta(extra={"unit": "bind"})]

MemoryOption = Literal["mem", "mem-per-cpu", "none"]
GpuOption = Literal["gres", "gpus", "gpus-per-node", "none"]


class SiteTable(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The base of the site file's tables, which refuse unknown keys."""


class DefaultsTable(SiteTable):
    """`[defaults]`: what a task gets where it asks for nothing."""

    cpu: Positive = 1
    memory: Bytes = 2 * GIB
    time: TimeLimit | None = None  # None leaves it to the partition
    time_unit: Literal["hours", "minutes"] | None = None  # of a WDL `time` that has none; None is hours
    partition: Name | None = None  # tried first; may be several, with commas
    account: Name | None = None
    qos: Name | None = None
    constraint: Name | None = None
    reservation: Name | None = None
    clusters: Name | None = None  # None is the one that slurm.conf names


class LimitsTable(SiteTable):
    """`[limits]`: bounds on requests and on the use of Slurm, and the filesystem's delay."""

    max_submitted_jobs: Positive | None = None
    max_cpu: Positive | None = None
    max_memory: Bytes | None = None
    max_time: TimeLimit | None = None
    max_gpus: Count | None = None
    min_memory: Bytes = 256 * MIB
    clamp: bool = False  # cut a request that nothing can hold, rather than refuse it
    poll_interval: Seconds = 1  # the least time between two queries of one run
    submit_interval: Seconds = 0  # the least time between two submissions of one run
    filesystem_delay: Seconds = 60  # how late a file written on a node may show elsewhere


class SlurmTable(SiteTable):
    """`[slurm]`: how a request is written as sbatch's options."""

    sbatch_options: list[SbatchOption] = []
    memory_option: MemoryOption = "mem"
    gpu_option: GpuOption = "gres"
    request_tmp: bool = False  # ask for a task's disks with --tmp
    name_partition: bool = True  # false where a plugin of the site's chooses it


class NodeTable(SiteTable):
    """`[node]`: how an element sets up and runs its shards."""

    scratch: NodePath | None = None
    setup: str = ""
    modules: list[str] = []
    pack_window: Seconds = 600
    linger: Seconds = 2
    shared: list[LocalPath] = []  # folders that the nodes have, though they look like this machine's own
    keep_home_link: bool | None = None  # None keeps it if it leads to a disk of the submitting machine


class RetriesTable(SiteTable):
    """`[retries]`: how many of the cluster's failures a run tolerates."""

    cluster: Count = 3  # for each shard: preemptions, node failures and lost jobs
    node_failures: Positive = 2  # after this many on one node, the run avoids it


class HelperTable(SiteTable):
    """`[helper]`: the helper job, which submits the next shards when no command is waiting for the run."""

    enabled: bool = True  # false where compute nodes may not call sbatch
    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    memory: Bytes = 2 * GIB
    time: TimeLimit = 1200


class TransfersTable(SiteTable):
    """`[transfers]`: where URLs and images are fetched, and the request of a job that does it."""

    on_nodes: bool = False  # true keeps them all off the submitting host
    at_once: Positive = 8  # on that host, and in each job
    jobs: Positive = 4  # among which the URLs that come up together are divided
    cache: LocalPath | None = None  # for `pull`; None is hpcwdl/downloads in the user's cache folder
    partition: Name | None = None  # these three default to the helper job's
    account: Name | None = None
    qos: Name | None = None
    memory: Bytes = 4 * GIB
    time: TimeLimit = 4 * 3600


class ContainersTable(SiteTable):
    """`[containers]`: the container program, its options, and where images are kept."""

    runtime: Program | None = None
    cache: LocalPath | None = None  # None is hpcwdl/images in the user's cache folder
    read_only_caches: list[LocalPath] = []
    offline: bool = False
    options: list[str] = []
    pull_options: list[str] = []
    binds: list[Bind] = []
    images: dict[str, Location] = {}


class PartitionSettings(SiteTable):
    """`[partitions.NAME]`: where one partition differs. Lists, maps and `setup` add to the site's own."""

    account: Name | None = None
    qos: Name | None = None
    constraint: Name | None = None
    preemptible: bool | None = None  # true sends `preemptible` tasks here; None goes by Slurm's report
    default_cpu: Positive | None = None
    default_memory: Bytes | None = None
    default_time: TimeLimit | None = None
    max_cpu: Positive | None = None
    max_memory: Bytes | None = None
    max_time: TimeLimit | None = None
    max_gpus: Count | None = None
    min_memory: Bytes | None = None
    clamp: bool | None = None
    sbatch_options: list[SbatchOption] = []
    memory_option: MemoryOption | None = None
    gpu_option: GpuOption | None = None
    gpu_types: dict[str, Name] = {}
    request_tmp: bool | None = None
    scratch: NodePath | None = None
    setup: str = ""
    modules: list[str] = []
    pack_window: Seconds | None = None
    linger: Seconds | None = None
    container_runtime: Program | None = None
    container_options: list[str] = []
    binds: list[Bind] = []
    cluster_retries: Count | None = None


class TaskOverride(SiteTable):
    """`[tasks.NAME]`: replaces what a task asks for. The keys up to `preemptible` are fields of Request."""

    cpu: Positive | None = None
    memory: Bytes | None = None
    time: TimeLimit | None = None
    gpus: Count | None = None
    gpu_type: Name | None = None
    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    constraint: Name | None = None
    preemptible: Count | None = None
    max_retries: Count | None = None
    inputs: Staging | None = None
    container: ImageName | None = None  # for a task that names none


class InstanceType(SiteTable):
    """`[instance_types.NAME]`: the resources that a cloud instance type stands for."""

    cpu: Positive
    memory: Bytes
    gpus: Count = 0


class Overrides(SiteTable):
    """The command line's options. Partition, account and QOS beat a task's own choice."""

    executor: Literal["slurm", "local"] | None = None
    partition: Name | None = None  # "" leaves it to Slurm
    account: Name | None = None
    qos: Name | None = None
    time: TimeLimit | None = None  # seconds, for tasks that give none
    reservation: Name | None = None
    clusters: Name | None = None


class SlurmAnswers(SiteTable):
    """What Slurm answered when the run was submitted, kept so that later processes need not ask again."""

    refuses_partitions: bool = False  # it takes only jobs that name none
    helper: Placement | None = None


class Site(SiteTable):
    """All the settings: the top level of the site file."""

    executor: Literal["slurm", "local"] | None = None
    client: Literal["commands", "pyslurm"] = "commands"
    templates: LocalPath | None = None  # a folder whose templates extend ours
    notify: CommandLine = []  # run once when a run ends
    defaults: DefaultsTable = field(default_factory=DefaultsTable)
    limits: LimitsTable = field(default_factory=LimitsTable)
    slurm: SlurmTable = field(default_factory=SlurmTable)
    node: NodeTable = field(default_factory=NodeTable)
    retries: RetriesTable = field(default_factory=RetriesTable)
    helper: HelperTable = field(default_factory=HelperTable)
    transfers: TransfersTable = field(default_factory=TransfersTable)
    containers: ContainersTable = field(default_factory=ContainersTable)
    partitions: dict[Name, PartitionSettings] = {}  # in order of preference
    gpu_types: dict[str, Name] = {}  # a task's name for a GPU -> Slurm's; "" is any
    tasks: dict[str, TaskOverride] = {}  # by task name, call name or glob
    buckets: dict[str, Location] = {}
    instance_types: dict[str, InstanceType] = {}
    custom_errors: list[CustomError] = []
    overrides: Overrides = field(default_factory=Overrides)
    settled: SlurmAnswers = field(default_factory=SlurmAnswers)


NOT_IN_FILES = ("overrides", "settled")
