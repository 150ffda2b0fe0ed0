"""What decides a shard's result, in terms that do not depend on its kind of document.

Each kind of shard has a `Describer`, which cache.fingerprints makes from the run's folder.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from hpcwdl.model import Json, Shard


class Given(Struct):
    """One input of a shard."""

    value: Json  # a large one is a reference: see store.values
    paths: Callable[[Json], list[str]]  # finds the files and folders in the whole value


class Description(Struct):
    """What decides one shard's result.

    Its names tell the user why a result was not reused: "task text", "input reads".
    """

    settings: dict[str, str]  # digests of the task's meaning and of whatever else is not an input
    inputs: dict[str, Given]
    urls: list[tuple[str, str | None]] = []  # inputs that the node fetches, each with its AWS profile
    url_patterns: dict[str, list[str]] = {}  # for the folders among those of which it takes only some files
    writes: list[str] = []  # where it puts files outside its own folder
    batch_writes: Callable[[], list[str]] | None = None  # the same of all shards, if none waits for another
    staging_folder: str = ""  # the one among those where it lays out the inputs of later shards
    resources: tuple[str, ...] = ()  # the fields of its request that the command can see
    never_reused: str = ""  # the reason, if there is one
    indexes_only: bool = False  # of an input's companions, the command finds no others
    names_folders: bool = False  # a file that the workflow wrote may stand for folders too


class Describer(Protocol):
    """Describes the shards of one run."""

    def describe(self, shard: Shard) -> Description: ...

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        """The paths and URLs that a shard with these outputs has sent files to."""
