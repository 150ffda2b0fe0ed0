"""Finding the secrets of a TES shard, and the values that may be shown to identify its row."""

import os
import re
from collections.abc import Iterator

from hpcwdl.masking import (
    MASK,
    SHORTEST_SECRET,
    is_identifier_name,
    is_secret,
    is_secret_name,
    mask,
    secrets_among,
    url_secrets,
)
from hpcwdl.model import Json, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.tes.task import TesTask
from hpcwdl.tes.template import PLACEHOLDER, Batch, read_batch, shard_task
from hpcwdl.transfer.urls import redact


def secrets_of(task: TesTask) -> list[str]:
    """The texts to mask wherever the task's command may have printed them."""
    found = task.secrets + (task.job_log.secrets if task.job_log else [])
    for executor in task.executors:
        found += secrets_among(executor.env.items())
        for argument in executor.command:
            found += url_secrets(argument) if "://" in argument else ()
    for entry in task.inputs:
        found += url_secrets(entry.url) if entry.url and "://" in entry.url else ()
    return found


def secrets_in_contents(task: TesTask) -> list[str]:
    """The possibly secret variables that an input's `content` has, which staging writes to a file."""
    contents = [entry.content for entry in task.inputs if entry.content]
    return [
        value
        for executor in (task.executors if contents else ())
        for name, value in executor.env.items()
        if any(value in content for content in contents) and not is_safe_to_show(name, value)
    ]


def is_safe_to_show(name: str, value: str) -> bool:
    """Whether a variable is plainly no secret. Any may be a password, so the default is no."""
    if is_secret_name(name):
        return not is_secret(name, value)
    return (
        len(value) < SHORTEST_SECRET
        or re.fullmatch(r"[-+]?[\d.]{1,12}([eE][-+]?\d+)?", value) is not None
        or is_identifier_name(name)
        or _is_phrase(name, value)
        or os.path.exists(value)
    )


def _is_phrase(name: str, value: str) -> bool:
    """Whether it is several words, like a tool's options, of which none names or resembles a secret."""
    words = re.findall(r"[\w-]+", value)
    return " " in value and not (any(map(is_secret_name, words)) or secrets_among([(name, value)]))


class ShardSecrets:
    """Finds the secrets of a run's TES and Tibanna shards, and the inputs that may be shown."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._read: tuple[Batch, set[str]] | None = None

    def _batch(self) -> tuple[Batch, set[str]]:
        """The batch, and those of its variables that name files, images or resources."""
        if self._read is None:
            batch = read_batch(self._run)
            public = {name for text in _public_texts(batch.template) for name in PLACEHOLDER.findall(text)}
            self._read = batch, public | {column.name for column in batch.file_columns}
        return self._read

    def secrets(self, shard: Shard) -> list[str]:
        return secrets_of(shard_task(self._run, shard, lambda: self._batch()[0]))

    def shown_inputs(self, shard: Shard) -> dict[str, Json]:
        """A shard's variables or partial task, with each value masked that could be a secret."""
        if "task" in shard.details:
            return shard.inputs
        batch, public = self._batch()
        if batch.form == "partials":
            return _shown_partial(shard.inputs, self.secrets(shard))
        return {name: _shown(name, value, name in public) for name, value in shard.inputs.items()}


def _public_texts(template: dict[str, Json]) -> Iterator[str]:
    """The fields that end up in file names, outputs.json or Slurm's records, without URLs' secrets."""
    for entry in (*template.get("inputs", ()), *template.get("outputs", ())):
        yield entry.get("path", "")
        yield entry.get("url", "").partition("?")[0].rpartition("@")[2]
    for executor in template.get("executors", ()):
        yield from (executor.get(field, "") for field in ("stdin", "stdout", "stderr", "workdir"))
        yield executor.get("image", "").partition("?")[0].rpartition("@")[2]
    yield template.get("name", "")
    yield str(template.get("resources", ""))


def _shown(name: str, value: str, public: bool) -> str:
    if (public and not is_secret_name(name)) or is_safe_to_show(name, value):
        return str(mask(redact(value), url_secrets(value)))
    return MASK


def _shown_partial(partial: dict[str, Json], secrets: list[str]) -> dict[str, Json]:
    shown = dict(mask({key: value for key, value in partial.items() if key != "inputs"}, secrets))
    if "executors" in shown:
        shown["executors"] = [
            executor | {"env": {name: _shown(name, value, False) for name, value in executor["env"].items()}}
            if "env" in executor
            else executor
            for executor in shown["executors"]
        ]
    if "inputs" in partial:
        shown["inputs"] = [
            entry | {"content": MASK} if entry.get("content") else entry for entry in partial["inputs"]
        ]
    return shown
