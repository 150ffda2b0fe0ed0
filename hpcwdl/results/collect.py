"""Gathering a run's output files in one folder, under readable names."""

import filecmp
import os
import shutil
from contextlib import suppress

from msgspec import Struct

from hpcwdl.errors import BadInput, HpcwdlError, Problems
from hpcwdl.model import Json
from hpcwdl.report.as_dict import AsDict
from hpcwdl.results.output_files import OutputFile, OutputFinder, map_paths, pair_indexes, short_name
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import RunFolder, plain_name
from hpcwdl.transfer.trees import walk


class Collected(Struct, AsDict):
    """The result of gathering a run's output files in a folder."""

    outputs: dict[str, Json]  # the outputs JSON, with the new paths
    files: int
    size: int  # bytes
    present: int  # of those files, how many an earlier call had put there
    unfinished: list[str] = []  # the labels that have more to come, or have failed


def collect_outputs(
    run: RunFolder, outputs: dict[str, Json], to: str | os.PathLike[str], *, link: bool = False
) -> Collected:
    """Copy each output's files to `to`/OUTPUT/, or hard-link them where `link` asks and the disk allows.

    Nothing is overwritten: if another file is in the way, BadInput is raised before anything is copied.
    """
    root = os.path.abspath(to)
    places = _lay_out(OutputFinder(run).find(outputs))
    targets = {source: os.path.join(root, place) for source, place in places.items()}
    folders, files = _expand(targets)
    missing = _not_there_yet([root, *folders], files)
    for folder in (root, *folders):
        os.makedirs(folder, exist_ok=True)
    for target in missing:
        _copy_file(files[target], target, link)
    moved = map_paths(outputs, (), lambda path, _: targets.get(path))
    return Collected(moved, len(files), sum(map(os.path.getsize, files)), len(files) - len(missing))


def _lay_out(found: list[OutputFile]) -> dict[str, str]:
    """Each source's path in the target folder. Names are compared without case, as some disks do."""
    data_of = pair_indexes(found)
    by_output: dict[str, list[OutputFile]] = {}
    for item in found:
        if item.source not in data_of:
            by_output.setdefault(short_name(item.output), []).append(item)
    places: dict[str, str] = {}
    taken: set[str] = set()

    def assign(item: OutputFile, folder: str) -> None:
        place, copy = f"{folder}/{item.name}", 1
        while place.casefold() in taken:
            copy += 1
            place = f"{folder}-{copy}/{item.name}"
        taken.add(place.casefold())
        places[item.source] = place

    for output, items in by_output.items():
        depth = _distinguishing_depth(items)
        for item in items:
            assign(item, "/".join(map(plain_name, (output, *item.value_path[:depth]))))
    # An index's own checksum comes after it.
    for item in sorted((item for item in found if item.source in data_of), key=lambda item: len(item.name)):
        assign(item, os.path.dirname(places[data_of[item.source]]))
    return places


def _distinguishing_depth(items: list[OutputFile]) -> int:
    """How many steps of their value paths it takes to tell an output's files apart."""
    deepest = max(len(item.value_path) for item in items)
    for depth in range(deepest):
        if len({(item.value_path[:depth], item.name.casefold()) for item in items}) == len(items):
            return depth
    return deepest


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
    """The targets that are missing. Raises BadInput if another file is in the way of one."""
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
    """Whether two files have the same content. Another run's may have the same size and time."""
    filecmp.clear_cache()
    return os.path.samefile(source, target) or filecmp.cmp(source, target, shallow=False)


def _copy_file(source: str, target: str, link: bool) -> None:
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
