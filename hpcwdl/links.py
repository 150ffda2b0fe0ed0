"""Following a path name by name as the kernel does, for callers that must see each link on the way."""

import os
from collections.abc import Callable
from typing import TypeVar

MOST_LINKS = 40  # in one path, as on Linux
Place = TypeVar("Place")
_unchecked: set[str] = set()
_kept_names: dict[str, str] = {}  # by the folder's real path


def keep_name(folder: str) -> None:
    """Have `real_path` and `resolve` call a folder by this name, even if there is a link in it.

    A run's folder is named as the nodes know it, and its paths are compared as text on every machine.
    """
    _unchecked.add(folder)  # resolved later, since that costs requests and is often never needed


def real_path(path: str) -> str:
    """Like os.path.realpath, except that a folder given to `keep_name` keeps that name."""
    return _by_kept_name(os.path.realpath(path))


def renamed(path: str, folder: str, name: str) -> str:
    """`path`, with `folder` called `name` if it lies there."""
    return name + path[len(folder) :] if path == folder or path.startswith(f"{folder}/") else path


def _by_kept_name(path: str) -> str:
    for folder in list(_unchecked):
        if (real := os.path.realpath(folder)) != folder:
            _kept_names[real] = folder
        _unchecked.discard(folder)
    for real, name in list(_kept_names.items()):
        path = renamed(path, real, name)
    return path


def walk(
    path: str, start: Place, root: Place, step: Callable[[Place, str], tuple[Place, str | None]]
) -> Place:
    """Where a path leads from `start`. After MOST_LINKS, a link is taken for an ordinary entry.

    `step` takes a folder and a name, which may be "..". It gives that entry, and its text if it is a link.
    """
    here = root if path.startswith("/") else start
    pending, followed = path.split("/")[::-1], 0
    while pending:
        if (name := pending.pop()) in ("", "."):
            continue
        entry, link = step(here, name)
        if link is None or followed == MOST_LINKS:
            here = entry
        else:
            followed += 1
            pending += link.split("/")[::-1]
            here = root if link.startswith("/") else here
    return here


def resolve(path: str, read_link: Callable[[str], str | None]) -> str:
    """An absolute path without its links; "" for the root. `read_link` is asked of each entry on the way."""

    def step(folder: str, name: str) -> tuple[str, str | None]:
        if name == "..":
            return folder.rpartition("/")[0], None
        entry = _by_kept_name(f"{folder}/{name}")
        return entry, read_link(entry)

    return walk(path, "", "", step)


def link_text(path: str) -> str | None:
    """What a link says, or None if there is no link at this path."""
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return None
