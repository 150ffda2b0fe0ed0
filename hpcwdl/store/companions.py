"""The files that tools look for beside another, such as ref.fa.fai and ref.dict beside ref.fa."""

import math
import os
import re
import time
from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile

from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder

# Added to the data's whole name: reads.bam.bai, ref.fa.bwt.2bit.64.
_ADDED = re.compile(
    r"(.+?)\.(?:bai|crai|csi|tbi|pbi|sbi|fai|gzi|idx|dict|md5|amb|ann|alt|bwt|pac|sa|0123|bwt\.2bit\.64)"
)
# In the place of its extension: reads.bai, ref.dict.
_REPLACED = {
    ".bai": (".bam",),
    ".crai": (".cram",),
    ".dict": (".fa", ".fasta", ".fna", ".fa.gz", ".fasta.gz", ".fna.gz"),
    ".bim": (".bed",),
    ".fam": (".bed",),
    ".pvar": (".pgen",),
    ".psam": (".pgen",),
}
# A number is no extension: chunk.1 and chunk.2 have nothing to do with each other.
_STEM = re.compile(r"(.+?)(?:\.[A-Za-z]\w+)?(?:\.(?:gz|bgz|bz2|xz|zst))?")
# A listing is kept this many times as long as it took, so that large folders cost a small share of the time.
_LISTING_KEPT = 100
_LISTINGS = 64


def data_names(name: str) -> list[str]:
    """The names that the data would have, if this is the name of an index."""
    stem, extension = os.path.splitext(name)
    added = _ADDED.fullmatch(name)
    return ([added[1]] if added else []) + [stem + other for other in _REPLACED.get(extension, ())]


def is_index_of(name: str, data: str) -> bool:
    """Whether a file of this name belongs to the data file, as a.bam.bai and a.bai do to a.bam."""
    return name.startswith(f"{data}.") or data in data_names(name)


class Companions:
    """Finds the entries beside a file whose names differ from its own only from its extension on."""

    def __init__(self) -> None:
        self._listings: dict[str, tuple[list[str], float]] = {}  # sorted names, and when they expire
        self._on_disk = True

    @classmethod
    def among(cls, paths: Iterable[str]) -> "Companions":
        """One that knows only these paths, which need not exist."""
        known = cls()
        known._on_disk = False
        for folder, name in sorted(map(os.path.split, paths)):
            known._listings.setdefault(folder, ([], math.inf))[0].append(name)
        return known

    def of(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        stem = _STEM.fullmatch(name)
        if not stem:
            return []
        alike = self.starting_with(folder, f"{stem[1]}.")
        paths = (os.path.join(folder, other) for other in alike if other != name)
        return [other for other in paths if not (self._on_disk and os.path.exists(RunFolder(other).ledger))]

    def starting_with(self, folder: str, prefix: str) -> Iterable[str]:
        """The names in a folder that start with the prefix."""
        names = self._names(folder)
        following = map(names.__getitem__, range(bisect_left(names, prefix), len(names)))
        return takewhile(lambda name: name.startswith(prefix), following)

    def forget(self) -> None:
        self._listings.clear()

    def _names(self, folder: str) -> list[str]:
        names, expiry = self._listings.get(folder, ([], 0))
        if self._on_disk and (began := time.monotonic()) >= expiry:
            try:
                names = sorted(os.listdir(folder))
            except OSError as error:
                outages.reraise_outage(error)
                names = []
            if len(self._listings) >= _LISTINGS:
                self.forget()
            self._listings[folder] = names, began + _LISTING_KEPT * (time.monotonic() - began)
        return names
