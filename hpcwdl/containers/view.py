"""Choosing a few read-only binds that show a container its inputs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.tracing import Listings, Place, Tracer, entries_of
from hpcwdl.paths import lineage

FEW = 16  # past this many binds, neighbours are replaced by their common parent
CROWD = 32  # past this many directly in the home or /tmp, those get special treatment
_MOST_ENTRIES_COUNTED = 1000
HOST_TMP = "/hpcwdl/host-tmp"

_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "etc")
# Binding one of these whole would hide what the image keeps there.
_IMAGE_FOLDERS = frozenset(
    [
        "/",
        "/dev",
        "/dev/shm",
        "/home",
        "/opt",
        "/proc",
        "/root",
        "/run",
        "/sys",
        "/tmp",
        "/var",
        "/var/lib",
        "/var/tmp",
    ]
    + ["/usr", "/usr/local", "/opt/conda", "/hpcwdl"]
    + [f"{top}/{name}" for top in ("", "/usr", "/usr/local", "/opt/conda") for name in _PROGRAM_FOLDERS]
    + [f"{top}/lib/{os.uname().machine}-linux-gnu" for top in ("", "/usr")]
)
_real = lru_cache(maxsize=64)(os.path.realpath)  # for the few paths that every shard asks about


class View:
    """What a command sees of the host, besides the `fixed` mounts that it has in any case.

    It follows from the command's own inputs alone. Commands with equal `signature` can share a container.
    """

    def __init__(self, run_path: str, fixed: Sequence[Mount], command: Command, listings: Listings) -> None:
        self._listings = listings
        self._run_path = run_path
        self._fixed = {mount.target: mount.source for mount in fixed}
        self._home = _real(os.path.expanduser("~"))
        self._system = _IMAGE_FOLDERS - ({"/root"} if self._home == "/root" else set())
        self._private = set(lineage(self._home)) - self._system
        self._binds: dict[str, str] = {}  # the container's path, and the host's
        self.tmp_links: set[str] = set()  # names in /tmp that are links into HOST_TMP
        self._plan(fixed, command)
        while crowded := self._crowded_private():
            self._private = {path for path in self._private if crowded not in lineage(path)}
            self._plan(fixed, command)
        self._masks = self._mask_dot_files()
        self._relay_tmp = "/tmp" not in self._fixed and sum(map(_is_in_tmp, self._binds.items())) > CROWD
        self._shown = {**self._binds, **dict.fromkeys(self._masks, ""), **self._fixed}
        if self._relay_tmp:
            self._unrelayed = {top for path in self._fixed for top in lineage(path)}
            for bind in list(self._binds.items()):
                if self._relay(bind):
                    del self._shown[bind[0]]
        # A bind keeps showing a file or folder that has since been replaced.
        shown = {
            seen: (real, os.stat(real).st_ino) for seen, real in self._binds.items() if seen in self._shown
        }
        self.signature = shown, self._masks, self._relay_tmp
        del self._tracer  # which holds something for every input

    def mounts(self, empty_folder: str, empty_file: str) -> list[Mount]:
        mounts = [Mount(source, target) for target, source in self._binds.items() if target in self._shown]
        mounts += [
            Mount(empty_folder if is_dir else empty_file, path) for path, is_dir in self._masks.items()
        ]
        return [*mounts, Mount("/tmp", HOST_TMP)] if self._relay_tmp else mounts

    def _plan(self, fixed: Sequence[Mount], command: Command) -> None:
        self._tracer = Tracer(self._is_closed, self._run_path, self._listings)
        self._tracer.trace(command.reads)
        for mount in command.mounts:
            if not mount.writable:
                self._tracer.trace_links_in((mount.target, os.path.realpath(mount.source)))
        # Through a site's writable bind an input could be changed, so it gets a bind of its own.
        read_only = {mount.target: _real(mount.source) for mount in fixed if not mount.writable}
        new = {seen: real for seen, real in self._tracer.needs.items() if not _shows(read_only, (seen, real))}
        self._binds = _outermost(new)
        depth = max((path.count("/") for path in self._binds), default=0)
        while len(self._binds) > FEW and (depth := depth - 1):
            self._merge_at(depth)
        self._binds = _outermost(dict(map(self._widened, self._binds.items())))

    def _is_closed(self, place: Place) -> bool:
        seen, real = place
        if seen in self._system or real in self._system or real in self._private:
            return not _shows(self._fixed, place)
        return False

    def _parents(self, bind: Place) -> Iterator[Place]:
        """The folders above a bind that could stand for it, nearest first."""
        seen, real = bind
        while True:
            (seen, _, name), (real, _, real_name) = seen.rpartition("/"), real.rpartition("/")
            if name != real_name or self._is_closed((seen or "/", real or "/")):
                return
            yield seen, real

    def _widened(self, bind: Place) -> Place:
        """For /data/run1/s1 or /data/run1/s1/fastq, /data/run1 if it holds many such folders.

        Else each sample's shard would need a container of its own.
        """
        for parent in islice(self._parents(bind), 2):
            below = bind[1][len(parent[1]) + 1 :].partition("/")[2]
            if parent[0].count("/") > 1 and _one_device(bind, parent) and _has_many(parent[1], below):
                return parent
        return bind

    def _merge_at(self, depth: int) -> None:
        groups: dict[Place, list[Place]] = {}
        for bind in self._binds.items():
            if parent := next((up for up in self._parents(bind) if up[0].count("/") == depth), None):
                groups.setdefault(parent, []).append(bind)
        for parent, binds in groups.items():
            if len(binds) > 1 and len(binds := [bind for bind in binds if _one_device(bind, parent)]) > 1:
                self._binds[parent[0]] = parent[1]
                for seen, _ in binds:
                    del self._binds[seen]

    def _crowded_private(self) -> str | None:
        """The home, or a folder above it, if it holds too many inputs to bind one by one."""
        if len(self._binds) <= CROWD:
            return None
        counts: Counter[str] = Counter()
        for folder, count in Counter(map(os.path.dirname, self._binds)).items():
            counts[next((up for up in lineage(os.path.realpath(folder)) if up in self._private), "")] += count
        return next((folder for folder, count in counts.items() if folder and count > CROWD), None)

    def _mask_dot_files(self) -> dict[str, bool]:
        """Where the home is bound whole, its keys and settings that hold no input; True for a folder."""
        homes = [
            seen + self._home[len(real) :]
            for seen, real in self._binds.items()
            if real in lineage(self._home)
        ]
        if not homes:
            return {}
        used = (*self._tracer.needs.values(), *self._fixed.values())
        wanted = self._tracer.hidden | {up for path in used for up in lineage(path)}
        return {
            f"{home}/{entry.name}": entry.is_dir()
            for home in homes
            for entry in entries_of(self._home)
            if entry.name.startswith(".") and not entry.is_symlink() and entry.path not in wanted
        }

    def _relay(self, bind: Place) -> bool:
        """Show something in /tmp through a link, if there is a crowd there."""
        if not (self._relay_tmp and _is_in_tmp(bind)):
            return False
        name = bind[0].split("/")[2]
        if f"/tmp/{name}" in self._unrelayed or f"/tmp/{name}" in lineage(self._home):
            return False
        self.tmp_links.add(name)
        return True


def _shows(binds: Mapping[str, str], need: Place) -> bool:
    seen, real = need
    above = next((path for path in lineage(seen) if path in binds), None)
    return above is not None and binds[above] + seen[len(above) :] == real


def _outermost(binds: Mapping[str, str]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for seen in sorted(binds, key=len):
        if not _shows(kept, (seen, binds[seen])):
            kept[seen] = binds[seen]
    return kept


def _has_many(folder: str, below: str) -> bool:
    """Whether more than a few of its subfolders have a folder `below`, which may be empty."""
    with suppress(OSError), os.scandir(folder) as entries:
        folders = (e.path for e in islice(entries, _MOST_ENTRIES_COUNTED) if e.is_dir(follow_symlinks=False))
        alike = (path for path in folders if not below or os.path.isdir(f"{path}/{below}"))
        return next(islice(alike, FEW, None), None) is not None
    return False


def _one_device(bind: Place, parent: Place) -> bool:
    """A read-only bind leaves the filesystems mounted below it writable."""
    return os.stat(bind[1]).st_dev == os.stat(parent[1]).st_dev


def _is_in_tmp(bind: Place) -> bool:
    return bind[0] == bind[1] and bind[0].startswith("/tmp/")
