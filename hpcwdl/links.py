"""Following a path name by name as the kernel does, for callers that must see each link on the way."""

import os
from collections.abc import Callable
from typing import TypeVar

MOST_LINKS = 40  # in one path, as on Linux
Place = TypeVar("Place")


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
        entry = f"{folder}/{name}"
        return entry, read_link(entry)

    return walk(path, "", "", step)


def link_text(path: str) -> str | None:
    """What a link says, or None if there is no link at this path."""
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return None
