"""Fingerprints and stamps for the results in a run folder of format 1.

That format recorded only digests of the input files' sizes and times. If those still match, and nothing was
changed or moved after the shard began, the files are as the shard found them. Their present stamps are then
used for the ones that were never taken.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from glob import escape, glob
from stat import S_ISREG
from typing import TYPE_CHECKING, cast

import msgspec

from hpcwdl import log
from hpcwdl.cache.fingerprints import IMAGE, Fingerprinter
from hpcwdl.cache.side_files import find_side_files
from hpcwdl.description import Description, Given
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image, Json, Shard
from hpcwdl.paths import lineage
from hpcwdl.store.files import read_bytes
from hpcwdl.store.journal import Finished
from hpcwdl.store.ledger import Result
from hpcwdl.store.stamps import ANYWHERE, Stamp, entries
from hpcwdl.store.values import digest, load_value, reference
from hpcwdl.transfer.downloads import version_of_copy
from hpcwdl.transfer.fetch import copy_of, record_sources
from hpcwdl.transfer.urls import redact

if TYPE_CHECKING:
    from hpcwdl.wdl.description import WdlDescriber

_CHANGED = "unknown"  # in place of the marks of files that have changed
_UNKNOWN_STAMP = Stamp(-1, "", "")
_DOWNLOAD_SAMPLE_BYTES = 4 << 20
_CLOCK_SLACK_SECONDS = 2
_URL = re.compile(rb"""(?<=["'])(?:https?|s3)://[^"'\n]+""")


def add_fingerprints(fingerprinter: Fingerprinter, results: Iterable[Result]) -> None:
    """Give each result its fingerprint and output stamps, in memory only."""
    converter = _Converter(fingerprinter)
    for result in results:
        if (
            result.finished.format_1_fingerprint
            and not result.finished.fingerprint
            and result.spec.shard.task
        ):
            with log.tolerating(
                "give a result of format 1 its fingerprint", HpcwdlError, OSError, ValueError
            ):
                converter.convert(result)


def adopt_downloads(fingerprinter: Fingerprinter, shards: Iterable[Shard]) -> list[str]:
    """Record where each download came from, as far as the documents tell. Gives the other downloads.

    This format kept no URL that was a WDL input of every row, only the path of its copy.
    """
    run = fingerprinter.run
    texts = (read_bytes(path) for _, path, status in entries(run.documents, None) if S_ISREG(status.st_mode))
    urls = {(os.fsdecode(url), None) for text in texts for url in _URL.findall(text)}
    record_sources(
        {*urls, *(url for shard in shards for url in fingerprinter.describe(shard).urls)}, run.downloads
    )
    copies = glob(f"{escape(run.downloads)}/[0-9a-f]*/*")
    return [path for path in sorted(copies) if not version_of_copy(path, run.downloads)]


def fetched_since(fingerprinter: Fingerprinter, result: Result, description: Description) -> str | None:
    """For a result with no fingerprint: a URL among its inputs that was fetched again after it ended."""
    run = fingerprinter.run
    ended = max(os.path.getmtime(run.info), result.finished.time)
    paths = [path for path in fingerprinter.paths(description) if path.startswith(f"{run.downloads}/")]
    copies = {path: path for path in paths} | {
        copy_of(url, run.downloads, profile): redact(url) for url, profile in description.urls
    }
    return next(
        (shown for path, shown in copies.items() if os.path.exists(path) and os.path.getctime(path) > ended),
        None,
    )


class _Converter:
    """Converts the results of one run."""

    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self._fingerprinter = fingerprinter
        self._run = fingerprinter.run
        self._submitted = os.path.getmtime(self._run.info)
        self._last_change = cache(_last_change)
        self._last_move = cache(_last_move)
        self._wdl_identity = cache(self._identity_in_wdl)
        self._change_times: dict[tuple[object, ...], float] = {}

    def convert(self, result: Result) -> None:
        spec, finished = result.spec, result.finished
        began = max(self._submitted, result.started)
        description = self._fingerprinter.describe(spec.shard)
        fingerprint = self._fingerprinter.take(spec.shard, description, spec.images, spec.shard.request)
        for name, given in description.inputs.items():
            recorded = finished.format_1_fingerprint.get(name.replace("file ", "input ", 1))
            key = spec.shard.task, name, reference(given.value), recorded
            if not key[2] or key not in self._change_times:
                self._change_times[key] = self._changed_at(name, given, spec.shard, description, recorded)
            if self._change_times[key] > began:
                fingerprint.files[name] = _CHANGED
        if not self._images_unchanged(spec.images, finished.format_1_fingerprint.get("image"), began):
            fingerprint.files[IMAGE] = _CHANGED
        finished.fingerprint = fingerprint
        self._stamp_outputs(spec.shard, spec.folder, finished)
        if description.staging_folder:
            at_least = len(description.inputs["inputs"].value) + len(description.urls)
            finished.output_stamps[description.staging_folder] = Stamp(at_least, "", "")

    def _changed_at(
        self, name: str, given: Given, shard: Shard, description: Description, recorded: str | None
    ) -> float:
        """When the files of an input last changed. Infinite if they no longer match what was recorded."""
        value = load_value(self._run, given.value)
        declared = given.paths(value)
        marked = [path for _, path in self._fingerprinter.marks(given, shard, description)]
        if not marked:
            return 0
        covered = set(declared) if all(map(os.path.exists, declared)) else set()
        if covered and recorded != (
            self._wdl_digest(shard, name, value) if shard.kind == "wdl" else _format_1_stamp(declared)
        ):
            return math.inf
        above = {folder for path in marked for folder in lineage(os.path.dirname(path))}
        return max(*(self._last_change(path, ANYWHERE) for path in marked), *map(self._last_move, above), 0)

    def _images_unchanged(self, images: tuple[Image, ...], recorded: str | None, began: float) -> bool:
        if not images or not all(os.path.exists(image.path) for image in images):
            return True
        statuses = [(image.reference, os.stat(image.path)) for image in images]
        facts = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
        sandboxes = (image.path for image in images if os.path.isdir(image.path))
        return recorded == digest(repr(facts).encode()) and all(
            self._last_change(path, None) <= began for path in sandboxes
        )

    def _wdl_digest(self, shard: Shard, name: str, value: Json) -> str:
        """The digest that format 1 would record for a WDL input now."""
        from hpcwdl.wdl.language.conversion import converter

        task = cast("WdlDescriber", self._fingerprinter.describer("wdl")).task(shard)
        wdl_type = next(each.type for each in task.declarations if each.name == name.partition(" ")[2])
        return digest(
            msgspec.json.encode(converter(wdl_type, lambda path, _: self._wdl_identity(path))(value))
        )

    def _identity_in_wdl(self, path: str) -> str:
        if path.startswith(f"{self._run.written}/"):
            return os.path.basename(path)
        name = os.path.basename(path) if path.startswith(f"{self._run.path}/") else path
        if not os.path.isdir(path):
            return f"{name} {self._state_in_wdl(path)}"
        files = (f"{folder}/{file}" for folder, _, names in os.walk(path) for file in names)
        members = [
            f"{file.removeprefix(path)} {self._state_in_wdl(file)}" for file in files if os.path.exists(file)
        ]
        return f"{name} {digest(os.fsencode(repr(sorted(members))))}"

    def _state_in_wdl(self, path: str) -> str:
        status, downloads = os.stat(path), f"{self._run.downloads}/"
        if not (path.startswith(downloads) and os.path.realpath(path).startswith(downloads)):
            return f"{status.st_size} {status.st_mtime_ns}"
        with open(path, "rb") as stream:
            start = stream.read(_DOWNLOAD_SAMPLE_BYTES)
            stream.seek(max(len(start), status.st_size - _DOWNLOAD_SAMPLE_BYTES))
            return (
                f"{path.removeprefix(self._run.downloads)} {status.st_size} {digest(start + stream.read())}"
            )

    def _stamp_outputs(self, shard: Shard, name: str, finished: Finished) -> None:
        """Format 1 has one digest for all outputs. If some are gone, the rest must predate the result."""
        folder = self._run.shard(name)
        paths = {place: os.path.join(folder.path, place) for place in finished.output_paths}
        intact = (
            _format_1_stamp(map(paths.__getitem__, finished.output_paths)) == finished.format_1_output_stamp
        )
        some_gone = not all(map(os.path.exists, paths.values()))
        beside = find_side_files(
            self._fingerprinter.run_paths, folder, finished, indexes_only=shard.kind != "wdl"
        )
        paths |= {place: f"{folder.path}/{place}" for place in beside}
        for place, path in paths.items():
            old = (
                some_gone
                and os.path.isfile(path)
                and os.path.getmtime(path) < finished.time + _CLOCK_SLACK_SECONDS
            )
            found = self._fingerprinter.stamp_output(folder, place) if intact or old else None
            finished.output_stamps[place] = found or _UNKNOWN_STAMP


def _last_change(path: str, follow: str | None) -> float:
    """The latest ctime at or below a path. Unlike mtime, it shows a move and cannot be set back."""
    statuses = [os.lstat(path), os.stat(path), *(status for _, _, status in entries(path, follow))]
    return max(status.st_ctime for status in statuses)


def _last_move(folder: str) -> float:
    """When a folder may have been moved, or 0. A new entry sets its mtime and ctime, a move only ctime."""
    status = os.lstat(folder)
    return status.st_ctime if os.path.islink(folder) or status.st_ctime_ns != status.st_mtime_ns else 0


def _format_1_stamp(paths: Iterable[str]) -> str:
    return digest(repr([fact for path in paths for fact in _sizes_and_times(path)]).encode())


def _sizes_and_times(path: str) -> Iterator[object]:
    if os.path.isdir(path):
        for parent, folders, files in os.walk(path):
            folders.sort()
            for name in sorted(files):
                yield name, *_sizes_and_times(os.path.join(parent, name))
    elif os.path.exists(path):
        yield (status := os.stat(path)).st_size, status.st_mtime_ns
    else:
        yield None
