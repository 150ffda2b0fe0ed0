"""Delivering outputs to a folder for each label. Several runs, on any hosts, may do so at once."""

import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from hpcwdl.cache.origins import sha256_of
from hpcwdl.errors import BadInput, HpcwdlError, Problems
from hpcwdl.model import Json
from hpcwdl.paths import is_within, lineage
from hpcwdl.results import manifest
from hpcwdl.results.collect import Collected
from hpcwdl.results.layout import FolderOf, LayoutEntry, label_folder, lay_out
from hpcwdl.results.manifest import ManifestFile, ManifestLine, path_cell, text_cell
from hpcwdl.results.output_files import OutputFinder, map_paths, short_name
from hpcwdl.results.partial import PartialOutputs
from hpcwdl.store.files import mark, unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.once import make_once

_CONFLICTS_NAMED = 3
_SUPERSEDED = ".superseded"


class FilesDiffer(HpcwdlError):
    """Other files lie where a label's would go. None of that label's files was delivered."""


class Delivered(NamedTuple):
    """What was delivered for one label."""

    targets: dict[str, str]  # by source
    files: int
    size: int
    present: int  # of those files, how many were there already


def deliver_by_label(
    run: RunFolder, so_far: PartialOutputs, to: str | os.PathLike[str], *, link: bool, overwrite: bool
) -> Collected:
    """Deliver each label's outputs. Raises HpcwdlError for those that failed, after trying them all."""
    problems, delivered = Problems(), list[Delivered]()
    delivery = LabelDelivery(OutputFinder(run), os.path.abspath(to), link=link, overwrite=overwrite)
    for label in sorted(so_far.by_label, key=lambda label: not label):
        try:
            delivered.append(delivery.deliver(label, so_far.by_label[label]))
        except BadInput:
            raise
        except HpcwdlError as error:
            advice = "; move what is there away, or replace it with --overwrite" * isinstance(
                error, FilesDiffer
            )
            problems.add(f"{label or 'the whole run'}: {error}{advice}")
    try:
        problems.raise_any()
    except BadInput as error:
        raise HpcwdlError(f"{error}\nAll else was delivered to {to}") from None
    delivery.begin()
    # A file that several labels share is named by its first copy.
    targets = {source: target for each in reversed(delivered) for source, target in each.targets.items()}
    return Collected(
        map_paths(so_far.outputs, (), lambda path, _: targets.get(path)),
        files=sum(each.files for each in delivered),
        size=sum(each.size for each in delivered),
        present=sum(each.present for each in delivered),
        unfinished=so_far.unfinished,
    )


