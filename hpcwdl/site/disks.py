"""Telling, on the submitting machine, whether the nodes will find a path, and under which name."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from hpcwdl.links import renamed
from hpcwdl.paths import lineage, unescape_octal
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.site.settings import Site

_LOCAL_FILESYSTEMS = {
    "ext2",
    "ext3",
    "ext4",
    "xfs",
    "btrfs",
    "zfs",
    "f2fs",
    "vfat",
    "overlay",
    "tmpfs",
    "ramfs",
}
_TEMPORARY_FOLDERS = {"/tmp", "/var/tmp", "/dev/shm", "/run"}
MOUNTS = "/proc/self/mountinfo"
EXPORTS = ("/var/lib/nfs/etab", "/etc/exports", "/etc/exports.d/*.exports")


class Disks:
    """This machine's filesystems. `shared` are folders that the site file says the nodes have."""

    def __init__(self, shared: Sequence[str]) -> None:
        self._shared = {os.path.realpath(folder) for folder in shared}

    def unshared(self, path: str, *, may_have_copies: bool = False) -> str | None:
        """The filesystem's type, if no other machine has this path.

        With `may_have_copies`, only temporary places count: each node may have its own /usr or /opt.
        """
        above = [*lineage(real := os.path.realpath(path)), "/"]
        root, kind = self._mount_of(real)
        if kind not in _LOCAL_FILESYSTEMS or not (self._shared | self._exports).isdisjoint(above):
            return None
        if not _TEMPORARY_FOLDERS.isdisjoint(above):
            return kind
        # A small cluster's head node serves its own disks, often by way of a bind mount.
        is_served = _device(real) in map(_device, self._exports) or os.path.exists("/etc/ganesha")
        is_volume = root != "/"  # which containers that stand for nodes may share
        return None if may_have_copies or is_served or is_volume else kind

    def is_local(self, real: str) -> bool:
        """Whether a path is on this machine's own disk, even if it is exported to others."""
        return self._mount_of(real)[1] in _LOCAL_FILESYSTEMS

    def _mount_of(self, real: str) -> tuple[str, str]:
        return next((self._mounts[top] for top in (*lineage(real), "/") if top in self._mounts), ("/", ""))

    @cached_property
    def _mounts(self) -> dict[str, tuple[str, str]]:
        """By mount point: which folder of its filesystem is mounted, and the type."""
        rows = (line.split() for line in _read(MOUNTS).splitlines())
        return {unescape_octal(row[4]): (row[3], row[row.index("-") + 1]) for row in rows}

    @cached_property
    def _exports(self) -> set[str]:
        text = "\n".join(_read(file) for pattern in EXPORTS for file in glob.glob(pattern))
        found = re.findall(r'^\s*(?:"(/[^"]*)"|(/\S*))', text, re.MULTILINE)
        return {os.path.realpath(unescape_octal(quoted or bare)) for quoted, bare in found}


def _read(path: str) -> str:
    with suppress(FileNotFoundError, PermissionError):
        return os.fsdecode(Path(path).read_bytes())
    return ""


def _device(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_dev
    return None


def name_on_nodes(path: str, site: Site) -> str:
    """An absolute path as the nodes know it: through $HOME, if that is a link to this machine's own disk.

    A shared filesystem usually has the same path everywhere, but a disk that this machine exports does not.
    """
    home = os.path.abspath(os.path.expanduser("~"))
    return renamed(path, _home_target(home, site.executor, site.node.keep_home_link), home)


@cache
def _home_target(home: str, executor: str | None, keep: bool | None) -> str:
    """Where $HOME leads, if paths there are to be named through $HOME. Otherwise $HOME itself."""
    real = os.path.realpath(home)
    if real == home or executor == "local" or not (executor or has_slurm(os.environ)):
        return home
    return real if keep or (keep is None and Disks(()).is_local(real)) else home
