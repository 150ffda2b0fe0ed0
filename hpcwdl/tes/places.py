"""Checking the paths that a task declares, and turning its URLs into paths where they are local."""

import os
import posixpath
from collections.abc import Mapping

from hpcwdl.transfer.buckets import mapped
from hpcwdl.transfer.urls import BUCKET_SCHEMES, is_url, local_path, redact, scheme_of


def has_parent_step(path: str) -> bool:
    return ".." in path and ".." in path.split("/")


def declared_path(text: str) -> str:
    """The normal form of a path in a container. Raises ValueError."""
    if not text.startswith("/"):
        raise ValueError(f"{text!r} must be an absolute path")
    if has_parent_step(text) or "\0" in text:
        raise ValueError(f"{text!r} may not contain '..' or a NUL character")
    path = posixpath.normpath("/" + text.lstrip("/"))
    if path == "/":
        raise ValueError("'/' cannot be declared; name a file or folder under it")
    return path


def locate(url: str, buckets: Mapping[str, str]) -> str:
    """A URL as a local path, where it is one or its bucket is mapped to one. Raises ValueError."""
    if url.startswith("/"):
        return url
    if (path := local_path(url)) is not None:
        return os.path.expanduser(path)
    return mapped(url, buckets)


def join(place: str, relative: str) -> str:
    return f"{place.rstrip('/')}/{relative.lstrip('/')}"


def absolute_place(place: str, folders: list[str]) -> str:
    """A relative path made absolute: in the first of the folders that has it, or else in the first."""
    if place.startswith("/") or is_url(place):
        return place
    choices = [os.path.join(folder, place) for folder in folders]
    return next(filter(os.path.exists, choices), choices[0]) if len(choices) > 1 else choices[0]


def require_scheme(place: str, schemes: tuple[str, ...]) -> None:
    """Raise ValueError unless the URL has one of these schemes."""
    if scheme_of(place) not in schemes:
        usable = ", ".join(f"{scheme}://" for scheme in schemes)
        advice = "; or map the bucket under [buckets] in the site file" * (scheme_of(place) in BUCKET_SCHEMES)
        raise ValueError(f"{redact(place)} cannot be used here; give a path or one of {usable}{advice}")
