"""`--reuse`: finding an earlier run's result with a shard's fingerprint, or why there is none."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice

import msgspec
from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.cache.fingerprints import IMAGE, Fingerprinter
from hpcwdl.cache.index import IndexReader
from hpcwdl.cache.origins import IMAGE_NOTE, RUN_NOTE, copy_note
from hpcwdl.cache.run_results import OutputCondition, RunResults
from hpcwdl.cache.takeover import NotReusable, Takeover
from hpcwdl.description import Description
from hpcwdl.errors import HpcwdlError
from hpcwdl.json_values import leaves_of
from hpcwdl.model import Json, Shard
from hpcwdl.store import ledger, registry
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import ALL_RUNS, RunInfo, read_info
from hpcwdl.store.journal import Fingerprint
from hpcwdl.store.ledger import Result
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.stamps import entries
from hpcwdl.store.state_parts import Repairs

# Of the runs that the index gives for one shard, we try the newest, and the largest of the next _RUNS_SIZED.
_NEWEST_TRIED = 8
_LARGEST_TRIED = 4
_RUNS_SIZED = 64
_NEIGHBOURS_COMPARED = 8


class EarlierRun(RunResults):
    """An earlier run, with its results arranged for looking up."""

    def __init__(self, folder: str) -> None:
        super().__init__(RunFolder(folder, read_only=True))
        self._usable = {key: result for key, result in self.results.items() if result.finished.fingerprint}
        self._by_fingerprint: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in reversed(self._usable.values()):
            key = _fingerprint(result).key
            self._by_fingerprint[key, result.spec.shard.call].append(result)
            self._by_fingerprint[key, ""].append(result)

    def matches(self, shard: Shard, key: str, taken: dict[str, str]) -> Iterator[Result]:
        """Results with this fingerprint that are not `taken`: the same key's first, then the same call's."""
        own = self._usable.get(shard.key)
        if own and _fingerprint(own).key == key and self.execution(own) not in taken:
            yield own
        for call in (shard.call, ""):
            alike = self._by_fingerprint.get((key, call), [])
            while alike and self.execution(alike[-1]) in taken:
                alike.pop()
            others = (result for result in reversed(alike) if result is not own)
            yield from islice(
                (each for each in others if self.execution(each) not in taken), _NEIGHBOURS_COMPARED
            )

    def explain(self, shard: Shard, wanted: Fingerprint, taken: dict[str, str]) -> tuple[int, str]:
        """A rank, and why the shard has no match here. Of several runs, the lowest rank explains best."""
        own = self._usable.get(shard.key)
        if shard.key in self.results and not own:
            if self.results[shard.key].reused:
                return 1, "the earlier run had it from hpcwdl 0.1's --reuse, which could confuse samples"
            return 1, "the earlier run did not record what it read"
        if own and own.spec.shard.label and shard.label not in ("", own.spec.shard.label):
            own = None  # another sample had this position
        groups = (
            self._by_component.get((shard.call, *component), []) for component in _components(wanted).items()
        )
        nearby = min(filter(None, groups), key=len, default=[])[:_NEIGHBOURS_COMPARED]
        candidates = [own, *nearby] if own else nearby
        nearest = min(candidates, key=lambda each: len(_differences(each, wanted)), default=None)
        names = _differences(nearest, wanted) if nearest else []
        if nearest and not names:
            return 0, "the earlier result of this task and these inputs went to another shard"
        free = nearest is not None and self.execution(nearest) not in taken
        if nearest and free and (nearest is own or _fingerprint(nearest).parts == wanted.parts or own):
            return len(names), f"changed: {', '.join(names)}"
        if _key_of(shard.call, wanted.parts) in self._unfinished:
            return 40, "the earlier run did not finish it"
        succeeded = os.path.exists(self.run.outputs)
        if nearest:
            which = "earlier" if succeeded else "finished"
            return 50 + len(names), f"no {which} shard of {shard.call} had the same {', '.join(names)}"
        return 200, f"the earlier run has no such {'' if succeeded else 'finished '}shard of {shard.call}"

    @cached_property
    def _unfinished(self) -> set[tuple[str, str]]:
        """The shards that it queued and has no result of, by their calls and values."""
        shards = {past.spec.shard.key: past.spec.shard for past in self.history.attempts()}
        described = (
            (shard, self.fingerprinter.describe(shard))
            for key, shard in shards.items()
            if key not in self.results and (self.info.kind == "wdl" or not self.run.is_shared)
        )
        return {_key_of(shard.call, self.fingerprinter.value_digests(each)) for shard, each in described}

    @cached_property
    def _by_component(self) -> dict[tuple[str, str, str], list[Result]]:
        found = defaultdict(list)
        for result in self._usable.values():
            for component in _components(_fingerprint(result)).items():
                found[(result.spec.shard.call, *component)].append(result)
        return found


class Reuse:
    """Gives one run results from the runs that `--reuse` named."""

    def __init__(
        self, fingerprinter: Fingerprinter, info: RunInfo, repairs: Repairs, *, is_dry_run: bool
    ) -> None:
        self._fingerprinter = fingerprinter
        self._run, self._repairs, self._is_dry_run = fingerprinter.run, repairs, is_dry_run
        self._index = IndexReader() if ALL_RUNS in info.reused_runs else None
        self._named = [folder for folder in info.reused_runs if folder != ALL_RUNS]
        self._sources: dict[str, EarlierRun | str] = {}  # or why it cannot be read
        self._folders: dict[str, str | None] = {}
        self._sizes: dict[str, int] = {}
        self._copy_notes_once = cache(self._copy_notes)
        self._likely_results = cache(self._estimate_results)
        self._submitted_values = cache(lambda: _submitted_values_of(self._run))

    def take(self, spec: AttemptSpec) -> tuple[ledger.Reused, str]:
        """Take a result over for a shard, as `Takeover.carry_out` does. Raises NotReusable."""
        try:
            description = self._fingerprinter.describe(spec.shard)
            if description.never_reused:
                return self._assume_staged(spec, description)
            wanted = self._fingerprinter.take(spec.shard, description, spec.images, spec.requested)
            self._fingerprinter.add_urls(wanted, description)
            source, old, condition = self._find(spec.shard, description, wanted)
            old = replace(old, finished=replace(old.finished, fingerprint=wanted))
            takeover = Takeover(source, old, self._run, spec, self._repairs.taken)
            taken = takeover.carry_out(
                condition, self._repairs.outdated_checksums, is_dry_run=self._is_dry_run
            )
            self._copy_notes_once(
                source, source.execution(old).partition("/")[0], str(wanted.files.get(IMAGE, ""))
            )
            return taken
        except (HpcwdlError, OSError, ValueError) as error:
            raise NotReusable(str(error)) from None

    def _copy_notes(self, source: EarlierRun, token: str, image_marks: str) -> None:
        copy_note(
            source.run, self._run, RUN_NOTE, token, source.run.path if token == source.info.token else None
        )
        for mark in image_marks.split():
            copy_note(source.run, self._run, IMAGE_NOTE, mark)

    def _assume_staged(self, spec: AttemptSpec, description: Description) -> tuple[ledger.Reused, str]:
        """In a dry run, use what an earlier run staged for a Tibanna job, to match the job's calls."""
        if self._is_dry_run and description.staging_folder:
            with suppress(NotReusable):
                wanted = self._fingerprinter.take(spec.shard, description, (), spec.requested)
                self._fingerprinter.add_urls(wanted, description)
                source, old, condition = self._find(spec.shard, description, wanted)
                if not condition.unstaged:
                    os.makedirs(self._run.downloads, exist_ok=True)
                    staged = source.fingerprinter.describe(old.spec.shard).staging_folder
                    os.symlink(staged, description.staging_folder)
                    old = replace(old, finished=replace(old.finished, output_stamps={}))
                    takeover = Takeover(source, old, self._run, spec, self._repairs.taken)
                    reused, draft = takeover.carry_out(condition, set(), is_dry_run=True)
                    reused.result.reused = False
                    return reused, draft
        raise NotReusable(description.never_reused)

    def _find(
        self, shard: Shard, description: Description, wanted: Fingerprint
    ) -> tuple[EarlierRun, Result, OutputCondition]:
        """The first execution that matches, from the run that has lost the fewest of its files."""
        best: tuple[EarlierRun, Result, OutputCondition] | None = None
        problem = None
        for source in self._candidates(key := wanted.key):
            for result in source.matches(shard, key, self._repairs.taken):
                if best and source.execution(result) != best[0].execution(best[1]):
                    continue
                condition = source.condition(result)
                if lost := condition.changed + condition.gone_elsewhere:
                    problem = problem or f"its outputs were changed or removed: {lost[0]}"
                elif not condition.gone:
                    return source, result, condition
                elif best is None or len(condition.gone) < len(best[2].gone):
                    best = source, result, condition
        if best is None:
            raise NotReusable(problem or self._explain(shard, description, wanted))
        return best

    def _candidates(self, key: str) -> list[EarlierRun]:
        """The runs to search, best first: a shared step must come from the run that has what follows it."""
        folders = self._named
        if self._index:
            existing = filter(None, map(self._folder_of, dict.fromkeys(self._index.runs_with(key))))
            newest = list(islice(existing, _NEWEST_TRIED))
            largest = sorted(islice(existing, _RUNS_SIZED), key=lambda folder: -self._sizes[folder])
            folders = list(dict.fromkeys([*folders, *newest, *largest[:_LARGEST_TRIED]]))
        sources = [source for source in map(self._source, folders) if isinstance(source, EarlierRun)]
        return sorted(sources, key=self._likely_results, reverse=True) if len(sources) > 1 else sources

    def _estimate_results(self, source: EarlierRun) -> tuple[int, bool]:
        return _likely_reusable(source, self._submitted_values()), os.path.exists(source.run.outputs)

    def _folder_of(self, run_id: str) -> str | None:
        if run_id not in self._folders:
            self._folders[run_id] = None
            with log.tolerating(f"open the run {run_id} for reuse", HpcwdlError, OSError):
                run = RunFolder(registry.folder_of(run_id))
                if run.path != self._run.path and (info := read_info(run)).id == run_id:
                    self._folders[run_id] = run.path
                    self._sizes[run.path] = sum(info.totals.values())
        return self._folders[run_id]

    def _source(self, folder: str) -> EarlierRun | str:
        if folder not in self._sources:
            try:
                self._sources[folder] = EarlierRun(folder)
            except (HpcwdlError, OSError) as error:
                self._sources[folder] = str(error)
        return self._sources[folder]

    def _explain(self, shard: Shard, description: Description, wanted: Fingerprint) -> str:
        if self._index:
            run_paths = self._fingerprinter.run_paths
            for path in self._fingerprinter.paths(description):
                if (folder := run_paths.shard_of(path)) and run_paths.execution(
                    folder
                ) not in self._repairs.taken:
                    return f"it takes {os.path.basename(path)}, which was made anew in calls/{folder}"
            return "none of your runs has a result of this task with these inputs that is free to take"
        reasons = [
            source.explain(shard, wanted, self._repairs.taken)
            if isinstance(source := self._source(folder), EarlierRun)
            else (300, f"{folder} cannot be reused: {source}")
            for folder in self._named
        ]
        return min(reasons)[1]


