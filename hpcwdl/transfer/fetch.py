"""Bringing URLs in."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from hpcwdl.store.files import read_bytes
from hpcwdl.transfer.once import digest, make_once
from hpcwdl.transfer.remote import Remote, open_remote
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import TransferError, local_path, redact

DOWNLOADS_AT_ONCE = 8


def fetch(url: str, downloads_folder: str, profile: str | None = None, aside: str | None = None) -> str:
    """The local path of a file or folder, downloaded unless it is there already. Local ones stay in place.

    With `aside`, `downloads_folder` is only read, and a new download goes there instead.
    """
    with _explained("fetch", url):
        if (path := local_path(url)) is not None:
            os.stat(path)
            return os.path.abspath(path)
        remote = open_remote(url, profile)
        folder, name = remote.place()
        path = inside(os.path.join(downloads_folder, digest(folder)), name, redact(url))
        if not os.path.exists(path):
            path = aside + path.removeprefix(downloads_folder) if aside else path
            os.makedirs(os.path.dirname(path), exist_ok=True)
            make_once(path, lambda draft: _download(remote, draft))
        return path


def read_url(url: str) -> bytes:
    with _explained("read", url):
        path = local_path(url)
        return open_remote(url, None).read() if path is None else read_bytes(path)


def size_of(url_or_path: str, profile: str | None = None) -> int:
    """The bytes in a file, or in all the files of a folder."""
    with _explained("find the size of", url_or_path):
        path = local_path(url_or_path)
        if path is None:
            remote = open_remote(url_or_path, profile)
            members = remote.members()
            return remote.size() if members is None else sum(member.size() for member in members.values())
        if os.path.isdir(path):
            return sum(entry.stat().st_size for _, entry in walk(path) if entry.is_file())
        return os.path.getsize(path)


def _download(remote: Remote, draft: str) -> None:
    members = remote.members()
    if members is None:
        remote.download(draft)
        return
    paths = {inside(draft, name, redact(remote.url)): member for name, member in members.items()}
    os.mkdir(draft)
    for folder in {os.path.dirname(path) for path in paths}:
        os.makedirs(folder, exist_ok=True)
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(lambda path: paths[path].download(path), paths))


@contextmanager
def _explained(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"cannot {verb} {redact(url)}: {error.strerror}") from None
