"""A GA4GH TES 1.1 task, ready to run, with the few additions that other documents need."""

from typing import Literal

from msgspec import Struct, field

from hpcwdl.model import Json

Kind = Literal["FILE", "DIRECTORY"]


class TesExecutor(Struct, omit_defaults=True):
    """One command of a TES task, with its image, streams and environment."""

    command: list[str]
    image: str | None = None
    workdir: str | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    env: dict[str, str] = {}
    ignore_error: bool = False


class TesInput(Struct, omit_defaults=True):
    """A file or folder that a TES task needs, from a URL or from text."""

    path: str
    url: str | None = None
    content: str | None = None
    type: Kind | None = None
    # Beyond TES:
    profile: str | None = None  # of AWS credentials
    unzip: Literal["gz", "bz2"] | None = None
    writable: bool = False  # a private copy, which the command may change or remove
    writable_up_to: int = 0  # it is made `writable` if it has at most this many bytes
    read_only: bool = False  # never copied, and others may change it meanwhile
    script: bool = False  # its content names declared paths, which are rewritten for the host
    pattern: str | None = None  # of the folder at `url`, only the files whose names match


class TesOutput(Struct, omit_defaults=True):
    """A file or folder that a TES task makes, and where it is to be delivered."""

    path: str
    url: str | None = None  # None leaves it in the shard's folder
    path_prefix: str | None = None
    type: Kind | None = None
    # Beyond TES:
    optional: bool = False
    tags: dict[str, str] = {}
    unzip: bool = False  # a zip archive, whose members go under `url`
    file_name: str | None = None  # added to `url` if the output turns out to be one file
    source: str | None = None  # where it is on the host, if an earlier shard made it


class JobLog(Struct, omit_defaults=True):
    """Where a Tibanna job's log and the marker of its outcome go, after a failure too."""

    stem: str  # a path or URL, to which .log, .success and the like are added
    description: dict[str, Json] = {}
    opens: bool = True  # the job starts with this task, which so sends run.json
    closes: bool = True  # the job ends with this task, which so sends the marker of success
    calls: dict[str, str] = {}  # the keys and folders of earlier shards, whose output the log begins with
    secrets: list[str] = []  # masked in all that is sent


class TesTask(Struct, omit_defaults=True):
    """A TES task with its variables filled in: executors to run in order, with their inputs and outputs."""

    executors: list[TesExecutor] = []
    inputs: list[TesInput] = []
    outputs: list[TesOutput] = []
    volumes: list[str] = []
    # Beyond TES:
    modules: list[str] = []
    nested_images: list[str] = []  # images that an executor on the host starts by itself
    manifest: str | None = None  # a declared path, where an executor lists more outputs, or an error
    shared_destinations: bool = False  # other shards may deliver under the same URLs
    root: str | None = None  # where to stage, if not in the shard's folder
    job_log: JobLog | None = field(default=None, name="logbook")
    secrets: list[str] = []  # of the variables that are in no executor's environment

    def images(self) -> list[str]:
        """The names of its images, in the order of `Shard.images`."""
        named = [executor.image for executor in self.executors if executor.image]
        return list(dict.fromkeys(named + self.nested_images))
