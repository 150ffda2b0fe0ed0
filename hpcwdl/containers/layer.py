"""The writable layer over a container's image, which is thrown away with the container.

A writable mount is copied into the layer where a bind would hide the image's files, or could not be replaced.
"""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from hpcwdl.attempt import Mount
from hpcwdl.containers.scratch import entries_of, remove
from hpcwdl.paths import lineage, unescape_octal

# Where the layer is: on the node's scratch, in the runtime's small tmpfs, or nowhere.
Kind = Literal["folder", "memory", "none"]
KINDS: tuple[Kind, ...] = ("folder", "memory", "none")  # best first; a site may not allow the better ones
_MOST_FOLDERS_MADE_WRITABLE = 400
_NOT_ENTERED = ("/proc", "/sys", "/dev", "/etc", "/usr/include", "/usr/lib", "/usr/share", "/var/lib")
_WHITEOUT = ".wh."  # how fuse-overlayfs may mark what was deleted

_FileState = tuple[int, int, int]
# Prints a word for each argument, then the container's mounts. It needs no program but the shell.
_CLASSIFY_PATHS = """for path; do
    kind=empty
    if [ -h "$path" ]; then kind=link; fi
    for entry in "$path"/* "$path"/.[!.]*; do
        if [ $kind = empty ] && { [ -e "$entry" ] || [ -h "$entry" ]; }; then kind=full; fi
    done
    echo $kind
done
while read -r _ point _; do printf '%s\\n' "$point"; done </proc/self/mounts"""


class WritableLayer:
    """Receives what a command writes into the image's tree, and tells whether it wrote anything."""

    def __init__(self, kind: Kind, folder: str, image: str, merged: Sequence[Mount] = ()) -> None:
        """`folder` does not exist yet. The content of the `merged` mounts is added to the image's own."""
        self.kind = kind
        self._folder = folder
        self._upper = f"{folder}/upper"
        self._merged = [mount for mount in merged if not (mount.as_link and os.path.isdir(mount.source))]
        self._before: dict[str, _FileState] = {}
        if kind == "folder":
            os.makedirs(self._upper)
            os.mkdir(f"{folder}/work")
            if os.path.isdir(image) and os.stat(image).st_uid != os.geteuid():
                self._make_folders_writable(image)
            for mount in merged:
                os.makedirs(os.path.dirname(self._upper + mount.target), exist_ok=True)
                if mount not in self._merged:
                    remove(self._upper + mount.target)
                    os.symlink(mount.source, self._upper + mount.target)
                    continue
                for path, _ in _states(mount.source):
                    _copy_entry(path, self._upper + mount.target + path[len(mount.source) :])
            os.makedirs(f"{self._upper}/cromwell_root", exist_ok=True)
            self._before = dict(_states(self._upper))

    def options(self) -> list[str]:
        return {"folder": ["--overlay", self._folder], "memory": ["--writable-tmpfs"], "none": []}[self.kind]

    def note_start(self) -> None:
        """Record the layer's content after the start, since the runtime itself writes a little."""
        self._before = dict(_states(self._upper))

    def is_unchanged(self) -> bool:
        """Whether nothing was written since the start. The host can see that only in a layer on scratch."""
        count = 0
        for path, state in _states(self._upper):
            if self._before.get(path) != state:
                return False
            count += 1
        return count == len(self._before)

    def copy_back(self) -> None:
        """Copy what the command changed in the merged mounts back to their sources."""
        for mount in self._merged:
            top = self._upper + mount.target
            now = dict(_states(top))
            for path in self._before.keys() - now.keys():
                if f"{path}/".startswith(f"{top}/"):
                    remove(mount.source + path[len(top) :])
            for path, state in now.items():
                if self._before.get(path) != state:
                    _copy_entry(path, mount.source + path[len(top) :])
                    self._before[path] = state

    def _make_folders_writable(self, sandbox: str) -> None:
        """Repeat a sandbox's top folders in the layer. Another user's can be written to only then."""
        pending = deque([""])
        left = _MOST_FOLDERS_MADE_WRITABLE
        while pending:
            for entry in entries_of(sandbox + pending.popleft()):
                if left and entry.is_dir(follow_symlinks=False):
                    path = entry.path[len(sandbox) :]
                    os.makedirs(self._upper + path, exist_ok=True)
                    left -= 1
                    if path not in _NOT_ENTERED:
                        pending.append(path)


def _states(top: str) -> Iterator[tuple[str, _FileState]]:
    """All that is at or below a path, parents first."""
    pending = [top]
    while pending:
        try:
            status = os.lstat(path := pending.pop())
        except OSError:
            continue
        if stat.S_ISDIR(status.st_mode):
            yield path, (status.st_mode, 0, 0)
            pending += [entry.path for entry in entries_of(path)]
        else:
            yield path, (status.st_mode, status.st_size, status.st_mtime_ns)


def _copy_entry(source: str, target: str) -> None:
    """A file, a link, or a folder without its content. For the mark of a deletion, `target` is removed."""
    import shutil

    mode = os.lstat(source).st_mode
    if stat.S_ISDIR(mode):
        if os.path.islink(target) or not os.path.isdir(target):
            remove(target)
            os.makedirs(target)
    elif not os.path.basename(source).startswith(_WHITEOUT):
        remove(target)
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


class ImageFolders:
    """What one image has at the paths where tasks write. It is kept, since looking starts a container."""

    def __init__(self) -> None:
        # "full", "empty" (or absent, or a file), "link", or "mount" for what is not the image's own.
        self._kinds: dict[str, str] = {}

    def look_up(self, targets: Sequence[str], run_in_image: Callable[[Sequence[str]], bytes]) -> None:
        """`run_in_image` gives what a command prints in the image."""
        unknown = [target for target in targets if self._kind(target) is None]
        if paths := sorted({path for target in unknown for path in lineage(target)}):
            lines = run_in_image(["/bin/sh", "-c", _CLASSIFY_PATHS, "sh", *paths]).split(b"\n")
            self._kinds |= zip(paths, map(os.fsdecode, lines), strict=False)
            for line in lines[len(paths) :]:
                self._kinds[unescape_octal(os.fsdecode(line))] = "mount"

    def needs_layer(self, mount: Mount) -> bool:
        """Whether a writable mount must go into the layer, and cannot be a bind."""
        kind = self._kind(mount.target)
        return kind == "full" or (kind == "empty" and (mount.as_link or not os.path.isdir(mount.source)))

    def is_full(self, target: str) -> bool:
        return self._kind(target) == "full"

    def _kind(self, target: str) -> str | None:
        """The kind of the first path on the way to `target` that is not "full". None if not looked up."""
        kinds = map(self._kinds.get, reversed(list(lineage(target))))
        return next((kind for kind in kinds if kind != "full"), "full")
