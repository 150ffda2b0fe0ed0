"""Web servers and S3 behind one interface, with retries and errors that hold no secrets."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from hpcwdl.transfer.urls import REMOTE_SCHEMES, TransferError, choosing_fields, redact, scheme_of

T = TypeVar("T")

RETRY_PAUSES = (0.5, 2.0, 6.0)
MAX_FOLDER_DEPTH = 40
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Facts(NamedTuple):
    """What a server tells of a file. Many leave some of it out."""

    size: int | None
    etag: str
    modified: str


class Remote:
    """One file or folder on a server."""

    def __init__(self, url: str, profile: str | None, listed: dict[str, Any] | None = None) -> None:
        self.url = url
        self.profile = profile
        self._listed = listed  # what the listing of its folder said of it

    def place(self) -> tuple[str, str]:
        """What identifies its folder, free of secrets, and its own name."""
        raise NotImplementedError

    def members(self) -> dict[str, "Remote"] | None:
        """A folder's files by relative path; None for a file."""
        raise NotImplementedError

    def _filesystem(self) -> Any:
        raise NotImplementedError

    def _is_transient(self, error: Exception) -> bool:
        raise NotImplementedError

    def download(self, path: str) -> None:
        self._call("fetch", lambda fs: fs.get_file(self.url, path))

    def read(self) -> bytes:
        return self._call("read", lambda fs: bytes(fs.cat_file(self.url)))

    def facts(self, *, retry: bool) -> Facts:
        """What the server says of a file without sending it."""
        told = self._listed or self._call("find", lambda fs: fs.info(self.url), retry=retry)
        told = {name.lower(): value for name, value in told.items()}
        return Facts(told.get("size"), str(told.get("etag") or ""), str(told.get("last-modified") or ""))

    def size(self) -> int:
        if self._listed:
            return int(self._listed["size"])
        size: int | None = self._call("find the size of", lambda fs: fs.size(self.url))
        if size is None:
            raise TransferError(f"cannot find the size of {redact(self.url)}: the server does not tell it")
        return size

    def _call(self, verb: str, action: Callable[[Any], T], *, retry: bool = True) -> T:
        pauses = iter(RETRY_PAUSES if retry else ())
        while True:
            try:
                return action(self._filesystem())
            except TransferError:
                raise
            except Exception as raised:  # the client libraries share no base class
                error = self._root_of(raised)
                if not (self._is_transient(error) and (pause := next(pauses, None)) is not None):
                    raise TransferError(f"cannot {verb} {redact(self.url)}: {_describe(error)}") from None
                time.sleep(pause)

    def _root_of(self, error: Exception) -> Exception:
        return error


class WebFile(Remote):
    """An http or https URL. One that ends in a slash is a folder, read from its index page."""

    def __init__(self, url: str) -> None:
        scheme, rest = url.partition("#")[0].split("://", 1)
        # What is already escaped stays as it is, or a signature would no longer match.
        super().__init__(f"{scheme.lower()}://" + quote(rest, safe="%/:?@!$&'()*+,;=[]"), None)

    def place(self) -> tuple[str, str]:
        parts = urlsplit(self.url)
        folder, _, name = parts.path.rstrip("/").rpartition("/")
        fields = choosing_fields(parts.query)
        server = f"{parts.scheme}://{parts.username or ''}@{parts.netloc.rpartition('@')[2]}"
        # An escaped slash is part of the folder, as in GitLab's and Google's download links.
        inner, _, name = unquote(name).rpartition("/")
        return f"{server}{unquote(folder)} {inner} {fields}", name or "index"

    def members(self) -> dict[str, Remote] | None:
        return dict(self._walk("")) if self.url.endswith("/") else None

    def _walk(self, prefix: str) -> Iterator[tuple[str, Remote]]:
        if prefix.count("/") > MAX_FOLDER_DEPTH:
            raise TransferError(f"{redact(self.url)} is more than {MAX_FOLDER_DEPTH} folders deep")
        for link in self._call("list", lambda fs: fs.ls(self.url, detail=False)):
            name = link.removeprefix(self.url).removeprefix("./")
            if not re.fullmatch(r"[^/?#:]+/?", name) or name.strip("/") in (".", ".."):
                continue  # a link for sorting, or to somewhere else
            member = WebFile(self.url + name)
            if name.endswith("/"):
                yield from member._walk(prefix + unquote(name))
            else:
                yield prefix + unquote(name), member

    def _filesystem(self) -> Any:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        client = {
            "trust_env": True,  # proxies and .netrc
            "auto_decompress": False,  # some servers label a .gz file as compressed in transit
            "headers": {"Accept-Encoding": "identity"},
            "timeout": aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300),
        }
        return HTTPFileSystem(encoded=True, simple_links=False, client_kwargs=client)

    def _root_of(self, error: Exception) -> Exception:
        """fsspec reports some failed requests as missing files."""
        cause = error.__cause__
        return cause if isinstance(error, FileNotFoundError) and isinstance(cause, Exception) else error

    def _is_transient(self, error: Exception) -> bool:
        import asyncio

        import aiohttp

        if isinstance(error, aiohttp.ClientResponseError):
            return error.status in _TRANSIENT_STATUSES
        broken = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
        return isinstance(error, broken) and not isinstance(error, aiohttp.ClientSSLError)


