"""Finding outputs that would overwrite each other, among millions, in little memory."""

import heapq
import os
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from hpcwdl.tes.places import require_scheme
from hpcwdl.transfer.urls import is_url

_MOST_IN_MEMORY = 200_000


class Clash(NamedTuple):
    """Two deliveries that would overwrite each other."""

    place: str
    first: int  # the indexes or jobs; equal where one delivers twice to the place
    second: int
    field: str  # that names the place in the second


def normal_destination(place: str, folder: str) -> str:
    """The one spelling of a destination. Raises ValueError for a URL that cannot be delivered to."""
    if not place.startswith("/"):
        if is_url(place):
            require_scheme(place, ("s3",))
            return place.rstrip("/")
        place = f"{folder}/{place}"
    return os.path.normpath(place) if "/." in place or "//" in place or place[-1] == "/" else place


class Destinations:
    """The places that a batch delivers to, sorted on disk to find clashes.

    Once sorted, a place is followed at once by its repeats and by all that is in it.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._sorted_files: list[IO[str]] = []

    def add(self, place: str, owner: int, field: str) -> None:
        self._lines.append(f"{place}/\0{owner:09}\0{field}".replace("\n", "\\n") + "\n")
        if len(self._lines) == _MOST_IN_MEMORY:
            file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115
            file.writelines(sorted(self._lines))
            file.seek(0)
            self._sorted_files.append(file)
            self._lines = []

    def clashes(self) -> Iterator[Clash]:
        outer = previous = "\0"
        outer_owner = previous_owner = ""
        for line in heapq.merge(sorted(self._lines), *self._sorted_files):
            place, owner, field = line.split("\0")
            if not place.startswith(outer):
                outer, outer_owner = place, owner
            elif owner != outer_owner:
                yield Clash(outer[:-1], int(outer_owner), int(owner), field[:-1])
            elif place == previous:
                yield Clash(place[:-1], int(previous_owner), int(owner), field[:-1])
            previous, previous_owner = place, owner
        for file in self._sorted_files:
            file.close()
