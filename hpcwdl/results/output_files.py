"""Finding the files and folders in a run's outputs."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec import Struct

from hpcwdl.cache.run_results import RunResults
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Json
from hpcwdl.paths import lineage
from hpcwdl.results.locations import as_path, ended_attempts, output_paths, relocated
from hpcwdl.store.companions import data_names
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_info
from hpcwdl.store.stamps import Stamp, stamp

ValuePath = tuple[str, ...]  # what leads to a value inside an output: indexes, keys and member names


class OutputFile(Struct):
    """One file or folder to gather, and its place in the run's outputs."""

    source: str
    output: str  # as in the outputs JSON
    value_path: ValuePath

    @property
    def name(self) -> str:
        return os.path.basename(self.source)


def short_name(output: str) -> str:
    return output.partition(".")[2] or output


class OutputFinder:
    """Finds the files in outputs. It reads the run's records only if a path is no plain file of the run."""

    def __init__(self, run: RunFolder, *, just_made: bool = False) -> None:
        """With `just_made`, files outside the run are not compared with their stamps."""
        self._run, self._just_made = RunFolder(run.path, read_only=True), just_made
        self._declared: set[str] = set()  # the paths that shards gave as outputs
        self._is_current = False

    def expect_new_results(self) -> None:
        """Read the run's records again at the next path that they did not have."""
        self._is_current = False

    def find(self, outputs: dict[str, Json]) -> list[OutputFile]:
        """The files and folders in these outputs, with the index files that lie beside them.

        A folder counts only if it is a shard's output, or lies in one. Raises HpcwdlError if one is gone or
        replaced.
        """
        found: dict[str, OutputFile] = {}

        def note(path: str, value_path: ValuePath) -> None:
            if os.path.isfile(path) or (os.path.isdir(path) and any(map(self._is_declared, lineage(path)))):
                found.setdefault(path, OutputFile(path, value_path[0], value_path[1:]))
            elif self._is_declared(path) or (os.path.islink(path) and not os.path.exists(path)):
                raise HpcwdlError(f"a file of the output {short_name(value_path[0])} {_why_unreadable(path)}")

        for name, value in outputs.items():
            map_paths(value, (name,), note)
        for item in () if self._just_made else found.values():
            self._refuse_replaced(item)
        return [*found.values(), *_undeclared_indexes(found, self._run)]

    def _is_declared(self, path: str) -> bool:
        if not (path in self._declared or self._is_current):
            attempts = ended_attempts(self._run, brief=True)
            paths = [os.path.normpath(each) for attempt in attempts for each in output_paths(*attempt)]
            self._declared, self._is_current = set(relocated(paths, self._run, read_info(self._run))), True
        return path in self._declared

    @cached_property
    def _stamps_outside(self) -> dict[str, list[Stamp]]:
        stamps: dict[str, list[Stamp]] = {}
        for result in RunResults(self._run).results.values():
            for place, made in result.finished.output_stamps.items():
                if place.startswith("/"):
                    stamps.setdefault(place, []).append(made)
        return stamps

    def _refuse_replaced(self, item: OutputFile) -> None:
        """Raise if a file outside the run has changed, as when another run has delivered to its place."""
        own = f"{self._run.path}/"
        stamps = () if item.source.startswith(own) else self._stamps_outside.get(item.source, ())
        now = stamps and stamp(item.source, own)
        if now and not any(now.looks_like(made) or now.is_proven_equal_to(made) for made in stamps):
            raise HpcwdlError(
                f"a file of the output {short_name(item.output)} has changed since this run made it: "
                f"{item.source}; `hpcwdl resubmit {self._run.path}` makes it again"
            )


def _why_unreadable(path: str) -> str:
    try:
        os.stat(path)
    except PermissionError:
        return f"lies in a folder that only the run's owner can read: {path}"
    except OSError:
        pass
    return f"is gone: {path}"


def map_paths(value: Json, value_path: ValuePath, change: Callable[[str, ValuePath], str | None]) -> Json:
    """The value with each path replaced by what `change` returns for it, unless that is None."""
    if isinstance(value, dict):
        # A map's keys may be files, which are told apart by their position.
        steps = ((*value_path, str(index) if as_path(key) else key) for index, key in enumerate(value))
        return {
            map_paths(key, step, change): map_paths(item, step, change)
            for step, (key, item) in zip(steps, value.items(), strict=True)
        }
    if isinstance(value, list):
        return [map_paths(item, (*value_path, str(index)), change) for index, item in enumerate(value)]
    if path := as_path(value):
        return change(os.path.normpath(path), value_path) or value
    return value


def _undeclared_indexes(found: dict[str, OutputFile], run: RunFolder) -> Iterator[OutputFile]:
    """The index files, such as .bai, that a task left beside an output without declaring them."""
    for folder in sorted({os.path.dirname(source) for source in found if source.startswith(f"{run.path}/")}):
        for name in sorted(os.listdir(folder)):
            path, beside = f"{folder}/{name}", (found.get(f"{folder}/{data}") for data in data_names(name))
            if path not in found and (data := next(filter(None, beside), None)) and os.path.isfile(path):
                yield OutputFile(path, data.output, data.value_path)


def pair_indexes(found: list[OutputFile]) -> dict[str, str]:
    """The data file of each index file.

    That is the one beside it, else the only one of that name at the same array position or anywhere.
    """
    sources = {item.source for item in found}
    named: dict[tuple[str, ValuePath | None], list[str]] = {}
    for item in found:
        named.setdefault((item.name, _position(item)), []).append(item.source)
        named.setdefault((item.name, None), []).append(item.source)

    def candidates(index: OutputFile) -> Iterator[str]:
        names = data_names(index.name)
        yield from (path for name in names if (path := f"{os.path.dirname(index.source)}/{name}") in sources)
        for position in (_position(index), None):
            if len(named[index.name, position]) == 1:
                yield from (same[0] for name in names if len(same := named.get((name, position), [])) == 1)

    return {item.source: data for item in found if (data := next(candidates(item), None))}


def _position(item: OutputFile) -> ValuePath:
    return tuple(step for step in item.value_path if step.isdecimal())
