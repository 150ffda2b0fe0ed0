"""What decides the result of a TES shard, for --reuse. Tibanna's jobs become TES shards too."""

import re
from fnmatch import filter as matching
from functools import cache

import msgspec
from msgspec.structs import replace

from hpcwdl.description import Description, Given
from hpcwdl.model import Json, Shard
from hpcwdl.store.companions import Companions
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.tes.task import TesTask
from hpcwdl.tes.template import read_batch, rows_file, shard_task, task_of
from hpcwdl.tes.url_inputs import fetched_url, is_fetched, sources_of
from hpcwdl.transfer.urls import unsigned

_WORDS_THAT_READ_RESOURCE = {
    "cpu": (b"HPCWDL_CPU", b"nproc", b"SLURM_CPUS"),
    "memory": (b"HPCWDL_MEMORY", b"SLURM_MEM"),
}


class TesDescriber:
    """Describes the TES shards of one run."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._batch = cache(lambda: read_batch(run))
        self._listings = Companions()
        self._batch_writes = cache(self._read_batch_writes)

    def task(self, shard: Shard) -> TesTask:
        return shard_task(self._run, shard, self._batch)

    def describe(self, shard: Shard) -> Description:
        task = self.task(shard)
        local = [entry for entry in task.inputs if not (entry.content or entry.script or is_fetched(entry))]
        inputs = {"inputs": Given([entry.url or entry.path for entry in local if not entry.pattern], list)}
        if wildcards := [[entry.url, entry.pattern] for entry in local if entry.pattern]:
            inputs["wildcard inputs"] = Given(wildcards, self._matches)
        patterns: dict[str, list[str]] = {}
        for entry in filter(is_fetched, task.inputs):
            patterns.setdefault(fetched_url(entry), []).append(entry.pattern or "")
        if sources := [output.source for output in task.outputs if output.source]:
            inputs["results to deliver"] = Given(sources, list)
        # Each run has its own copy of a workflow's files, so those count by content.
        entries = [
            replace(entry, url=None, content=digest(read_bytes(entry.url)))
            if entry.script and entry.url
            else replace(entry, writable=False, writable_up_to=0, read_only=False)  # only how it is staged
            for entry in task.inputs
        ]
        text = msgspec.json.encode(
            replace(task, inputs=entries, root=None, job_log=None, secrets=[], shared_destinations=False)
        )
        for entry in filter(is_fetched, task.inputs):  # a signature changes from day to day
            text = text.replace(
                msgspec.json.encode(entry.url), msgspec.json.encode(unsigned(entry.url or ""))
            )
        return Description(
            {"task text": digest(text)},
            inputs,
            urls=sources_of(task.inputs),
            url_patterns={url: some for url, some in patterns.items() if all(some)},
            writes=[place for place in (task.root, *(output.url for output in task.outputs)) if place],
            batch_writes=None if "task" in shard.details else self._batch_writes,
            staging_folder=task.root or "",
            resources=tuple(
                name for name, words in _WORDS_THAT_READ_RESOURCE.items() if any(w in text for w in words)
            ),
            never_reused="" if task.executors else "it only moves files, which every run does for itself",
            indexes_only=True,
        )

    def _matches(self, wildcards: list[list[str]]) -> list[str]:
        return [
            f"{folder.rstrip('/')}/{name}"
            for folder, pattern in wildcards
            for name in matching(
                self._listings.starting_with(folder, re.split(r"[*?[]", pattern)[0]), pattern
            )
        ]

    def _read_batch_writes(self) -> list[str]:
        batch = self._batch()
        rows = read_bytes(rows_file(self._run)).splitlines() if batch.form in ("vars", "partials") else []
        tasks = (
            task_of(batch, index, msgspec.json.decode(rows[index]) if rows else {})
            for index in range(batch.count or 1)
        )
        return [output.url for task in tasks for output in task.outputs if output.url]

    def delivered(self, outputs: dict[str, Json]) -> list[str]:
        return [place for place in outputs.get("outputs", ()) if not place.startswith(f"{self._run.calls}/")]
