"""The interface to a file on a server, with the retries and the secret-free errors that all clients share."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from hpcwdl.transfer.urls import (
    Outage,
    Refusal,
    TransferError,
    redact,
    scheme_of,
)

T = TypeVar("T")

RETRY_PAUSES = (0.5, 2.0, 6.0)
RETRY_SECONDS = 60  # no new try begins this long after the last byte, so a timeout is not repeated
INFO_SECONDS = 45  # for a file's size and ETag, including the client library's own retries
CHUNK_BYTES = 1 << 20
REFUSING_STATUSES = (401, 403, 404, 410)
_FAILURES_FOR_AN_OUTAGE = 3  # failed URLs of one server in a row; fewer may be faults of those files
_OUTAGE_REMEMBERED_SECONDS = 60


class FileInfo(NamedTuple):
    """What a server reports of a file. Many leave some of it out."""

    size: int | None
    etag: str
    modified: str


class Body(NamedTuple):
    """A file as a server is sending it."""

    file_info: FileInfo  # of the whole file, as it is sent
    start: int  # of the first chunk; 0 where the server cannot start elsewhere
    encoding: str  # its Content-Encoding, if any
    chunks: Iterator[bytes]


class Outages:
    """Remembers which servers are down, so that their other URLs fail without timeouts and pauses."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[set[str], Outage, float]] = {}  # the URLs, the last cause, and when

    def of(self, server: str) -> Outage | None:
        urls, last, when = self._failures.get(server, ((), None, 0))
        is_down = (
            len(urls) >= _FAILURES_FOR_AN_OUTAGE and time.monotonic() - when < _OUTAGE_REMEMBERED_SECONDS
        )
        return last if is_down else None

    def add(self, server: str, url: str, outage: Outage) -> None:
        urls = self._failures.setdefault(server, (set(), outage, 0))[0]
        urls.add(url)
        self._failures[server] = urls, outage, time.monotonic()

    def end(self, server: str) -> None:
        self._failures.pop(server, None)


