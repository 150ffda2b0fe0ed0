"""Choosing a few read-only binds that show a container its inputs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpcwdl.attempt import Command, Mount
from hpcwdl.containers.tracing import Place, Tracer, entries_of

FEW = 16  # past this many binds, neighbours are replaced by their common parent
CROWD = 32  # past this many directly in the home or /tmp, those get special treatment
NEAR = 3  # a later shard's input is taken for a neighbour of an earlier one within this many levels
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


def lineage(path: str) -> Iterator[str]:
    """A path and its parents, nearest first, without the root."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


class View:
    """What one container sees of the host, besides the `fixed` mounts that it has in any case."""

    def __init__(
        self, run_path: str, fixed: Sequence[Mount], command: Command, earlier: "View | None" = None
    ) -> None:
        """`earlier` is the view that this one replaces. It hints at what later shards will read."""
        self._run_path = run_path
        self._fixed = {mount.target: mount.source for mount in fixed}
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._system = _IMAGE_FOLDERS - ({"/root"} if self._home == "/root" else set())
        self._private: set[str] = earlier._private if earlier else set(lineage(self._home)) - self._system
        self._binds: dict[str, str] = {}  # the container's path, and the host's
        self.tmp_links: set[str] = set()  # names in /tmp that are links into HOST_TMP
        self._plan(fixed, command, earlier._binds if earlier else {})
        while crowded := self._crowded_private():
            self._private = {path for path in self._private if crowded not in lineage(path)}
            self._plan(fixed, command, {})
        self._masks = self._mask_dot_files()
        self._relay_tmp = "/tmp" not in self._fixed and sum(map(_is_in_tmp, self._binds.items())) > CROWD
        self._shown = {**self._binds, **dict.fromkeys(self._masks, ""), **self._fixed}
        if self._relay_tmp:
            self._unrelayed = {top for path in self._fixed for top in lineage(path)}
            for bind in list(self._binds.items()):
                if self._relay(bind):
                    del self._shown[bind[0]]
        self._tracer.needs.clear()

    def mounts(self, empty_folder: str, empty_file: str) -> list[Mount]:
        mounts = [Mount(source, target) for target, source in self._binds.items() if target in self._shown]
        mounts += [
            Mount(empty_folder if is_dir else empty_file, path) for path, is_dir in self._masks.items()
        ]
        return [*mounts, Mount("/tmp", HOST_TMP)] if self._relay_tmp else mounts

    def admits(self, reads: Sequence[str]) -> bool:
        """Whether these inputs are in sight too, given any new `tmp_links`."""
        self._tracer.trace(reads)
        needs, self._tracer.needs = self._tracer.needs, {}
        if any(
            os.path.join(self._home, os.path.basename(path)) in self._tracer.hidden for path in self._masks
        ):
            return False
        return all(_shows(self._shown, need) or self._relay(need) for need in needs.items())

    def _plan(self, fixed: Sequence[Mount], command: Command, earlier: Mapping[str, str]) -> None:
        self._tracer = Tracer(self._is_closed, self._run_path)
        self._tracer.trace(command.reads)
        for mount in command.mounts:
            if not mount.writable:
                self._tracer.trace_links_in((mount.target, os.path.realpath(mount.source)))
        # Through a site's writable bind an input could be changed, so it gets a bind of its own.
        read_only = {mount.target: os.path.realpath(mount.source) for mount in fixed if not mount.writable}
        new = {seen: real for seen, real in self._tracer.needs.items() if not _shows(read_only, (seen, real))}
        earlier = {seen: real for seen, real in earlier.items() if os.path.exists(real)}
        self._binds = _outermost({**earlier, **new, **self._shared_parents(new, earlier)})
        depth = max((path.count("/") for path in self._binds), default=0)
        while len(self._binds) > FEW and (depth := depth - 1):
            self._merge_at(depth)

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

    def _shared_parents(self, new: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
        """With /data/run1/s1 before and /data/run1/s2 now, /data/run1 will serve the shards to come."""
        known = {parent for bind in earlier.items() for parent in self._parents(bind)}
        shared = {}
        for bind in new.items() if known else ():
            near = [parent for parent in list(self._parents(bind))[:NEAR] if parent in known]
            if (
                near
                and not _shows(earlier, bind)
                and near[0][0].count("/") > 1
                and _one_device(bind, near[0])
            ):
                shared[near[0][0]] = near[0][1]
        return shared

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


def _one_device(bind: Place, parent: Place) -> bool:
    """A read-only bind leaves the filesystems mounted below it writable."""
    return os.stat(bind[1]).st_dev == os.stat(parent[1]).st_dev


def _is_in_tmp(bind: Place) -> bool:
    return bind[0] == bind[1] and bind[0].startswith("/tmp/")
