"""Downloading URLs into a run's folder or the cache, and telling whether they have changed.

A URL's version is a text that differs whenever its content does: its ETag, its size and time, or a digest.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.store.files import read_bytes
from hpcwdl.store.once import make_once, name_digest
from hpcwdl.store.stamps import content_digest, stamp
from hpcwdl.transfer.downloads import Download, record_of_copy, version_of_copy
from hpcwdl.transfer.lists import Transfer
from hpcwdl.transfer.opening import open_remote
from hpcwdl.transfer.remote import FileInfo, Outages, Remote
from hpcwdl.transfer.resume import Meter, PartialFile, read_whole
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import Outage, TransferError, local_path, redact

DOWNLOADS_AT_ONCE = 8
UNKNOWN_VERSION = "unknown"
# Last-Modified has only whole seconds, so up to this size a file without an ETag is compared by content.
_COMPARED_BYTES = 64 << 20
_OUTAGES = Outages()  # shared by the questions about versions, which the engine asks for each shard


def fetch(url: str, downloads_folder: str, profile: str | None = None, aside: str | None = None) -> str:
    """The local path of a file or folder, downloaded unless it is there already. Local ones stay in place.

    With `aside`, `downloads_folder` is only read, and a new download goes there instead.
    """
    with _as_transfer_error("fetch", url):
        if (path := local_path(url)) is not None:
            os.stat(path)
            return os.path.abspath(path)
    if aside and not os.path.exists(copy_of(url, downloads_folder, profile)):
        downloads_folder = aside
    return download(open_remote(url, profile), downloads_folder, Meter())


def download(remote: Remote, downloads_folder: str, meter: Meter, cache: str | None = None) -> str:
    """As `fetch`. A copy that `pull` has put in `cache` is used, unless the server has another version."""
    path = f"{downloads_folder}/{_relative_path(remote)}"

    def produce(draft: str) -> None:
        taken = _from_cache(remote, cache, draft) if cache else None
        (taken or _download(remote, downloads_folder, draft, meter)).save(downloads_folder)

    if not os.path.exists(path):
        with _as_transfer_error("fetch", remote.url):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            make_once(path, produce)
    return path


def learn_version(remote: Remote, downloads_folder: str, meter: Meter, cache: str | None = None) -> None:
    """Record a URL's version. It is downloaded only if the server reports none."""
    if record_of_copy(f"{downloads_folder}/{_relative_path(remote)}", downloads_folder):
        return
    with _as_transfer_error("fetch", remote.url):
        with suppress(TransferError):  # the download reports any fault
            members = remote.members()
            reported = _server_versions(members or {})
            version = _server_version(remote, None) if members is None else _folder_version(reported)
            if version:
                known = Download(
                    remote.url, remote.profile, _relative_path(remote), version, _entry_versions(reported, "")
                )
                known.save(downloads_folder)
                return
        download(remote, downloads_folder, meter, cache)


def pull(remote: Remote, cache: str, meter: Meter) -> str:
    """See that the cache has the URL's present content, and give the path of that copy."""
    path = f"{cache}/{_relative_path(remote)}"
    with _as_transfer_error("fetch", remote.url):
        known = _intact_in_cache(path, cache)
        if known and _server_version(remote, remote.members()) == known.version:
            return path
        made: list[Download] = []
        with _replacing(path) as draft:
            # Two pulls of one URL would take each other's partial file.
            lock = f"{cache}/.lock-{name_digest(_relative_path(remote))}"
            make_once(draft, lambda own: made.append(_download(remote, cache, own, meter)), lock=lock)
        replace(made[-1], stamp=str(stamp(path))).save(cache)
    return path


def _intact_in_cache(path: str, cache: str) -> Download | None:
    """The record of a copy in the cache, unless that copy has been changed since."""
    with suppress(PermissionError):  # another user's record
        known = record_of_copy(path, cache)
        return known if known and known.stamp == str(stamp(path)) else None
    return None


