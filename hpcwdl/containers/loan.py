"""Lending the folders that a running container has mounted to one command after another.

A mount follows its folder through a rename. So for the length of a command, the mounted folder takes the
place and the content of the command's own, and everything is where it would be in a new container.
"""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from hpcwdl.attempt import Mount
from hpcwdl.links import real_path
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name

MOST_ENTRIES_MOVED = 64  # past this, starting a container is cheaper


class Loan:
    """The writable mounts of one container, and where each waits between commands."""

    def __init__(self, mounts: Sequence[Mount], shelf: str) -> None:
        """The container was started with `mounts`. `shelf` is a folder on their filesystem."""
        self._shape = _shape(mounts)
        self._spares = {mount.target: f"{shelf}/{unique_name()}" for mount in mounts if mount.writable}

    def lend(self, mounts: Sequence[Mount]) -> bool:
        """Whether the container now has these mounts. If not, it is of no more use; nothing is lost."""
        return _shape(mounts) == self._shape and self._exchange(mounts)

    def take_back(self, mounts: Sequence[Mount]) -> bool:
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


def can_lend(mounts: Sequence[Mount], shard_folder: str) -> bool:
    """Whether all that is writable is a folder of the shard's own."""
    return all(
        mount.source.startswith(f"{shard_folder}/")
        and not mount.as_link
        and os.path.isdir(mount.source)
        and real_path(mount.source) == mount.source
        for mount in mounts
        if mount.writable
    )


def _shape(mounts: Sequence[Mount]) -> dict[str, tuple[str, int] | None]:
    return {m.target: None if m.writable else (m.source, os.stat(m.source).st_ino) for m in mounts}


def _exchange(folder: str, spare: str) -> bool:
    """Swap a folder and an empty one, leaving the content and the mode at the first's path."""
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
