"""Digests that tell whether files have changed, without reading them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from stat import S_ISDIR

from hpcwdl.model import Image
from hpcwdl.store.values import digest


def stamp_files(folder: str, paths: Iterable[str]) -> str:
    """Of the sizes and times of files and trees, given relative to `folder` or absolute."""
    facts = [fact for path in paths for fact in _facts(os.path.join(folder, path))]
    return digest(repr(facts).encode())


def _facts(path: str) -> Iterator[object]:
    try:
        status = os.stat(path)
        if not S_ISDIR(status.st_mode):
            yield status.st_size, status.st_mtime_ns
            return
        for parent, folders, files in os.walk(path):
            folders.sort()
            for name in sorted(files):
                yield name, *_facts(os.path.join(parent, name))
    except OSError:
        yield None


def stamp_images(images: Sequence[Image]) -> str:
    if not images:
        return "none"
    statuses = [(image.reference, os.stat(image.path)) for image in images]
    return digest(repr([(name, status.st_size, status.st_mtime_ns) for name, status in statuses]).encode())
