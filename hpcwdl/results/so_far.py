"""The outputs that a run has so far, worked out from its records without changing anything."""

from msgspec import Struct

from hpcwdl.errors import HpcwdlError
from hpcwdl.frontends import front_end
from hpcwdl.json_values import map_texts
from hpcwdl.model import Json
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import RunInfo
from hpcwdl.store.ledger import Result
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.state import RunState

_TAKE = 1000


class SoFar(Struct):
    """A run's outputs, as a whole and sample by sample."""

    outputs: dict[str, Json]  # as in the outputs JSON, with nulls for what is missing
    by_label: dict[str, dict[str, Json]]  # "" has those of the whole run
    unfinished: list[str]  # labels


def outputs_so_far(folder: RunFolder, info: RunInfo, state: RunState, final: dict[str, Json] | None) -> SoFar:
    """`final` is the outputs JSON of a run that has succeeded."""
    run = RunFolder(folder.path, read_only=True)
    results = History(run).results()
    if info.kind == "wdl":
        return _from_workflow(run, info, state, results)
    return _from_deliveries(info, state, results, final)


def _from_workflow(run: RunFolder, info: RunInfo, state: RunState, results: dict[str, Result]) -> SoFar:
    plan = front_end("wdl").open_plan(run, Site(), None, SeenFiles(run, state.repairs.gone))
    home = f"{info.folder}/"

    def here(text: str) -> str:
        return f"{run.path}/{text.removeprefix(home)}" if text.startswith(home) else text

    while shards := plan.take(_TAKE):
        for shard in shards:
            if result := results.get(shard.key):
                outputs, origin = (
                    result.finished.outputs,
                    result.origin or info.execution(result.ticket.folder),
                )
                moved = outputs if info.folder == run.path else map_texts(outputs, here, keys=True)
                plan.succeeded(shard.key, moved, origin)
    if state.outcome == "succeeded" and plan.outputs() is None:
        why = next(iter(plan.faults()), "it depends on a secret, or on a file that has changed")
        raise HpcwdlError(
            f"the outputs of run {info.id} cannot be sorted by label: {why}; "
            "`outputs --to DIR` still gathers them"
        )
    by_label: dict[str, dict[str, Json]] = {}
    for label, name, value in plan.finished_outputs():
        by_label.setdefault(label, {})[name] = value
    return SoFar(
        plan.partial_outputs(), by_label, [label for label, done in plan.labels().items() if not done]
    )


def _from_deliveries(
    info: RunInfo, state: RunState, results: dict[str, Result], final: dict[str, Json] | None
) -> SoFar:
    """Without a plan: the documents of TES and Tibanna runs are private, and Tibanna's plan asks S3."""
    name, by_label, places = f"{info.name}.outputs", {}, {}
    for result in results.values():
        shard = result.ticket.shard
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
    return SoFar(outputs, by_label or {"": outputs}, list(unfinished))
