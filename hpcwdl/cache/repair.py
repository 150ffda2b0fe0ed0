"""Withdrawing the results that are stale, or whose files are gone and needed, so that they run again.

Most runs have none, so the modules that check are imported only when they are used.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from hpcwdl.frontend import Notify
from hpcwdl.model import Image, Shard
from hpcwdl.store import ledger
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import RunInfo
from hpcwdl.store.seen import changed_since_seen, lacking
from hpcwdl.store.transaction import Transaction

_REASONS_SHOWN = 5
if TYPE_CHECKING:
    from hpcwdl.cache.fingerprints import Fingerprinter
    from hpcwdl.cache.recheck import Findings
    from hpcwdl.cache.remake import MissingOutputs

_NEW_VALUES = "the workflow now gives other inputs"


class RerunLog:
    """Tells why shards run although they have a result: a line each in reuse.log, and a summary."""

    def __init__(self, run: RunFolder, notify: Notify) -> None:
        self._run, self._notify = run, notify
        self._lines: list[str] = []
        self._withdrawn: Counter[str] = Counter()

    def note(self, key: str, reason: str, summary: str | None = None) -> None:
        """A shard that had finished in this run has a `summary`, by which it is counted."""
        self._lines.append(f"{key} runs again: {reason}\n")
        if summary:
            self._withdrawn[summary] += 1

    def report(self) -> None:
        """Write out the reasons that were noted since the last call."""
        shown = self._withdrawn.most_common(_REASONS_SHOWN)
        if rest := self._withdrawn.total() - sum(count for _, count in shown):
            shown.append((f"{self._run.reuse_log} has the reason for each", rest))
        for summary, count in shown:
            self._notify(f"{count:,} finished shard{' runs' if count == 1 else 's run'} again: {summary}")
        if self._lines:
            with open(self._run.reuse_log, "a", encoding="utf-8", errors="replace") as stream:
                stream.writelines(self._lines)
        self._lines, self._withdrawn = [], Counter()


class Repair:
    """Collects what must run again while a plan advances. After `withdraw`, a new plan must be made."""

    def __init__(
        self,
        transaction: Transaction,
        info: RunInfo,
        reruns: RerunLog,
        images_at_hand: Callable[[Shard], tuple[Image, ...]],
    ) -> None:
        self._transaction, self._state, self._run = transaction, transaction.state, transaction.run
        self._info, self._reruns, self._images_at_hand = info, reruns, images_at_hand
        self._needed: dict[str, str] = {}  # outputs that are gone, and who needs each
        self._stale: list[tuple[ledger.Result, str]] = []

    @property
    def is_due(self) -> bool:
        return bool(self._needed or self._stale)

    @cached_property
    def fingerprinter(self) -> "Fingerprinter":
        from hpcwdl.cache.fingerprints import Fingerprinter

        return Fingerprinter(self._run, self._info)

    def look_afresh(self) -> None:
        if "fingerprinter" in vars(self):
            self.fingerprinter.look_afresh()

    def need(self, paths: Iterable[str], needed_by: str) -> None:
        """Note outputs that are gone and must be made again."""
        self._needed |= dict.fromkeys(paths, needed_by)

    def lacks(self, shard: Shard) -> bool:
        """Whether the shard must wait for an output to be made again. If so, that output is noted."""
        needed = self._needs.of(shard) if self._state.repairs.gone else ()
        self.need(needed, shard.key)
        return bool(needed)

    def keeps(self, shard: Shard) -> bool:
        """Whether a finished shard's result holds although its inputs differ. If not, it is withdrawn."""
        if shard.key in self._results and (old := self._results[shard.key].spec.shard).task:
            # The digests leave out the inputs that only decide what it asks for.
            before, now = (
                self.fingerprinter.value_digests(self.fingerprinter.describe(each)) for each in (old, shard)
            )
            if all(now.get(name) == part for name, part in before.items() if not name.startswith("file ")):
                return True
        # A file that the workflow itself reads was repaired, or an earlier shard ran again.
        success = self._state.successes[shard.key]
        withdrawn = ledger.Withdrawn(shard.key, shard.call, success.serial, success.reused)
        self._decide(withdrawn, _NEW_VALUES, _NEW_VALUES)
        return False

    def restore(self, key: str) -> None:
        """If this success was to make outputs again, put them where the earlier ones were."""
        remaking = self._state.repairs.remaking
        if key in remaking and (new := self._state.successes[key]).finished:
            from hpcwdl.cache.remake import restore

            remade = restore(self._run, remaking[key], new.folder, new.finished)
            how = "as they were" if remade.result else "and they differ"
            self._transaction.decide(remade, f"{key} has made its outputs again, {how}")
            vars(self).pop("_needs", None)

    def check_end(self, output_paths: Callable[[], Iterable[str]]) -> None:
        """Once all shards are done: look for stale ones that ran during a repair, and for missing outputs."""
        repairs = self._state.repairs
        if repairs.unchecked:
            self._stale += self.recheck(repairs.unchecked).stale
        for path in output_paths() if repairs.gone and not self._stale else ():
            self.need(lacking(path, repairs.gone), "the run's outputs")

    def recheck(self, keys: Iterable[str] | None) -> "Findings":
        from hpcwdl.cache.recheck import recheck

        self._transaction.commit()
        return recheck(self._run, self._images_at_hand, keys if keys is None else set(keys))

    def outdates_outputs(self, findings: "Findings", *, keep_finished: bool) -> bool:
        """Whether a fresh run would give other outputs than this one, which has succeeded."""
        if findings.stale or (not keep_finished and any(changed_since_seen(self._run))):
            return True
        listed = re.findall(r'"(/[^"]*)"', read_bytes(self._run.outputs).decode()) if findings.gone else ()
        return any(lacking(path, findings.gone) for path in set(listed))

    def withdraw(self, stale: Iterable[tuple[ledger.Result, str]] = ()) -> None:
        """Withdraw `stale` and all that has been collected."""
        vars(self).pop("_results", None)
        makers = {result.spec.folder: result for result in self._results.values()} if self._needed else {}
        stagers = {
            place: folder
            for folder, result in makers.items()
            for place in result.finished.output_stamps
            if place in self._needed and place == self.fingerprinter.run_paths.staging_folder_of(place)
        }
        for result, reason in (*self._stale, *stale):
            self._decide(ledger.Withdrawn.of(result), reason, reason)
        paths_of: dict[str, list[str]] = {}
        for path in self._needed:
            folder = self.fingerprinter.run_paths.shard_of(path) or stagers.get(path, "")
            paths_of.setdefault(folder if folder in makers else "", []).append(path)
        for folder, paths in paths_of.items():
            if not folder:
                reason = f"no shard of this run can make {paths[0]} again"
                self._transaction.decide(ledger.Irreparable(paths), reason)
                continue
            withdrawn = ledger.Withdrawn.of(makers[folder])
            withdrawn.result, withdrawn.needed = makers[folder], paths
            how = self._what_is_wrong(paths[0], makers[folder])
            self._decide(
                withdrawn,
                f"its output {os.path.basename(paths[0])} {how}, and is needed by {self._needed[paths[0]]}",
                f"an output of {withdrawn.call} {how}, and is needed",
            )
        self._needed, self._stale = {}, []
        for name in ("_results", "_needs"):
            vars(self).pop(name, None)

    def _what_is_wrong(self, path: str, maker: ledger.Result) -> str:
        if not os.path.exists(path):
            return "is gone"
        if path.removeprefix(f"{self._run.shard(maker.spec.folder).path}/") in maker.finished.tied:
            return "names another run's files"
        return "has lost files" if os.path.isdir(path) else "has lost a companion"

    def _decide(self, withdrawn: ledger.Withdrawn, reason: str, summary: str) -> None:
        self._transaction.decide(withdrawn, f"{withdrawn.key} runs again: {reason}")
        self._reruns.note(withdrawn.key, reason, summary)

    @cached_property
    def _results(self) -> dict[str, ledger.Result]:
        self._transaction.commit()
        return History(self._run).results()

    @cached_property
    def _needs(self) -> "MissingOutputs":
        from hpcwdl.cache.remake import MissingOutputs

        return MissingOutputs(self.fingerprinter, self._state.repairs.gone)
