"""The outputs that a run has so far, worked out from its records without changing anything."""

import os
from collections.abc import Mapping

from msgspec import Struct

from hpcwdl.errors import ErrorType, HpcwdlError, ShardError
from hpcwdl.frontends import front_end
from hpcwdl.model import Json
from hpcwdl.paths import is_within
from hpcwdl.results.locations import relocated
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import RunInfo
from hpcwdl.store.ledger import Result
from hpcwdl.store.seen import SIZE_WANTED, SeenFiles
from hpcwdl.store.state import RunState
from hpcwdl.store.values import load_value

_SHARDS_AT_ONCE = 1000
_CHANGED = "the workflow depends on a secret, or has read a file that has changed since"


class PartialOutputs(Struct):
    """A run's outputs, as a whole and sample by sample."""

    outputs: dict[str, Json]  # as in the outputs JSON, with nulls for what is missing
    by_label: dict[str, dict[str, Json]]  # "" has those of the whole run
    unfinished: list[str]  # labels


class _FilesAsSeen(SeenFiles):
    """Files as the run found them. A list of samples may have been edited since, for the next run."""

    def __init__(self, run: RunFolder, info: RunInfo, gone: Mapping[str, int]) -> None:
        super().__init__(run, gone)
        self._info = info

    def text(self, path: str) -> str:
        if (known := self._known.get(path)) and known.text is not None:
            return str(load_value(self._run, known.text))
        path = relocated(path, self._run, self._info)
        text = super().text(path)
        # Such a run has recorded neither what it read nor any label to compare with.
        is_unrecorded = self._info.format == 1 and not is_within(path, self._run.path)
        if is_unrecorded and os.path.getmtime(path) > self._info.created:
            raise ShardError(ErrorType.INPUT, f"{path} has changed since the run read it")
        return text

    def size(self, path: str) -> int:
        if (known := self._known.get(path)) and known.size is not None and known.size != SIZE_WANTED:
            return known.size
        return super().size(relocated(path, self._run, self._info))


def partial_outputs(
    folder: RunFolder, info: RunInfo, state: RunState, final: dict[str, Json] | None
) -> PartialOutputs:
    """A run's outputs so far. `final` is the outputs JSON of a run that has succeeded."""
    run = RunFolder(folder.path, read_only=True)
    results = History(run).results()
    if info.kind == "wdl":
        found = _from_workflow(run, info, state, results)
    else:
        found = _from_deliveries(info, state, results, final)
    outputs, by_label = relocated([found.outputs, found.by_label], run, info)
    return PartialOutputs(outputs, by_label, found.unfinished)


def _from_workflow(
    run: RunFolder, info: RunInfo, state: RunState, results: dict[str, Result]
) -> PartialOutputs:
    """Give a WDL run's results to a new plan, which writes nothing, and ask it for its outputs."""
    plan = front_end("wdl").open_plan(run, Site(), None, _FilesAsSeen(run, info, state.repairs.gone))
    unused = {key: result for key, result in results.items() if result.spec.shard.kind == "wdl"}
    may_be_renamed = state.epoch and not run.is_shared  # only the owner has what a resubmission read
    while shards := plan.take(_SHARDS_AT_ONCE):
        for shard in shards:
            if result := unused.pop(shard.key, None):
                label = result.spec.shard.label
                if label != shard.label and (label or info.format > 1) and not may_be_renamed:
                    raise _cannot_split(info, _CHANGED)
                origin = result.origin or info.execution(result.spec.folder)
                plan.succeeded(shard.key, result.finished.outputs, origin)
    if plan.outputs() is None and (state.outcome == "succeeded" or (unused and plan.faults())):
        raise _cannot_split(info, next(iter(plan.faults()), _CHANGED))
    by_label: dict[str, dict[str, Json]] = {}
    for label, name, value in plan.finished_outputs():
        by_label.setdefault(label, {})[name] = value
    return PartialOutputs(
        plan.partial_outputs(), by_label, [label for label, done in plan.labels().items() if not done]
    )


def _cannot_split(info: RunInfo, why: str) -> HpcwdlError:
    return HpcwdlError(
        f"the outputs of run {info.id} cannot be told sample by sample: {why}; "
        "`outputs --to DIR` gathers those of a run that has succeeded"
    )


def _from_deliveries(
    info: RunInfo, state: RunState, results: dict[str, Result], final: dict[str, Json] | None
) -> PartialOutputs:
    """The outputs of a TES or Tibanna run, from its results alone.

    No plan is used, since these runs' documents are private and Tibanna's plan asks S3.
    """
    name, by_label, places = f"{info.name}.outputs", {}, {}
    for result in results.values():
        shard = result.spec.shard
        if shard.kind == "tes" and shard.call in (info.name, f"{info.name}.deliver-outputs"):
            places[shard.index] = result.finished.outputs.get("outputs", [])
            if shard.label:
                by_label[shard.label] = {name: places[shard.index]}
    failed = [each.shard for each in state.failed.values()]
    count = max([info.totals.get(info.name, 0), *(i + 1 for index in places for i in index)])
    alone = () in places or info.name in state.failed or info.name in state.open
    outputs = final or {name: places.get(()) if alone else [places.get((index,)) for index in range(count)]}
    open_labels = [
        each.label for queue in state.queues.values() for each in (queue.started | queue.waiting).values()
    ]
    unfinished = dict.fromkeys(filter(None, [*(shard.label for shard in failed), *open_labels]))
    return PartialOutputs(outputs, by_label or {"": outputs}, list(unfinished))
