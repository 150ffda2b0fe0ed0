"""Summing up what a shard is given and what it made, in one way for every kind of document."""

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
from hpcwdl.model import Image, Json, Request, Shard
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
_REMEMBERED = 256
# A string in a written file may happen to be a folder such as /scratch. A larger one counts by name only.
_ENTRIES_OF_A_NAMED_FOLDER = 10_000

# A short digest of a file's name and stamp, and that file as the user knows it. The digest of a file with
# companions is followed by this sign and their number, so that the removal of one shows.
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
            self._describers[kind] = import_module(f"hpcwdl.{kind}.description").Describer(self.run)
        return self._describers[kind]

    def describe(self, shard: Shard) -> Description:
        return self.describer(shard.kind).describe(shard)

    def look_afresh(self) -> None:
        self._companions.forget()
        self._remembered.clear()

    def take(
        self, shard: Shard, description: Description, images: Sequence[Image], asked: Request
    ) -> Fingerprint:
        """All but its URLs, which `add_urls` adds."""
        parts, files = dict(description.settings), {}
        for name, given in description.inputs.items():
            parts[name], marks = self._sum_up(name, given, shard, description)
            if marks:
                files[name] = marks
        if images:
            files[IMAGE] = self.packed(self.image_marks(images))
        resources = {name: str(getattr(asked, name)) for name in description.resources}
        if asked.gpus:
            resources["gpus"] = str(asked.gpus)
        return Fingerprint(parts, files, resources, description.never_reused)

    def add_urls(self, fingerprint: Fingerprint, description: Description) -> None:
        """Raises TransferError."""
        if description.urls:
            fingerprint.files[REMOTE] = self.packed(self.url_marks(description))

    def value_digests(self, description: Description) -> dict[str, str]:
        """The parts of its fingerprint, for which no file outside the run is looked at."""
        texts = {name: self._text(given) for name, given in description.inputs.items()}
        return description.settings | {name: self._digest(text) for name, text in texts.items()}

    def paths(self, description: Description) -> list[str]:
        """Every file and folder that it is given, or that a file which the workflow wrote for it names."""
        return [
            path for given in description.inputs.values() for paths in self._paths(given) for path in paths
        ]

    def reached(self, given: Given) -> list[str]:
        """Those of one input, and the paths of this run that stand in its strings."""
        declared, named = self._paths(given)
        in_strings = paths_in_value(self.run_paths, values.load_value(self.run, given.value))
        return list(dict.fromkeys([*declared, *named, *in_strings]))

    def marks(self, given: Given, shard: Shard, description: Description) -> Iterator[Mark]:
        """Of the files in an input that no shard of this run made. A missing file has none."""
        declared, named = self._paths(given)
        named = [path for path in named if _is_worth_watching(path, description)]
        for path in dict.fromkeys([*declared, *named]):
            found = self.run_paths.mention.match(path)
            if not path.startswith("/") or (found and (found["shard"] or found["written"])):
                continue
            if not (state := self._state(path, shard, description)):
                continue
            states = (
                (each, self._state(each, shard, description)) for each in self.companions(path, description)
            )
            beside = [(_mark(self.run_paths.portable(each), its), each) for each, its in states if its]
            count = f"{COMPANION_COUNT}{len(beside)}" if beside else ""
            yield from beside
            yield _mark(self.run_paths.portable(path), state) + count, path

    def companions(self, path: str, description: Description) -> list[str]:
        if self.run_paths.is_own(path) and not self.run_paths.staging_folder_of(path):
            return []  # downloads lie side by side in whichever order they arrive
        name = os.path.basename(path)
        return [
            other
            for other in self._companions.of(path)
            if (not description.indexes_only or is_index_of(os.path.basename(other), name))
            and other not in self._submitted
            and not any(
                _is_within(other, place) and not _is_within(path, place) for place in description.writes
            )
        ]

    def image_marks(self, images: Sequence[Image]) -> Iterator[Mark]:
        for image in images:
            if not image.path:  # in a dry run, one that would have to be pulled
                yield _mark("not pulled", ""), image.reference
            elif "@sha" in image.reference:
                yield _mark(image.reference.rpartition("@")[2], ""), image.reference
            # The links in a sandbox folder lead to the container's files, not to the host's.
            elif state := self._once(f"image {image.path}", partial(_state_of, image.path, None)):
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

    def packed(self, marks: Iterable[Mark]) -> Json:
        return values.store_if_large(self.run, " ".join(mark for mark, _ in marks))

    def record_outputs(self, shard: Shard, folder: ShardFolder, result: Finished, readable: float) -> None:
        """Stamp its outputs and their side files. Up to `readable` bytes of them are read whole."""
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
            elif (readable := readable - found.size) >= 0:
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
    def _submitted(self) -> set[str]:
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
        """Those that it declares, and those that written files name."""
        text = self._text(given)
        return given.paths(msgspec.json.decode(text)), self.run_paths.named_in_written(text)

    def _sum_up(self, name: str, given: Given, shard: Shard, description: Description) -> tuple[str, Json]:
        def look() -> tuple[str, Json]:
            return self._digest(self._text(given)), self.packed(self.marks(given, shard, description))

        # A large value, or a list that the workflow wrote, may well be the same for every shard.
        shared = values.reference(given.value) or (given.value if self._is_long_list(given.value) else None)
        if shared is None:
            return look()
        part, marks = self._once(f"{_scope(shard)} {name} {shared}", look)
        return part, marks

    def _is_long_list(self, value: Json) -> bool:
        found = self.run_paths.mention.match(value) if isinstance(value, str) else None
        return bool(found and found["written"] and len(self.run_paths.written(found["written"])[1]) > 100)

    def _state(self, path: str, shard: Shard, description: Description) -> str | None:
        downloads, staged = self.run.downloads, self.run_paths.staging_folder_of(path)
        if self.run_paths.is_own(path):
            path = real_path(path)
        if staged and not self.run_paths.is_own(path):  # in a dry run, it is a link to an earlier run's
            downloads = os.path.dirname(real_path(staged))
        if self.run_paths.is_own(path) or _is_within(path, downloads):
            # Its time says only when this run got it.
            if version := version_of_copy(path, downloads):
                return version
            copy = _state_of(path)
            return copy and str(self._once(f"copy {path} {copy}", lambda: content_digest(path)))
        if not os.path.isdir(path):
            return _state_of(path)
        # What the run delivers into a folder is no part of that input.
        own, batch_writes = _names_within(path, description.writes), description.batch_writes
        subject = f"{_scope(shard)} {path} {bool(own) if batch_writes else own}"

        def look() -> str | None:
            return _state_of(
                path, without=_names_within(path, batch_writes()) if own and batch_writes else own
            )

        return str(self._once(subject, look))

    def _once(self, subject: str, look: Callable[[], Json]) -> Json:
        """What the first process of the run to ask has found. `resubmit` forgets it."""
        if subject not in self._remembered:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            self._remembered[subject] = self._share(f"{self.run.stamps}/{digest(os.fsencode(subject))}", look)
        return self._remembered[subject]

    def _share(self, path: str, look: Callable[[], Json]) -> Json:
        if self.run.read_only:
            return look()
        with suppress(FileNotFoundError):
            return msgspec.json.decode(read_bytes(path))
        from hpcwdl.transfer.once import make_once

        with suppress(FileNotFoundError):  # `resubmit` may remove the folder at any moment
            os.makedirs(self.run.stamps, exist_ok=True)
            make_once(path, lambda draft: write_atomically(draft, msgspec.json.encode(look())))
            return msgspec.json.decode(read_bytes(path))
        return look()


def count_staged(folder: str) -> int:
    return sum(not S_ISDIR(status.st_mode) for _, _, status in entries(folder, None))


def _scope(shard: Shard) -> str:
    """Shards of one call that waited for the same jobs find the same files outside the run."""
    return f"{shard.call} {shard.details.get('awaited', '')}"


def _is_worth_watching(path: str, description: Description) -> bool:
    if not os.path.isdir(path):
        return os.path.isfile(path)
    return description.names_folders and not any(islice(entries(path), _ENTRIES_OF_A_NAMED_FOLDER, None))


def _is_within(path: str, place: str) -> bool:
    return f"{path}/".startswith(place.rstrip("/") + "/")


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
