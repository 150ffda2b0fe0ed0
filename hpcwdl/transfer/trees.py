"""Listing a local folder, and safely joining a name from a server to a folder."""

import os
from collections.abc import Iterator

from hpcwdl.transfer.urls import TransferError


def walk(
    folder: str, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every entry below a folder with its relative path, parents first. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        raise TransferError(f"{folder} is a link to a folder that holds it")
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        yield prefix + entry.name, entry
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))


def inside(folder: str, relative: str, origin: str) -> str:
    """Join a name that came from `origin` to a folder, refusing one that would land elsewhere."""
    parts = [part for part in relative.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or "\0" in relative:
        raise TransferError(f"{origin}: the name {relative!r} would not stay inside its folder")
    return os.path.join(folder, *parts)