def _fingerprint(result: Result) -> Fingerprint:
    assert result.finished.fingerprint
    return result.finished.fingerprint


def _key_of(call: str, parts: dict[str, str]) -> tuple[str, str]:
    return call, Fingerprint(parts).key


def _components(fingerprint: Fingerprint) -> dict[str, str]:
    """A fingerprint's parts by name. An input's value and its files are two, so either can match alone."""
    files = {f"{name}\0": str(marks) for name, marks in fingerprint.files.items()}
    return fingerprint.parts | files | fingerprint.resources


def _differences(result: Result, wanted: Fingerprint) -> list[str]:
    old, new = _components(_fingerprint(result)), _components(wanted)
    names = {name.rstrip("\0") for name in old | new if old.get(name) != new.get(name)}
    return sorted({name.replace("file ", "input ", 1) for name in names})


def _submitted_values_of(run: RunFolder) -> set[Json]:
    """Each string and number in a run's inputs and rows."""
    found: set[Json] = set()
    for name, path, _ in entries(run.documents, None):
        if name.endswith((".json", ".jsonl")) and os.path.basename(name) != "manifest.json":
            with log.tolerating(f"read {path}", OSError, msgspec.DecodeError):
                found.update(leaves_of(msgspec.json.Decoder().decode_lines(read_bytes(path))))
    return found


def _likely_reusable(source: RunResults, wanted: set[Json]) -> int:
    """Estimate how many of a run's results depend on no submitted value but those in `wanted`."""
    run_paths = source.fingerprinter.run_paths
    others = {
        value for value in _submitted_values_of(source.run) - wanted if not run_paths.is_own(str(value))
    }
    unwanted: set[str] = set()  # the folders of the remaining results
    for result in source.results.values() if others else ():
        values = leaves_of(result.spec.shard.inputs)
        if any(value in others or run_paths.shard_of(str(value)) in unwanted for value in values):
            unwanted.add(result.spec.folder)
    return len(source.results) - len(unwanted)
