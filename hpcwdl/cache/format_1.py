"""Fingerprints and stamps for the results in a run folder of format 1.

That format has digests of each input file's size and time, and none of its companions, of most of a folder,
or of a sandbox image. Where those digests still hold, and all that they leave out is older than the run, the
files are as the shard found them, and their present stamps stand for those that were not taken.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, cast

import msgspec

from hpcwdl.cache.fingerprints import IMAGE, Fingerprinter
from hpcwdl.cache.side_files import find_side_files
from hpcwdl.description import Description, Given
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image, Json, Shard
from hpcwdl.store.journal import Finished
from hpcwdl.store.ledger import Result
from hpcwdl.store.stamps import ANYWHERE, Stamp, entries
from hpcwdl.store.values import digest, reference, unstow

if TYPE_CHECKING:
    from hpcwdl.wdl.description import Describer

_NO_LONGER = "unknown"  # in place of the marks of files that have changed
_UNKNOWN = Stamp(-1, "", "")
_DOWNLOAD_SAMPLE_BYTES = 4 << 20
_CLOCK_SLACK_SECONDS = 2


def bring_up_to_date(fingerprinter: Fingerprinter, results: Iterable[Result]) -> None:
    converter = _Converter(fingerprinter)
    for result in results:
        if (
            result.finished.format_1_fingerprint
            and not result.finished.fingerprint
            and result.ticket.shard.task
        ):
            with suppress(HpcwdlError, OSError, ValueError):
                converter.convert(result)


class _Converter:
    """Converts the results of one run."""

    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self._fingerprinter = fingerprinter
        self._run = fingerprinter.run
        self._submitted = os.stat(self._run.info).st_mtime_ns
        self._is_older = cache(self._is_older_than_run)
        self._wdl_identity = cache(self._identity_in_wdl)
        self._large: dict[tuple[object, ...], bool] = {}

    def convert(self, result: Result) -> None:
        ticket, finished = result.ticket, result.finished
        description = self._fingerprinter.describe(ticket.shard)
        fingerprint = self._fingerprinter.take(ticket.shard, description, ticket.images, ticket.shard.request)
        for name, given in description.inputs.items():
            recorded = finished.format_1_fingerprint.get(name.replace("file ", "input ", 1))
            key = ticket.shard.task, name, reference(given.value), recorded
            if not key[2] or key not in self._large:
                self._large[key] = self._is_as_found(name, given, ticket.shard, description, recorded)
            if not self._large[key]:
                fingerprint.files[name] = _NO_LONGER
        if not self._are_as_found(ticket.images, finished.format_1_fingerprint.get("image")):
            fingerprint.files[IMAGE] = _NO_LONGER
        finished.fingerprint = fingerprint
        self._stamp_outputs(ticket.shard, ticket.folder, finished)

    def _is_as_found(
        self, name: str, given: Given, shard: Shard, description: Description, recorded: str | None
    ) -> bool:
        value = unstow(self._run, given.value)
        declared = given.paths(value)
        marked = [path for _, path in self._fingerprinter.marks(given, shard, description)]
        if not marked:
            return True
        covered = set(declared) if all(map(os.path.exists, declared)) else set()
        if covered and recorded != (
            self._wdl_digest(shard, name, value) if shard.kind == "wdl" else _stamp(declared)
        ):
            return False
        uncovered = (path for path in marked if path not in covered or os.path.isdir(path))
        return all(
            self._is_older(path, ANYWHERE) for path in uncovered if not path.startswith(self._run.downloads)
        )

    def _are_as_found(self, images: tuple[Image, ...], recorded: str | None) -> bool:
        if not images or not all(os.path.exists(image.path) for image in images):
            return True
        statuses = [(image.reference, os.stat(image.path)) for image in images]
        facts = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
        sandboxes = (image.path for image in images if os.path.isdir(image.path))
        return recorded == digest(repr(facts).encode()) and all(
            self._is_older(path, None) for path in sandboxes
        )

    def _is_older_than_run(self, path: str, follow: str | None) -> bool:
        """The time of the last change of status also shows a move, and cannot be set back."""
        statuses = [os.lstat(path), os.stat(path), *(status for _, _, status in entries(path, follow))]
        return max(status.st_ctime_ns for status in statuses) <= self._submitted

    def _wdl_digest(self, shard: Shard, name: str, value: Json) -> str:
        from hpcwdl.wdl.coercion import converter

        task = cast("Describer", self._fingerprinter.describer("wdl")).task(shard)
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
        """One digest covers them all. Where some are gone, the others must be older than the result."""
        folder = self._run.shard(name)
        paths = {place: os.path.join(folder.path, place) for place in finished.output_paths}
        intact = _stamp(map(paths.__getitem__, finished.output_paths)) == finished.format_1_output_stamp
        some_gone = not all(map(os.path.exists, paths.values()))
        beside = find_side_files(
            self._fingerprinter.identities, folder, finished, indexes_only=shard.kind != "wdl"
        )
        paths |= {place: f"{folder.path}/{place}" for place in beside}
        for place, path in paths.items():
            old = (
                some_gone
                and os.path.isfile(path)
                and os.path.getmtime(path) < finished.time + _CLOCK_SLACK_SECONDS
            )
            found = self._fingerprinter.stamp_output(folder, place) if intact or old else None
            finished.output_stamps[place] = found or _UNKNOWN


def _stamp(paths: Iterable[str]) -> str:
    return digest(repr([fact for path in paths for fact in _facts(path)]).encode())


def _facts(path: str) -> Iterator[object]:
    if os.path.isdir(path):
        for parent, folders, files in os.walk(path):
            folders.sort()
            for name in sorted(files):
                yield name, *_facts(os.path.join(parent, name))
    elif os.path.exists(path):
        yield (status := os.stat(path)).st_size, status.st_mtime_ns
    else:
        yield None
