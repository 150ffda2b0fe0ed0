"""A run's copy of its WDL documents and inputs, and the cache that spares parsing them again."""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from hpcwdl import log
from hpcwdl.model import Json
from hpcwdl.store.files import read_bytes, read_record, write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import release_tag
from hpcwdl.store.values import digest
from hpcwdl.wdl.language.program import Program, Task
from hpcwdl.wdl.sources import Source


class ProgramManifest(Struct):
    """What a run's copy of a program holds, and how it is to be run."""

    sources: list[Source]
    task: str | None  # None runs the workflow
    base: str  # the folder that relative paths start from
    columns: list[str] = []  # the inputs that rows may give
    rows: int | None = None
    prefixes: list[str] | None = None  # what each row's keys start with, if not NAME[ROW]
    reports_instances: bool = False  # see WorkflowPlan.finished
    label: str | None = None  # what --label names
    whole_values: bool = True  # as in format 1, whose shards must keep their digests
    once: list[str] = []  # the calls that run a single time for all rows, as in Invoke.call
    labelled: bool = False  # the rows have labels
    has_urls: bool = False  # some inputs of the whole run are the paths of downloads
    default_attributes: dict[str, Json] = {}  # from --options


class ProgramCopy:
    """One program's folder in `run.documents`."""

    def __init__(self, run: RunFolder, name: str) -> None:
        self.run = run
        self.name = name
        self.folder = f"{run.documents}/{name}"
        self.rows = f"{self.folder}/rows.jsonl"
        self._manifest = f"{self.folder}/manifest.json"
        self._labels = f"{self.folder}/labels.json"
        self._urls = f"{self.folder}/urls.json"
        self._inputs = f"{self.folder}/inputs.json"

    @classmethod
    def of_task(cls, run: RunFolder, task_id: str) -> "ProgramCopy":
        return cls(run, task_id.rsplit(":", 2)[0])

    def write(self, manifest: ProgramManifest, texts: list[str], inputs: dict[str, Json]) -> None:
        os.makedirs(self.folder, exist_ok=True)
        for number, text in enumerate(texts):
            write_atomically(self.source(manifest, number), text.encode())
        write_atomically(self._inputs, msgspec.json.encode(inputs))
        write_atomically(self._manifest, msgspec.json.encode(manifest))

    def manifest(self) -> ProgramManifest:
        return msgspec.json.decode(read_bytes(self._manifest), type=ProgramManifest)

    def inputs(self) -> dict[str, Json]:
        return msgspec.json.decode(read_bytes(self._inputs), type=dict)

    def write_labels(self, labels: list[str]) -> None:
        write_atomically(self._labels, msgspec.json.encode(labels))

    def labels(self) -> list[str]:
        return read_record(self._labels, list[str])

    def write_urls(self, urls: dict[str, str]) -> None:
        os.makedirs(self.folder, exist_ok=True)
        write_atomically(self._urls, msgspec.json.encode(urls), 0o600)  # they may be signed

    def urls(self) -> dict[str, str]:
        """By the paths of their copies. Only the run's owner can read them, and only the owner fetches."""
        with suppress(PermissionError):
            return read_record(self._urls, dict[str, str])
        return {}

    def program(self) -> Program:
        return self._recall(self.name) or self.remember(self.name, self._parse())  # type: ignore[no-any-return]

    def task(self, task_id: str) -> Task:
        return self._recall(task_id) or self.remember(task_id, self.program().all_tasks[task_id])  # type: ignore[no-any-return]

    def remember(self, key: str, compiled: Program | Task) -> Any:
        if self.run.read_only:
            return compiled
        with log.tolerating("keep the compiled document", OSError, RecursionError):
            os.makedirs(self.run.cache, exist_ok=True)
            write_atomically(self._cached(key), pickle.dumps(compiled), 0o644)
        return compiled

    def _recall(self, key: str) -> Any:
        if self.run.read_only:  # it may be another user's
            return None
        try:
            return pickle.loads(read_bytes(self._cached(key)))
        except Exception:  # however it is missing or damaged, the documents can make it again
            return None

    def _cached(self, key: str) -> str:
        releases = f"{release_tag()} {sys.implementation.cache_tag}"
        return f"{self.run.cache}/wdl-{digest(f'{key} {releases}'.encode())}"

    def source(self, manifest: ProgramManifest, number: int) -> str:
        return f"{self.folder}/{number}-{os.path.basename(manifest.sources[number].name)[-100:]}"

    def _parse(self) -> Program:
        from hpcwdl.wdl.loading import Loader  # the parser is slow to import, and the cache usually spares it

        manifest = self.manifest()
        texts = [read_bytes(self.source(manifest, n)).decode() for n in range(len(manifest.sources))]
        return Loader(self.name).reload(manifest.sources, texts)


def load_task(run: RunFolder, task_id: str) -> Task:
    return ProgramCopy.of_task(run, task_id).task(task_id)