def _from_cache(remote: Remote, cache: str, draft: str) -> Download | None:
    if not (known := _intact_in_cache(path := f"{cache}/{_relative_path(remote)}", cache)):
        return None
    try:
        if _server_version(remote, remote.members()) != known.version:
            return None
    except Outage as outage:
        if outage.answered:  # a busy server may well have another version
            raise
        log.note(f"using the copy that `hpcwdl pull` has made: {outage}")
    if os.path.isdir(path):
        shutil.copytree(path, draft, copy_function=_link_or_copy)
    else:
        _link_or_copy(path, draft)
    return replace(known, url=remote.url, stamp="")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # they are on different filesystems
        shutil.copyfile(source, target)


def copy_of(url: str, downloads_folder: str, profile: str | None) -> str:
    """The path where `fetch` puts a URL, whether or not it is there yet."""
    return f"{downloads_folder}/{_relative_path(open_remote(url, profile))}"


def is_there(transfer: Transfer, downloads_folder: str) -> bool:
    """Whether a transfer of a file or a version has been done."""
    with suppress(TransferError):  # the fetcher will say what is wrong with the URL
        path = copy_of(transfer.names[0], downloads_folder, transfer.profile)
        return os.path.exists(path) or bool(
            transfer.kind == "version" and record_of_copy(path, downloads_folder)
        )
    return False


def version_of(url: str, downloads_folder: str, profile: str | None) -> str:
    """A URL's version: that of the run's copy, or else the server's."""
    with _as_transfer_error("fetch", url):
        remote = open_remote(url, profile, _OUTAGES)
        path = f"{downloads_folder}/{_relative_path(remote)}"
        if version := version_of_copy(path, downloads_folder) or _server_version(remote, remote.members()):
            return version
        return content_digest(_existing(path, url))


def member_versions(url: str, downloads_folder: str, profile: str | None) -> dict[str, str]:
    """As `version_of`, for each entry directly in a folder."""
    with _as_transfer_error("fetch", url):
        remote = open_remote(url, profile, _OUTAGES)
        path = f"{downloads_folder}/{_relative_path(remote)}"
        if known := record_of_copy(path, downloads_folder):
            return known.members
        reported = _server_versions(remote.members() or {})
        return _entry_versions(reported, path if all(reported.values()) else _existing(path, url))


def _existing(copy: str, url: str) -> str:
    if not os.path.exists(copy):
        raise TransferError(f"only a download would tell whether {redact(url)} has changed")
    return copy


def record_sources(urls: Iterable[tuple[str, str | None]], downloads_folder: str) -> None:
    """Record the source of each download that came from one of these URLs, each with its AWS profile."""
    for url, profile in urls:
        with suppress(TransferError, ValueError):
            path = copy_of(url, downloads_folder, profile)
            place = path.removeprefix(f"{downloads_folder}/")
            if os.path.exists(path) and not record_of_copy(path, downloads_folder):
                Download(url, profile, place, UNKNOWN_VERSION).save(downloads_folder)


def remote_version(url: str) -> str | None:
    """The server's version of a URL. None if nothing is there, or the server reports none."""
    with log.tolerating("ask a server about a file", TransferError):
        remote = open_remote(url, None, _OUTAGES)
        return _server_version(remote, remote.members())
    return None


def renew(remote: Remote, downloads_folder: str, known: Download, meter: Meter, *, missing_too: bool) -> bool:
    """Fetch a download again unless the server says that it is the same. True if it had changed."""
    present = os.path.exists(path := f"{downloads_folder}/{known.place}")
    with _as_transfer_error("fetch", remote.url):
        if (present or not missing_too) and _server_version(remote, remote.members()) == known.version:
            return False
        with _replacing(path) as draft:
            now = _download(remote, downloads_folder, draft, meter)
            same = present and (now.version == known.version or content_digest(draft) == content_digest(path))
            if same:
                (shutil.rmtree if os.path.isdir(draft) else os.unlink)(draft)
            else:
                # If we are stopped while the copy is replaced, no record may claim either version for it.
                members = dict.fromkeys(now.members, UNKNOWN_VERSION)
                replace(now, version=UNKNOWN_VERSION, members=members).save(downloads_folder)
        if not same or known.version == UNKNOWN_VERSION:
            now.save(downloads_folder)
    return not same and now.version != known.version


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Gives a draft path. What is there at the end of the block, if anything, replaces `path`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=os.path.dirname(path)) as drafts:
        yield (draft := f"{drafts}/new")
        if os.path.exists(draft):
            if os.path.isdir(path):
                os.rename(path, f"{drafts}/old")
            os.replace(draft, path)


