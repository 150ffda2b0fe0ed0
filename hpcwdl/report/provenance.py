"""A run's provenance: the program, the command line, the documents, the inputs and the images."""

from contextlib import suppress

from msgspec import Struct

from hpcwdl.model import Json
from hpcwdl.report.as_dict import AsDict
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo


class Invocation(Struct, AsDict, rename="camel"):
    """One call of `submit` or `resubmit`."""

    version: str  # of hpcwdl
    command: list[str]  # of the calling program, without secrets
    folder: str  # the current one
    user: str
    host: str
    time: float


class Document(Struct, AsDict):
    """A file that `submit` read: a workflow, an import, an inputs file, a sheet or a site file."""

    path: str
    sha256: str


class UsedImage(Struct, AsDict, frozen=True):
    """An image that shards ran in."""

    name: str
    digest: str | None


class Provenance(Struct, AsDict):
    """How a run was submitted. The stored record lacks the images, which come from the shards."""

    id: str
    submitted: Invocation | None = None  # None for a run of hpcwdl 0.1
    resubmitted: list[Invocation] = []
    documents: list[Document] = []
    inputs: dict[str, Json] = {}  # those of the whole run, without secrets
    images: list[UsedImage] = []


def read_provenance(run: RunFolder, info: RunInfo) -> Provenance:
    with suppress(FileNotFoundError):
        return read_record(run.submitted_as, Provenance)
    return Provenance(info.id)
