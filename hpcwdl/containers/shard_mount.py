"""Letting a container that many shards share write to the folder of only the one that is running.

A running container's mounts cannot be changed, but a mount follows its folder through a rename. So the
container has a folder of ours in the place of the call's. For the length of a command that folder lies inside
the shard's and holds the shard's subfolders. The command finds them at their usual paths, and no other shard.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpcwdl.attempt import Mount
from hpcwdl.containers.scratch import remove
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import ShardFolder

CALL = "/hpcwdl/call"  # the call's real folder, read-only, where no mount of a task can hide it


class ShardMount:
    """The writable folder that one container has in the place of a call's."""

    def __init__(self, call: str, shelf: str) -> None:
        """`shelf` is where it lies between commands, on the filesystem of `call`."""
        self._call = call
        self._path = f"{shelf}/{unique_name()}"
        self._index = "/0"  # the empty folder in it, which is renamed for each shard
        self.is_clean = True
        os.makedirs(self._path + self._index)

    def mounts(self) -> list[Mount]:
        return [Mount(self._path, self._call, writable=True), Mount(self._call, CALL)]

    @contextmanager
    def holding(self, folder: ShardFolder) -> Iterator[None]:
        """Links on the host lead to what was moved, also if the element dies meanwhile."""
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
            outages.outlast(self._give_back, folder, running, inside, moved)
            self.is_clean = _holds_only(self._path, index)

    def _give_back(self, folder: ShardFolder, running: str, inside: str, moved: list[str]) -> None:
        """May be repeated, also where a step that gave an error took effect."""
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
    """The command may have added to what was there, or removed all of it."""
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
