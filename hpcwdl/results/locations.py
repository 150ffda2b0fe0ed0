"""Where a run's attempts left their files, also after the run's folder was moved."""

import os
import re
from collections.abc import Iterator

from hpcwdl.json_values import map_texts
from hpcwdl.model import Json
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import RunInfo
from hpcwdl.store.journal import Finished
from hpcwdl.transfer.urls import local_path

_FOLDER_OF_FILES = re.compile(r"/(?=(?:calls|reused|written|downloads)/)")


def ended_attempts(run: RunFolder, *, brief: bool) -> Iterator[tuple[ShardFolder, Finished | None]]:
    """The folder and the result of each attempt that ended or was reused. A killed one has no result."""
    history = History(run, brief=brief)
    yield from ((run.shard(result.spec.folder), result.finished) for result in history.reused)
    for past in history.attempts():
        if past.reported and (past.verdict or past.reported.ended):
            yield run.shard(past.spec.folder), past.reported.finished


def output_paths(folder: ShardFolder, finished: Finished | None) -> list[str]:
    return [os.path.join(folder.path, path) for path in finished.output_paths] if finished else []


def as_path(value: Json) -> str | None:
    """The local path that a value could be. JSON does not say which strings are paths."""
    return local_path(value) if isinstance(value, str) and value.startswith(("/", "file://")) else None


def relocated(value: Json, run: RunFolder, info: RunInfo) -> Json:
    """The value with the paths that its files have now, if the run's folder was moved."""
    home = f"{info.folder}/"

    def here(text: str) -> str:
        is_inside = text.startswith(home) and not text.startswith(f"{run.path}/")
        return f"{run.path}/{text.removeprefix(home)}" if is_inside else text

    return value if info.folder == run.path else map_texts(value, here, keys=True)


def same_files_after_move(run: RunFolder, path: str) -> list[str]:
    """The files of this run that a path outside it would name, if the folder was moved or copied."""
    if path.startswith(f"{run.path}/"):
        return []
    places = (run.path + path[match.start() :] for match in _FOLDER_OF_FILES.finditer(path))
    return list(filter(os.path.lexists, places))
