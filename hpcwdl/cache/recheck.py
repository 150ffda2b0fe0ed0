"""For `resubmit`: finding the finished shards that are stale because their inputs or outputs have changed."""

import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from stat import S_ISDIR

from msgspec import Struct

from hpcwdl.cache.fingerprints import COMPANION_COUNT, IMAGE, REMOTE, Mark
from hpcwdl.cache.run_results import RunResults
from hpcwdl.description import Description
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image, Json, Shard
from hpcwdl.paths import lineage
from hpcwdl.site.settings import Site
from hpcwdl.store.companions import Companions
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_info
from hpcwdl.store.ledger import Result
from hpcwdl.store.stamps import entries
from hpcwdl.store.values import load_value, reference
from hpcwdl.transfer.lists import Fetching

_INPUT_IS_STALE = "an input comes from a shard that runs again"
_UNTRUSTED = "the result came from hpcwdl 0.1's --reuse, which could confuse samples"
# The images that a shard would get now. Empty if they would have to be pulled.
ImagesNow = Callable[[Shard], Sequence[Image]]


class Findings(Struct):
    """What a check of a run's finished shards has found."""

    stale: list[tuple[Result, str]] = []  # each with the reason
    gone: dict[str, int] = {}  # the missing outputs of the others, with their sizes


class _Change(Struct):
    """A file that differs from what a shard found."""

    path: str
    lost_companion: bool  # and nothing else


def recheck(run: RunFolder, images: ImagesNow, suspects: Container[str] | None = None) -> Findings:
    """Check a run's results. With `suspects`, only those keys and what follows from them can be stale."""
    shutil.rmtree(run.stamps, ignore_errors=True)
    return _Check(RunResults(run), images).findings(suspects)


def refresh_downloads(
    run: RunFolder, site: Site, notify: Callable[[str], None], watch: Callable[[Fetching], None] | None
) -> None:
    """Fetch again each URL that now has another content."""
    if not os.path.exists(run.downloads):
        return
    from hpcwdl.fetcher.refresh import fetch_changed

    if (info := read_info(run)).format == 1:
        from hpcwdl.cache.format_1 import adopt_downloads

        results = RunResults(run)
        shards = (past.spec.shard for past in results.history.attempts())
        if unknown := adopt_downloads(results.fingerprinter, shards):
            names = ", ".join(map(os.path.basename, unknown[:3])) + " and others" * (len(unknown) > 3)
            notify(
                f"hpcwdl 0.1 did not record the URL of {names}, so the run goes on with what it fetched "
                f"before; if that has changed, submit again with --reuse {run.path}"
            )
    # Only format 1 has shards that do not say which downloads they need.
    missing_too = info.format == 1 and info.kind != "tes" and not os.path.exists(run.outputs)
    fetch_changed(run.downloads, site, notify, watch, missing_too=missing_too)


