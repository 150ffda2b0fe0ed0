"""Stamps, which show that a file or a folder has changed without all of it being read."""

import os
from collections.abc import Collection, Iterator
from functools import lru_cache
from hashlib import blake2b
from stat import S_ISDIR, S_ISLNK, S_ISREG

from msgspec import Struct

from hpcwdl.paths import lineage
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest

PIECE_BYTES = 32 << 10  # read from a file's start, middle and end
FILES_SAMPLED = 1000  # of one folder; the others count by name, size and time
ANYWHERE = "/"
ALL_SAMPLED = "="


class Stamp(Struct, array_like=True, frozen=True, gc=False):
    """What a file or a folder was like at one moment."""

    size: int
    content: str  # a digest of pieces of it; of a folder's names and sizes too
    time: str
    whole: str = ""  # a digest of every byte, if one was taken; ALL_SAMPLED where `content` is one

    def has_content_of(self, other: "Stamp") -> bool:
        return (self.size, self.content) == (other.size, other.content)

    def looks_like(self, other: "Stamp") -> bool:
        return self.has_content_of(other) and self.time == other.time

    def is_proven_equal_to(self, other: "Stamp") -> bool:
        """Whether every byte is known to be the same. Equal samples do not show that."""
        return self.has_content_of(other) and self.whole == other.whole != ""


def stamp(path: str, follow: str | None = ANYWHERE, without: Collection[str] = ()) -> Stamp | None:
    """None if nothing is there. In a folder, links to folders are followed if they stay under `follow`.

    `without` has the relative names of entries in the folder that do not count.
    """
    if (status := outages.status(path)) is None:
        return None
    if S_ISDIR(status.st_mode):
        return _stamp_folder(path, follow, set(without))
    if not S_ISREG(status.st_mode):  # a device's time says when it was last used
        return Stamp(0, "", "")
    whole = ALL_SAMPLED if status.st_size <= 3 * PIECE_BYTES else ""
    return Stamp(status.st_size, _sample(path, status), str(status.st_mtime_ns), whole)


def content_digest(path: str, follow: str | None = ANYWHERE) -> str:
    """A digest of every byte of a file, or of every file in a folder."""
    total = blake2b(digest_size=10)
    files = ((name, entry) for name, entry, status in entries(path, follow) if S_ISREG(status.st_mode))
    for name, file in files if outages.isdir(path) else [("", path)]:
        with open(file, "rb") as stream:
            total.update(os.fsencode(f"{name}\0{os.fstat(stream.fileno()).st_size}\0"))
            while piece := stream.read(1 << 20):
                total.update(piece)
    return total.hexdigest()


def entries(folder: str, follow: str | None = ANYWHERE) -> Iterator[tuple[str, str, os.stat_result]]:
    """The relative name, path and status of all below a folder, in a fixed order. Runs are left out."""
    pending, visited = [("", folder)], {os.path.realpath(folder)}
    while pending:
        prefix, parent = pending.pop()
        try:
            with os.scandir(parent) as listing:
                found = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            outages.reraise_outage(error)
            continue
        for entry in found:
            if (status := _status(entry, follow, visited)) is None:
                continue
            if S_ISDIR(status.st_mode):
                if entry.name == "hpcwdl-runs" or os.path.exists(RunFolder(entry.path).ledger):
                    continue
                pending.append((f"{prefix}{entry.name}/", entry.path))
            yield prefix + entry.name, entry.path, status


def _status(entry: os.DirEntry[str], follow: str | None, visited: set[str]) -> os.stat_result | None:
    """The status of what a link leads to, or of the link itself where it is not followed."""
    try:
        if follow is None or not entry.is_symlink() or not outages.exists(entry.path):
            return entry.stat(follow_symlinks=False)
        if entry.is_dir():
            target = os.path.realpath(entry.path)
            leads_up = f"{os.path.realpath(os.path.dirname(entry.path))}/".startswith(
                target.rstrip("/") + "/"
            )
            if leads_up or target in visited or not target.startswith(follow):
                return entry.stat(follow_symlinks=False)
            visited.add(target)
        return entry.stat()
    except OSError as error:
        outages.reraise_outage(error)
        return None


def _stamp_folder(folder: str, follow: str | None, without: set[str]) -> Stamp:
    content, times = blake2b(digest_size=10), blake2b(digest_size=10)
    size = files = largest = 0
    ways = {above for name in without for above in lineage(name)}
    for name, path, status in entries(folder, follow):
        if without and (name in ways or not without.isdisjoint(lineage(name))):
            continue
        facts = ""
        if S_ISLNK(status.st_mode):
            facts = f"-> {os.readlink(path)}"
        elif S_ISREG(status.st_mode):
            size, files, largest = size + status.st_size, files + 1, max(largest, status.st_size)
            facts = f"{status.st_size} {_sample(path, status) if files <= FILES_SAMPLED else ''}"
            # Two unread files of one size and time could change places unnoticed. Outputs may be copies.
            inode = status.st_ino if files > FILES_SAMPLED and follow == ANYWHERE else 0
            times.update(b"%d %d\0" % (status.st_mtime_ns, inode))
        content.update(os.fsencode(f"{name}\0{facts}\0"))
    whole = ALL_SAMPLED if files <= FILES_SAMPLED and largest <= 3 * PIECE_BYTES else ""
    return Stamp(size, content.hexdigest(), times.hexdigest(), whole)


def _sample(path: str, status: os.stat_result) -> str:
    if not status.st_size:
        return ""
    return _read_sample(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _read_sample(path: str, size: int, _version: tuple[int, ...]) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        outages.reraise_outage(error)
        return ""
    try:
        if size <= 3 * PIECE_BYTES:
            return digest(os.read(descriptor, size))
        return digest(
            b"".join(os.pread(descriptor, PIECE_BYTES, at) for at in (0, size // 2, size - PIECE_BYTES))
        )
    finally:
        os.close(descriptor)