class S3Object(Remote):
    """An s3 URL. Its key is literal: `%`, `?` and `#` are ordinary characters."""

    def __init__(self, url: str, profile: str | None, listed: dict[str, Any] | None = None) -> None:
        super().__init__("s3://" + url.split("://", 1)[1], profile, listed)
        if redact(self.url) != self.url:
            raise TransferError(f"{redact(url)}: give S3 keys in an AWS profile, not in the URL")

    def place(self) -> tuple[str, str]:
        folder, _, name = self.url.rstrip("/").rpartition("/")
        return f"{folder} {self.profile}", name

    def members(self) -> dict[str, Remote] | None:
        prefix = self.url.rstrip("/").removeprefix("s3://") + "/"
        if not self.url.endswith("/") and self._call("find", lambda fs: fs.info(self.url))["type"] == "file":
            return None
        keys = self._call("list", lambda fs: fs.find(prefix, detail=True))
        if not keys:
            self._call("find", lambda fs: fs.info(prefix))
        return {
            key.removeprefix(prefix): S3Object(f"s3://{key}", self.profile, facts)
            for key, facts in keys.items()
            if key.startswith(prefix) and not key.endswith("/")
        }

    def upload(self, path: str, tagging: str) -> None:
        extra = {"Tagging": tagging} if tagging else {}
        self._call("deliver to", lambda fs: fs.put_file(path, self.url, **extra))

    def _filesystem(self) -> Any:
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise TransferError(f"{self.url} needs S3 support: pip install 'hpcwdl[s3]'") from None
        from fsspec.asyn import sync

        signed = S3FileSystem(profile=self.profile, use_listings_cache=False)
        signed.connect()
        if sync(signed.loop, signed.session.get_credentials):
            return signed
        return S3FileSystem(anon=True, use_listings_cache=False)  # public buckets need no account

    def _is_transient(self, error: Exception) -> bool:
        return False  # s3fs and botocore have already retried


def open_remote(url: str, profile: str | None) -> Remote:
    scheme = scheme_of(url)
    if scheme == "s3":
        return S3Object(url, profile)
    if scheme not in REMOTE_SCHEMES:
        raise TransferError(
            f"{redact(url)}: {scheme}:// is not supported; use http, https, s3, or a path on the cluster"
        )
    try:
        urlsplit(url).port  # noqa: B018 (reading it validates it)
    except ValueError:
        raise TransferError(f"{redact(url)} is not a valid URL") from None
    return WebFile(url)


def _describe(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "not found"
    if status := getattr(error, "status", None):
        return f"the server answered {status} {getattr(error, 'message', '')}".rstrip()
    words = re.sub(r"\w+://[^\s'\"]+", lambda found: redact(found[0]), str(error))
    return words or type(error).__name__
