"""Bringing URLs in."""

import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.store.files import read_bytes
from hpcwdl.store.stamps import content_digest, stamp
from hpcwdl.transfer.downloads import Download, record_of_copy, version_of_copy
from hpcwdl.transfer.lists import Transfer
from hpcwdl.transfer.once import digest, make_once
from hpcwdl.transfer.opening import open_remote
from hpcwdl.transfer.remote import Facts, Outages, Remote
from hpcwdl.transfer.resume import Meter, PartialFile, read_whole
from hpcwdl.transfer.trees import inside, walk
from hpcwdl.transfer.urls import Outage, TransferError, local_path, redact

DOWNLOADS_AT_ONCE = 8
UNKNOWN_VERSION = "unknown"
# A time of change has whole seconds, so a file without an ETag is compared by content where that is quick.
_COMPARED_BYTES = 64 << 20
_OUTAGES = Outages()  # met while asking for versions, which an engine does for each shard in turn


def fetch(url: str, downloads_folder: str, profile: str | None = None, aside: str | None = None) -> str:
    """The local path of a file or folder, downloaded unless it is there already. Local ones stay in place.

    With `aside`, `downloads_folder` is only read, and a new download goes there instead.
    """
    with _explained("fetch", url):
        if (path := local_path(url)) is not None:
            os.stat(path)
            return os.path.abspath(path)
    if aside and not os.path.exists(copy_of(url, downloads_folder, profile)):
        downloads_folder = aside
    return download(open_remote(url, profile), downloads_folder, Meter())


def download(remote: Remote, downloads_folder: str, meter: Meter, cache: str | None = None) -> str:
    """As `fetch`. A copy that `pull` has put in `cache` will do, unless the server has another version."""
    path = f"{downloads_folder}/{_place(remote)}"

    def produce(draft: str) -> None:
        taken = _from_cache(remote, cache, draft) if cache else None
        (taken or _download(remote, downloads_folder, draft, meter)).save(downloads_folder)

    if not os.path.exists(path):
        with _explained("fetch", remote.url):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            make_once(path, produce)
    return path


def learn_version(remote: Remote, downloads_folder: str, meter: Meter, cache: str | None = None) -> None:
    """Record which content a URL has. It is downloaded only if the server does not tell."""
    if record_of_copy(f"{downloads_folder}/{_place(remote)}", downloads_folder):
        return
    with _explained("fetch", remote.url):
        with suppress(TransferError):  # the download reports any fault
            members = remote.members()
            told = _told_versions(members or {})
            version = _told_version(remote, None) if members is None else _folder_version(told)
            if version:
                known = Download(remote.url, remote.profile, _place(remote), version, _with_digests(told, ""))
                known.save(downloads_folder)
                return
        download(remote, downloads_folder, meter, cache)


def pull(remote: Remote, cache: str, meter: Meter) -> str:
    """See that the cache has the URL's present content, and give the path of that copy."""
    path = f"{cache}/{_place(remote)}"
    with _explained("fetch", remote.url):
        known = _sound_in_cache(path, cache)
        if known and _told_version(remote, remote.members()) == known.version:
            return path
        made: list[Download] = []
        with _replacing(path) as draft:
            # Two pulls of one URL would take each other's partial file.
            lock = f"{cache}/.lock-{digest(_place(remote))}"
            make_once(draft, lambda own: made.append(_download(remote, cache, own, meter)), lock=lock)
        replace(made[-1], stamp=str(stamp(path))).save(cache)
    return path


def _sound_in_cache(path: str, cache: str) -> Download | None:
    with suppress(PermissionError):  # another user's record
        known = record_of_copy(path, cache)
        return known if known and known.stamp == str(stamp(path)) else None
    return None


def _from_cache(remote: Remote, cache: str, draft: str) -> Download | None:
    if not (known := _sound_in_cache(path := f"{cache}/{_place(remote)}", cache)):
        return None
    try:
        if _told_version(remote, remote.members()) != known.version:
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
    """Where `fetch` puts it."""
    return f"{downloads_folder}/{_place(open_remote(url, profile))}"


