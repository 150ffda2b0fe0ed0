"""Questions about a path that its text answers."""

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
