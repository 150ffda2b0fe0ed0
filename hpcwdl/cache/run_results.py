"""The results that a run has, and whether their outputs are still as they were."""

import os
from functools import cached_property

from msgspec import Struct

from hpcwdl.cache.fingerprints import Fingerprinter, count_staged
from hpcwdl.cache.side_files import companions_by_output
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import read_info
from hpcwdl.store.ledger import Result
from hpcwdl.store.stamps import Stamp, content_digest, stamp


class OutputCondition(Struct):
    """What has become of a result's outputs. Each is given as in `Finished.output_stamps`."""

    changed: list[str] = []
    gone: list[str] = []  # from the shard's own folder
    gone_elsewhere: list[str] = []  # from outside the run
    incomplete: list[str] = []  # an undeclared companion is gone, so no command may be given them
    unstaged: list[str] = []  # its staging folder, if a file has gone from it


class RunResults:
    """A run's results, read once. The run may still be going."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.info = read_info(run)
        self.fingerprinter = Fingerprinter(run, self.info)
        self.history = History(run, up_to_damage=run.read_only)

    @cached_property
    def results(self) -> dict[str, Result]:
        """By key, each after those whose files it took."""
        results = self.history.results()
        if self.info.format == 1:
            from hpcwdl.cache.format_1 import add_fingerprints

            add_fingerprints(self.fingerprinter, results.values())
        return results

    def execution(self, result: Result) -> str:
        """The name of the execution that made a result, which may have been in another run."""
        return result.origin or self.info.execution(result.spec.folder)

    def condition(self, result: Result) -> OutputCondition:
        """Compare a result's outputs with their stamps."""
        folder, condition = self.run.shard(result.spec.folder), OutputCondition()
        for place, before in result.finished.output_stamps.items():
            if (
                place == self.fingerprinter.run_paths.staging_folder_of(place)
                and count_staged(place) < before.size
            ):
                condition.unstaged.append(place)
            if self.fingerprinter.run_paths.is_own(place):
                continue  # an input that it passed on is checked with the shard that made it
            is_own = not is_elsewhere(place)
            if is_own and self.fingerprinter.run_paths.is_moved:
                now = self._stamp_after_move(f"{folder.path}/{place}", before)
            else:
                now = self.fingerprinter.stamp_output(folder, place)
            if now is None or (is_own and _has_shrunk(f"{folder.path}/{place}", before, now)):
                (condition.gone if is_own else condition.gone_elsewhere).append(place)
            elif not (
                now.looks_like(before) or self._is_link_to_remade(f"{folder.path}/{place}", before, now)
            ):
                condition.changed.append(place)
        if gone := set(condition.gone):
            beside = companions_by_output(folder, result.finished)
            condition.incomplete = [
                place for place in sorted(beside.keys() - gone) if not gone.isdisjoint(beside[place])
            ]
        return condition

    def _stamp_after_move(self, path: str, before: Stamp) -> Stamp | None:
        """The stamp of an output in a moved run, or `before` if only its time differs and it is the same."""
        real, own = self.fingerprinter.run_paths.real(path), f"{self.run.path}/"
        now = stamp(real, own)
        if now is None or now.looks_like(before) or not now.has_content_of(before):
            return now
        rounded = now.time.isdecimal() and before.time[:-9].ljust(len(before.time), "0") == now.time
        if rounded or now.is_proven_equal_to(before):
            return before
        return before if before.whole and content_digest(real, own) == before.whole else now

    def _is_link_to_remade(self, path: str, before: Stamp, now: Stamp) -> bool:
        """Whether an output is a link to another shard's file that was made again with the same content."""
        run_paths = self.fingerprinter.run_paths
        maker = run_paths.shard_of(run_paths.real(path))
        return maker not in (None, run_paths.shard_of(path)) and now.has_content_of(before)


def _has_shrunk(path: str, before: Stamp, now: Stamp) -> bool:
    """Whether a folder has lost files. `clean` and a purge of scratch can both leave the folder itself."""
    return now.size < before.size and os.path.isdir(path)


def is_elsewhere(place: str) -> bool:
    """Whether an output lies outside its shard's folder."""
    return place.startswith("/") or "://" in place
