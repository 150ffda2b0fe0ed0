"""Keeping a command from changing an earlier run's file through a hard link that --reuse made."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from hpcwdl.cache import mentions
from hpcwdl.cache.fingerprints import Fingerprinter
from hpcwdl.description import Description, Given
from hpcwdl.links import real_path
from hpcwdl.store.companions import Companions
from hpcwdl.store.files import unique_name
from hpcwdl.store.once import make_once
from hpcwdl.store.stamps import entries
from hpcwdl.store.values import digest, reference

LARGEST_COPIED = 1 << 30
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class ReusedFiles:
    """Protects the reused files that a command on the host can reach. In a container they are read-only."""

    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self._fingerprinter = fingerprinter
        self._run_paths = fingerprinter.run_paths
        self._run = fingerprinter.run
        self._companions = Companions()
        self._is_reused = lru_cache(4096)(lambda folder: os.path.exists(self._run.shard(folder).origin))

    def protect(self, description: Description) -> None:
        """Protect a shard's inputs. Large values, folders and lists are done once, by the first shard."""
        for given in description.inputs.values():
            if large := reference(given.value):
                self._once_per_run(large, partial(self._protect_input, given))
            else:
                self._protect_input(given)

    def _protect_input(self, given: Given) -> None:
        for path in self._fingerprinter.reachable_paths(given):
            if not self._run_paths.shard_of(path):
                continue
            if os.path.isdir(path) or next(mentions.listed_in(self._run_paths, path), None):
                self._once_per_run(path, partial(self._protect_all, [path]))
            else:
                self._protect_files([path, *self._companions.of(path)])

    def _protect_all(self, pending: list[str]) -> None:
        """Protect these paths, their companions, the files in them and the files that they list."""
        known = set(pending)
        while pending:
            path = pending.pop()
            inside = [member for _, member, _ in entries(path, f"{self._run.path}/")]
            self._protect_files([path, *self._companions.of(path), *inside])
            for file in inside or [path]:
                listed = set(filter(self._run_paths.shard_of, mentions.listed_in(self._run_paths, file)))
                pending += listed - known
                known |= listed

    def _protect_files(self, paths: Iterable[str]) -> None:
        """Replace each hard link by a copy. A file too large for that is made read-only, in both runs."""
        for path in map(real_path, paths):
            folder = self._run_paths.shard_of(path)
            if not (folder and self._is_reused(folder) and os.path.isfile(path)):
                continue
            status = os.stat(path)
            if status.st_nlink > 1 and status.st_size <= LARGEST_COPIED:
                self._once_per_run(f"{path} {status.st_ino}", partial(self._replace_by_copy, path))
            elif status.st_nlink > 1 and status.st_mode & _WRITABLE:
                os.chmod(path, stat.S_IMODE(status.st_mode) & ~_WRITABLE)

    def _replace_by_copy(self, path: str) -> None:
        if os.stat(path).st_nlink > 1:
            shutil.copy2(path, copy := f"{self._run.cache}/copied/.draft-{unique_name()}")
            os.replace(copy, path)

    def _once_per_run(self, subject: str, work: Callable[[], None]) -> None:
        def work_and_mark(marker: str) -> None:
            work()
            os.mkdir(marker)

        marker = f"{self._run.cache}/copied/{digest(os.fsencode(subject))}"
        if not os.path.exists(marker):
            os.makedirs(os.path.dirname(marker), exist_ok=True)
            make_once(marker, work_and_mark)
