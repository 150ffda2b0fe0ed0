"""What a runner gets on the node to carry out one shard.

Each kind of shard has a `Runner`, which node.worker makes once for an element.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from hpcwdl.model import Allocation, Image, Json, Shard
from hpcwdl.store.folder import ShardFolder

UNWRITTEN = 0  # the modification time of an empty file that only gives a mount something to bind


class Mount(Struct, frozen=True):
    """A file or folder of the host that a container sees at another path."""

    source: str
    target: str
    writable: bool = False  # then the source need not exist until the command makes it
    temporary: bool = False  # what is in it is gone after the shard
    as_link: bool = False  # a link will do, and is better: the source is in the shard's folder


class Command(Struct):
    """One process to start, on the host or in a container. Its streams are paths on the host."""

    argv: Sequence[str]
    stdout: str  # appended to, as is stderr; the two may be one file
    stderr: str
    stdin: str | None = None
    workdir: str | None = None  # as the command sees it; None is the image's, or the shard's work folder
    env: dict[str, str] = {}  # added to the HPCWDL_* variables, TASK_INDEX and TMPDIR
    image: Image | None = None
    reads: Sequence[str] = ()  # inputs that a container must see, read-only, at their own paths
    mounts: Sequence[Mount] = ()
    modules: Sequence[str] = ()  # loaded where there is no container
    must_stop: Callable[[], bool] | None = None  # asked several times a second; True kills the command
    # It is hpcwdl's own command, to see what the last one left in its container. It is not measured or
    # recorded.
    follows_up: bool = False


class Attempt(Struct):
    """One try at a shard, with the functions that its runner uses to run commands."""

    shard: Shard
    folder: ShardFolder  # exists, with an empty work folder
    number: int  # from 0
    allocation: Allocation
    images: Sequence[Image]  # one for each of shard.images; none under --no-container
    tmpdir: str  # private and empty; removed afterwards
    # Runs a command to its end and gives its exit code, 128 + N after signal N. The node records the last
    # code, the time and the memory. Raises ShardError where the command cannot be started.
    execute: Callable[[Command], int]
    start_over: Callable[[], None] = lambda: None  # empties TMPDIR and what containers have kept
    mounts: Callable[[], Sequence[Mount]] = tuple  # what the last command's container had of the host
    # A runner adds these as it learns them; they are recorded after a failure too.
    outputs: dict[str, Json] = {}
    output_paths: list[str] = []  # the local files and folders among the outputs


class Runner(Protocol):
    """Carries out the shards of one kind."""

    def run(self, attempt: Attempt) -> None:
        """Carry the shard out and fill in the attempt's outputs. Raises ShardError."""

    def forget(self) -> None:
        """Drop what is kept only to make later shards quicker."""
