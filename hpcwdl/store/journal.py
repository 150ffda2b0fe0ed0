"""Journals: each element reports in a file of its own, with one record a line.

It then adds its name to the run's list of updates, which saves readers from opening every journal. NFS may
lose a line of that list, so readers sometimes open all.
"""

import os

import msgspec
from msgspec import Struct, field

from hpcwdl import log, timing
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, Json
from hpcwdl.store.appending import OwnFile, append_to
from hpcwdl.store.folder import JobFolder, RunFolder
from hpcwdl.store.stamps import Stamp
from hpcwdl.store.values import digest
from hpcwdl.store.visibility import read_fresh

_SUFFIX = ".journal"
_NODE_FAULTS = (ErrorType.CONTAINER, ErrorType.NODE_FAILURE, ErrorType.COMMAND_FAILED)
_KILLS = (ErrorType.OUT_OF_MEMORY, ErrorType.TIMEOUT, ErrorType.CANCELLED, ErrorType.LOST)


class JournalRecord(Struct, omit_defaults=True):
    """One line of a journal. Its tag is in stored runs, and stays when its class is renamed."""

    time: float


class Began(JournalRecord, tag="Began"):
    """An element's first record."""

    cpus: int = 0  # as Slurm's variables have it


class Allocated(JournalRecord, tag="Allocated"):
    """What the scheduler has granted the element."""

    allocation: Allocation


class Started(JournalRecord, tag="Started"):
    """The element has claimed the attempt at this position. Those started together share a time."""

    position: int
    queue: int | None = None  # None is its array's own
    share: Allocation | None = None  # None is the whole allocation


class Fingerprint(Struct, omit_defaults=True):
    """All that decided a shard's result, as it was when the shard started."""

    parts: dict[str, str]  # digests of the task's meaning and of each input's value
    files: dict[str, Json] = {}  # for the inputs with files from outside, and the image: a mark for each file
    resources: dict[str, str] = {}  # what it asked for, as far as the command can see it
    never_reused: str = ""  # the reason, if there is one

    @property
    def key(self) -> str:
        """Equal for two shards if one can reuse the other's result."""
        return digest(msgspec.json.encode((self.parts, self.files, self.resources), order="sorted"))


class Finished(JournalRecord, tag="Finished"):
    """How an attempt went."""

    position: int
    failure: Failure | None = None
    outputs: dict[str, Json] = {}
    return_code: int = -1
    duration: float = -1  # of the commands
    peak_memory: int = 0
    cpu_seconds: float = 0
    killed: bool = False  # by SIGKILL; only the scheduler can say why
    is_suspect: bool = False  # hit by a memory kill that another shard may have caused
    queue: int | None = None  # as in Started
    output_paths: list[str] = []  # relative to the shard's folder where they lie in it
    fingerprint: Fingerprint | None = field(default=None, name="basis")
    output_stamps: dict[str, Stamp] = {}  # by path as above, or by URL
    tied: list[str] = []  # outputs that name another run's files, so that no command may be given them
    # See cache.format_1.
    format_1_fingerprint: dict[str, str] = field(default={}, name="fingerprint")
    format_1_output_stamp: str = field(default="", name="output_stamp")

    @property
    def is_node_fault(self) -> bool:
        """Whether its scratch folder, container or modules could not be set up, so that no command ran."""
        return self.failure is not None and self.duration < 0 and self.failure.error_type in _NODE_FAULTS

    @property
    def is_quick_failure(self) -> bool:
        """Whether it failed at once, as on a node that lacks a mount, or with a typo in its command."""
        by_itself = self.failure is not None and self.failure.error_type not in _KILLS and not self.killed
        return by_itself and self.duration < timing.QUICK_FAILURE


class Idle(JournalRecord, tag="Idle"):
    """The element has nothing to run, and waits briefly for a shard to become ready."""


class Trimming(JournalRecord, tag="Trimming"):
    """The element is about to cancel its array's pending elements, for which no shard is left."""


class Left(JournalRecord, tag="Left"):
    """The element runs no more shards."""

    troubled: bool = False  # it or a command was killed or stopped; the scheduler knows why


class Exited(JournalRecord, tag="Exited"):
    """The engine that the element ran after leaving has ended."""


AnyRecord = Began | Allocated | Started | Finished | Idle | Trimming | Left | Exited
_decode = msgspec.json.Decoder(AnyRecord).decode
_encode_lines = msgspec.json.Encoder().encode_lines


def element_name(job_id: str, index: int, restart: int) -> str:
    return f"{index}.{job_id}.{restart}"


def split_element_name(name: str) -> tuple[str, int, int]:
    index, _, rest = name.partition(".")
    job_id, _, restart = rest.rpartition(".")
    return job_id, int(index), int(restart)


def list_elements(job: JobFolder) -> list[str]:
    """The elements that have a journal."""
    try:
        names = os.listdir(job.path)
    except FileNotFoundError:
        names = []
    return [name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)]


def read_records(job: JobFolder, element: str, offset: int = 0) -> tuple[list[AnyRecord], int]:
    """The whole records from `offset` on, and the offset after them."""
    lines, offset = _read_lines(job.journal(element), offset)
    records = []
    for line in filter(None, lines):
        # A write that a full disk cut short; the writer has died since.
        try:
            records.append(_decode(line))
        except msgspec.DecodeError as error:
            log.note(f"passing over a line of {job.journal(element)}: {error}")
    return records, offset


def read_updates(run: RunFolder, offset: int) -> tuple[set[tuple[int, str]], int]:
    """The jobs and elements that were listed as updated since `offset`, and the offset after them."""
    lines, offset = _read_lines(run.updates, offset)
    updated = (line.decode(errors="replace").partition(" ") for line in set(lines))
    return {(int(job), element) for job, _, element in updated if job.isdecimal()}, offset


def _read_lines(path: str, offset: int) -> tuple[list[bytes], int]:
    try:
        content = read_fresh(path, offset)
    except FileNotFoundError:
        return [], offset
    # NFS shows a page that has not arrived yet as zeros.
    content = content.partition(b"\0")[0] if path.endswith(_SUFFIX) else content
    *lines, partial = content.split(b"\n")
    return lines, offset + len(content) - len(partial)


class Journal:
    """Writes one element's journal."""

    def __init__(self, run: RunFolder, job: int, element: str) -> None:
        self._file = OwnFile(run.job(job).journal(element))
        self._updates = run.updates
        self._update_line = f"{job} {element}\n".encode()

    def write(self, *records: AnyRecord) -> None:
        """After an OSError, the next call must begin with the same records."""
        self._file.write_through(_encode_lines(records))

    def announce(self) -> int:
        """Add this journal to the list of updates. Returns the list's offset after it."""
        with log.tolerating("add to the list of updated journals", OSError):
            return append_to(self._updates, self._update_line)
        return 0
