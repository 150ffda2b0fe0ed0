"""The URLs that a batch's tasks take, which are fetched before each task is queued."""

import re
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from hpcwdl.model import Json, Source
from hpcwdl.tes.task import TesInput
from hpcwdl.tes.template import PLACEHOLDER, Batch, task_of, variables_used
from hpcwdl.transfer.urls import is_remote

_NOT_A_FILE_URL = re.compile(rb'(?<!file)://([^/"]*)')


def fetched_url(entry: TesInput) -> str:
    """An input's URL as it is fetched: that of a folder ends with a slash."""
    url = entry.url or ""
    return url.rstrip("/") + "/" if entry.type == "DIRECTORY" or entry.pattern else url


def is_fetched(entry: TesInput) -> bool:
    return not entry.content and is_remote(entry.url or "")


def sources_of(inputs: list[TesInput]) -> list[Source]:
    return [(fetched_url(entry), entry.profile) for entry in inputs if is_fetched(entry)]


def constant_urls(batch: Batch) -> list[Source]:
    """The URLs of a template that are the same in every row."""
    inputs = batch.template.get("inputs", ())
    varies = PLACEHOLDER.search if batch.form != "task" else lambda _: None
    constant = [entry for entry in inputs if not varies(entry.get("url", ""))]
    single_task = replace(batch, form="task", template={"inputs": constant}, file_columns=[])
    return BatchUrls(single_task).of(0, {})


class BatchUrls:
    """Finds each index's URLs. Most batches have none, so a quick search of the text comes first."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        inputs = batch.template.get("inputs", [])
        self._local_buckets = {name.encode() for name, place in batch.buckets.items() if not is_remote(place)}
        self._template_may_have = self._may_name_one(msgspec.json.encode([inputs, batch.variables]))
        self._vary = bool(batch.form == "partials" or batch.file_columns or any(variables_used(inputs)))
        self._previous: list[Source] | None = None

    def of(self, index: int, row: dict[str, Json]) -> list[Source]:
        if self._previous is None or self._vary:
            self._previous = []
            if self._template_may_have or (row and self._may_name_one(msgspec.json.encode(row))):
                try:
                    self._previous = sources_of(task_of(self._batch, index, row).inputs)
                except ValueError:  # the runner meets the same error, and reports it for the shard
                    return []
        return self._previous

    def of_all(self, rows: Iterable[bytes]) -> list[Source]:
        """The URLs of all indexes. `rows` has a line of JSON for each, in the forms that have rows."""
        found: dict[Source, None] = {}
        count = self._batch.count if self._vary and self._template_may_have else 1
        for index, line in enumerate(rows if self._batch.form in ("vars", "partials") else [b"{}"] * count):
            if self._template_may_have or self._may_name_one(line):
                found |= dict.fromkeys(self.of(index, msgspec.json.decode(line)))
            if not self._vary:
                break
        return list(found)

    def _may_name_one(self, text: bytes) -> bool:
        return b"://" in text and not self._local_buckets.issuperset(_NOT_A_FILE_URL.findall(text))
