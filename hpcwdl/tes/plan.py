"""The plan of a TES batch. It reads rows only as shards are taken, so a batch may be very large."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice

import msgspec
from msgspec import Struct

from hpcwdl.containers.references import anchor
from hpcwdl.model import CustomError, Json, Request, Shard
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.tes.resources import read_resources
from hpcwdl.tes.template import (
    labels_file,
    read_batch,
    rows_file,
    substitute,
    template_of,
    variables_of,
    variables_used,
)
from hpcwdl.tes.url_inputs import BatchUrls

Requirements = tuple[Request, int, tuple[tuple[str, ...], ...]]  # the request, the retries and the images
_OUTPUTS = "outputs"


class _SavedBatchPlan(Struct):
    """What a `BatchPlan` saves, to go on from later."""

    taken: int = 0
    offset: int = 0  # in the file of rows
    delivered: dict[int, list[str]] = {}
    unfinished: set[int] = set()  # the indexes that were taken and have not succeeded
    news: list[int] = []  # the labelled indexes that have succeeded since `newly_finished` was called


def _requirement_fields(template: dict[str, Json]) -> list[Json]:
    return [template.get("resources", {}), [entry.get("image") for entry in template.get("executors", ())]]


def image_choices(images: Iterable[str], folder: str | None = None) -> tuple[tuple[str, ...], ...]:
    """Images in the form of `Shard.images`. A relative path to one starts from `folder`."""
    return tuple((anchor(image, folder) if folder else image,) for image in images)


class BatchPlan:
    """A `Plan` for a TES batch, with one shard for each index."""

    def __init__(self, run: RunFolder, saved: bytes | None) -> None:
        self._run = run
        self._batch = read_batch(run)
        self._state = msgspec.json.decode(saved, type=_SavedBatchPlan) if saved else _SavedBatchPlan()
        self._fields_vary = self._batch.form == "partials" or (
            self._batch.form != "task" and any(variables_used(_requirement_fields(self._batch.template)))
        )
        self._output_name = f"{self._batch.name}.{_OUTPUTS}"
        self._urls = BatchUrls(self._batch)
        self._previous: tuple[Json, Requirements] | None = None

    def take(self, limit: int) -> list[Shard]:
        first = self._state.taken
        rows = self._next_rows(min(limit, self._batch.count - first))
        self._state.taken += len(rows)
        self._state.unfinished.update(range(first, self._state.taken))
        return [self._shard(index, row) for index, row in enumerate(rows, first)]

    def _next_rows(self, count: int) -> list[dict[str, Json]]:
        if self._batch.form in ("task", "repeat") or not count:
            return [{} for _ in range(count)]
        with open(rows_file(self._run), "rb") as stream:
            stream.seek(self._state.offset)
            rows = [msgspec.json.decode(line) for line in islice(stream, count)]
            self._state.offset = stream.tell()
        return rows

    def _shard(self, index: int, row: dict[str, Json]) -> Shard:
        name, is_single = self._batch.name, self._batch.form == "task"
        request, retries, images = self._requirements(index, row)
        return Shard(
            key=name if is_single else f"{name}[{index}]",
            call=name,
            name=name,
            kind="tes",
            task="batch",
            index=() if is_single else (index,),
            inputs=row,
            request=request,
            images=images,
            max_retries=retries,
            downloads=(urls,) if (urls := self._urls.of(index, row)) else (),
            label=self._labels[index] if self._labels else "",
        )

    @cached_property
    def _labels(self) -> list[str]:
        return read_record(labels_file(self._run), list[str]) if self._batch.labelled else []

    def _requirements(self, index: int, row: dict[str, Json]) -> Requirements:
        """What an index asks for. It is worked out again only where it differs from the last."""
        if self._previous and not self._fields_vary:
            return self._previous[1]
        fields = _requirement_fields(template_of(self._batch, row))
        if self._batch.form != "task":
            fields = substitute(fields, variables_of(self._batch, index, row))
        if not self._previous or self._previous[0] != fields:
            resources, images = fields
            self._previous = (
                fields,
                (
                    *read_resources(resources),
                    image_choices(dict.fromkeys(filter(None, images)), self._batch.folders[0]),
                ),
            )
        return self._previous[1]

    def succeeded(self, key: str, outputs: dict[str, Json], execution: str = "") -> None:
        index = int(key[len(self._batch.name) + 1 : -1] or 0)
        self._state.unfinished.discard(index)
        if self._batch.labelled:
            self._state.news.append(index)
        if places := outputs.get(_OUTPUTS):
            self._state.delivered[index] = places

    def faults(self) -> list[str]:
        return []

    def blocked(self) -> str | None:
        return None

    def outputs(self) -> dict[str, Json]:
        return self._as_outputs([self._state.delivered.get(index, ()) for index in range(self._batch.count)])

    def partial_outputs(self) -> dict[str, Json]:
        return self._as_outputs([self._delivered_by(index) for index in range(self._batch.count)])

    def finished_outputs(self) -> Iterator[tuple[str, str, Json]]:
        for index, label in enumerate(self._labels):
            if (places := self._delivered_by(index)) is not None:
                yield label, self._output_name, places
        if not self._labels and self._state.taken > len(self._state.unfinished):
            yield "", self._output_name, self.partial_outputs()[self._output_name]

    def labels(self) -> dict[str, bool]:
        return {label: self._delivered_by(index) is not None for index, label in enumerate(self._labels)}

    def newly_finished(self) -> list[tuple[str, tuple[int, ...], dict[str, Json]]]:
        news, self._state.news = self._state.news, []
        return [
            (self._labels[index], (index,), {self._output_name: self._delivered_by(index)}) for index in news
        ]

    def _delivered_by(self, index: int) -> list[str] | None:
        """The destinations of an index's outputs, or None unless it has succeeded."""
        state = self._state
        return (
            state.delivered.get(index, []) if index < state.taken and index not in state.unfinished else None
        )

    def _as_outputs(self, by_index: list[Json]) -> dict[str, Json]:
        return {self._output_name: by_index[0] if self._batch.form == "task" else by_index}

    def output_paths(self) -> Iterable[str]:
        return (
            place for places in self._state.delivered.values() for place in places if place.startswith("/")
        )

    def custom_errors(self, shard: Shard) -> Iterable[CustomError]:
        return ()

    def stopped(self, read_error: Callable[[], Json]) -> None:
        pass

    def save(self) -> bytes:
        return msgspec.json.encode(self._state)
