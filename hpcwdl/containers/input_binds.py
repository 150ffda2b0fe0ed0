"""Choosing a few read-only binds that show a container its inputs."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.scratch import entries_of
from hpcwdl.links import link_text, walk
from hpcwdl.paths import lineage
from hpcwdl.recent import Recent
from hpcwdl.store.folder import RunFolder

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
Place = tuple[str, str]  # a path in the container, and the host's path for it with no links in it

_ROOT: Place = ("/", "/")


class FolderListings:
    """What tracing needs of folders' content. Shards in a row often read from the same large folder."""

    def __init__(self) -> None:
        self.links_and_folders = Recent(_links_and_folders)
        self.by_stem = Recent(_by_stem)

    def forget_unused(self) -> None:
        self.links_and_folders.forget_unused()
        self.by_stem.forget_unused()


class InputBinds:
    """What a command sees of the host, besides the `fixed` mounts that it has in any case.

    It follows from the command's own inputs alone. Commands with equal `signature` can share a container.
    """

    def __init__(
        self, run_path: str, fixed: Sequence[Mount], command: Command, listings: FolderListings
    ) -> None:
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
        self._tracer = _LinkFollower(self._is_closed, self._run_path, self._listings)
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


class _LinkFollower:
    """Collects `needs`: the container's paths that must show the host's.

    A link is shown as it is, by binding its folder. Where that folder is closed (it may not be bound whole),
    what the link leads to is bound under the link's name.
    """

    def __init__(self, is_closed: Callable[[Place], bool], run_path: str, listings: FolderListings) -> None:
        self.needs: dict[str, str] = {}
        self.hidden: set[str] = set()  # the host's paths with a leading dot that were passed through
        self._is_closed = is_closed
        self._outputs = RunFolder(run_path).calls + "/"
        self._folders: dict[str, Place] = {"/": _ROOT}
        self._listings = listings
        self._stems: set[tuple[Place, str]] = set()
        self._scanned: set[Place] = set()
        self._traced: set[str] = set()

    def trace(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._traced:
                self._traced.add(path)
                parent, name = os.path.split(path.rstrip("/"))
                folder = self._folder(parent or "/")
                for entry in (name, *self._companions_of(folder, name)):
                    self._need(self._follow(folder, entry))

    def trace_links_in(self, place: Place) -> None:
        """Follow every link below a folder that the container sees."""
        pending = [place]
        while pending:
            folder = pending.pop()
            if folder in self._scanned:
                continue
            self._scanned.add(folder)
            for entry in self._listings.links_and_folders(folder[1]):
                if entry.is_symlink():
                    self._trace_inner_link(folder, entry.path)
                else:
                    pending.append((os.path.join(folder[0], entry.name), entry.path))

    def _trace_inner_link(self, folder: Place, path: str) -> None:
        """A link to one of its own parents, or to a closed folder, would bring in far more than the input."""
        with suppress(OSError):
            end = os.path.realpath(path)
            if not ((folder[1] + "/").startswith(end.rstrip("/") + "/") or self._is_closed((end, end))):
                self._need(self._follow(folder, os.readlink(path)))

    def _folder(self, path: str) -> Place:
        if path not in self._folders:
            parent, name = os.path.split(path)
            self._folders[path] = self._follow(self._folder(parent), name) if parent != path else _ROOT
        return self._folders[path]

    def _follow(self, folder: Place, path: str) -> Place:
        return walk(path, folder, _ROOT, self._step)

    def _step(self, folder: Place, name: str) -> tuple[Place, str | None]:
        seen, real = folder
        if name == "..":
            if not self._is_closed(folder):
                self.needs[seen] = real
            return (os.path.dirname(seen), os.path.dirname(real)), None
        place = f"{seen.rstrip('/')}/{name}", f"{real.rstrip('/')}/{name}"
        if name.startswith("."):
            self.hidden.add(place[1])
        if (link := link_text(place[1])) is None:
            return place, None
        if self._is_closed(folder):
            end = os.path.realpath(place[1])
            if os.path.isfile(end):
                self.needs[place[0]] = end
            return (place[0], end), None
        self.needs[seen] = real
        return place, link

    def _need(self, place: Place) -> None:
        seen, real = place
        if os.path.isdir(real):
            if not self._is_closed(place):
                self.needs[seen] = real
                self.trace_links_in(place)
            elif place not in self._scanned and real != "/":
                self._scanned.add(place)
                for entry in entries_of(real):
                    if entry.name.startswith("."):
                        continue
                    if not self._is_closed(member := self._follow(place, entry.name)):
                        self._need(member)
        elif seen not in self.needs:
            folder = os.path.dirname(seen), os.path.dirname(real)
            seen, real = place if self._is_closed(folder) else folder
            if seen not in self.needs and os.path.exists(real):
                self.needs[seen] = real

    def _companions_of(self, folder: Place, name: str) -> list[str]:
        """Siblings such as ref.dict and ref.fa.fai for ref.fa, where binding the folder would not show them.

        Each is given once. Shards' folders are not listed: a gather may read from 100,000 of them.
        """
        stem = name.partition(".")[0]
        if folder[1].startswith(self._outputs) or (folder, stem) in self._stems:
            return []
        self._stems.add((folder, stem))
        return self._listings.by_stem((folder[1], self._is_closed(folder))).get(stem, [])


def _links_and_folders(folder: str) -> list[os.DirEntry[str]]:
    return [entry for entry in entries_of(folder) if entry.is_symlink() or entry.is_dir()]


def _by_stem(wanted: tuple[str, bool]) -> dict[str, list[str]]:
    """The names of a folder's links, or with True of all its entries, by their part before the first dot."""
    folder, every_entry = wanted
    names: dict[str, list[str]] = {}
    for entry in entries_of(folder):
        if (every_entry or entry.is_symlink()) and (stem := entry.name.partition(".")[0]):
            names.setdefault(stem, []).append(entry.name)
    return names
