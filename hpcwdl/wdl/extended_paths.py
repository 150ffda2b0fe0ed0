"""WDL's extended form of a File or Directory input: an object with a location, a basename or a listing."""

import os

from hpcwdl.model import Json
from hpcwdl.readers.paths import PathResolver
from hpcwdl.store.values import digest
from hpcwdl.transfer.trees import walk
from hpcwdl.transfer.urls import TransferError, is_remote
from hpcwdl.wdl.language.conversion import mismatch

_MOST_LEVELS = 100


class ExtendedPaths:
    """Gives the path that such an object stands for. A new name or a listing is laid out with links."""

    def __init__(self, folder: str | None) -> None:
        """`folder` is for the links. Without it nothing is laid out, as where only URLs are sought."""
        self._folder = folder

    def path(self, given: dict[str, Json], kind: str, resolver: PathResolver) -> str:
        """`kind` is "File" or "Directory". Raises ValueError."""
        if given.get("type", kind) != kind:
            raise mismatch(given["type"], f"the type {kind}")
        name, location = _name(given), str(given.get("location") or "")
        if location and "listing" not in given and name == _last_name(location):
            return location
        if self._folder is None:
            return name
        layout: dict[str, str | None] = {}  # each link's target; None for a folder
        _lay_out({**given, "type": kind}, "", None, resolver, layout)
        top = f"{self._folder}/{digest(repr(layout).encode())}"
        if not os.path.exists(top):
            os.makedirs(top)
            for path, target in layout.items():
                if target:
                    os.symlink(target, top + path)
                else:
                    os.mkdir(top + path)
        return f"{top}/{name}"


def _last_name(location: str) -> str:
    return os.path.basename((location.partition("?")[0] if is_remote(location) else location).rstrip("/"))


def _name(entry: dict[str, Json]) -> str:
    name = str(entry.get("basename") or _last_name(str(entry.get("location") or "")))
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or len(name.encode()) > 255:
        raise ValueError("expected a path, or an object whose location or basename gives a plain name")
    return name


def _lay_out(
    entry: Json, parent: str, source: str | None, resolver: PathResolver, layout: dict[str, str | None]
) -> None:
    """`source` is the location of the folder that lists the entry."""
    if not isinstance(entry, dict) or entry.get("type") not in ("File", "Directory"):
        raise ValueError(f'{parent[1:]}: each entry of a listing needs the type "File" or "Directory"')
    name, is_folder = _name(entry), entry["type"] == "Directory"
    path, location = f"{parent}/{name}", entry.get("location") or (source and f"{source}/{name}")
    if path in layout:
        raise ValueError(f"{path[1:]} is listed twice")
    if is_remote(str(location)):
        raise ValueError(f"{path[1:]}: a URL cannot be renamed or listed; download it, and give its path")
    if "listing" in entry:
        if not (is_folder and isinstance(entry["listing"], list)) or path.count("/") > _MOST_LEVELS:
            raise ValueError(f"{path[1:]}: a listing is an array in a Directory, at most {_MOST_LEVELS} deep")
        layout[path] = None
        for each in entry["listing"]:
            _lay_out(each, path, location, resolver, layout)
    elif not location:
        raise ValueError(f"{path[1:]} has no location")
    else:
        layout[path] = target = resolver.resolve(str(location))
        if os.path.isdir(target) != is_folder:
            raise ValueError(f"{target} is not a {entry['type']}")
        if is_folder:  # neither `size` nor `find` looks behind a link to a folder
            layout[path] = None
            try:
                layout |= {f"{path}/{at}": None if each.is_dir() else each.path for at, each in walk(target)}
            except (OSError, TransferError) as error:
                raise ValueError(f"cannot list {target}: {error}") from None