def _relative_path(remote: Remote) -> str:
    folder, name = remote.place()
    return inside(name_digest(folder), name, redact(remote.url))


def _server_version(remote: Remote, members: dict[str, Remote] | None) -> str | None:
    """The version of a file, or of a folder with these `members`. None if only the content can tell."""
    if members is not None:
        return _folder_version(_server_versions(members))
    return _version(remote.file_info())


def _version(file_info: FileInfo) -> str | None:
    size, etag, modified = file_info
    if etag and not etag.startswith("W/"):
        return f"{size} {etag}"
    return f"{size} {modified}" if modified and size and size > _COMPARED_BYTES else None


def _server_versions(members: dict[str, Remote]) -> dict[str, str | None]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        versions = pool.map(lambda member: _server_version(member, None), members.values())
        return dict(zip(members, versions, strict=True))


def _folder_version(reported: dict[str, str | None]) -> str | None:
    return name_digest(repr(sorted(reported.items()))) if all(reported.values()) else None


def _entry_versions(reported: dict[str, str | None], copy: str) -> dict[str, str]:
    """The version of each entry directly in a folder. A subfolder's covers all its files."""
    versions: dict[str, str] = {}
    for name in sorted(reported):
        entry, version = name.partition("/")[0], reported[name] or content_digest(f"{copy}/{name}")
        versions[entry] = name_digest(f"{versions.get(entry, '')} {name} {version}")
    return versions


def read_url(url: str) -> bytes:
    with _as_transfer_error("read", url):
        path = local_path(url)
        return read_whole(open_remote(url, None)) if path is None else read_bytes(path)


def size_of(url_or_path: str, profile: str | None = None) -> int:
    """The bytes in a file, or in all the files of a folder."""
    with _as_transfer_error("find the size of", url_or_path):
        path = local_path(url_or_path)
        if path is None:
            remote = open_remote(url_or_path, profile)
            members = remote.members()
            return remote.size() if members is None else sum(member.size() for member in members.values())
        if os.path.isdir(path):
            return sum(entry.stat().st_size for _, entry in walk(path) if entry.is_file())
        return os.path.getsize(path)


def _download(remote: Remote, downloads_folder: str, draft: str, meter: Meter) -> Download:
    """Download to `draft`, resuming from what an earlier try has left, and give its record."""
    members, place = remote.members(), _relative_path(remote)
    partial = f"{downloads_folder}/.partial/{name_digest(place)}"
    sources = {"": remote} if members is None else members
    paths = {name: inside(draft, name, redact(remote.url)) if members else draft for name in sources}
    files = {
        name: PartialFile(each, f"{partial}/{name_digest(name)}", meter) for name, each in sources.items()
    }
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        # Python waits for a pool's threads at exit, even for one whose server is silent.
        list((pool.map if members else map)(PartialFile.complete, files.values()))
    for folder in {draft, *map(os.path.dirname, paths.values())} if members is not None else ():
        os.makedirs(folder, exist_ok=True)
    reported = {name: _version(file.move_to(paths[name])) for name, file in files.items()}
    shutil.rmtree(partial, ignore_errors=True)
    version = (reported.pop("") if members is None else _folder_version(reported)) or content_digest(draft)
    return Download(remote.url, remote.profile, place, version, _entry_versions(reported, draft))


@contextmanager
def _as_transfer_error(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"cannot {verb} {redact(url)}: {error.strerror}") from None
