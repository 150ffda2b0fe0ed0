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
from hpcwdl.cache.side_files import companions_by_output
from hpcwdl.links import real_path
from hpcwdl.model import Shard
from hpcwdl.store import ledger
from hpcwdl.store.companions import data_names
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.seen import SIZE_WANTED, Seen, add_seen, gone_around, lacking, read_seen
from hpcwdl.store.stamps import Stamp, entries, stamp
from hpcwdl.store.values import reference


class MissingOutputs:
    """Tells which of the outputs that are gone a shard cannot run without."""

    def __init__(self, fingerprinter: Fingerprinter, gone: dict[str, int]) -> None:
        self._fingerprinter = fingerprinter
        self._run_paths = fingerprinter.run_paths
        self._gone = gone
        self._indexes: dict[str, list[str]] = {}  # those that are gone, by the path of their data
        self._indexed = 0
        self._needed_for_file = lru_cache(1024)(lambda path: list(self._needed_with(path)))
        self._complete_values: set[str] = set()  # large values with nothing gone

    def of(self, shard: Shard) -> list[str]:
        """The outputs that must be made again before this shard can run."""
        needed = []
        for given in self._fingerprinter.describe(shard).inputs.values():
            if (large := reference(given.value)) not in self._complete_values:
                made = filter(self._run_paths.is_own, self._fingerprinter.reachable_paths(given))
                found = [each for path in made for each in self._needed_for_file(path)]
                needed += found
                if large and not found:
                    self._complete_values.add(large)
        return needed

    def _needed_with(self, path: str) -> Iterator[str]:
        """What is gone of a file, the files that it lists, and its indexes."""
        if missing := self._missing(path):
            yield from missing
        elif self._run_paths.shard_of(path):
            for file in [member for _, member, _ in entries(path, None)] or [path]:
                for listed in mentions.listed_in(self._run_paths, file):
                    for each in {listed, real_path(listed)}:
                        yield from self._missing(each)
        if not missing and os.path.islink(path):  # an output that passes on another shard's
            yield from self._missing(real_path(path))
        yield from self._indexes_of(path)

    def _missing(self, path: str) -> list[str]:
        """The outputs that are gone at or above a path. A file that is left can be used by itself."""
        around = list(gone_around(path, self._gone))
        if around and self._run_paths.shard_of(path) and os.path.isfile(path):
            return [each for each in around if each == path or not lacking(each, self._gone)]
        return around

    def _indexes_of(self, path: str) -> list[str]:
        for index in islice(reversed(self._gone), max(0, len(self._gone) - self._indexed)):
            folder, name = os.path.split(index)
            for data in data_names(name):
                self._indexes.setdefault(f"{folder}/{data}", []).append(index)
        self._indexed = len(self._gone)
        return self._indexes.get(path, [])


def restore(run: RunFolder, withdrawn: ledger.Withdrawn, folder: str, new: Finished) -> ledger.Remade:
    """Put the outputs of the new attempt in `folder` where the old ones were, if they are the same."""
    old = withdrawn.result
    assert old
    before, old_folder = old.finished, run.shard(old.spec.folder)
    if staged := [path for path in withdrawn.needed if not path.startswith(f"{old_folder.path}/")]:
        return ledger.Remade(withdrawn.key, restored=staged)  # each attempt stages in the same place
    # The next attempt must not get the folder of the one that has just ended.
    old = replace(old, spec=replace(old.spec, tries=replace(old.spec.tries, serial=_serial(folder))))
    same = {
        place: found
        for place, found in new.output_stamps.items()
        if place in before.output_stamps and found.is_proven_equal_to(before.output_stamps[place])
    }
    beside = companions_by_output(old_folder, before)
    needed = {path.removeprefix(f"{old_folder.path}/") for path in withdrawn.needed}
    needed.update([other for place in needed for other in beside.get(place, ())])
    first, second = before.fingerprint, new.fingerprint
    unchanged = first and second and (first.parts, first.files) == (second.parts, second.files)
    if unchanged and _record_wanted_sizes(run, old_folder.path, withdrawn.needed, new):
        return ledger.Remade(withdrawn.key, old)
    if not (unchanged and needed <= same.keys()):
        return ledger.Remade(withdrawn.key)
    # An output that would lack a companion stays gone.
    whole = [place for place in same if all(other in same for other in beside.get(place, ()))]
    restored = [
        place
        for place in whole
        if place in needed or not os.path.exists(os.path.join(old_folder.path, place))
    ]
    try:
        for place in restored:
            _put_back(os.path.join(run.shard(folder).path, place), os.path.join(old_folder.path, place))
    except OSError:
        return ledger.Remade(withdrawn.key)
    # Putting a folder back also replaces the outputs in it, and putting a file back changes its folder.
    stamps = dict(_restamped(run, old_folder.path, same))
    if not stamps.keys() >= set(restored):
        return ledger.Remade(withdrawn.key)
    tied = [place for place in before.tied if place not in restored]
    finished = replace(before, output_stamps=before.output_stamps | stamps, tied=tied)
    return ledger.Remade(
        withdrawn.key, replace(old, finished=finished), [f"{old_folder.path}/{p}" for p in restored]
    )


def _record_wanted_sizes(run: RunFolder, old_folder: str, needed: list[str], new: Finished) -> bool:
    """If the workflow wants only these files' sizes, which format 1 lacks, record them and give True."""
    known = read_seen(run)
    made = {path: new.output_stamps.get(path.removeprefix(f"{old_folder}/")) for path in needed}
    if not all(found and path in known and known[path].size == SIZE_WANTED for path, found in made.items()):
        return False
    add_seen(run, [Seen(path, found.size) for path, found in made.items() if found])
    return True


def _restamped(run: RunFolder, old_folder: str, same: dict[str, Stamp]) -> Iterator[tuple[str, Stamp]]:
    for place, made in same.items():
        now = stamp(os.path.join(old_folder, place), f"{run.path}/")
        if now and now.has_content_of(made):
            yield place, replace(now, whole=made.whole)


def _serial(folder: str) -> int:
    return int(folder.rpartition(".try")[2]) - 1


def _put_back(source: str, target: str) -> None:
    """Link a new output at the old path. A symbolic link may go on leading into the new attempt's folder."""
    if os.path.isdir(source) and not os.path.islink(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            _put_back(f"{source}/{name}", f"{target}/{name}")
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = f"{os.path.dirname(target)}/.draft-{unique_name()}"
    if os.path.isdir(source):
        os.symlink(real_path(source), draft)
    else:
        real = real_path(source)
        try:
            (os.link if real == source else os.symlink)(real, draft)
        except OSError:
            shutil.copy2(real, draft)
    os.replace(draft, target)
    with suppress(FileNotFoundError):  # it stays if the two are one file already
        os.unlink(draft)
