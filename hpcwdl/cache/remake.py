"""Making a finished shard's output again, once it is gone and something needs it.

The shard runs again in a new folder. If what was needed comes out the same, it is put back in its old
place, and all that followed from it still stands. Otherwise the new result replaces the old.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from hpcwdl.cache import mentions
from hpcwdl.cache.fingerprints import Fingerprinter
from hpcwdl.model import Shard
from hpcwdl.store import ledger
from hpcwdl.store.companions import data_names
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.seen import gone_around
from hpcwdl.store.stamps import entries
from hpcwdl.store.values import reference


class Needs:
    """Tells which of the outputs that are gone a shard cannot run without."""

    def __init__(self, fingerprinter: Fingerprinter, gone: dict[str, int]) -> None:
        self._fingerprinter = fingerprinter
        self._identities = fingerprinter.identities
        self._gone = gone
        self._indexes: dict[str, list[str]] = {}  # those that are gone, by the path of their data
        self._indexed = 0
        self._for_file = lru_cache(1024)(lambda path: list(self._needed_with(path)))
        self._whole: set[str] = set()  # large values with nothing gone

    def of(self, shard: Shard) -> list[str]:
        description, needed = self._fingerprinter.describe(shard), []
        for name, given in description.inputs.items():
            if (large := reference(given.value)) not in self._whole:
                paths = self._fingerprinter.paths(replace(description, inputs={name: given}))
                paths += self._paths_in_text(shard, name)
                made = filter(self._identities.shard_of, dict.fromkeys(paths))
                found = [each for path in made for each in self._for_file(path)]
                needed += found
                if large and not found:
                    self._whole.add(large)
        return needed

    def _paths_in_text(self, shard: Shard, name: str) -> list[str]:
        """A File may have been passed on as a String."""
        value = shard.inputs.get(name.partition(" ")[2])
        texts = value if isinstance(value, list) else [value]
        words = (
            word
            for text in texts
            if isinstance(text, str)
            for word in (text, *text.replace("=", " ").split())
        )
        return list(filter(self._identities.is_own, words))

    def _needed_with(self, path: str) -> Iterator[str]:
        """The file itself, the files that it lists, and its indexes."""
        if missing := list(gone_around(path, self._gone)):
            yield from missing
        elif os.path.isdir(path):
            for _, member, _ in entries(path, None):
                yield from self._listed_in(member)
        else:
            yield from self._listed_in(path)
        yield from self._indexes_of(path)

    def _listed_in(self, path: str) -> Iterator[str]:
        with suppress(OSError):
            if os.path.isfile(path):
                lines = mentions.telling_lines(self._identities, path, mentions.read_start(path))
                for listed in mentions.listed_paths(self._identities, lines):
                    for each in {listed, os.path.realpath(listed)}:
                        yield from gone_around(each, self._gone)

    def _indexes_of(self, path: str) -> list[str]:
        for index in islice(reversed(self._gone), max(0, len(self._gone) - self._indexed)):
            folder, name = os.path.split(index)
            for data in data_names(name):
                self._indexes.setdefault(f"{folder}/{data}", []).append(index)
        self._indexed = len(self._gone)
        return self._indexes.get(path, [])


def restore(run: RunFolder, withdrawn: ledger.Withdrawn, folder: str, new: Finished) -> ledger.Remade:
    """Given the attempt in `folder`, which has made the withdrawn shard's outputs again."""
    old = withdrawn.result
    assert old
    before, home = old.finished, run.shard(old.ticket.folder).path
    same = {
        place: found
        for place, found in new.output_stamps.items()
        if place in before.output_stamps and found.has_content_of(before.output_stamps[place])
    }
    first, second = before.fingerprint, new.fingerprint
    unchanged = first and second and (first.parts, first.files) == (second.parts, second.files)
    if not (unchanged and all(path.removeprefix(f"{home}/") in same for path in withdrawn.needed)):
        return ledger.Remade(withdrawn.key)
    restored = {
        place: found
        for place, found in same.items()
        if f"{home}/{place}" in withdrawn.needed or not os.path.exists(os.path.join(home, place))
    }
    try:
        for place in restored:
            _put_back(os.path.join(run.shard(folder).path, place), os.path.join(home, place))
    except OSError:
        return ledger.Remade(withdrawn.key)
    tied = [place for place in before.tied if place not in restored]
    finished = replace(before, output_stamps=before.output_stamps | restored, tied=tied)
    # The next attempt must not get the folder of the one that has just ended.
    ticket = replace(old.ticket, tries=replace(old.ticket.tries, serial=_serial(folder)))
    return ledger.Remade(
        withdrawn.key, replace(old, ticket=ticket, finished=finished), [f"{home}/{p}" for p in restored]
    )


def _serial(folder: str) -> int:
    return int(folder.rpartition(".try")[2]) - 1


def _put_back(source: str, target: str) -> None:
    """Links stay links, so the folder of the new attempt stays in use."""
    if os.path.isdir(source) and not os.path.islink(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            _put_back(f"{source}/{name}", f"{target}/{name}")
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = f"{os.path.dirname(target)}/.draft-{unique_name()}"
    if os.path.isdir(source):
        os.symlink(os.path.realpath(source), draft)
    else:
        real = os.path.realpath(source)
        try:
            (os.link if real == source else os.symlink)(real, draft)
        except OSError:
            shutil.copy2(real, draft)
    os.replace(draft, target)
    with suppress(FileNotFoundError):  # it stays if the two are one file already
        os.unlink(draft)
