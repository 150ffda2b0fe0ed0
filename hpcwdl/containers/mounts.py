"""The mounts of one container: its private folders, their order, and the mount points they need."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hpcwdl.attempt import Mount
from hpcwdl.containers.input_binds import HOST_TMP, InputBinds
from hpcwdl.containers.scratch import empty, remove
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.paths import lineage, unescape_octal
from hpcwdl.store.files import mark, read_bytes

HOME = "/hpcwdl/home"  # not the user's own path, where inputs or the image's files may be
CONTROL = "/hpcwdl/control"
MOST_ENTRIES_SPLIT = 1000
_SHM = "/dev/shm"
_MODES = {"/tmp": 0o1777, "/var/tmp": 0o1777, _SHM: 0o1777, HOME: 0o700}


def site_mounts(specs: Sequence[str]) -> list[Mount]:
    """Parse binds in Apptainer's form, SOURCE[:TARGET[:ro]]. One text may hold several, with commas."""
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
    return [unescape_octal(each) for each in line.split(" ")[2:6]]


class MountTable:
    """One container's mounts. It uses two empty folders, on scratch and in memory, which `remove` deletes."""

    def __init__(self, folder: str, memory: str, binds: InputBinds, fixed: Sequence[Mount]) -> None:
        self.folder = folder
        self.binds = binds
        self.control = f"{folder}/control"
        self._own = (f"{folder}/", f"{memory}/")
        # By the container's path, the folders that are emptied after each shard.
        self._emptied = {
            target: f"{memory if target == _SHM else folder}/{target[1:].replace('/', '_')}"
            for target in _MODES
        }
        self._points: dict[str, None] = {}  # the mount points that we made, parents first
        try:
            self.mounts = {mount.target: mount for mount in self._private_mounts()}
            self.add(fixed)
        except BaseException:
            self.remove()
            raise

    def add(self, mounts: Sequence[Mount]) -> None:
        self.mounts |= {mount.target: mount for mount in mounts}
        self._make_mount_points()
        emptied = tuple(f"{path}/" for path in self._emptied.values())
        self._points_in_emptied = sum(path.startswith(emptied) for path in self._points)

    def options(self) -> list[str]:
        """The runtime's `--mount` options, outer mounts first."""
        options = []
        for mount in sorted(self.mounts.values(), key=lambda mount: mount.target.count("/")):
            # From /dev to /dev, Apptainer would take it for a device.
            prefix = "/proc/self/root" if _SHM in (*lineage(mount.source), *lineage(mount.target)) else ""
            fields = ("type=bind", f"source={prefix}{mount.source}", f"destination={mount.target}")
            # --mount reads CSV, so unlike --bind it can carry any path.
            quoted = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
            options += ["--mount", quoted if mount.writable else quoted + ",ro"]
        return options

    def has_mount_inside(self, mounts: Sequence[Mount]) -> bool:
        """Whether some mount lies inside a writable one of these."""
        return any(
            outer and outer.writable and outer in mounts
            for outer in map(self._enclosing, self.mounts.values())
        )

    def made_points_in_task_folders(self) -> bool:
        """Whether it has made a mount point in a folder of the task's. `remove` deletes those again."""
        return not all(path.startswith(self._own) for path in self._points)

    def add_links(self, binds: InputBinds, home_files: Mapping[str, str]) -> None:
        """Link to the inputs in /tmp that have no bind of their own, and to the files in the image's home."""
        links = {f"{self._emptied['/tmp']}/{name}": f"{HOST_TMP}/{name}" for name in binds.tmp_links}
        links |= {f"{self._emptied[HOME]}/{name}": path for name, path in home_files.items()}
        for link, target in links.items():
            with suppress(OSError):  # an earlier command of the shard may have put something there
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(target, link)

    def reset(self) -> bool:
        """Empty /tmp, /var/tmp, /dev/shm and the home. False if another shard cannot use them."""
        try:
            self._reset_modes()
            return (
                sum(empty(path, self._points) for path in self._emptied.values()) == self._points_in_emptied
            )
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
        for path in (self.control, f"{self.folder}/empty", *self._emptied.values()):
            os.mkdir(path)
        mark(f"{self.folder}/nothing")
        for name in ("stdout", "stderr"):
            os.mkfifo(f"{self.control}/{name}", 0o600)
        self._reset_modes()
        return [
            Mount(self.control, CONTROL, temporary=True),
            *(Mount(path, target, writable=True, temporary=True) for target, path in self._emptied.items()),
            *self.binds.mounts(f"{self.folder}/empty", f"{self.folder}/nothing"),
        ]

    def _reset_modes(self) -> None:
        for target, path in self._emptied.items():
            os.chmod(path, _MODES[target])

    def _make_mount_points(self) -> None:
        """Make a mount point for each mount inside another. Apptainer would make it in the user's input."""
        for mount in sorted(self.mounts.values(), key=lambda mount: mount.target.count("/")):
            while outer := self._enclosing(mount):
                point = outer.source + mount.target[len(outer.target) :]
                if os.path.lexists(point):
                    break
                if outer.writable or outer.source.startswith(self._own):
                    self._make_point(point, os.path.isdir(mount.source))
                else:
                    self._split(outer, mount)

    def _enclosing(self, mount: Mount) -> Mount | None:
        above = lineage(os.path.dirname(mount.target))
        return next((self.mounts[path] for path in above if path in self.mounts), None)

    def _make_point(self, path: str, is_folder: bool) -> None:
        if not os.path.isdir(parent := os.path.dirname(path)):
            self._make_point(parent, is_folder=True)
        (os.mkdir if is_folder else mark)(path)
        self._points[path] = None

    def _split(self, outer: Mount, inner: Mount) -> None:
        """Replace a read-only folder by one of ours with the same entries, to make a mount point in."""
        entries = list(os.scandir(outer.source))
        if len(entries) > MOST_ENTRIES_SPLIT:
            raise ShardError(
                ErrorType.CONTAINER,
                f"cannot place {inner.target} inside the read-only folder {outer.target}, which has more "
                f"than {MOST_ENTRIES_SPLIT:,} entries; give it a path outside that folder",
            )
        replacement = f"{self.folder}/split-{os.urandom(4).hex()}"
        os.mkdir(replacement)
        self.mounts[outer.target] = Mount(replacement, outer.target)
        for entry in entries:
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), f"{replacement}/{entry.name}")
            else:
                (os.mkdir if entry.is_dir() else mark)(f"{replacement}/{entry.name}")
                target = f"{outer.target}/{entry.name}"
                self.mounts.setdefault(target, Mount(entry.path, target))
