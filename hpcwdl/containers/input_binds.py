"""Choosing the read-only binds through which a container sees a command's inputs.

`_LinkFollower` finds every folder that the inputs and their links need, and `InputBinds` reduces those to a
few. A protected folder (the image's own, /tmp, the user's home) is not bound whole.
"""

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

MERGE_ABOVE = 16  # past this many binds, neighbours are replaced by their common parent
MOST_DIRECT_BINDS = 32  # past this many in it, the home is bound whole, and /tmp is shown through links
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
Bind = tuple[str, str]  # a path in the container, and the host's path for it with no links in it

_ROOT: Bind = ("/", "/")


class FolderListings:
    """Recent listings of folders, since one shard after another often reads from the same large one."""

    def __init__(self) -> None:
        self.links_and_folders = Recent(_links_and_folders)
        self.by_stem = Recent(_by_stem)

    def forget_unused(self) -> None:
        self.links_and_folders.forget_unused()
        self.by_stem.forget_unused()


class InputBinds:
    """What a command sees of the host, besides the `fixed` mounts that it has in any case.

    It depends on the command's own inputs alone. Commands with equal `signature` can share a container.
    """

    def __init__(
        self, run_path: str, fixed: Sequence[Mount], command: Command, listings: FolderListings
    ) -> None:
        self._listings = listings
        self._run_path = run_path
        self._fixed = {mount.target: mount.source for mount in fixed}
        self._home = _real(os.path.expanduser("~"))
        self._system = _IMAGE_FOLDERS - ({"/root"} if self._home == "/root" else set())
        self._home_and_above = set(lineage(self._home)) - self._system
        self._binds: dict[str, str] = {}  # the container's path, and the host's
        self.tmp_links: set[str] = set()  # names in /tmp that are links into HOST_TMP
        self._choose(fixed, command)
        while folder := self._home_with_many_inputs():
            self._home_and_above = {path for path in self._home_and_above if folder not in lineage(path)}
            self._choose(fixed, command)
        self._masks = self._mask_dot_files()
        self._links_tmp = (
            "/tmp" not in self._fixed and sum(map(_is_in_tmp, self._binds.items())) > MOST_DIRECT_BINDS
        )
        self._shown = {**self._binds, **dict.fromkeys(self._masks, ""), **self._fixed}
        if self._links_tmp:
            self._above_fixed = {top for path in self._fixed for top in lineage(path)}
            for bind in list(self._binds.items()):
                if self._link_into_tmp(bind):
                    del self._shown[bind[0]]
        # The inode is part of the signature, because a bind keeps showing a file that has been replaced.
        shown = {
            inside: (real, os.stat(real).st_ino)
            for inside, real in self._binds.items()
            if inside in self._shown
        }
        self.signature = shown, self._masks, self._links_tmp
        del self._follower  # it holds an entry for every input

    def mounts(self, empty_folder: str, empty_file: str) -> list[Mount]:
        """The two arguments are mounted over the dot-folders and dot-files that are to be hidden."""
        mounts = [Mount(source, target) for target, source in self._binds.items() if target in self._shown]
        mounts += [
            Mount(empty_folder if is_dir else empty_file, path) for path, is_dir in self._masks.items()
        ]
        return [*mounts, Mount("/tmp", HOST_TMP)] if self._links_tmp else mounts

    def _choose(self, fixed: Sequence[Mount], command: Command) -> None:
        self._follower = _LinkFollower(self._is_protected, self._run_path, self._listings)
        self._follower.follow(command.reads)
        for mount in command.mounts:
            if not mount.writable:
                self._follower.follow_links_in((mount.target, os.path.realpath(mount.source)))
        # Through a site's writable bind an input could be changed, so it gets a bind of its own.
        read_only = {mount.target: _real(mount.source) for mount in fixed if not mount.writable}
        new = {
            inside: real
            for inside, real in self._follower.needs.items()
            if not _covers(read_only, (inside, real))
        }
        self._binds = _outermost(new)
        depth = max((path.count("/") for path in self._binds), default=0)
        while len(self._binds) > MERGE_ABOVE and (depth := depth - 1):
            self._merge_at(depth)
        self._binds = _outermost(dict(map(self._widened, self._binds.items())))

    def _is_protected(self, bind: Bind) -> bool:
        inside, real = bind
        if inside in self._system or real in self._system or real in self._home_and_above:
            return not _covers(self._fixed, bind)
        return False

    def _parents(self, bind: Bind) -> Iterator[Bind]:
        """The folders above a bind that could be bound in its place, nearest first."""
        inside, real = bind
        while True:
            (inside, _, name), (real, _, real_name) = inside.rpartition("/"), real.rpartition("/")
            if name != real_name or self._is_protected((inside or "/", real or "/")):
                return
            yield inside, real

    def _widened(self, bind: Bind) -> Bind:
        """/data/run1 in the place of /data/run1/s1 or /data/run1/s1/fastq, if it holds many such folders.

        Otherwise each sample's shard would need a container of its own.
        """
        for parent in islice(self._parents(bind), 2):
            below = bind[1][len(parent[1]) + 1 :].partition("/")[2]
            if parent[0].count("/") > 1 and _one_device(bind, parent) and _has_many_alike(parent[1], below):
                return parent
        return bind

    def _merge_at(self, depth: int) -> None:
        """Replace the binds that share a parent at this depth by that parent."""
        groups: dict[Bind, list[Bind]] = {}
        for bind in self._binds.items():
            if parent := next((up for up in self._parents(bind) if up[0].count("/") == depth), None):
                groups.setdefault(parent, []).append(bind)
        for parent, binds in groups.items():
            if len(binds) > 1 and len(binds := [bind for bind in binds if _one_device(bind, parent)]) > 1:
                self._binds[parent[0]] = parent[1]
                for inside, _ in binds:
                    del self._binds[inside]

    def _home_with_many_inputs(self) -> str | None:
        """The home, or a folder above it, if it holds too many inputs to bind one by one."""
        if len(self._binds) <= MOST_DIRECT_BINDS:
            return None
        counts: Counter[str] = Counter()
        for folder, count in Counter(map(os.path.dirname, self._binds)).items():
            counts[
                next((up for up in lineage(os.path.realpath(folder)) if up in self._home_and_above), "")
            ] += count
        return next(
            (folder for folder, count in counts.items() if folder and count > MOST_DIRECT_BINDS), None
        )

    def _mask_dot_files(self) -> dict[str, bool]:
        """Where the home is bound whole, its dot-entries that hold no input, each with True for a folder."""
        homes = [
            inside + self._home[len(real) :]
            for inside, real in self._binds.items()
            if real in lineage(self._home)
        ]
        if not homes:
            return {}
        used = (*self._follower.needs.values(), *self._fixed.values())
        wanted = self._follower.hidden | {up for path in used for up in lineage(path)}
        return {
            f"{home}/{entry.name}": entry.is_dir()
            for home in homes
            for entry in entries_of(self._home)
            if entry.name.startswith(".") and not entry.is_symlink() and entry.path not in wanted
        }

    def _link_into_tmp(self, bind: Bind) -> bool:
        """If /tmp holds many inputs, show this one through a link instead of a bind. True if so."""
        if not (self._links_tmp and _is_in_tmp(bind)):
            return False
        name = bind[0].split("/")[2]
        if f"/tmp/{name}" in self._above_fixed or f"/tmp/{name}" in lineage(self._home):
            return False
        self.tmp_links.add(name)
        return True


