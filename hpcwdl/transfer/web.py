"""Reading files and folders from web servers."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from hpcwdl.transfer.remote import (
    CHUNK_BYTES,
    REFUSING_STATUSES,
    Body,
    FileInfo,
    Outages,
    Remote,
    T,
    is_broken_connection,
    parse_content_range,
)
from hpcwdl.transfer.urls import TransferError, fields_without_signature, redact

CONNECT_SECONDS = 20
SILENCE_SECONDS = 120
MAX_FOLDER_DEPTH = 40
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE = 206, 416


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
        fields = fields_without_signature(parts.query)
        server = f"{parts.scheme}://{parts.username or ''}@{parts.netloc.rpartition('@')[2]}"
        # An escaped slash is part of the folder, as in GitLab's and Google's download links.
        inner, _, name = unquote(name).rpartition("/")
        return f"{server}{unquote(folder)} {inner} {fields}", name or "index"

    def members(self) -> dict[str, Remote] | None:
        return dict(self._walk("")) if self.url.endswith("/") and "?" not in self.url else None

    def check_access(self) -> None:
        self._run("fetch", self._check_access)

    async def _check_access(self, web: Any) -> None:
        """Ask with HEAD, since a link may allow only one download. A signed link needs a GET."""
        session = await web.set_session()
        async with session.head(web.encode_url(self.url), allow_redirects=True) as response:
            if response.status in REFUSING_STATUSES:
                (await self._get(web, 0)).close()

    def _run(self, verb: str, action: Callable[[Any], Awaitable[T]]) -> T:
        from fsspec.asyn import sync

        result: T = self._call(verb, lambda web: sync(web.loop, action, web))
        return result

    async def _list(self, web: Any) -> list[str]:
        session = await web.set_session()
        async with session.get(web.encode_url(self.url), auto_decompress=True, raise_for_status=True) as page:
            names = dict.fromkeys(_index_entries(await page.text(errors="replace"), self.url, str(page.url)))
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
                start, size = parse_content_range(headers.get("Content-Range", ""))
            file_info = FileInfo(size, headers.get("ETag", ""), headers.get("Last-Modified", ""))
            yield Body(
                file_info, start, headers.get("Content-Encoding", ""), _chunks(web.loop, response.content)
            )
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
            "read_bufsize": CHUNK_BYTES,
            "timeout": aiohttp.ClientTimeout(None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        }
        return HTTPFileSystem(encoded=True, simple_links=False, client_kwargs=client)

    def _underlying(self, error: Exception) -> Exception:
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


def _chunks(loop: Any, stream: Any) -> Iterator[bytes]:
    from fsspec.asyn import sync

    try:
        yield from iter(partial(sync, loop, stream.readany), b"")
    except Exception:
        # Once a connection has broken, aiohttp holds back what had come before.
        yield from getattr(stream, "_buffer", ()) if stream.exception() else ()
        raise


class _Links(HTMLParser):
    """Collects where a page's links lead."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _index_entries(page: str, asked: str, served: str) -> Iterator[str]:
    """The names on an index page, URL-encoded, a subfolder's with a slash. `served` is after redirects."""
    folders = {(each.hostname, _folder_of(each.path)) for each in map(urlsplit, (asked, served))}
    (links := _Links()).feed(page)
    for target in links.targets:
        with suppress(ValueError):  # no URL at all
            link = urlsplit(urljoin(served, target))
            name = (path := link.path.removesuffix("/")).rpartition("/")[2]
            # The others are for sorting, or lead somewhere else.
            if name and not (link.query or link.fragment) and (link.hostname, _folder_of(path)) in folders:
                yield name + link.path.removeprefix(path)


def _folder_of(path: str) -> str:
    return unquote(path.rpartition("/")[0])