def is_there(transfer: Transfer, downloads_folder: str) -> bool:
    with suppress(TransferError):  # the fetcher will say what is wrong with the URL
        path = copy_of(transfer.names[0], downloads_folder, transfer.profile)
        return os.path.exists(path) or bool(
            transfer.kind == "version" and record_of_copy(path, downloads_folder)
        )
    return False


def version_of(url: str, downloads_folder: str, profile: str | None) -> str:
    """What tells this content of a URL from another: of the run's copy, or else as the server tells."""
    with _explained("fetch", url):
        remote = open_remote(url, profile, _OUTAGES)
        path = f"{downloads_folder}/{_place(remote)}"
        if version := version_of_copy(path, downloads_folder) or _told_version(remote, remote.members()):
            return version
        return content_digest(_existing(path, url))


def member_versions(url: str, downloads_folder: str, profile: str | None) -> dict[str, str]:
    """As `version_of`, for each entry directly in a folder."""
    with _explained("fetch", url):
        remote = open_remote(url, profile, _OUTAGES)
        path = f"{downloads_folder}/{_place(remote)}"
        if known := record_of_copy(path, downloads_folder):
            return known.members
        told = _told_versions(remote.members() or {})
        return _with_digests(told, path if all(told.values()) else _existing(path, url))


def _existing(copy: str, url: str) -> str:
    if not os.path.exists(copy):
        raise TransferError(f"only a download would tell whether {redact(url)} has changed")
    return copy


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
    with log.tolerating("ask a server about a file", TransferError):
        remote = open_remote(url, None, _OUTAGES)
        return _told_version(remote, remote.members())
    return None


def renew(remote: Remote, downloads_folder: str, known: Download, meter: Meter, *, missing_too: bool) -> bool:
    """Fetch a download again unless the server says that it is the same. True if it had changed."""
    present = os.path.exists(path := f"{downloads_folder}/{known.place}")
    with _explained("fetch", remote.url):
        if (present or not missing_too) and _told_version(remote, remote.members()) == known.version:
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
    """Gives a path, whose content at the end of the block, if it has any, takes the place of this one."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=os.path.dirname(path)) as drafts:
        yield (draft := f"{drafts}/new")
        if os.path.exists(draft):
            if os.path.isdir(path):
                os.rename(path, f"{drafts}/old")
            os.replace(draft, path)


def _place(remote: Remote) -> str:
    folder, name = remote.place()
    return inside(digest(folder), name, redact(remote.url))


def _told_version(remote: Remote, members: dict[str, Remote] | None) -> str | None:
    """None where only the content can tell."""
    if members is not None:
        return _folder_version(_told_versions(members))
    return _version(remote.facts())


def _version(facts: Facts) -> str | None:
    size, etag, modified = facts
    if etag and not etag.startswith("W/"):
        return f"{size} {etag}"
    return f"{size} {modified}" if modified and size and size > _COMPARED_BYTES else None


def _told_versions(members: dict[str, Remote]) -> dict[str, str | None]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        versions = pool.map(lambda member: _told_version(member, None), members.values())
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
        return read_whole(open_remote(url, None)) if path is None else read_bytes(path)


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


def _download(remote: Remote, downloads_folder: str, draft: str, meter: Meter) -> Download:
    """What an earlier try has left in the folder of downloads is not fetched again."""
    members, place = remote.members(), _place(remote)
    partial = f"{downloads_folder}/.partial/{digest(place)}"
    sources = {"": remote} if members is None else members
    paths = {name: inside(draft, name, redact(remote.url)) if members else draft for name in sources}
    files = {name: PartialFile(each, f"{partial}/{digest(name)}", meter) for name, each in sources.items()}
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        # Python waits for a pool's threads at exit, even for one whose server is silent.
        list((pool.map if members else map)(PartialFile.complete, files.values()))
    for folder in {draft, *map(os.path.dirname, paths.values())} if members is not None else ():
        os.makedirs(folder, exist_ok=True)
    told = {name: _version(file.move_to(paths[name])) for name, file in files.items()}
    shutil.rmtree(partial, ignore_errors=True)
    version = (told.pop("") if members is None else _folder_version(told)) or content_digest(draft)
    return Download(remote.url, remote.profile, place, version, _with_digests(told, draft))


@contextmanager
def _explained(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(f"cannot {verb} {redact(url)}: {error.strerror}") from None