class _Check:
    """One pass over a run's results."""

    def __init__(self, results: RunResults, images: ImagesNow) -> None:
        self._images = images
        self._results = results
        self._fingerprinter = results.fingerprinter
        self._outdated: set[str] = set()  # where stale shards have put files
        self._changes: dict[str, list[_Change]] = {}
        self._value_is_stale: dict[str, bool] = {}

    def findings(self, suspects: Container[str] | None) -> Findings:
        findings = Findings()
        for key, result in self._results.results.items():
            shard, folder = result.spec.shard, self._results.run.shard(result.spec.folder)
            condition, description = self._results.condition(result), self._description(result)
            delivered = self._fingerprinter.describer(shard.kind).delivered(result.finished.outputs)
            reason = None
            if suspects is None or key in suspects:
                lost = [place for place in condition.gone_elsewhere if place in delivered]
                reason = self._changed_input(result, description) or _output_problem(condition.changed, lost)
            if description and self._takes_stale_file(description):
                reason = reason or _INPUT_IS_STALE
            if reason:
                findings.stale.append((result, reason))
                self._outdated.update([folder.path, *delivered])
                self._outdated.update(filter(self._is_own, description.writes if description else ()))
            else:
                stamps = result.finished.output_stamps
                missing = condition.gone + condition.incomplete + condition.unstaged + result.finished.tied
                findings.gone |= {os.path.join(folder.path, place): stamps[place].size for place in missing}
        return findings

    def _is_own(self, path: str) -> bool:
        return self._fingerprinter.run_paths.is_own(path)

    def _description(self, result: Result) -> Description | None:
        return self._fingerprinter.describe(result.spec.shard) if result.spec.shard.task else None

    def _changed_input(self, result: Result, description: Description | None) -> str | None:
        """Which input has changed, if any. A missing file is no change, since it may have been archived."""
        recorded, spec, fingerprinter = result.finished.fingerprint, result.spec, self._fingerprinter
        if description is None:
            return _UNTRUSTED
        if recorded is None:  # format 1 has no fingerprint of a volatile task, or a TES task with URLs
            return self._fetched_since(result, description)
        images = self._images(spec.shard)
        now = fingerprinter.take(spec.shard, description, images, spec.requested)
        for name, marks in now.files.items():
            if marks == (before := recorded.files.get(name, "")):
                continue
            if (key := f"{before} {marks}") not in self._changes:
                given = description.inputs.get(name)
                present = fingerprinter.marks(given, spec.shard, description) if given else None
                self._changes[key] = list(
                    self._changes_among(present or fingerprinter.image_marks(images), before)
                )
            if change := self._first_real_change(self._changes[key], description):
                what = "has lost a companion" if change.lost_companion else "has changed"
                return f"{'the image ' * (name == IMAGE)}{change.path} {what}"
        try:
            urls = self._changes_among(fingerprinter.url_marks(description), recorded.files.get(REMOTE, ""))
            return next((f"{change.path} has changed" for change in urls), None)
        except HpcwdlError:
            return None

    def _fetched_since(self, result: Result, description: Description) -> str | None:
        from hpcwdl.cache.format_1 import fetched_since

        changed = fetched_since(self._fingerprinter, result, description)
        return changed and f"{changed} has changed"

    def _changes_among(self, marks: Iterable[Mark], recorded: Json) -> Iterator[_Change]:
        known = dict(
            mark.partition(COMPANION_COUNT)[::2] for mark in load_value(self._results.run, recorded).split()
        )
        for mark, path in marks:
            own, _, count = mark.partition(COMPANION_COUNT)
            if own not in known and not _is_emptied(path):
                yield _Change(path, lost_companion=False)
            elif int(count or 0) < int(known.get(own) or 0):
                yield _Change(path, lost_companion=True)

    def _first_real_change(self, changes: list[_Change], description: Description) -> _Change | None:
        """Skips changes that only come from archiving one input, which may be the companion of another."""
        if not changes:
            return None
        inputs = set(self._fingerprinter.paths(description))
        archived = {path for path in inputs if not os.path.exists(path)}
        names = Companions.among([*archived, *(change.path for change in changes)])
        replacements = {other for path in archived for other in names.of(path)} - inputs
        for change in changes:
            lost_input = change.lost_companion and not archived.isdisjoint(names.of(change.path))
            if not lost_input and change.path not in replacements:
                return change
        return None

    def _takes_stale_file(self, description: Description) -> bool:
        if not self._outdated:
            return False
        for given in description.inputs.values():
            name = reference(given.value) or ""
            if not name or name not in self._value_is_stale:
                paths = self._fingerprinter.paths(Description({}, {"": given}))
                self._value_is_stale[name] = any(
                    not self._outdated.isdisjoint(lineage(path)) for path in paths
                )
            if self._value_is_stale[name]:
                return True
        return any(not self._outdated.isdisjoint(lineage(url)) for url, _ in description.urls)


def _output_problem(changed: list[str], lost: list[str]) -> str | None:
    if changed:
        return f"the output {os.path.basename(changed[0])} was changed"
    return f"the output {os.path.basename(lost[0])} is no longer where it was delivered" if lost else None


def _is_emptied(path: str) -> bool:
    """Whether a folder has no files left. It then counts as archived, like a missing file."""
    return os.path.isdir(path) and all(S_ISDIR(status.st_mode) for _, _, status in entries(path))
