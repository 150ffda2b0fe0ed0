"""The writable layer over a container's image, which is thrown away with the container."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from hpcwdl.attempt import Mount
from hpcwdl.containers.scratch import entries_of, remove
from hpcwdl.paths import lineage

# In the node's scratch space; in the runtime's small tmpfs; none.
Kind = Literal["folder", "memory", "none"]
KINDS: tuple[Kind, ...] = ("folder", "memory", "none")  # best first; a site may not allow the better ones
_MOST_FOLDERS_OPENED = 400
_NOT_OPENED = ("/proc", "/sys", "/dev", "/etc", "/usr/include", "/usr/lib", "/usr/share", "/var/lib")
_WHITEOUT = ".wh."  # how fuse-overlayfs may mark what was deleted

State = tuple[int, int, int]
# Prints a word for each argument, then the container's mounts. It needs no program but the shell.
_SURVEY = """for path; do
    kind=empty
    if [ -h "$path" ]; then kind=link; fi
    for entry in "$path"/* "$path"/.[!.]*; do
        if [ $kind = empty ] && { [ -e "$entry" ] || [ -h "$entry" ]; }; then kind=full; fi
    done
    echo $kind
done
while read -r _ point _; do printf '%s\\n' "$point"; done </proc/self/mounts"""


class WritableLayer:
    """Takes what a command writes into the image's tree, and tells whether there was any."""

    def __init__(self, kind: Kind, folder: str, image: str, merged: Sequence[Mount] = ()) -> None:
        """`folder` does not exist yet. The content of the `merged` mounts is added to the image's own."""
        self.kind = kind
        self._folder = folder
        self._upper = f"{folder}/upper"
        self._merged = [mount for mount in merged if not (mount.as_link and os.path.isdir(mount.source))]
        self._before: dict[str, State] = {}
        if kind == "folder":
            os.makedirs(self._upper)
            os.mkdir(f"{folder}/work")
            if os.path.isdir(image) and os.stat(image).st_uid != os.geteuid():
                self._open_folders(image)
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
        """The runtime itself writes a little."""
        self._before = dict(_states(self._upper))

    def is_unchanged(self) -> bool:
        """As far as the host can tell, which is only for a folder."""
        count = 0
        for path, state in _states(self._upper):
            if self._before.get(path) != state:
                return False
            count += 1
        return count == len(self._before)

    def copy_back(self) -> None:
        """Make the sources of the merged mounts what the command has made of their targets."""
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

    def _open_folders(self, sandbox: str) -> None:
        """Another user's folders can only be written to where the layer has them too."""
        pending = deque([""])
        left = _MOST_FOLDERS_OPENED
        while pending:
            for entry in entries_of(sandbox + pending.popleft()):
                if left and entry.is_dir(follow_symlinks=False):
                    path = entry.path[len(sandbox) :]
                    os.makedirs(self._upper + path, exist_ok=True)
                    left -= 1
                    if path not in _NOT_OPENED:
                        pending.append(path)


def _states(top: str) -> Iterator[tuple[str, State]]:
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
    """Remembers the answers for one image, since each question costs the start of a container."""

    def __init__(self) -> None:
        # "full", "empty" (or absent, or a file), "link", or "mount" for what is not the image's own.
        self._kinds: dict[str, str] = {}

    def learn(self, targets: Sequence[str], ask: Callable[[Sequence[str]], bytes]) -> None:
        """`ask` gives what a command prints in the image."""
        unknown = [target for target in targets if self._kind(target) is None]
        if paths := sorted({path for target in unknown for path in lineage(target)}):
            lines = ask(["/bin/sh", "-c", _SURVEY, "sh", *paths]).split(b"\n")
            self._kinds |= zip(paths, map(os.fsdecode, lines), strict=False)
            for line in lines[len(paths) :]:
                point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), line)
                self._kinds[os.fsdecode(point)] = "mount"

    def needs_layer(self, mount: Mount) -> bool:
        kind = self._kind(mount.target)
        return kind == "full" or (kind == "empty" and (mount.as_link or not os.path.isdir(mount.source)))

    def is_full(self, target: str) -> bool:
        return self._kind(target) == "full"

    def _kind(self, target: str) -> str | None:
        """That of the first path on the way to it that is not a folder with the image's files in it."""
        kinds = map(self._kinds.get, reversed(list(lineage(target))))
        return next((kind for kind in kinds if kind != "full"), "full")
