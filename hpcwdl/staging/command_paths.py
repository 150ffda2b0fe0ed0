"""Finding the host's file for a path that a command saw, which may have been in a container."""

from functools import cached_property
from typing import NamedTuple

from hpcwdl.attempt import Attempt, Mount
from hpcwdl.links import resolve
from hpcwdl.paths import lineage
from hpcwdl.store.outages import link_text


class Found(NamedTuple):
    """Where a path leads."""

    real: str  # on the host, with no links; empty where it leads into the image
    is_temporary: bool  # it is gone after the shard
    is_direct: bool  # the host follows the same path to the same place, also after the shard


class CommandPaths:
    """Knows what the command had of the host, and at which paths."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @cached_property
    def _mounts(self) -> dict[str, Mount]:
        tmpdir, own = self._attempt.tmpdir, self._attempt.folder.path
        on_host = [Mount("", ""), Mount(tmpdir, tmpdir, temporary=True)]
        mounts = self._attempt.mounts() if self._attempt.images else on_host
        return {mount.target: mount for mount in (*mounts, Mount(own, own))}

    @cached_property
    def _above_mounts(self) -> set[str]:
        return {path for target in self._mounts for path in lineage(target)}

    def find(self, path: str) -> Found:
        """Follow a path and the links on its way, as the command that has just ended would have."""
        is_direct, enters_image = True, False

        def read_link(step: str) -> str | None:
            nonlocal is_direct, enters_image
            if not (mount := self._mount_of(step)):
                enters_image |= step not in self._above_mounts
                return None
            on_host = _on_host(mount, step)
            if link := link_text(on_host):
                is_direct &= on_host == step and not mount.temporary
            return link

        here = resolve(path, read_link)
        if enters_image or not (mount := self._mount_of(here)):
            return Found("", True, False)
        real = _on_host(mount, here) or "/"
        return Found(real, mount.temporary, is_direct and real == (here or "/") and not mount.temporary)

    def as_seen(self, real: str) -> str:
        """The command's path for something in the shard's folder."""
        for mount in self._mounts.values():
            if mount.source.startswith(f"{self._attempt.folder.path}/disk") and mount.source in lineage(real):
                return mount.target + real[len(mount.source) :]
        return real

    def _mount_of(self, path: str) -> Mount | None:
        return next((self._mounts[above] for above in (*lineage(path), "") if above in self._mounts), None)


def _on_host(mount: Mount, path: str) -> str:
    return mount.source + path[len(mount.target) :]
