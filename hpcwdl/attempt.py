"""What a runner gets on the node to carry out one shard.

The modules wdl.runner and tes.runner each have a class `Runner`, made once an element from the run's folder.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from hpcwdl.model import Allocation, Image, Json, Shard
from hpcwdl.store.folder import ShardFolder


class Mount(Struct, frozen=True):
    """A file or folder of the host that a container sees at another path."""

    source: str
    target: str
    writable: bool = False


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


class Attempt(Struct):
    shard: Shard
    folder: ShardFolder  # exists, with an empty work folder
    number: int  # from 0
    allocation: Allocation
    images: Sequence[Image]  # one for each of shard.images; none under --no-container
    tmpdir: str  # private and empty; removed afterwards
    # Runs a command to its end and gives its exit code, 128 + N after signal N. The node records the last
    # code, the time and the memory. Raises ShardError where the command cannot be started.
    execute: Callable[[Command], int]
    # A runner adds these as it learns them; they are recorded after a failure too.
    outputs: dict[str, Json] = {}
    output_paths: list[str] = []  # the local files and folders among the outputs


class Runner(Protocol):
    def run(self, attempt: Attempt) -> None:
        """Carry the shard out and fill in the attempt's outputs. Raises ShardError."""
