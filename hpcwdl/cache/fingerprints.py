"""Fingerprints of what a shard is given, and stamps of what it made, for every kind of document.

A fingerprint has a digest of the task and of each input's value, and a mark for each file from outside the
run. Two shards with equal fingerprints would give the same result.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cached_property, partial
from importlib import import_module
from itertools import islice
from stat import S_ISDIR

import msgspec
from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.cache.mentions import paths_in_value
from hpcwdl.cache.run_paths import RunPaths
from hpcwdl.cache.side_files import find_side_files
from hpcwdl.description import Describer, Description, Given
from hpcwdl.links import real_path
from hpcwdl.model import Image, Json, Request, Shard, digest_in_name
from hpcwdl.paths import is_within
from hpcwdl.store import values
from hpcwdl.store.companions import Companions, is_index_of
from hpcwdl.store.files import read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.journal import Fingerprint, Finished
from hpcwdl.store.stamps import ANYWHERE, Stamp, content_digest, entries, stamp
from hpcwdl.store.values import digest
from hpcwdl.transfer.downloads import version_of_copy
from hpcwdl.transfer.urls import is_url, redact, unsigned

IMAGE = "image"
REMOTE = "inputs by URL"
# By kind of shard: the class in that package's module `description`.
_DESCRIBERS = {
    "wdl": "WdlDescriber",
    "tes": "TesDescriber",
    "fetcher": "FetchDescriber",
    "results": "PublishDescriber",
}
_MOST_REMEMBERED = 256
# A string in a written file may happen to be a folder such as /scratch. A larger one counts by name only.
_ENTRIES_OF_A_NAMED_FOLDER = 10_000

# A mark is a short digest of a file's name and stamp. Here it is paired with the file's name for messages.
# The mark of a file with companions ends in COMPANION_COUNT and their number, so that a removal shows.
Mark = tuple[str, str]
COMPANION_COUNT = "+"


class Fingerprinter:
    """Takes the fingerprints of one run's shards."""

    def __init__(self, run: RunFolder, info: RunInfo) -> None:
        self.run = run
        self.run_paths = RunPaths(run, info)
        self._info = info
        self._describers: dict[str, Describer] = {}
        self._companions = Companions()
        self._remembered: dict[str, Json] = {}

    def describer(self, kind: str) -> Describer:
        if kind not in self._describers:
            module = import_module(f"hpcwdl.{kind}.description")
            self._describers[kind] = getattr(module, _DESCRIBERS[kind])(self.run)
        return self._describers[kind]

    def describe(self, shard: Shard) -> Description:
        return self.describer(shard.kind).describe(shard)

    def look_afresh(self) -> None:
        """Forget what is known of files, since they may have changed."""
        self._companions.forget()
        self._remembered.clear()

    def take(
        self, shard: Shard, description: Description, images: Sequence[Image], request: Request
    ) -> Fingerprint:
        """The shard's fingerprint, without its URLs. `add_urls` adds those."""
        parts, files = dict(description.settings), {}
        for name, given in description.inputs.items():
            parts[name], marks = self._digest_and_marks(name, given, shard, description)
            if marks:
                files[name] = marks
        if images:
            files[IMAGE] = self.pack_marks(self.image_marks(images))
        resources = {name: str(getattr(request, name)) for name in description.resources}
        if request.gpus:
            resources["gpus"] = str(request.gpus)
        return Fingerprint(parts, files, resources, description.never_reused)

    def add_urls(self, fingerprint: Fingerprint, description: Description) -> None:
        """Add the version of each input that is a URL. Raises TransferError."""
        if description.urls:
            fingerprint.files[REMOTE] = self.pack_marks(self.url_marks(description))

    def value_digests(self, description: Description) -> dict[str, str]:
        """A fingerprint's `parts`, which can be had without looking at any file outside the run."""
        texts = {name: self._text(given) for name, given in description.inputs.items()}
        return description.settings | {name: self._digest(text) for name, text in texts.items()}

    def paths(self, description: Description) -> list[str]:
        """Every file and folder that a shard is given, directly or in a file that the workflow wrote."""
        return [
            path for given in description.inputs.values() for paths in self._paths(given) for path in paths
        ]

    def reachable_paths(self, given: Given) -> list[str]:
        """The files and folders of one input, and the paths of this run that occur in its strings."""
        declared, named = self._paths(given)
        in_strings = paths_in_value(self.run_paths, values.load_value(self.run, given.value))
        return list(dict.fromkeys([*declared, *named, *in_strings]))

    def marks(self, given: Given, shard: Shard, description: Description) -> Iterator[Mark]:
        """The marks of an input's files, except those that a shard of this run made or that are missing."""
        declared, named = self._paths(given)
        named = [path for path in named if _is_worth_watching(path, description)]
        for path in dict.fromkeys([*declared, *named]):
            found = self.run_paths.mention.match(path)
            if not path.startswith("/") or (found and (found["shard"] or found["written"])):
                continue
            if not (state := self._input_state(path, shard, description)):
                continue
            states = (
                (each, self._input_state(each, shard, description))
                for each in self.companions(path, description)
            )
            beside = [(_mark(self.run_paths.portable(each), its), each) for each, its in states if its]
            count = f"{COMPANION_COUNT}{len(beside)}" if beside else ""
            yield from beside
            yield _mark(self.run_paths.portable(path), state) + count, path

    def companions(self, path: str, description: Description) -> list[str]:
        """The files beside an input that count with it, such as its index."""
        if self.run_paths.is_own(path) and not self.run_paths.staging_folder_of(path):
            return []  # downloads lie side by side in whichever order they arrive
        name = os.path.basename(path)
        writes = [place.rstrip("/") for place in description.writes]
        return [
            other
            for other in self._companions.of(path)
            if (not description.indexes_only or is_index_of(os.path.basename(other), name))
            and other not in self._submitted_files
            and not any(is_within(other, place) and not is_within(path, place) for place in writes)
        ]

    def image_marks(self, images: Sequence[Image]) -> Iterator[Mark]:
        for image in images:
            if not image.path:  # in a dry run, one that would have to be pulled
                yield _mark("not pulled", ""), image.reference
            elif named := digest_in_name(image.reference):
                yield _mark(named, ""), image.reference
            # The links in a sandbox folder lead to the container's files, not to the host's.
            elif state := self._once_per_run(f"image {image.path}", partial(_state_of, image.path, None)):
                yield _mark("", state), image.reference

    def url_marks(self, description: Description) -> Iterator[Mark]:
        from hpcwdl.transfer.fetch import member_versions, version_of

        for url, profile in description.urls:
            if url not in description.url_patterns:
                yield _mark(unsigned(url), version_of(url, self.run.downloads, profile)), redact(url)
                continue
            for name, version in member_versions(url, self.run.downloads, profile).items():
                if any(fnmatch(name, pattern) for pattern in description.url_patterns[url]):
                    yield _mark(f"{unsigned(url)} {name}", version), f"{redact(url).rstrip('/')}/{name}"

    def pack_marks(self, marks: Iterable[Mark]) -> Json:
        return values.store_if_large(self.run, " ".join(mark for mark, _ in marks))

    def record_outputs(
        self, shard: Shard, folder: ShardFolder, result: Finished, checksum_bytes: float
    ) -> None:
        """Stamp a shard's outputs and side files. Up to `checksum_bytes` of them get a full checksum."""
        places = [*result.output_paths, *filter(is_url, self.describer(shard.kind).delivered(result.outputs))]
        places += find_side_files(self.run_paths, folder, result, indexes_only=shard.kind != "wdl")
        stamps = ((place, self.stamp_output(folder, place)) for place in dict.fromkeys(places))
        result.output_stamps = {place: found for place, found in stamps if found}
        for place, found in sorted(result.output_stamps.items(), key=lambda item: item[1].size):
            if found.whole or place.startswith("/") or is_url(place):
                continue
            real = real_path(f"{folder.path}/{place}")
            if not real.startswith(f"{folder.path}/"):  # a link to an input, which the fingerprint covers
                result.output_stamps[place] = replace(found, whole=self._digest(real))
            elif (checksum_bytes := checksum_bytes - found.size) >= 0:
                with log.tolerating(f"take a checksum of {real}", OSError):
                    whole = content_digest(real, f"{self.run.path}/")
                    result.output_stamps[place] = replace(found, whole=whole)

    def stamp_output(self, folder: ShardFolder, place: str) -> Stamp | None:
        if is_url(place):
            from hpcwdl.transfer.fetch import remote_version

            version = remote_version(place)
            return Stamp(0, version, "") if version else None
        return stamp(os.path.join(folder.path, place), f"{self.run.path}/")

    @cached_property
    def _submitted_files(self) -> set[str]:
        """The documents, inputs file and sheet, which may share an input's stem but are no companions."""
        files = {self._info.source, self._info.site_file or ""}
        with suppress(OSError, ValueError):
            files.update(msgspec.json.decode(read_bytes(self.run.submission))["files"])
        return files

    def _text(self, given: Given) -> str:
        return values.whole_text(self.run, given.value).decode()

    def _digest(self, text: str) -> str:
        return digest(self.run_paths.portable(text).encode())

    def _paths(self, given: Given) -> tuple[list[str], list[str]]:
        """The paths that an input declares, and those in the files that the workflow wrote for it."""
        text = self._text(given)
        return given.paths(msgspec.json.decode(text)), self.run_paths.named_in_written(text)

    def _digest_and_marks(
        self, name: str, given: Given, shard: Shard, description: Description
    ) -> tuple[str, Json]:
        def compute() -> tuple[str, Json]:
            return self._digest(self._text(given)), self.pack_marks(self.marks(given, shard, description))

        # A large value, or a list that the workflow wrote, may well be the same for every shard.
        shared = values.reference(given.value) or (given.value if self._is_long_list(given.value) else None)
        if shared is None:
            return compute()
        part, marks = self._once_per_run(f"{_scope(shard)} {name} {shared}", compute)
        return part, marks

    def _is_long_list(self, value: Json) -> bool:
        found = self.run_paths.mention.match(value) if isinstance(value, str) else None
        return bool(found and found["written"] and len(self.run_paths.written(found["written"])[1]) > 100)

    def _input_state(self, path: str, shard: Shard, description: Description) -> str | None:
        """A text that changes whenever the file or folder does. None if it is missing."""
        downloads, staged = self.run.downloads, self.run_paths.staging_folder_of(path)
        if self.run_paths.is_own(path):
            path = real_path(path)
        if staged and not self.run_paths.is_own(path):  # in a dry run, it is a link to an earlier run's
            downloads = os.path.dirname(real_path(staged))
        if self.run_paths.is_own(path) or is_within(path, downloads):
            # A download's time says only when this run fetched it.
            if version := version_of_copy(path, downloads):
                return version
            copy = _state_of(path)
            return copy and str(self._once_per_run(f"copy {path} {copy}", lambda: content_digest(path)))
        if not os.path.isdir(path):
            return _state_of(path)
        # What the run delivers into a folder is no part of that input.
        own, batch_writes = _names_within(path, description.writes), description.batch_writes
        subject = f"{_scope(shard)} {path} {bool(own) if batch_writes else own}"

        def compute() -> str | None:
            return _state_of(
                path, without=_names_within(path, batch_writes()) if own and batch_writes else own
            )

        return str(self._once_per_run(subject, compute))

    def _once_per_run(self, subject: str, compute: Callable[[], Json]) -> Json:
        """Compute a value once for all the run's processes. `resubmit` removes what was saved."""
        if subject not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[subject] = self._shared_between_processes(
                f"{self.run.stamps}/{digest(os.fsencode(subject))}", compute
            )
        return self._remembered[subject]

    def _shared_between_processes(self, path: str, compute: Callable[[], Json]) -> Json:
        if self.run.read_only:
            return compute()
        with suppress(FileNotFoundError):
            return msgspec.json.decode(read_bytes(path))
        from hpcwdl.store.once import make_once

        with suppress(FileNotFoundError):  # `resubmit` may remove the folder at any moment
            os.makedirs(self.run.stamps, exist_ok=True)
            make_once(path, lambda draft: write_atomically(draft, msgspec.json.encode(compute())))
            return msgspec.json.decode(read_bytes(path))
        return compute()


def count_staged(folder: str) -> int:
    """The number of files in the folder where a Tibanna job's inputs are staged."""
    return sum(not S_ISDIR(status.st_mode) for _, _, status in entries(folder, None))


def _scope(shard: Shard) -> str:
    """Names the shards that find the same outside files: those of a call that awaited the same jobs."""
    return f"{shard.call} {shard.details.get('awaited', '')}"


def _is_worth_watching(path: str, description: Description) -> bool:
    if not os.path.isdir(path):
        return os.path.isfile(path)
    return description.names_folders and not any(islice(entries(path), _ENTRIES_OF_A_NAMED_FOLDER, None))


def _names_within(folder: str, places: list[str]) -> list[str]:
    inside = folder.rstrip("/") + "/"
    return [
        name for place in places if place.startswith(inside) and (name := place[len(inside) :].strip("/"))
    ]


def _state_of(path: str, follow: str | None = ANYWHERE, without: Sequence[str] = ()) -> str | None:
    found = stamp(path, follow, without)
    return f"{found.size} {found.content} {found.time}" if found else None


def _mark(name: str, state: str) -> str:
    return digest(os.fsencode(f"{name}\0{state}"))[:16]
