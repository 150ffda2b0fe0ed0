"""Web servers and S3 behind one interface, with retries and errors that hold no secrets."""

import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from hpcwdl.transfer.index_page import entries_of
from hpcwdl.transfer.urls import (
    Outage,
    Refusal,
    TransferError,
    choosing_fields,
    redact,
    scheme_of,
)

T = TypeVar("T")

RETRY_PAUSES = (0.5, 2.0, 6.0)
RETRY_SECONDS = 60  # no new try begins this long after the last byte, so a timeout is not repeated
CONNECT_SECONDS = 20
SILENCE_SECONDS = 120
QUESTION_SECONDS = 45  # for what a server tells of a file, with all the tries that its library makes
MAX_FOLDER_DEPTH = 40
REQUESTER_PAYS = "HPCWDL_REQUESTER_PAYS"  # names the buckets whose charges the user accepts
_CHUNK_BYTES = 1 << 20
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_REFUSING_STATUSES = (401, 403, 404, 410)
_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE = 206, 416
_FAILURES_OF_AN_OUTAGE = 3  # URLs of one server in a row; fewer may be faults of those files
_OUTAGE_REMEMBERED_SECONDS = 60
# The checksums that AWS's library adds by default are refused by Ceph and most other providers.
_S3_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


class Facts(NamedTuple):
    """What a server tells of a file. Many leave some of it out."""

    size: int | None
    etag: str
    modified: str


class Body(NamedTuple):
    """A file as a server is sending it."""

    facts: Facts  # of the whole file, as it is sent
    start: int  # of the first chunk; 0 where the server cannot start elsewhere
    encoding: str  # its Content-Encoding, if any
    chunks: Iterator[bytes]


class Outages:
    """Spares each further URL of a server that is down its own timeouts and pauses."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[set[str], Outage, float]] = {}  # the URLs, the last cause, and when

    def of(self, server: str) -> Outage | None:
        urls, last, when = self._failures.get(server, ((), None, 0))
        is_down = len(urls) >= _FAILURES_OF_AN_OUTAGE and time.monotonic() - when < _OUTAGE_REMEMBERED_SECONDS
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
        """What identifies its folder, free of secrets, and its own name."""
        raise NotImplementedError

    def members(self) -> dict[str, "Remote"] | None:
        """A folder's files by relative path; None for a file."""
        raise NotImplementedError

    def look(self) -> None:
        """Raises Refusal if a download would."""
        self.members()

    def _filesystem(self) -> Any:
        raise NotImplementedError

    def _is_transient(self, error: Exception) -> bool:
        raise NotImplementedError

    def open(self, start: int) -> AbstractContextManager[Body]:
        """Ask for the file from this byte on. It belongs inside `attempt`."""
        raise NotImplementedError

    def facts(self) -> Facts:
        """What the server says of a file without sending it."""
        told = {name.lower(): value for name, value in (self._listed or self._info()).items()}
        return Facts(told.get("size"), str(told.get("etag") or ""), str(told.get("last-modified") or ""))

    def size(self) -> int:
        if self._listed:
            return int(self._listed["size"])
        size: int | None = self._call("find the size of", lambda fs: fs.size(self.url))
        if size is None:
            raise TransferError(f"cannot find the size of {redact(self.url)}: the server does not tell it")
        return size

    def _info(self) -> dict[str, Any]:
        return dict(self._call("find", lambda fs: fs.info(self.url, timeout=QUESTION_SECONDS)))

    def _call(self, verb: str, action: Callable[[Any], T]) -> T:
        return self.attempt(verb, lambda: action(self._filesystem()))

    def attempt(
        self, verb: str, action: Callable[[], T], *, progress: Callable[[], int] = int, retries: bool = True
    ) -> T:
        """Try until it works. A try after which `progress` is higher than ever does not count."""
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
                error = self._root_of(raised)
                cause, status = self._describe(error), getattr(error, "status", None)
                if not self._is_transient(error):
                    refused = isinstance(error, FileNotFoundError | PermissionError)
                    kind = Refusal if refused or status in _REFUSING_STATUSES else TransferError
                    raise kind(f"{cannot}: {cause}") from None
                if got_further := progress() > furthest:
                    failures, furthest, since = 0, progress(), time.monotonic()
                spent = failures == len(RETRY_PAUSES) or time.monotonic() - since > RETRY_SECONDS
                if spent or not (retries and self.retries) or (self._outages.of(server) and not got_further):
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
        words = re.sub(r"\w+://[^\s'\"]+", lambda found: redact(found[0]), str(error))
        return words or ("no answer in time" if "Timeout" in (name := type(error).__name__) else name)

    def _root_of(self, error: Exception) -> Exception:
        return error


