"""A run's transfers as files: the lists that fetchers work through, their progress, and each outcome."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from hpcwdl import log
from hpcwdl.model import Image, Source
from hpcwdl.store.files import mark, read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.transfer.urls import redact

FAULT = "fault"  # among the outputs of a shard that fetches: why it did not get through its list
_HEARTBEAT_BYTES = 4096


class Transfer(Struct, frozen=True, array_like=True):
    """One thing to fetch. A "version" only records which content a URL has, for --reuse."""

    kind: Literal["file", "version", "image"]
    names: tuple[str, ...]  # the URL; for an image its acceptable names, best first
    profile: str | None = None  # of AWS credentials

    @property
    def id(self) -> str:
        return digest(msgspec.json.encode(self))

    @property
    def shown(self) -> str:
        return " or ".join(map(redact, self.names))


def files_at(sources: Iterable[Source], *, versions_only: bool = False) -> list[Transfer]:
    return [Transfer("version" if versions_only else "file", (url,), profile) for url, profile in sources]


def images_named(choices: Iterable[tuple[str, ...]]) -> list[Transfer]:
    return [Transfer("image", names) for names in choices]


class Outcome(Struct, omit_defaults=True):
    """How a transfer has ended."""

    id: str
    failure: str = ""
    image: Image | None = None
    final: bool = True  # False if it failed on the submitting host, and a job should try it later


class ActiveTransfer(Struct):
    """A transfer that is under way."""

    name: str
    done: int  # bytes
    size: int | None


class Fetching(Struct):
    """How far the transfers of one list, or of several, have come."""

    total: int = 0
    finished: int = 0
    active: list[ActiveTransfer] = []


class FetcherHeartbeat(Struct):
    """A fetcher's latest sign that it is running, with its progress."""

    process: str  # as in hpcwdl.liveness
    time: float  # on its host's clock
    fetching: Fetching


class TransferFolder:
    """`state/transfers`, which only the owner can read, since URLs may be signed.

    An epoch is the time between two resubmissions. Each has its own outcomes, so failures are tried again.
    """

    def __init__(self, run: RunFolder) -> None:
        self.path = f"{run.state}/transfers"
        self._heartbeats = f"{self.path}/beats"
        self.log = f"{self.path}/fetcher.log"

    def write_list(self, name: str, transfers: Sequence[Transfer], epoch: int) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        os.makedirs(self._heartbeats, exist_ok=True)
        mark(self._outcomes(epoch))  # or NFS might remember that it was not there
        write_atomically(f"{self.path}/{name}.json", msgspec.json.encode(transfers))

    def read_list(self, name: str) -> list[Transfer]:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(read_bytes(f"{self.path}/{name}.json"), type=list[Transfer])
        return []

    def add_outcome(self, outcome: Outcome, epoch: int) -> None:
        """NFS may lose a line. The transfer is then listed again, and found to be done."""
        with open(self._outcomes(epoch), "ab") as stream:
            stream.write(b"\n" + msgspec.json.encode(outcome) + b"\n")

    def read_outcomes(self, epoch: int, offset: int = 0) -> tuple[list[Outcome], int]:
        """Those from `offset` on, and the offset after them."""
        try:
            whole = read_bytes(self._outcomes(epoch), offset).rpartition(b"\n")[0]
        except FileNotFoundError:
            return [], offset
        outcomes = []
        for line in filter(None, whole.split(b"\n")):
            with log.tolerating("read a transfer's outcome", msgspec.DecodeError):  # cut short by a full disk
                outcomes.append(msgspec.json.decode(line, type=Outcome))
        return outcomes, offset + len(whole)

    def write_beat(self, name: str, beat: FetcherHeartbeat, *, first: bool = False) -> None:
        """Written in place, since other hosts see a renamed file late."""
        file = os.open(f"{self._heartbeats}/{name}", os.O_WRONLY | os.O_CREAT * first, 0o666)
        try:
            content = msgspec.json.encode(beat)
            os.write(file, content.ljust(max(_HEARTBEAT_BYTES, os.fstat(file).st_size)))
        finally:
            os.close(file)

    def read_beat(self, name: str) -> FetcherHeartbeat | None:
        """None if it is being written. Raises FileNotFoundError once the fetcher has exited."""
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(read_bytes(f"{self._heartbeats}/{name}"), type=FetcherHeartbeat)
        return None

    def remove_beat(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._heartbeats}/{name}")

    def beating(self) -> list[str]:
        """The names of the lists whose fetchers have started and not exited."""
        with suppress(FileNotFoundError, PermissionError):
            return sorted(os.listdir(self._heartbeats))
        return []

    def fetching(self) -> Fetching | None:
        """The progress of all fetchers together. None if none is running."""
        whole = Fetching()
        for name in self.beating():
            with suppress(FileNotFoundError):
                if beat := self.read_beat(name):
                    whole.total += beat.fetching.total
                    whole.finished += beat.fetching.finished
                    whole.active += beat.fetching.active
        return whole if whole.total else None

    def unneeded(self, epoch: int) -> str:
        """The path of a marker that tells fetchers to stop, because no shard needs anything more."""
        return f"{self.path}/unneeded-{epoch}"

    def _outcomes(self, epoch: int) -> str:
        return f"{self.path}/outcomes-{epoch}"
