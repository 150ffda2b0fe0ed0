"""`submit --publish`: a shard for each label that has finished, and one for the outputs of the whole run.

They come from a plan around the document's own. So they are queued, retried and resubmitted like any other,
the run cannot succeed before they have, and no step of the engine copies anything.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import msgspec
from msgspec import Struct

from hpcwdl.engine.context import Context
from hpcwdl.engine.fetchers import transfer_request
from hpcwdl.frontend import Plan
from hpcwdl.frontends import front_end
from hpcwdl.json_values import texts_in
from hpcwdl.model import PUBLISH_CALL, CustomError, Json, Shard
from hpcwdl.store.seen import SeenFiles, lacking
from hpcwdl.store.values import digest, store_if_large

_RETRIES = 2  # a copy that ran out of time gets twice as long


class _Progress(Struct):
    """The saved state of a `PublishingPlan`."""

    plan: bytes | None = None  # of the document
    ready: list[Shard] = []
    unfinished: int = 0  # the document's shards that were given and have not succeeded
    published: dict[str, list[str]] = {}  # by label: the outputs that have a shard to publish them
    # A TES task delivers to the same paths in every attempt, so only its execution shows that they are new.
    delivering: dict[str, str] = {}  # the label of each unfinished one, by key
    executions: dict[str, int] = {}  # a checksum for each label, which no order of results changes
    ended: bool = False
    unscattered: set[str] = set()  # the calls that have no index


def open_plan(context: Context, saved: bytes | None, seen: SeenFiles) -> Plan:
    if context.info.publish is None:
        return front_end(context.info.kind).open_plan(context.run, context.site, saved, seen)
    return cast(Plan, PublishingPlan(context, saved, seen))


class PublishingPlan:
    """The document's plan, plus the shards that publish. Other methods are passed on to that plan."""

    def __init__(self, context: Context, saved: bytes | None, seen: SeenFiles) -> None:
        self._context, self._seen = context, seen
        self._is_by_label = context.info.publish_layout == "labels"
        self._progress = msgspec.msgpack.decode(saved, type=_Progress) if saved else _Progress()
        self._plan = front_end(context.info.kind).open_plan(
            context.run, context.site, self._progress.plan, seen
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def take(self, limit: int) -> list[Shard]:
        progress, shards = self._progress, self._plan.take(limit)
        progress.unfinished += len(shards)
        progress.delivering |= {shard.key: shard.label for shard in shards if shard.kind == "tes"}
        progress.unscattered |= {shard.call for shard in shards if not shard.index}
        if len(shards) < limit:
            for label, index, outputs in self._plan.newly_finished() if self._is_by_label else ():
                progress.published.setdefault(label, []).extend(outputs)
                self._add(PUBLISH_CALL, index, label, {label: outputs})
            if not (progress.ended or progress.unfinished or self._plan.outputs() is None):
                progress.ended = True
                self._add(f"{PUBLISH_CALL}-run", (), "", self._unpublished())
            room = limit - len(shards)
            shards, progress.ready = shards + progress.ready[:room], progress.ready[room:]
        return shards

    def succeeded(self, key: str, outputs: dict[str, Json], execution: str = "") -> None:
        if key.startswith(PUBLISH_CALL):
            return
        progress = self._progress
        progress.unfinished -= 1
        if (label := progress.delivering.pop(key, None)) is not None:
            progress.executions[label] = progress.executions.get(label, 0) ^ int(
                digest(execution.encode())[:15], 16
            )
        self._plan.succeeded(key, outputs, execution)

    def custom_errors(self, shard: Shard) -> Iterable[CustomError]:
        return () if shard.kind == "results" else self._plan.custom_errors(shard)

    def stopped(self, read_error: Callable[[], Json]) -> None:
        def of_the_document() -> Json:
            error = read_error()
            tasks = error["tasks"].items()
            return error | {"tasks": {key: entry for key, entry in tasks if not key.startswith(PUBLISH_CALL)}}

        self._plan.stopped(of_the_document)

    def save(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._progress, plan=self._plan.save()))

    def _unpublished(self) -> dict[str, dict[str, Json]]:
        if not self._is_by_label:
            return {"": self._plan.outputs() or {}}
        rest: dict[str, dict[str, Json]] = {}
        for label, name, value in self._plan.finished_outputs():
            if name not in self._progress.published.get(label, ()):
                rest.setdefault(label, {})[name] = value
        return rest

    def _add(
        self, call: str, index: tuple[int, ...], label: str, by_label: dict[str, dict[str, Json]]
    ) -> None:
        """Make a shard that publishes these outputs, if they hold any path.

        If a file is gone, it is marked as wanted instead. It is then made again, and a new plan adds the
        shard.
        """
        paths = [text for text in texts_in(list(by_label.values())) if text.startswith(("/", "file://"))]
        gone = [each for path in paths for each in lacking(path, self._seen.gone)] if self._seen.gone else []
        self._seen.wanted.update(gone)
        if paths and not gone:
            key = call + "".join(f"[{number}]" for number in index)
            inputs = {"outputs": store_if_large(self._context.run, by_label)}
            shard = Shard(key, call, PUBLISH_CALL, "results", "publish", index, inputs, label=label)
            shard.request, shard.max_retries = transfer_request(self._context.site), _RETRIES
            shard.details = {"after": self._progress.executions.pop(label, 0)}
            if self._context.info.publish_layout == "calls":
                shard.details["unscattered"] = sorted(self._progress.unscattered)
            self._progress.ready.append(shard)
