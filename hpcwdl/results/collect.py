"""Gathering a run's output files in one folder, under readable names."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from msgspec import Struct

from hpcwdl.cache.finished_run import FinishedRun
from hpcwdl.errors import BadInput, HpcwdlError, Problems
from hpcwdl.model import Json
from hpcwdl.results.whereabouts import as_path, counterparts, ended_attempts, output_paths
from hpcwdl.store.companions import data_names
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder, plain_name
from hpcwdl.store.stamps import Stamp, stamp
from hpcwdl.transfer.trees import walk

Trail = tuple[str, ...]  # the way to a value inside an output: indexes, keys and member names


class Collected(Struct):
    """The result of gathering a run's output files in a folder."""

    outputs: dict[str, Json]  # the outputs JSON, with the new paths
    files: int
    size: int  # bytes
    present: int  # of those files, how many an earlier call had put there


class _Found(Struct):
    """One file or folder to gather, and its place in the run's outputs."""

    source: str
    output: str
    trail: Trail

    @property
    def name(self) -> str:
        return os.path.basename(self.source)


def collect_outputs(
    run: RunFolder, outputs: dict[str, Json], to: str | os.PathLike[str], *, link: bool = False
) -> Collected:
    """Copy each output's files to `to`/OUTPUT/, or hard-link them where `link` asks and the disk allows.

    Nothing is overwritten: if another file is in the way, BadInput is raised before anything is copied.
    """
    root = os.path.abspath(to)
    outputs = _map_paths(outputs, (), lambda path, _: None if os.path.exists(path) else _moved(run, path))
    places = _lay_out(_find(outputs, run))
    targets = {source: os.path.join(root, place) for source, place in places.items()}
    folders, files = _expand(targets)
    missing = _not_there_yet([root, *folders], files)
    for folder in (root, *folders):
        os.makedirs(folder, exist_ok=True)
    for target in missing:
        _place(files[target], target, link)
    moved = _map_paths(outputs, (), lambda path, _: targets.get(path))
    return Collected(moved, len(files), sum(map(os.path.getsize, files)), len(files) - len(missing))


def _moved(run: RunFolder, path: str) -> str | None:
    return next(iter(counterparts(run, path)), None)


def _map_paths(value: Json, trail: Trail, change: Callable[[str, Trail], str | None]) -> Json:
    if isinstance(value, dict):
        # A map's keys may be files, which are told apart by their position.
        steps = ((*trail, str(index) if as_path(key) else key) for index, key in enumerate(value))
        return {
            _map_paths(key, step, change): _map_paths(item, step, change)
            for step, (key, item) in zip(steps, value.items(), strict=True)
        }
    if isinstance(value, list):
        return [_map_paths(item, (*trail, str(index)), change) for index, item in enumerate(value)]
    if path := as_path(value):
        return change(os.path.normpath(path), trail) or value
    return value


def _find(outputs: dict[str, Json], run: RunFolder) -> list[_Found]:
    """A folder counts only if a shard gave it as an output."""
    found: dict[str, _Found] = {}
    prefixed = len({name.partition(".")[0] for name in outputs}) == 1

    @cache
    def recorded() -> set[str]:
        attempts = ended_attempts(run, brief=True)
        return {os.path.normpath(path) for attempt in attempts for path in output_paths(*attempt)}

    def note(path: str, trail: Trail) -> None:
        if os.path.isfile(path) or (path in recorded() and os.path.isdir(path)):
            found.setdefault(path, _Found(path, trail[0], trail[1:]))
        elif path in recorded() or (os.path.islink(path) and not os.path.exists(path)):
            raise HpcwdlError(f"a file of the output {trail[0]} is gone: {path}")

    for name, value in outputs.items():
        _map_paths(value, ((prefixed and name.partition(".")[2]) or name,), note)
    _refuse_replaced(found, run)
    return [*found.values(), *_undeclared_indexes(found, run)]


def _refuse_replaced(found: dict[str, _Found], run: RunFolder) -> None:
    """Another run may have delivered to the same place since."""
    outside = {path for path in found if not path.startswith(f"{run.path}/")}
    recorded: dict[str, list[Stamp]] = {}
    for result in FinishedRun(RunFolder(run.path, read_only=True)).results.values() if outside else ():
        for place in outside.intersection(result.finished.output_stamps):
            recorded.setdefault(place, []).append(result.finished.output_stamps[place])
    for path, stamps in recorded.items():
        now = stamp(path, f"{run.path}/")
        if now and not any(now.looks_like(made) or now.is_proven_equal_to(made) for made in stamps):
            raise HpcwdlError(
                f"a file of the output {found[path].output} has changed since this run made it: {path}; "
                f"`hpcwdl resubmit {run.path}` makes it again"
            )


