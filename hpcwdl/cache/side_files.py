"""The files that a command leaves undeclared, but that a later one can find through a declared output."""

import os
import re
from collections.abc import Container, Iterator
from itertools import islice

from hpcwdl.cache import mentions
from hpcwdl.cache.run_paths import RunPaths
from hpcwdl.links import real_path
from hpcwdl.store import outages
from hpcwdl.store.companions import Companions, data_names
from hpcwdl.store.folder import SHARD_NAME, ShardFolder
from hpcwdl.store.journal import Finished
from hpcwdl.store.stamps import entries

_NEVER_NEEDED = (".log", ".err", ".tmp")
_WORKING_FOLDER = re.compile(rf"/calls/{SHARD_NAME}(?:/work)?/?$", re.ASCII)
_MEMBERS_READ = 100  # of an output folder, in search of a list


def undeclared_companions(companions: Companions, path: str, declared: Container[str]) -> list[str]:
    """An output's companions, without the declared ones: commands that need those are given them."""
    return [
        other for other in companions.of(path) if other not in declared and not other.endswith(_NEVER_NEEDED)
    ]


def is_working_folder(path: str) -> bool:
    """Whether a path is a shard's own folder. An output that names that does not need all that is in it."""
    return _WORKING_FOLDER.search(path) is not None


def companions_by_output(folder: ShardFolder, finished: Finished) -> dict[str, list[str]]:
    """The undeclared companions that were stamped. All are given as in `Finished.output_stamps`."""
    declared = set(finished.output_paths)
    if declared.issuperset(finished.output_stamps):
        return {}
    companions = Companions.among(finished.output_stamps)
    return {
        place: [
            other
            for name in _with_link_target(folder, place)
            for other in undeclared_companions(companions, name, declared)
        ]
        for place in declared
        if place.startswith("work/") and place in finished.output_stamps
    }


def find_side_files(
    run_paths: RunPaths, folder: ShardFolder, finished: Finished, *, indexes_only: bool
) -> list[str]:
    """Indexes and other companions, and the files that an output lists or that an output's value names."""
    declared = {place: None for place in finished.output_paths if not place.startswith("/")}
    undeclared = dict(_undeclared(folder, declared)) if declared else {}
    found = [place for place in undeclared if _is_index(place, declared)]
    if indexes_only:
        return found
    named = list(mentions.paths_in_value(run_paths, finished.outputs))
    if undeclared:
        among, own = Companions.among(undeclared), f"{real_path(folder.work)}/"
        for place in declared:
            names = _with_link_target(folder, place)
            beside = undeclared_companions(among, place, declared)
            for target in names[1:]:
                others = Companions().of(f"{folder.path}/{target}")
                beside += [other.removeprefix(f"{folder.path}/") for other in others]
            # Links to inputs are left out, since the inputs may be archived later.
            found += [
                other
                for other in beside
                if not undeclared.get(other) or real_path(f"{folder.path}/{other}").startswith(own)
            ]
            named += _listed_by(run_paths, f"{folder.path}/{place}")
    inside = (path for path in map(os.path.normpath, named) if f"{path}/".startswith(f"{folder.work}/"))
    found += [path.removeprefix(f"{folder.path}/") for path in inside]
    return [place for place in dict.fromkeys(found) if place not in declared]


def _undeclared(folder: ShardFolder, declared: dict[str, None]) -> Iterator[tuple[str, bool]]:
    """The other entries on the way to the outputs, each with whether it is a link."""
    parents = {"work"}
    for place in filter(lambda place: place.startswith("work/"), declared):
        while (place := os.path.dirname(place)) not in parents:
            parents.add(place)
    for parent in sorted(parents):
        with outages.ignoring_absence(), os.scandir(f"{folder.path}/{parent}") as listing:
            for entry in listing:
                if (place := f"{parent}/{entry.name}") not in declared and place not in parents:
                    yield place, entry.is_symlink()


def _is_index(place: str, declared: Container[str]) -> bool:
    parent, name = os.path.split(place)
    return any(f"{parent}/{data}" in declared for data in data_names(name))


def _with_link_target(folder: ShardFolder, place: str) -> list[str]:
    path = f"{folder.path}/{place}"
    if outages.islink(path) and (real := real_path(path)).startswith(f"{folder.work}/"):
        return [place, real.removeprefix(f"{folder.path}/")]
    return [place]


def _listed_by(run_paths: RunPaths, path: str) -> Iterator[str]:
    members = (member for _, member, _ in islice(entries(path, None), _MEMBERS_READ))
    for file in members if outages.isdir(path) else [path]:
        listed = mentions.listed_in(run_paths, file, mentions.FIRST_BYTES)
        yield from (each for each in listed if not is_working_folder(each))
