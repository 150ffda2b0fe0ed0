"""Freeing a run's intermediate files."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from hpcwdl.cache.mentions import listed_in, paths_in_value
from hpcwdl.cache.run_paths import RunPaths
from hpcwdl.cache.side_files import is_working_folder, undeclared_companions
from hpcwdl.errors import HpcwdlError
from hpcwdl.links import link_text, resolve
from hpcwdl.model import Json
from hpcwdl.paths import is_within
from hpcwdl.report.as_dict import AsDict
from hpcwdl.results.locations import as_path, ended_attempts, output_paths, same_files_after_move
from hpcwdl.store.companions import Companions, data_names
from hpcwdl.store.files import mark, read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_info
from hpcwdl.store.ledger import Outcome
from hpcwdl.store.seen import read_seen
from hpcwdl.store.stamps import entries


class Cleaned(Struct, AsDict):
    """What `clean` removed, or would remove in a dry run."""

    files: int = 0
    size: int = 0  # bytes of disk; a file that has a hard link elsewhere frees none
    problems: list[str] = []  # what could not be removed


def clean_run(run: RunFolder, outcome: Outcome | None, *, dry_run: bool = False) -> Cleaned:
    """Remove what shards left in their folders, but for logs, final outputs and what those rely on.

    Of a run that has not succeeded, all shards' outputs stay, since `resubmit` builds on them.
    """
    if outcome is None:
        raise HpcwdlError(f"run {read_info(run).id} is still going; wait for it or cancel it first")
    folders, declared, kept = [], set(), [read_record(run.outputs, dict)] if outcome == "succeeded" else []
    for folder, finished in ended_attempts(run, brief=outcome == "succeeded"):
        folders.append(folder)
        declared.update(output_paths(folder, finished))
        if finished and outcome != "succeeded":
            kept.append(finished.outputs)
    needed = _NeededFiles(run, declared)
    needed.add_value(kept if outcome == "succeeded" else [kept, list(declared)])
    # With these, --reuse need not make a file again just for the workflow to read it.
    for path in read_seen(run):
        if path.startswith(f"{run.calls}/"):
            needed.add(path, side_files=False)
    if not dry_run:
        mark(run.cleaned)
    remover = _Remover(needed, dry_run)
    for folder in folders:
        for entry in _listing(folder.path):
            if entry.is_dir(follow_symlinks=False) and entry.path != folder.written:
                remover.empty(entry.path)
    remover.empty(run.reused)
    return remover.result


def _listing(folder: str) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError), os.scandir(folder) as listing:
        return list(listing)
    return []


class _NeededFiles:
    """The files and trees that must stay, and every link and folder on the way to them."""

    def __init__(self, run: RunFolder, declared: set[str]) -> None:
        self._run = run
        self._declared = declared
        self._run_paths = RunPaths(run, read_info(run))
        self._companions = Companions()
        self.kept_whole: set[str] = set()
        self.on_the_way: dict[str, str | None] = {}  # with the text of those that are links

    def add_value(self, value: Json) -> None:
        if isinstance(value, dict):
            self.add_value([*value, *value.values()])
        elif isinstance(value, list):
            for item in value:
                self.add_value(item)
        else:
            for path in filter(None, {as_path(value), *paths_in_value(self._run_paths, value)}):
                self.add(path, side_files=True)

    def add(self, path: str, *, side_files: bool) -> None:
        """Keep a path, and all that it needs: links, targets, and with `side_files` what goes with it."""
        pending, known = [path, *same_files_after_move(self._run, path)], set()
        while pending:
            if (path := pending.pop()) in known:
                continue
            known.add(path)
            real = resolve(path, self._read_link)
            for each in {path, real} if side_files and path in self._declared else ():
                if is_within(each, self._run.path):
                    pending += undeclared_companions(self._companions, each, self._declared)
            if real not in self.kept_whole:
                self.kept_whole.add(real)
                own = real.startswith(f"{self._run.path}/")
                pending += _links_below(real) if own else same_files_after_move(self._run, real)
                pending += self._listed_by(real) if own and side_files else ()

    def _listed_by(self, path: str) -> Iterator[str]:
        for file in [member for _, member, _ in entries(path, None)] or [path]:
            for listed in listed_in(self._run_paths, file):
                if self._run_paths.shard_of(listed) and not is_working_folder(listed):
                    yield listed

    def _read_link(self, path: str) -> str | None:
        if path not in self.on_the_way:
            self.on_the_way[path] = link_text(path)
        return self.on_the_way[path]

    def keeps_whole(self, path: str) -> bool:
        """Whether a path is in a kept tree. A folder above the run, which an output may name, is none."""
        while path.startswith(self._run.path):
            if path in self.kept_whole:
                return True
            path = os.path.dirname(path)
        return False

    def keeps(self, entry: os.DirEntry[str]) -> bool:
        """Whether a file must stay. That includes an undeclared index beside a file that stays."""
        folder = os.path.dirname(entry.path)
        return entry.path in self.on_the_way or any(
            f"{folder}/{n}" in self.on_the_way for n in data_names(entry.name)
        )


def _links_below(folder: str) -> Iterator[str]:
    if os.path.isdir(folder):
        for parent, folders, files in os.walk(folder):
            yield from filter(os.path.islink, (f"{parent}/{name}" for name in folders + files))


class _Remover:
    """Removes what is not needed from a folder. It never follows a link, so it cannot leave that folder."""

    def __init__(self, needed: _NeededFiles, dry_run: bool) -> None:
        self._needed = needed
        self._dry_run = dry_run
        self._names_seen: Counter[int] = Counter()
        self.result = Cleaned()

    def empty(self, top: str) -> None:
        pending, folders = [top], []
        if self._needed.keeps_whole(top) or os.path.islink(top):
            return
        while pending:
            folder = pending.pop()
            try:
                found = self._remove_files(folder)
            except OSError as error:
                self.result.problems.append(f"{error.filename}: {error.strerror}")
                continue
            pending += found
            folders += found
        for folder in reversed(folders):
            if not self._dry_run and folder not in self._needed.on_the_way:
                with suppress(OSError):
                    os.rmdir(folder)

    def _remove_files(self, folder: str) -> list[str]:
        """Remove a folder's files that are not needed. Returns its subfolders that may hold more."""
        listing = [entry for entry in _listing(folder) if entry.path not in self._needed.kept_whole]
        folders = [entry.path for entry in listing if entry.is_dir(follow_symlinks=False)]
        files = [e for e in listing if not e.is_dir(follow_symlinks=False) and not self._needed.keeps(e)]
        if listing and not self._dry_run and not os.access(folder, os.W_OK):
            os.chmod(folder, os.stat(folder).st_mode | stat.S_IWUSR)  # package managers leave read-only trees
        for entry in files:
            status = entry.stat(follow_symlinks=False)
            if not self._dry_run:
                os.unlink(entry.path)
            self._count(status)
        return folders

    def _count(self, status: os.stat_result) -> None:
        self.result.files += 1
        if self._dry_run and status.st_nlink > 1:
            self._names_seen[status.st_ino] += 1
        if status.st_nlink <= max(1, self._names_seen[status.st_ino]):
            self.result.size += status.st_blocks * 512