def _covers(binds: Mapping[str, str], need: Bind) -> bool:
    """Whether one of the binds already shows this path of the host at this path in the container."""
    inside, real = need
    above = next((path for path in lineage(inside) if path in binds), None)
    return above is not None and binds[above] + inside[len(above) :] == real


def _outermost(binds: Mapping[str, str]) -> dict[str, str]:
    """The binds without those that another of them covers."""
    kept: dict[str, str] = {}
    for inside in sorted(binds, key=len):
        if not _covers(kept, (inside, binds[inside])):
            kept[inside] = binds[inside]
    return kept


def _has_many_alike(folder: str, below: str) -> bool:
    """Whether more than a few of its subfolders have a folder `below`, which may be empty."""
    with suppress(OSError), os.scandir(folder) as entries:
        folders = (e.path for e in islice(entries, _MOST_ENTRIES_COUNTED) if e.is_dir(follow_symlinks=False))
        alike = (path for path in folders if not below or os.path.isdir(f"{path}/{below}"))
        return next(islice(alike, MERGE_ABOVE, None), None) is not None
    return False


def _one_device(bind: Bind, parent: Bind) -> bool:
    """Whether both are on one filesystem. A read-only bind leaves those mounted below it writable."""
    return os.stat(bind[1]).st_dev == os.stat(parent[1]).st_dev


