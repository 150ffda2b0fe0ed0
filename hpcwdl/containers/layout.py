"""The mounts of one container: its private folders, their order, and the mount points they need."""

import os
from collections.abc import Sequence
from contextlib import suppress

from hpcwdl.attempt import Mount
from hpcwdl.containers.scratch import empty, remove
from hpcwdl.containers.view import HOST_TMP, View, lineage
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.store.files import mark

HOME = "/hpcwdl/home"  # not the user's own path, where inputs or the image's files may be
CONTROL = "/hpcwdl/control"
MOST_ENTRIES_SPLIT = 1000
_SHM = "/dev/shm"
_FRESH = (("tmp", "/tmp", 0o1777), ("var_tmp", "/var/tmp", 0o1777), ("home", HOME, 0o700))


def site_mounts(specs: Sequence[str]) -> list[Mount]:
    """Binds as Apptainer spells them: SOURCE[:TARGET[:ro]], maybe several with commas between."""
    mounts = []
    for spec in (part for text in specs for part in text.split(",") if part):
        source, target, mode, *_ = [*os.path.expandvars(spec).split(":"), "", ""]
        mounts.append(Mount(os.path.abspath(source), os.path.abspath(target or source), mode != "ro"))
    return mounts


class Layout:
    """Lives in an empty scratch folder, which `remove` takes away."""

    def __init__(self, folder: str, view: View, fixed: Sequence[Mount]) -> None:
        self.folder = folder
        self.view = view
        self.control = f"{folder}/control"
        self._fresh = f"{folder}/fresh"  # holds what is emptied after each shard
        self._points: dict[str, None] = {}  # what we made for mounts to land on, parents first
        self._linked: set[str] = set()
        self._mounts = {mount.target: mount for mount in (*self._private_mounts(), *fixed)}
        try:
            # The runtime's /dev/shm has no room for mounts.
            if any(target.startswith(_SHM + "/") for target in self._mounts):
                self._make_point(f"{self._fresh}/shm", is_folder=True)
                self._mounts.setdefault(_SHM, Mount(f"{self._fresh}/shm", _SHM, writable=True))
            self._settle()
            self._fresh_points = sum(path.startswith(self._fresh) for path in self._points)
            self.link_inputs()
        except BaseException:
            self.remove()
            raise

    def options(self) -> list[str]:
        options = []
        for mount in sorted(self._mounts.values(), key=lambda mount: mount.target.count("/")):
            # From /dev to /dev, Apptainer would take it for a device.
            detour = "/proc/self/root" if _SHM in lineage(mount.target) else ""
            fields = ("type=bind", f"source={detour}{mount.source}", f"destination={mount.target}")
            # --mount reads CSV, so unlike --bind it can carry any path.
            quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
            options += ["--mount", quoted if mount.writable else quoted + ",ro"]
        return options

    def nests_in(self, mounts: Sequence[Mount]) -> bool:
        """Whether some mount lands inside a writable one of these."""
        return any(
            outer and outer.writable and outer in mounts for outer in map(self._around, self._mounts.values())
        )

    def link_inputs(self) -> None:
        if len(self._linked) < len(self.view.tmp_links):
            for name in self.view.tmp_links - self._linked:
                os.symlink(f"{HOST_TMP}/{name}", link := f"{self._fresh}/tmp/{name}")
                self._points[link] = None
                self._fresh_points += 1
                self._linked.add(name)

    def tidy(self) -> bool:
        """Empty /tmp, /var/tmp and the home. False if the shard left them unfit for another."""
        try:
            self._reset_modes()
            return empty(self._fresh, self._points) == self._fresh_points
        except OSError:
            return False

    def remove(self) -> None:
        for path in reversed(self._points):
            if not path.startswith(self.folder + "/"):
                with suppress(OSError):  # a folder that the command wrote to stays
                    (os.rmdir if os.path.isdir(path) else os.unlink)(path)
        remove(self.folder)

    def _private_mounts(self) -> list[Mount]:
        for name in ("control", "fresh", "empty"):
            os.mkdir(f"{self.folder}/{name}")
        mark(f"{self.folder}/nothing")
        mounts = [Mount(self.control, CONTROL)]
        for name, target, _ in _FRESH:
            self._make_point(f"{self._fresh}/{name}", is_folder=True)
            mounts.append(Mount(f"{self._fresh}/{name}", target, writable=True))
        self._reset_modes()
        return mounts + self.view.mounts(f"{self.folder}/empty", f"{self.folder}/nothing")

    def _reset_modes(self) -> None:
        for name, _, mode in _FRESH:
            os.chmod(f"{self._fresh}/{name}", mode)

    def _settle(self) -> None:
        """Give each mount inside another a place to land. Apptainer would make one in the user's input."""
        for mount in sorted(self._mounts.values(), key=lambda mount: mount.target.count("/")):
            while outer := self._around(mount):
                point = outer.source + mount.target[len(outer.target) :]
                if os.path.lexists(point):
                    break
                if outer.writable or outer.source.startswith(self.folder + "/"):
                    self._make_point(point, os.path.isdir(mount.source))
                else:
                    self._split(outer, mount)

    def _around(self, mount: Mount) -> Mount | None:
        above = lineage(os.path.dirname(mount.target))
        return next((self._mounts[path] for path in above if path in self._mounts), None)

    def _make_point(self, path: str, is_folder: bool) -> None:
        if not os.path.isdir(parent := os.path.dirname(path)):
            self._make_point(parent, is_folder=True)
        (os.mkdir if is_folder else mark)(path)
        self._points[path] = None

    def _split(self, outer: Mount, inner: Mount) -> None:
        """Replace a read-only folder by one of ours that shows the same entries."""
        entries = list(os.scandir(outer.source))
        if len(entries) > MOST_ENTRIES_SPLIT:
            raise ShardError(
                ErrorType.CONTAINER,
                f"cannot place {inner.target} inside the read-only folder {outer.target}, which has more "
                f"than {MOST_ENTRIES_SPLIT:,} entries; give it a path outside that folder",
            )
        stand_in = f"{self.folder}/split-{os.urandom(4).hex()}"
        os.mkdir(stand_in)
        self._mounts[outer.target] = Mount(stand_in, outer.target)
        for entry in entries:
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), f"{stand_in}/{entry.name}")
            else:
                (os.mkdir if entry.is_dir() else mark)(f"{stand_in}/{entry.name}")
                target = f"{outer.target}/{entry.name}"
                self._mounts.setdefault(target, Mount(entry.path, target))
