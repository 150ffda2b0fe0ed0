"""Giving each shard its own writable folders in a container that many shards share.

A running container's mounts cannot be changed, but a mount follows its folder through a rename. So the
container mounts folders of ours, which are renamed into the shard's folder while its command runs.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hpcwdl.attempt import Mount
from hpcwdl.containers.scratch import remove
from hpcwdl.links import real_path
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import ShardFolder

CALL = "/hpcwdl/call"  # the call's real folder, read-only, where no mount of a task can hide it
MOST_ENTRIES_MOVED = 64  # past this, starting a container is cheaper


class ShardMount:
    """The writable folder that a container has in the place of the call's.

    While a command runs, it lies in the shard's folder and holds the shard's subfolders. The command finds
    those at their usual paths, and sees no other shard.
    """

    def __init__(self, call: str, spares_folder: str) -> None:
        """Between commands it lies in `spares_folder`, which is on the filesystem of `call`."""
        self._call = call
        self._path = f"{spares_folder}/{unique_name()}"
        self._index = "/0"  # the empty folder in it, which is renamed for each shard
        self.is_clean = True
        os.makedirs(self._path + self._index)

    def mounts(self) -> list[Mount]:
        return [Mount(self._path, self._call, writable=True), Mount(self._call, CALL)]

    @contextmanager
    def mounted_for(self, folder: ShardFolder) -> Iterator[None]:
        """Move the shard's subfolders in for a command. Links lead to them, even if the element dies."""
        index = folder.path[len(self._call) :]
        entries = list(os.scandir(folder.path))
        running = f"{folder.path}/running"
        inside = running + index
        outages.rename(self._path, running)
        moved = []
        try:
            if self.is_clean:
                _rename_below(running, self._index, index)
            else:
                os.makedirs(inside, exist_ok=True)
            self._index, self.is_clean = index, False
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    _move(entry.path, f"{inside}/{entry.name}")
                    moved.append(entry.name)
                    os.symlink(f"running{index}/{entry.name}", entry.path)
                else:
                    os.symlink(f"{CALL}{index}/{entry.name}", f"{inside}/{entry.name}")
            yield
        finally:
            outages.with_retries(self._restore, folder, running, inside, moved)
            self.is_clean = _holds_only(self._path, index)

    def _restore(self, folder: ShardFolder, running: str, inside: str, moved: list[str]) -> None:
        """Move everything back. Safe to repeat, even after a step that raised but took effect."""
        for link in filter(outages.islink, [f"{folder.path}/{name}" for name in moved]):
            os.unlink(link)
        _move_back(inside, folder.path)
        outages.rename(running, self._path)

    def close(self) -> None:
        remove(self._path)


def _rename_below(folder: str, old: str, new: str) -> None:
    if os.path.dirname(old) == os.path.dirname(new):
        outages.rename(folder + old, folder + new)
    else:
        remove(f"{folder}/{old.split('/')[1]}")
        os.makedirs(folder + new)


def _holds_only(folder: str, below: str) -> bool:
    with suppress(OSError):
        for name in below.split("/")[1:]:
            if os.listdir(folder) != [name]:
                return False
            folder += f"/{name}"
        return not os.path.islink(folder)
    return False


def _move_back(inside: str, folder: str) -> None:
    """Move what is in `inside` to the shard's folder. The command may have added or removed entries."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not outages.islink(inside):
            for entry in list(os.scandir(inside)):
                if entry.is_symlink():
                    os.unlink(entry.path)
                else:
                    _move(entry.path, f"{folder}/{entry.name}")


def _move(old: str, new: str) -> None:
    try:
        outages.rename(old, new)
    except PermissionError:  # a folder must be writable to get another parent
        mode = os.stat(old).st_mode
        os.chmod(old, 0o700)
        os.rename(old, new)
        os.chmod(new, mode)


class SwappedMounts:
    """The writable mounts that a task declares, such as a TES task's output folders.

    While a command runs, the mounted folder has the path and the content of the command's own folder.
    """

    def __init__(self, mounts: Sequence[Mount], spares_folder: str) -> None:
        """The container was started with `mounts`. `spares_folder` is a folder on their filesystem."""
        self._layout = _layout_of(mounts)
        self._spares = {
            mount.target: f"{spares_folder}/{unique_name()}" for mount in mounts if mount.writable
        }

    def swap_in(self, mounts: Sequence[Mount]) -> bool:
        """Give the container these mounts. If False, nothing is lost, but it cannot be used again."""
        return _layout_of(mounts) == self._layout and self._exchange(mounts)

    def swap_out(self, mounts: Sequence[Mount]) -> bool:
        """Give the shard ordinary folders again. If False, it keeps the mounted ones, with all its files."""
        with suppress(OSError):
            for spare in self._spares.values():
                os.makedirs(spare, exist_ok=True)
        return self._exchange(mounts)

    def close(self) -> None:
        for spare in self._spares.values():
            with suppress(OSError):
                os.rmdir(spare)

    def _exchange(self, mounts: Sequence[Mount]) -> bool:
        return all(_exchange(mount.source, self._spares[mount.target]) for mount in mounts if mount.writable)


def can_swap(mounts: Sequence[Mount], shard_folder: str) -> bool:
    """Whether every writable mount is a plain folder inside the shard's."""
    return all(
        mount.source.startswith(f"{shard_folder}/")
        and not mount.as_link
        and os.path.isdir(mount.source)
        and real_path(mount.source) == mount.source
        for mount in mounts
        if mount.writable
    )


def _layout_of(mounts: Sequence[Mount]) -> dict[str, tuple[str, int] | None]:
    """What must be equal for two commands to share a container: targets, and read-only sources."""
    return {m.target: None if m.writable else (m.source, os.stat(m.source).st_ino) for m in mounts}


def _exchange(folder: str, spare: str) -> bool:
    """Swap a folder with an empty one, but leave its content and mode at its path. False if undone."""
    done = []
    try:
        names = os.listdir(folder)
        if len(names) > MOST_ENTRIES_MOVED or os.listdir(spare):
            return False
        os.chmod(spare, stat.S_IMODE(os.stat(folder).st_mode))
        moves = [(f"{folder}/{name}", f"{spare}/{name}") for name in names]
        for old, new in (*moves, (folder, f"{spare}~"), (spare, folder), (f"{spare}~", spare)):
            outages.rename(old, new)
            done.append((old, new))
    except OSError:
        for old, new in reversed(done):
            outages.rename(new, old)
        return False
    return True