class Remote:
    """One file or folder on a server."""

    def __init__(self, url: str, profile: str | None, outages: Outages | None) -> None:
        self.url = url
        self.profile = profile
        self._outages = outages or Outages()
        self._listed: dict[str, Any] | None = None  # what the listing of its folder said of it
        self.retries = True

    @property
    def _server(self) -> str:
        """The same for all the URLs that one outage would hit."""
        return "/".join(redact(self.url).split("/")[:3])

    def place(self) -> tuple[str, str]:
        """A text that identifies its folder and holds no secrets, and its own name."""
        raise NotImplementedError

    def members(self) -> dict[str, "Remote"] | None:
        """A folder's files by relative path; None for a file."""
        raise NotImplementedError

    def check_access(self) -> None:
        """Raises Refusal if a download would, without downloading."""
        self.members()

    def _filesystem(self) -> Any:
        raise NotImplementedError

    def _is_transient(self, error: Exception) -> bool:
        raise NotImplementedError

    def open(self, start: int) -> AbstractContextManager[Body]:
        """Ask for the file from this byte on. Call it inside `with_retries`."""
        raise NotImplementedError

    def file_info(self) -> FileInfo:
        """What the server says of a file without sending it."""
        told = {name.lower(): value for name, value in (self._listed or self._info()).items()}
        return FileInfo(told.get("size"), str(told.get("etag") or ""), str(told.get("last-modified") or ""))

    def size(self) -> int:
        if self._listed:
            return int(self._listed["size"])
        size: int | None = self._call("find the size of", lambda fs: fs.size(self.url))
        if size is None:
            raise TransferError(f"cannot find the size of {redact(self.url)}: the server does not tell it")
        return size

    def _info(self) -> dict[str, Any]:
        return dict(self._call("find", lambda fs: fs.info(self.url, timeout=INFO_SECONDS)))

    def _call(self, verb: str, action: Callable[[Any], T]) -> T:
        return self.with_retries(verb, lambda: action(self._filesystem()))

    def with_retries(
        self, verb: str, action: Callable[[], T], *, progress: Callable[[], int] = int, retries: bool = True
    ) -> T:
        """Run `action`, retrying transient errors. A try that raises `progress` resets the count."""
        failures, furthest, since = 0, progress(), time.monotonic()
        server, cannot = self._server, f"cannot {verb} {redact(self.url)}"
        # A server that answers is still asked once: that is cheap, and this file may be there.
        if (known := self._outages.of(server)) and not known.answered:
            raise Outage(f"{cannot}: {known.cause}", known.cause, answered=False)
        while True:
            try:
                result = action()
            except TransferError:
                raise
            except Exception as raised:  # the client libraries share no base class
                error = self._underlying(raised)
                cause, status = self._describe(error), getattr(error, "status", None)
                if not self._is_transient(error):
                    refused = isinstance(error, FileNotFoundError | PermissionError)
                    kind = Refusal if refused or status in REFUSING_STATUSES else TransferError
                    raise kind(f"{cannot}: {cause}") from None
                if got_further := progress() > furthest:
                    failures, furthest, since = 0, progress(), time.monotonic()
                gives_up = failures == len(RETRY_PAUSES) or time.monotonic() - since > RETRY_SECONDS
                if (
                    gives_up
                    or not (retries and self.retries)
                    or (self._outages.of(server) and not got_further)
                ):
                    outage = Outage(f"{cannot}: {cause}", cause, answered=bool(furthest or status))
                    self._outages.add(server, self.url, outage)
                    raise outage from None
                time.sleep(RETRY_PAUSES[failures])
                failures += 1
            else:
                self._outages.end(server)
                return result

    def _describe(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "not found"
        if status := getattr(error, "status", None):
            answer = f"the server answered {status} {getattr(error, 'message', '')}".rstrip()
            return f"not found ({answer})" if status == 404 else answer
        message = re.sub(r"\w+://[^\s'\"]+", lambda found: redact(found[0]), str(error))
        return message or ("no answer in time" if "Timeout" in (name := type(error).__name__) else name)

    def _underlying(self, error: Exception) -> Exception:
        return error


class BucketObject(Remote):
    """An object in a bucket, or a folder of them. In a key, `%`, `?` and `#` are ordinary characters."""

    def __init__(
        self,
        url: str,
        profile: str | None,
        outages: Outages | None = None,
        listed: dict[str, Any] | None = None,
    ) -> None:
        self._scheme, path = f"{scheme_of(url)}://", url.split("://", 1)[1]
        super().__init__(self._scheme + path, profile, outages)
        self._listed = listed
        if redact(self.url) != self.url:
            raise TransferError(
                f"{redact(url)}: credentials go in an AWS profile or a Google key file, not in the URL"
            )
        self._bucket, _, self._key = path.partition("/")

    def place(self) -> tuple[str, str]:
        folder, _, name = self.url.rstrip("/").rpartition("/")
        return f"{folder} {self.profile}", name

    def members(self) -> dict[str, Remote] | None:
        prefix = self.url.rstrip("/").removeprefix(self._scheme) + "/"
        if not self.url.endswith("/") and self._info()["type"] == "file":
            return None
        keys = self._call("list", lambda fs: fs.find(prefix, detail=True))
        if not keys:
            self._call("find", lambda fs: fs.info(prefix))
        return {
            key.removeprefix(prefix): type(self)(self._scheme + key, self.profile, self._outages, file_info)
            for key, file_info in keys.items()
            if key.startswith(prefix) and not key.endswith("/")
        }


def parse_content_range(content_range: str) -> tuple[int, int | None]:
    """The first byte that is sent, and the size of the whole file."""
    found = re.fullmatch(r"bytes[ =](\d+)-\d+/(?:(\d+)|\*)", content_range.strip())
    if not found:
        raise ValueError(f"the server sent a part of the file, labelled {content_range!r}")
    return int(found[1]), int(found[2]) if found[2] else None


def is_broken_connection(error: Exception) -> bool:
    import asyncio

    import aiohttp

    broken = (
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
        asyncio.TimeoutError,
        ConnectionError,
    )
    return isinstance(error, broken) and not isinstance(error, aiohttp.ClientSSLError)
