"""Making this host see the files that another has just made or replaced.

An NFS client remembers for up to a minute what a name led to, or that it led nowhere. It forgets that on
finding that the name's folder has changed, and it asks the server about a folder whenever that is opened.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from hpcwdl.paths import ancestors
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes


def refresh_folder(folder: str) -> None:
    with suppress(OSError):  # it may not be there, or not be ours to read
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def read_fresh(path: str, offset: int = 0) -> bytes:
    """Read a file that this host may have looked for before it was there."""
    with suppress(FileNotFoundError):
        return read_bytes(path, offset)
    refresh_folder(os.path.dirname(path))
    return read_bytes(path, offset)


def refresh_way_to(paths: Iterable[str]) -> None:
    """Refresh each folder above these, from the top down, since any of them may be new too."""
    folders: set[str] = set()
    for path in paths:
        for folder in ancestors(path.rstrip("/")):
            if folder in folders:
                break
            folders.add(folder)
    for folder in sorted(folders):
        refresh_folder(folder)


def really_missing(paths: Iterable[str]) -> list[str]:
    """Those of the paths that are still missing after the folders above them have been refreshed."""
    missing = [path for path in paths if not outages.exists(path)]
    refresh_way_to(missing)
    return [path for path in missing if not outages.exists(path)]
