"""The mounts of one container: its private folders, their order, and the mount points they need."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hpcwdl.attempt import Mount
from hpcwdl.containers.input_binds import HOST_TMP, InputBinds
from hpcwdl.containers.scratch import empty, remove
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.paths import lineage
from hpcwdl.store.files import mark, read_bytes

HOME = "/hpcwdl/home"  # not the user's own path, where inputs or the image's files may be
CONTROL = "/hpcwdl/control"
MOST_ENTRIES_SPLIT = 1000
_SHM = "/dev/shm"
_MODES = {"/tmp": 0o1777, "/var/tmp": 0o1777, _SHM: 0o1777, HOME: 0o700}


def site_mounts(specs: Sequence[str]) -> list[Mount]:
    """Binds as Apptainer spells them: SOURCE[:TARGET[:ro]], maybe several with commas between."""
    mounts = []
    for spec in (part for text in specs for part in text.split(",") if part):
        source, target, mode, *_ = [*os.path.expandvars(spec).split(":"), "", ""]
        mounts.append(Mount(os.path.abspath(source), os.path.abspath(target or source), mode != "ro"))
    return mounts


def covered_mounts(lines: Sequence[str]) -> list[Mount]:
    """The runtime's own binds that our /tmp and /var/tmp cover, from lines of a container's mountinfo."""
    mounts, fields = [], list(map(_mount_fields, lines))
    ours = {target: position for position, (_, _, target, _) in enumerate(fields)}  # the last one wins
    for position, (device, root, target, options) in enumerate(fields):
        if any(target.startswith(f"{top}/") and position < ours.get(top, 0) for top in ("/tmp", "/var/tmp")):
            here = map(_mount_fields, os.fsdecode(read_bytes("/proc/self/mountinfo")).splitlines())
            sources = (
                os.path.normpath(os.path.join(point, os.path.relpath(root, its_root)))
                for its_device, its_root, point, _ in here
                if its_device == device and its_root in ("/", *lineage(root))
            )
            if source := next(filter(os.path.exists, sources), None):
                mounts.append(Mount(source, target, writable=options.startswith("rw")))
    return mounts


def _mount_fields(line: str) -> list[str]:
    return [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in line.split(" ")[2:6]]


class MountTable:
    """One container's mounts. It uses two empty folders, on scratch and in memory, which `remove` deletes."""

    def __init__(self, folder: str, memory: str, view: InputBinds, fixed: Sequence[Mount]) -> None:
        self.folder = folder
        self.view = view
        self.control = f"{folder}/control"
        self._own = (f"{folder}/", f"{memory}/")
        # By the container's path, the folders that are emptied after each shard.
        self._fresh = {
            target: f"{memory if target == _SHM else folder}/{target[1:].replace('/', '_')}"
            for target in _MODES
        }
        self._points: dict[str, None] = {}  # what we made for mounts to land on, parents first
        try:
            self.mounts = {mount.target: mount for mount in self._private_mounts()}
            self.add(fixed)
        except BaseException:
            self.remove()
            raise

    def add(self, mounts: Sequence[Mount]) -> None:
        self.mounts |= {mount.target: mount for mount in mounts}
        self._settle()
        fresh = tuple(f"{path}/" for path in self._fresh.values())
        self._fresh_points = sum(path.startswith(fresh) for path in self._points)

    def options(self) -> list[str]:
        options = []
        for mount in sorted(self.mounts.values(), key=lambda mount: mount.target.count("/")):
            # From /dev to /dev, Apptainer would take it for a device.
            detour = "/proc/self/root" if _SHM in (*lineage(mount.source), *lineage(mount.target)) else ""
            fields = ("type=bind", f"source={detour}{mount.source}", f"destination={mount.target}")
            # --mount reads CSV, so unlike --bind it can carry any path.
            quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
            options += ["--mount", quoted if mount.writable else quoted + ",ro"]
        return options

    def nests_in(self, mounts: Sequence[Mount]) -> bool:
        """Whether some mount lands inside a writable one of these."""
        return any(
            outer and outer.writable and outer in mounts for outer in map(self._around, self.mounts.values())
        )

    def has_points_in_mounts(self) -> bool:
        """Whether it has put something into a command's own folders, which `remove` takes out again."""
        return not all(path.startswith(self._own) for path in self._points)

    def add_links(self, view: InputBinds, home_files: Mapping[str, str]) -> None:
        """To a command's inputs in a crowded /tmp, and to what the image has in its own home."""
        links = {f"{self._fresh['/tmp']}/{name}": f"{HOST_TMP}/{name}" for name in view.tmp_links}
        links |= {f"{self._fresh[HOME]}/{name}": path for name, path in home_files.items()}
        for link, target in links.items():
            with suppress(OSError):  # an earlier command of the shard may have put something there
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(target, link)

    def tidy(self) -> bool:
        """Empty /tmp, the home and the like. False if the shard left them unfit for another."""
        try:
            self._reset_modes()
            return sum(empty(path, self._points) for path in self._fresh.values()) == self._fresh_points
        except OSError:
            return False

    def remove(self) -> None:
        for path in reversed(self._points):
            if not path.startswith(self._own):
                with suppress(OSError):  # a folder that the command wrote to stays
                    (os.rmdir if os.path.isdir(path) else os.unlink)(path)
        for folder in self._own:
            remove(folder)

    def _private_mounts(self) -> list[Mount]:
        for path in (self.control, f"{self.folder}/empty", *self._fresh.values()):
            os.mkdir(path)
        mark(f"{self.folder}/nothing")
        for name in ("stdout", "stderr"):
            os.mkfifo(f"{self.control}/{name}", 0o600)
        self._reset_modes()
        return [
            Mount(self.control, CONTROL, temporary=True),
            *(Mount(path, target, writable=True, temporary=True) for target, path in self._fresh.items()),
            *self.view.mounts(f"{self.folder}/empty", f"{self.folder}/nothing"),
        ]

    def _reset_modes(self) -> None:
        for target, path in self._fresh.items():
            os.chmod(path, _MODES[target])

    def _settle(self) -> None:
        """Give each mount inside another a place to land. Apptainer would make one in the user's input."""
        for mount in sorted(self.mounts.values(), key=lambda mount: mount.target.count("/")):
            while outer := self._around(mount):
                point = outer.source + mount.target[len(outer.target) :]
                if os.path.lexists(point):
                    break
                if outer.writable or outer.source.startswith(self._own):
                    self._make_point(point, os.path.isdir(mount.source))
                else:
                    self._split(outer, mount)

    def _around(self, mount: Mount) -> Mount | None:
        above = lineage(os.path.dirname(mount.target))
        return next((self.mounts[path] for path in above if path in self.mounts), None)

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
        self.mounts[outer.target] = Mount(stand_in, outer.target)
        for entry in entries:
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), f"{stand_in}/{entry.name}")
            else:
                (os.mkdir if entry.is_dir() else mark)(f"{stand_in}/{entry.name}")
                target = f"{outer.target}/{entry.name}"
                self.mounts.setdefault(target, Mount(entry.path, target))