class WebFile(Remote):
    """An http or https URL. One that ends in a slash is a folder, read from its index page."""

    def __init__(self, url: str, outages: Outages | None) -> None:
        scheme, rest = url.partition("#")[0].split("://", 1)
        # What is already escaped stays as it is, or a signature would no longer match.
        super().__init__(f"{scheme.lower()}://" + quote(rest, safe="%/:?@!$&'()*+,;=[]"), None, outages)
        self.headers: dict[str, str] = {}  # for its download

    def place(self) -> tuple[str, str]:
        parts = urlsplit(self.url)
        folder, _, name = parts.path.rstrip("/").rpartition("/")
        fields = choosing_fields(parts.query)
        server = f"{parts.scheme}://{parts.username or ''}@{parts.netloc.rpartition('@')[2]}"
        # An escaped slash is part of the folder, as in GitLab's and Google's download links.
        inner, _, name = unquote(name).rpartition("/")
        return f"{server}{unquote(folder)} {inner} {fields}", name or "index"

    def members(self) -> dict[str, Remote] | None:
        return dict(self._walk("")) if self.url.endswith("/") and "?" not in self.url else None

    def look(self) -> None:
        self._run("fetch", self._look)

    async def _look(self, web: Any) -> None:
        """A link may be good for one download only. A signed one refuses all but a download."""
        session = await web.set_session()
        async with session.head(web.encode_url(self.url), allow_redirects=True) as response:
            if response.status in _REFUSING_STATUSES:
                (await self._get(web, 0)).close()

    def _run(self, verb: str, action: Callable[[Any], Awaitable[T]]) -> T:
        from fsspec.asyn import sync

        result: T = self._call(verb, lambda web: sync(web.loop, action, web))
        return result

    async def _list(self, web: Any) -> list[str]:
        session = await web.set_session()
        async with session.get(web.encode_url(self.url), auto_decompress=True, raise_for_status=True) as page:
            names = dict.fromkeys(entries_of(await page.text(errors="replace"), self.url, str(page.url)))
        if not (names or "html" in page.content_type):
            raise ValueError("it ends in a slash, as a folder does, but the server sends no index page")
        return list(names)

    def _walk(self, prefix: str) -> Iterator[tuple[str, Remote]]:
        if prefix.count("/") > MAX_FOLDER_DEPTH:
            raise TransferError(f"{redact(self.url)} is more than {MAX_FOLDER_DEPTH} folders deep")
        for name in self._run("list", self._list):
            member = WebFile(self.url + name, self._outages)
            if name.endswith("/"):
                yield from member._walk(prefix + unquote(name))
            else:
                yield prefix + unquote(name), member

    @contextmanager
    def open(self, start: int) -> Iterator[Body]:
        from fsspec.asyn import sync

        web = self._filesystem()
        response = sync(web.loop, self._get, web, start)
        try:
            headers, start, size = response.headers, 0, response.content_length
            if response.status == _PARTIAL_CONTENT:
                start, size = _read_range(headers.get("Content-Range", ""))
            facts = Facts(size, headers.get("ETag", ""), headers.get("Last-Modified", ""))
            yield Body(facts, start, headers.get("Content-Encoding", ""), _chunks(web.loop, response.content))
        finally:
            web.loop.call_soon_threadsafe(response.release)

    async def _get(self, web: Any, start: int) -> Any:
        session = await web.set_session()
        headers = self.headers | ({"Range": f"bytes={start}-"} if start else {})
        response = await session.get(web.encode_url(self.url), headers=headers)
        if start and response.status == _RANGE_NOT_SATISFIABLE:  # the file has become shorter
            response.release()
            return await self._get(web, 0)
        response.raise_for_status()
        return response

    def _filesystem(self) -> Any:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        client = {
            "trust_env": True,  # proxies and .netrc
            "auto_decompress": False,  # some servers label a .gz file as compressed in transit
            "headers": {"Accept-Encoding": "identity"},
            "requote_redirect_url": False,  # or a signature in it would no longer match
            "read_bufsize": _CHUNK_BYTES,
            "timeout": aiohttp.ClientTimeout(None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        }
        return HTTPFileSystem(encoded=True, simple_links=False, client_kwargs=client)

    def _root_of(self, error: Exception) -> Exception:
        """fsspec reports some failed requests as missing files. What a proxy says is no server's answer."""
        import aiohttp

        if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return ConnectionError(f"the proxy answered {error.status} {error.message}")
        return error

    def _is_transient(self, error: Exception) -> bool:
        import aiohttp

        if isinstance(error, aiohttp.ClientResponseError):
            return error.status in _TRANSIENT_STATUSES
        return is_broken_connection(error)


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
            key.removeprefix(prefix): type(self)(self._scheme + key, self.profile, self._outages, facts)
            for key, facts in keys.items()
            if key.startswith(prefix) and not key.endswith("/")
        }