def _undeclared_indexes(found: dict[str, _Found], run: RunFolder) -> Iterator[_Found]:
    """Those that a task left beside an output."""
    for folder in sorted({os.path.dirname(source) for source in found if source.startswith(f"{run.path}/")}):
        for name in sorted(os.listdir(folder)):
            path, beside = f"{folder}/{name}", (found.get(f"{folder}/{data}") for data in data_names(name))
            if path not in found and (data := next(filter(None, beside), None)) and os.path.isfile(path):
                yield _Found(path, data.output, data.trail)


def _lay_out(found: list[_Found]) -> dict[str, str]:
    """Each source's place. Names are compared without case, for disks that do so."""
    follows = _pair_indexes(found)
    by_output: dict[str, list[_Found]] = {}
    for item in found:
        if item.source not in follows:
            by_output.setdefault(item.output, []).append(item)
    places: dict[str, str] = {}
    taken: set[str] = set()

    def settle(item: _Found, folder: str) -> None:
        place, copy = f"{folder}/{item.name}", 1
        while place.casefold() in taken:
            copy += 1
            place = f"{folder}-{copy}/{item.name}"
        taken.add(place.casefold())
        places[item.source] = place

    for output, items in by_output.items():
        depth = _telling_depth(items)
        for item in items:
            settle(item, "/".join(map(plain_name, (output, *item.trail[:depth]))))
    # An index's own checksum comes after it.
    for item in sorted((item for item in found if item.source in follows), key=lambda item: len(item.name)):
        settle(item, os.path.dirname(places[follows[item.source]]))
    return places


def _telling_depth(items: list[_Found]) -> int:
    """How much of their trails it takes to tell an output's files apart."""
    deepest = max(len(item.trail) for item in items)
    for depth in range(deepest):
        if len({(item.trail[:depth], item.name.casefold()) for item in items}) == len(items):
            return depth
    return deepest


def _pair_indexes(found: list[_Found]) -> dict[str, str]:
    """The data of each index: the file beside it, else the only one so named in its position or at all."""
    sources = {item.source for item in found}
    named: dict[tuple[str, Trail | None], list[str]] = {}
    for item in found:
        named.setdefault((item.name, _position(item)), []).append(item.source)
        named.setdefault((item.name, None), []).append(item.source)

    def candidates(index: _Found) -> Iterator[str]:
        names = data_names(index.name)
        yield from (path for name in names if (path := f"{os.path.dirname(index.source)}/{name}") in sources)
        for position in (_position(index), None):
            if len(named[index.name, position]) == 1:
                yield from (same[0] for name in names if len(same := named.get((name, position), [])) == 1)

    return {item.source: data for item in found if (data := next(candidates(item), None))}


def _position(item: _Found) -> Trail:
    return tuple(step for step in item.trail if step.isdecimal())


def _expand(targets: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The folders to make, and each file's source."""
    folders = dict.fromkeys(os.path.dirname(target) for target in targets.values())
    files = {}
    for source, target in targets.items():
        if not os.path.isdir(source):
            files[target] = source
            continue
        folders[target] = None
        for name, entry in walk(source):
            if entry.is_dir():
                folders[f"{target}/{name}"] = None
            elif entry.is_file():
                files[f"{target}/{name}"] = entry.path
    return list(folders), files


def _not_there_yet(folders: list[str], files: dict[str, str]) -> list[str]:
    problems = Problems()
    for folder in folders:
        if os.path.lexists(folder) and not os.path.isdir(folder):
            problems.add(f"{folder} is in the way of a folder")
    missing = []
    for target, source in files.items():
        if not os.path.lexists(target):
            missing.append(target)
        elif not (os.path.isfile(target) and _is_same(source, target)):
            problems.add(f"{target} exists and is not this run's output")
    try:
        problems.raise_any()
    except BadInput as error:
        raise BadInput(f"{error}\nNothing was copied or overwritten; choose another folder") from None
    return missing


def _is_same(source: str, target: str) -> bool:
    """By content: another run's file may have the same size and time."""
    filecmp.clear_cache()
    return os.path.samefile(source, target) or filecmp.cmp(source, target, shallow=False)


def _place(source: str, target: str, link: bool) -> None:
    if link:
        with suppress(OSError):
            return os.link(os.path.realpath(source), target)
    draft = f"{os.path.dirname(target)}/.draft-{unique_name()}"
    try:
        shutil.copy2(source, draft)
        if os.path.lexists(target):
            raise HpcwdlError(f"{target} has appeared meanwhile, and was left as it is")
        return os.rename(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