def _is_in_tmp(bind: Bind) -> bool:
    return bind[0] == bind[1] and bind[0].startswith("/tmp/")


class _LinkFollower:
    """Collects `needs`: the container's paths that must show the host's.

    A link is shown as it is, by binding its folder. If that folder is protected, what the link leads to is
    bound under the link's name.
    """

    def __init__(self, is_protected: Callable[[Bind], bool], run_path: str, listings: FolderListings) -> None:
        self.needs: dict[str, str] = {}
        self.hidden: set[str] = set()  # the host's paths with a leading dot that were passed through
        self._is_protected = is_protected
        self._outputs = RunFolder(run_path).calls + "/"
        self._folders: dict[str, Bind] = {"/": _ROOT}
        self._listings = listings
        self._stems: set[tuple[Bind, str]] = set()
        self._scanned: set[Bind] = set()
        self._followed: set[str] = set()

    def follow(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._followed:
                self._followed.add(path)
                parent, name = os.path.split(path.rstrip("/"))
                folder = self._folder(parent or "/")
                for entry in (name, *self._companions_of(folder, name)):
                    self._need(self._resolve(folder, entry))

    def follow_links_in(self, bind: Bind) -> None:
        """Follow every link below a folder that the container sees."""
        pending = [bind]
        while pending:
            folder = pending.pop()
            if folder in self._scanned:
                continue
            self._scanned.add(folder)
            for entry in self._listings.links_and_folders(folder[1]):
                if entry.is_symlink():
                    self._follow_inner_link(folder, entry.path)
                else:
                    pending.append((os.path.join(folder[0], entry.name), entry.path))

    def _follow_inner_link(self, folder: Bind, path: str) -> None:
        """Skips a link to one of its own parents or to a protected folder, which would show far too much."""
        with suppress(OSError):
            end = os.path.realpath(path)
            if not ((folder[1] + "/").startswith(end.rstrip("/") + "/") or self._is_protected((end, end))):
                self._need(self._resolve(folder, os.readlink(path)))

    def _folder(self, path: str) -> Bind:
        if path not in self._folders:
            parent, name = os.path.split(path)
            self._folders[path] = self._resolve(self._folder(parent), name) if parent != path else _ROOT
        return self._folders[path]

    def _resolve(self, folder: Bind, path: str) -> Bind:
        return walk(path, folder, _ROOT, self._step)

    def _step(self, folder: Bind, name: str) -> tuple[Bind, str | None]:
        inside, real = folder
        if name == "..":
            if not self._is_protected(folder):
                self.needs[inside] = real
            return (os.path.dirname(inside), os.path.dirname(real)), None
        bind = f"{inside.rstrip('/')}/{name}", f"{real.rstrip('/')}/{name}"
        if name.startswith("."):
            self.hidden.add(bind[1])
        if (link := link_text(bind[1])) is None:
            return bind, None
        if self._is_protected(folder):
            end = os.path.realpath(bind[1])
            if os.path.isfile(end):
                self.needs[bind[0]] = end
            return (bind[0], end), None
        self.needs[inside] = real
        return bind, link

    def _need(self, bind: Bind) -> None:
        inside, real = bind
        if os.path.isdir(real):
            if not self._is_protected(bind):
                self.needs[inside] = real
                self.follow_links_in(bind)
            elif bind not in self._scanned and real != "/":
                self._scanned.add(bind)
                for entry in entries_of(real):
                    if entry.name.startswith("."):
                        continue
                    if not self._is_protected(member := self._resolve(bind, entry.name)):
                        self._need(member)
        elif inside not in self.needs:
            folder = os.path.dirname(inside), os.path.dirname(real)
            inside, real = bind if self._is_protected(folder) else folder
            if inside not in self.needs and os.path.exists(real):
                self.needs[inside] = real

    def _companions_of(self, folder: Bind, name: str) -> list[str]:
        """Siblings such as ref.dict and ref.fa.fai for ref.fa, where binding the folder would not show them.

        Each is given once. Shards' folders are not listed: a gather may read from 100,000 of them.
        """
        stem = name.partition(".")[0]
        if folder[1].startswith(self._outputs) or (folder, stem) in self._stems:
            return []
        self._stems.add((folder, stem))
        return self._listings.by_stem((folder[1], self._is_protected(folder))).get(stem, [])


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