class S3Object(BucketObject):
    """An s3 URL."""

    @contextmanager
    def open(self, start: int) -> Iterator[Body]:
        from fsspec.asyn import sync

        s3 = self._filesystem()
        get = partial(s3.call_s3, "get_object", Bucket=self._bucket, Key=self._key, **s3.req_kw)
        start *= start < (s3.size(self.url) if start else 0)  # the object may have become shorter
        answer = get(Range=f"bytes={start}-") if start else get()
        try:
            start, size = 0, answer["ContentLength"]
            if "ContentRange" in answer:
                start, size = _read_range(answer["ContentRange"])
            chunks = iter(partial(sync, s3.loop, answer["Body"].read, _CHUNK_BYTES), b"")
            # As with AWS's own tools, an object is what was stored, whatever encoding it is labelled with.
            yield Body(Facts(size, answer.get("ETag", ""), ""), start, "", chunks)
        finally:
            s3.loop.call_soon_threadsafe(answer["Body"].close)

    def upload(self, path: str, tagging: str) -> None:
        extra = {"Tagging": tagging} if tagging else {}
        self._call("deliver to", lambda fs: fs.put_file(path, self.url, **extra))

    def remove(self) -> None:
        self._call("remove", lambda fs: fs.rm_file(self.url))

    def _filesystem(self) -> Any:
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise TransferError(f"{self.url} needs S3 support: pip install 'hpcwdl[s3]'") from None
        from fsspec.asyn import sync

        config = dict.fromkeys(_S3_CHECKSUM_SETTINGS, "when_required")
        config = {name: value for name, value in config.items() if f"AWS_{name.upper()}" not in os.environ}
        options = {"use_listings_cache": False, "config_kwargs": config}
        signed = S3FileSystem(profile=self.profile, requester_pays=self._is_paid_for, **options)
        signed.connect()
        if sync(signed.loop, signed.session.get_credentials):
            return signed
        return S3FileSystem(anon=True, **options)  # public buckets need no account

    @property
    def _is_paid_for(self) -> bool:
        return self._bucket in os.environ.get(REQUESTER_PAYS, "").replace(",", " ").split()

    def _describe(self, error: Exception) -> str:
        words = super()._describe(error)
        if isinstance(error, PermissionError) and not self._is_paid_for:
            words += f"; if the bucket charges its readers, accept that with {REQUESTER_PAYS}={self._bucket}"
        return words

    def _is_transient(self, error: Exception) -> bool:
        from botocore import exceptions

        unreached = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(error, unreached):
            return not isinstance(error, exceptions.SSLError)
        return is_broken_connection(error)


def _chunks(loop: Any, stream: Any) -> Iterator[bytes]:
    from fsspec.asyn import sync

    try:
        yield from iter(partial(sync, loop, stream.readany), b"")
    except Exception:
        # Once a connection has broken, aiohttp holds back what had come before.
        yield from getattr(stream, "_buffer", ()) if stream.exception() else ()
        raise


def _read_range(content_range: str) -> tuple[int, int | None]:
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
