"""Bringing URLs in."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from hpcwdl import log
from hpcwdl.store.files import read_bytes
from hpcwdl.store.stamps import content_digest
from hpcwdl.transfer.downloads import Download, all_downloads, record_of_copy, version_of_copy
from hpcwdl.transfer.once import digest, make_once
from hpcwdl.transfer.remote import Remote, open_remote
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import TransferError, local_path, redact

DOWNLOADS_AT_ONCE = 8
UNKNOWN_VERSION = "unknown"
# A time of change has whole seconds, so a file without an ETag is compared by content where that is quick.
_COMPARED_BYTES = 64 << 20


def fetch(url: str, downloads_folder: str, profile: str | None = None, aside: str | None = None) -> str:
    """The local path of a file or folder, downloaded unless it is there already. Local ones stay in place.

    With `aside`, `downloads_folder` is only read, and a new download goes there instead.
    """
    with _explained("fetch", url):
        if (path := local_path(url)) is not None:
            os.stat(path)
            return os.path.abspath(path)
        remote = open_remote(url, profile)
        place = _place(remote)
        if not os.path.exists(f"{downloads_folder}/{place}"):
            downloads_folder = aside or downloads_folder
            path = f"{downloads_folder}/{place}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with log.lasting(f"downloading {redact(url)}"):
                make_once(path, lambda draft: _download(remote, draft).save(downloads_folder))
        return f"{downloads_folder}/{place}"


def copy_of(url: str, downloads_folder: str, profile: str | None) -> str:
    """Where `fetch` puts it."""
    return f"{downloads_folder}/{_place(open_remote(url, profile))}"


def version_of(url: str, downloads_folder: str, profile: str | None) -> str:
    """What tells this content of a URL from another: of the run's copy, or else of what is there now."""
    with _explained("fetch", url):
        remote = open_remote(url, profile)
        path = f"{downloads_folder}/{_place(remote)}"
        if version := version_of_copy(path, downloads_folder) or _told_version(remote, remote.members()):
            return version
        fetch(url, downloads_folder, profile)
        return version_of_copy(path, downloads_folder) or content_digest(path)


def member_versions(url: str, downloads_folder: str, profile: str | None) -> dict[str, str]:
    """As `version_of`, for each entry directly in a folder."""
    with _explained("fetch", url):
        remote = open_remote(url, profile)
        path = f"{downloads_folder}/{_place(remote)}"
        if not (known := record_of_copy(path, downloads_folder)):
            told = _told_versions(remote.members() or {})
            if all(told.values()):
                return _with_digests(told, path)
            known = record_of_copy(fetch(url, downloads_folder, profile), downloads_folder)
        return known.members if known else _with_digests(told, path)


def adopt(urls: Iterable[tuple[str, str | None]], downloads_folder: str) -> None:
    """Record the source of each download that came from one of these URLs, each with its AWS profile."""
    for url, profile in urls:
        with suppress(TransferError, ValueError):
            path = copy_of(url, downloads_folder, profile)
            place = path.removeprefix(f"{downloads_folder}/")
            if os.path.exists(path) and not record_of_copy(path, downloads_folder):
                Download(url, profile, place, UNKNOWN_VERSION).save(downloads_folder)


def remote_version(url: str) -> str | None:
    """None if nothing is there, or the server does not tell."""
    with suppress(TransferError):
        remote = open_remote(url, None)
        return _told_version(remote, remote.members())
    return None


def fetch_changed(downloads_folder: str, notify: Callable[[str], None], *, missing_too: bool) -> None:
    """Fetch again each download whose URL now has another content. One that is out of reach stays."""

    def renew(known: Download) -> None:
        try:
            with _explained("fetch", known.url):
                if _renew(downloads_folder, known, missing_too):
                    notify(f"{redact(known.url)} has changed, and was fetched again")
        except TransferError as error:
            notify(f"{error}; the run goes on with what it fetched before")

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(renew, all_downloads(downloads_folder)))


def _renew(downloads_folder: str, known: Download, missing_too: bool) -> bool:
    remote, path = open_remote(known.url, known.profile), f"{downloads_folder}/{known.place}"
    present = os.path.exists(path)
    if (present or not missing_too) and _told_version(remote, remote.members()) == known.version:
        return False
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=os.path.dirname(path)) as drafts:
        now = _download(remote, draft := f"{drafts}/new")
        if present and (now.version == known.version or content_digest(draft) == content_digest(path)):
            if known.version == UNKNOWN_VERSION:
                now.save(downloads_folder)
            return False
        if os.path.isdir(path):
            os.rename(path, f"{drafts}/old")
        os.replace(draft, path)
        now.save(downloads_folder)
    return now.version != known.version


def _place(remote: Remote) -> str:
    folder, name = remote.place()
    return inside(digest(folder), name, redact(remote.url))


def _told_version(remote: Remote, members: dict[str, Remote] | None, *, retry: bool = True) -> str | None:
    """None where only the content can tell."""
    if members is not None:
        return _folder_version(_told_versions(members, retry=retry))
    size, etag, modified = remote.facts(retry=retry)
    if etag and not etag.startswith("W/"):
        return f"{size} {etag}"
    return f"{size} {modified}" if modified and size and size > _COMPARED_BYTES else None


def _told_versions(members: dict[str, Remote], *, retry: bool = True) -> dict[str, str | None]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        versions = pool.map(lambda member: _told_version(member, None, retry=retry), members.values())
        return dict(zip(members, versions, strict=True))


def _folder_version(told: dict[str, str | None]) -> str | None:
    return digest(repr(sorted(told.items()))) if all(told.values()) else None


def _with_digests(told: dict[str, str | None], copy: str) -> dict[str, str]:
    """For the entries directly in the folder. A subfolder counts by all its files."""
    versions: dict[str, str] = {}
    for name in sorted(told):
        entry, version = name.partition("/")[0], told[name] or content_digest(f"{copy}/{name}")
        versions[entry] = digest(f"{versions.get(entry, '')} {name} {version}")
    return versions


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


def _download(remote: Remote, draft: str) -> Download:
    members, version = remote.members(), None
    told: dict[str, str | None] = dict.fromkeys(members or ())
    # Asked first, so that a change during the download shows later. The download reports any fault.
    with suppress(TransferError):
        told = _told_versions(members, retry=False) if members else told
        version = _told_version(remote, None, retry=False) if members is None else _folder_version(told)
    if members is None:
        remote.download(draft)
    else:
        _download_folder(remote, members, draft)
    version = version or content_digest(draft)
    return Download(remote.url, remote.profile, _place(remote), version, _with_digests(told, draft))


def _download_folder(remote: Remote, members: dict[str, Remote], draft: str) -> None:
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