class LabelDelivery:
    """Puts labels' files into one folder: copied under hidden names, then put in place under a lock."""

    def __init__(self, finder: OutputFinder, root: str, *, link: bool, overwrite: bool) -> None:
        self._finder, self._root, self._link, self._overwrite = finder, root, link, overwrite
        self._manifest = ManifestFile(root)
        self._drafts = ""  # the folder for the copies of the label that is being delivered

    def begin(self) -> None:
        """Make the folder and its manifest, even with nothing to put there."""
        self.deliver("", {})

    def deliver(
        self, label: str, outputs: dict[str, Json], folder_of: FolderOf = None, author: str = ""
    ) -> Delivered:
        """Deliver all of a label's files, or none. The label "" is the whole run. Raises FilesDiffer.

        The copies that an earlier, killed delivery with the same `author` left behind are removed.
        """
        found = self._finder.find(outputs)
        authors_drafts = f"{self._root}/.draft-{author or unique_name()}"
        self._drafts = f"{authors_drafts}/{unique_name()}"
        shutil.rmtree(authors_drafts, ignore_errors=True)
        folder = f"{label_folder(label)}/" if label else ""
        while True:
            known = self._manifest.lines_of(label)
            listed = {line.file.removeprefix(folder): short_name(line.output) for line in known.values()}
            reserved = (
                () if label else [manifest.NAME, *map(label_folder, filter(None, self._manifest.labels))]
            )
            entries = {folder + entry.place: entry for entry in lay_out(found, listed, reserved, folder_of)}
            os.makedirs(self._drafts)
            try:
                if delivered := self._deliver_unless_changed(label, outputs.keys(), entries, known):
                    return delivered
            finally:
                shutil.rmtree(self._drafts)
                with suppress(OSError):  # a later attempt of the same author may be using it
                    os.rmdir(authors_drafts)

    def _deliver_unless_changed(
        self,
        label: str,
        outputs: Collection[str],
        entries: dict[str, LayoutEntry],
        known: dict[str, ManifestLine],
    ) -> Delivered | None:
        """Copy the files and put them in place. None if another process delivered some meanwhile."""
        files = {path: entry for path, entry in entries.items() if not entry.is_folder}
        folders = {above for path, entry in entries.items() for above in lineage(path) if above not in files}
        before = {path: self._identity(path) for path in files}
        checksums = self._already_delivered(files, folders, before)
        differing = {path for path in files if before[path] and path not in checksums}
        outdated = self._outdated(label, outputs, files, known, bool(differing))
        left_over = [line.file for line in outdated if self._identity(line.file)]
        if (differing or left_over) and not self._overwrite:
            raise self._conflict(sorted(differing), left_over)
        drafts = {
            path: f"{self._drafts}/{number}" for number, path in enumerate(files) if path not in checksums
        }
        checksums |= {path: self._copy(files[path].source, draft) for path, draft in drafts.items()}
        sizes = {path: os.path.getsize(drafts.get(path) or f"{self._root}/{path}") for path in files}
        placed = False

        def put_in_place(done: str) -> None:
            nonlocal placed
            mark(done)
            # Listing a folder makes an NFS client forget that a name was not there.
            for folder in ("", *folders):
                with suppress(FileNotFoundError), os.scandir(f"{self._root}/{folder}") as listing:
                    next(listing, None)
            if self._manifest.lines_of(label) != known or any(self._identity(p) != before[p] for p in files):
                return
            for path in left_over:
                os.renames(f"{self._root}/{path}", f"{self._root}/{_SUPERSEDED}/{path}")
            for folder in folders:
                os.makedirs(f"{self._root}/{folder}", exist_ok=True)
            for path, draft in drafts.items():
                os.replace(draft, f"{self._root}/{path}")
            self._manifest.add(
                [
                    ManifestLine(
                        text_cell(label),
                        text_cell(entry.output),
                        path_cell(path),
                        str(sizes[path]),
                        checksums[path],
                    )
                    for path, entry in files.items()
                ],
                [*outdated, *(line for line in known.values() if line.file in differing)],
            )
            placed = True

        make_once(f"{self._drafts}/done", put_in_place, lock=f"{self._root}/.lock")
        if not placed:
            return None
        targets = {entry.source: f"{self._root}/{path}" for path, entry in reversed(entries.items())}
        return Delivered(targets, len(files), sum(sizes.values()), len(files) - len(drafts))

    def _identity(self, path: str) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(f"{self._root}/{path}")
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def _already_delivered(
        self, files: dict[str, LayoutEntry], folders: set[str], identities: dict[str, tuple[int, ...] | None]
    ) -> dict[str, str]:
        """The checksums of the files that are there already with the same content."""
        same = {}
        blocking = [
            path for path in folders if self._identity(path) and not os.path.isdir(f"{self._root}/{path}")
        ]
        for path in filter(identities.get, files):
            source, target = files[path].source, f"{self._root}/{path}"
            if not os.path.isfile(target):
                blocking.append(path)
            elif checksum := _common_checksum(source, target):
                same[path] = checksum
        if blocking:
            raise HpcwdlError(
                f"{self._root}/{min(blocking)} is in the way; move it, or choose another folder"
            )
        return same

    def _outdated(
        self,
        label: str,
        outputs: Collection[str],
        files: Collection[str],
        known: dict[str, ManifestLine],
        differ: bool,
    ) -> list[ManifestLine]:
        """The manifest's lines of an earlier result for this label, whose files the new one lacks.

        New files that overlap with none of the earlier ones, such as those of a further lane, only add to
        them.
        """
        again = {line.output for line in known.values() if line.file in files}
        names, folder = set(map(text_cell, outputs)), f"{self._root}/{label_folder(label)}"
        return [
            line
            for line in (known.values() if label else ())
            if line.output in names
            and line.file not in files
            and is_within(os.path.normpath(f"{self._root}/{line.file}"), folder)
            and (differ or line.output in again or not self._identity(line.file))
        ]

    def _conflict(self, differing: list[str], left_over: list[str]) -> FilesDiffer:
        def named(paths: list[str], one: str, several: str) -> list[str]:
            shown = ", ".join(f"{self._root}/{path}" for path in paths[:_CONFLICTS_NAMED])
            more = f" and {len(paths) - _CONFLICTS_NAMED:,} more" * (len(paths) > _CONFLICTS_NAMED)
            return [f"{shown}{more} {one if len(paths) == 1 else several}"] * bool(paths)

        return FilesDiffer(
            "; ".join(
                named(
                    differing, "exists and differs from this run's file", "exist and differ from this run's"
                )
                + named(left_over, "is of an earlier result only", "are of an earlier result only")
            )
        )

    def _copy(self, source: str, draft: str) -> str:
        """Copy or link a file to its draft, and return its checksum."""
        if self._link:
            with suppress(OSError):  # another disk, or another user's file
                os.link(os.path.realpath(source), draft)
                return sha256_of(draft)
        total = hashlib.sha256()
        with open(source, "rb") as original, open(draft, "xb") as copy:
            while piece := original.read(1 << 20):
                total.update(piece)
                copy.write(piece)
            copy.flush()
            os.fsync(copy.fileno())
        shutil.copystat(source, draft)
        return total.hexdigest()


def _common_checksum(source: str, target: str) -> str | None:
    if os.path.getsize(source) != os.path.getsize(target):
        return None
    checksum = sha256_of(target)
    return checksum if os.path.samefile(source, target) or sha256_of(source) == checksum else None
