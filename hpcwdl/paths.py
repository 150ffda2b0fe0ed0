"""Questions about a path that need no filesystem."""

import re
from collections.abc import Iterator


def lineage(path: str) -> Iterator[str]:
    """A path and its parents, nearest first, without the root."""
    while path not in ("", "/"):
        yield path
        path = path.rpartition("/")[0]


def ancestors(path: str) -> Iterator[str]:
    """The folders above an absolute path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def has_wildcard(path: str) -> bool:
    return "*" in path or "?" in path or "[" in path


def unescape_octal(field: str) -> str:
    r"""A path as /proc/mounts and /etc/exports write it, with \040 for a space."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
