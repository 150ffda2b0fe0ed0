"""A run's record of where each of its downloads came from."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from hpcwdl.store.files import read_record, write_record
from hpcwdl.store.values import digest


class Download(Struct):
    """One fetched file or folder."""

    url: str
    profile: str | None
    place: str  # in the folder of downloads
    version: str  # differs whenever the content does
    members: dict[str, str] = {}  # likewise, for each entry directly in a folder
    stamp: str = ""  # of a copy in the cache, which runs share through hard links

    def save(self, downloads_folder: str) -> None:
        os.makedirs(_records(downloads_folder), exist_ok=True)
        write_record(_record(downloads_folder, self.place), self, 0o600)  # the URL may be signed


def record_of_copy(path: str, downloads_folder: str) -> Download | None:
    with suppress(FileNotFoundError):
        return read_record(_record(downloads_folder, path.removeprefix(f"{downloads_folder}/")), Download)
    return None


def version_of_copy(path: str, downloads_folder: str) -> str | None:
    known = record_of_copy(path, downloads_folder)
    return known.version if known else None


def all_downloads(downloads_folder: str) -> Iterator[Download]:
    with suppress(FileNotFoundError), os.scandir(_records(downloads_folder)) as records:
        yield from (read_record(entry.path, Download) for entry in records if entry.name.endswith(".json"))


def _records(downloads_folder: str) -> str:
    return f"{downloads_folder}/.sources"


def _record(downloads_folder: str, place: str) -> str:
    return f"{_records(downloads_folder)}/{digest(os.fsencode(place))}.json"
