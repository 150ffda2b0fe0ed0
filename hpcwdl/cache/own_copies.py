"""Keeps a command from changing an earlier run's file through a hard link that --reuse made."""

import os
import shutil
import stat
from collections.abc import Iterable

from hpcwdl.cache.identity import Identities
from hpcwdl.store.companions import Companions
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.stamps import entries
from hpcwdl.store.values import digest

LARGEST_COPIED = 1 << 30
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def protect_reused(identities: Identities, paths: Iterable[str]) -> None:
    """For the inputs of a command on the host. A container cannot write to its inputs."""
    companions = Companions()
    for path in paths:
        if (folder := identities.shard_of(path)) and os.path.exists(identities.run.shard(folder).origin):
            inside = (member for _, member, _ in entries(path, f"{identities.run.path}/"))
            for each in (path, *companions.of(path), *inside):
                if identities.is_own(real := os.path.realpath(each)) and os.path.isfile(real):
                    _protect(real, identities.run)


def _protect(path: str, run: RunFolder) -> None:
    """A copy takes the link's place. A file too large for that is made read-only, in both runs."""
    status = os.stat(path)
    if status.st_nlink == 1:
        return
    if status.st_size > LARGEST_COPIED:
        if status.st_mode & _WRITABLE:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~_WRITABLE)
        return
    from hpcwdl.transfer.once import make_once

    def replace_by_copy(done: str) -> None:
        if os.stat(path).st_nlink > 1:
            shutil.copy2(path, copy := f"{done}-copy")
            os.replace(copy, path)
        os.mkdir(done)

    # Many shards may take the file at the same moment, and one copy is enough.
    os.makedirs(markers := f"{run.cache}/copied", exist_ok=True)
    make_once(f"{markers}/{digest(os.fsencode(f'{path} {status.st_ino}'))}", replace_by_copy)
