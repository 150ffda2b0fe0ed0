"""The paths of a label's files: in a folder named after it, in the tree that its shards made."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count
from typing import NamedTuple
from zlib import crc32

from hpcwdl.paths import lineage
from hpcwdl.results import manifest
from hpcwdl.results.output_files import OutputFile, ValuePath, pair_indexes, short_name
from hpcwdl.store.folder import SHARD_NAME, plain_name
from hpcwdl.transfer.trees import walk

_IN_WORKING_FOLDER = re.compile(rf"/calls/{SHARD_NAME}/work(?:/(.*)|$)", re.DOTALL)
_MADE_BY = re.compile(r"/calls/([\w.-]+)((?:/(?:\d+k/)?\d+)+)(?:\.try\d+)?/")
_LONGEST_FOLDER = 200  # bytes

FolderOf = Callable[[str], str] | None  # gives a further folder to put a file in, by its source


class LayoutEntry(NamedTuple):
    """A file or folder to deliver."""

    source: str
    output: str
    value_path: ValuePath
    place: str  # from the label's folder
    is_folder: bool


def label_folder(label: str) -> str:
    """A label's folder: the label itself, unless that is no plain name. No two labels share one."""
    name = re.sub(r"""[/\\\x00-\x1f]|^[.=+@~"' -]""", "_", label)
    name = name.encode()[:_LONGEST_FOLDER].decode(errors="ignore")
    return (
        name if name == label and name.casefold() != manifest.NAME else f"{name}-{crc32(label.encode()):08x}"
    )


def lay_out(
    found: list[OutputFile],
    listed: Mapping[str, str],
    reserved: Collection[str] = (),
    folder_of: FolderOf = None,
) -> list[LayoutEntry]:
    """Give each file a path in the label's folder.

    `listed` has the output of each path that the manifest has, and `reserved` the names to keep clear of. An
    output whose files would clash with others goes into a folder of its name, and if need be of its indexes.
    """
    taken = _TakenPaths({name.casefold() for name in reserved})
    entries: list[LayoutEntry] = []
    for output, members in _by_output(found, folder_of).items():
        own = {short_name(entry.output) for entry in members}
        others = {place.casefold() for place, name in listed.items() if name not in own}
        others -= taken.files.keys()
        options = list(_candidate_layouts(output, members))
        # Where it was put before, so that delivering again changes nothing.
        options.sort(key=lambda option: not any(listed.get(each.place) in own for each in option))
        numbered = (
            [
                each._replace(place=f"{plain_name(output)}-{n}/{i}/{each.place}")
                for i, each in enumerate(members)
            ]
            for n in count(2)
        )
        for option in (option for some in (options, numbered) for option in some):
            if others.isdisjoint(each.place.casefold() for each in option) and taken.take(option):
                entries += option
                break
    return entries


def _candidate_layouts(output: str, members: list[LayoutEntry]) -> Iterator[list[LayoutEntry]]:
    yield members
    for depth in range(max(len(entry.value_path) for entry in members) + 1):
        yield [
            entry._replace(
                place="/".join([*map(plain_name, (output, *entry.value_path[:depth])), entry.place])
            )
            for entry in members
        ]


def _by_output(found: list[OutputFile], folder_of: FolderOf) -> dict[str, list[LayoutEntry]]:
    """The entries of each output. An index file goes with its data file, and beside it."""
    data_of, items = pair_indexes(found), {item.source: item for item in found}
    groups: dict[str, list[LayoutEntry]] = {}
    for item in found:
        data = item
        while data.source in data_of:
            data = items[data_of[data.source]]
        place = os.path.join(os.path.dirname(_place(data)), item.name) if data is not item else _place(item)
        place = folder_of(data.source) + place if folder_of else place
        is_folder = os.path.isdir(item.source)
        group = groups.setdefault(short_name(data.output), [])
        group.append(LayoutEntry(item.source, item.output, data.value_path, place, is_folder))
        for name, member in walk(item.source) if is_folder else ():
            if member.is_dir() or member.is_file():
                group.append(
                    LayoutEntry(member.path, item.output, data.value_path, f"{place}/{name}", member.is_dir())
                )
    return groups


def call_folder(unscattered: Collection[str], source: str) -> str:
    """As Cromwell has it, like call-align/shard-3/execution/. Empty for a file that no call made."""
    if not (made := _MADE_BY.search(source)):
        return ""
    call, indexes = made[1], [] if made[1] in unscattered else made[2].split("/")
    folders = [f"call-{name}" for name in call.split(".")[1:] or [call]]
    folders += [f"shard-{index}" for index in indexes if index.isdecimal()]
    return "/".join([*folders, "execution/"])


def _place(item: OutputFile) -> str:
    inside = _IN_WORKING_FOLDER.search(item.source)
    return (inside[1] if inside else item.name) or plain_name(short_name(item.output))


class _TakenPaths:
    """The paths that are taken. Names are compared without case, as some disks do."""

    def __init__(self, reserved: set[str]) -> None:
        self._reserved = reserved
        self.files: dict[str, str] = {}  # each with its source
        self._folders: set[str] = set()

    def take(self, entries: list[LayoutEntry]) -> bool:
        """Take the paths of all the entries, or return False and take none."""
        files: dict[str, str] = {}
        folders: set[str] = set()
        for entry in entries:
            place = entry.place.casefold()
            folders.update(lineage(place if entry.is_folder else os.path.dirname(place)))
            holder = (
                entry.source
                if entry.is_folder
                else self.files.get(place) or files.setdefault(place, entry.source)
            )
            if holder != entry.source or place.partition("/")[0] in self._reserved:
                return False
        if not (
            folders.isdisjoint(files) and folders.isdisjoint(self.files) and self._folders.isdisjoint(files)
        ):
            return False
        self.files |= files
        self._folders |= folders
        return True
