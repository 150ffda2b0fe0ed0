"""Parsing an image's name."""

import os
import re

from msgspec import Struct

from hpcwdl.transfer.urls import local_path, redact, scheme_of

_PULLED_SCHEMES = ("docker", "oras", "library", "shub", "http", "https")
_HUB_ALIASES = ("docker.io", "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")
_REGISTRY_NAME = re.compile(
    r"(?:(?P<host>localhost|[\w-]+(?:\.[\w-]+)+|(?:[\w.-]+|\[[0-9a-f:]+\]):\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha\d+:[0-9a-f]{32,}))?",
    re.ASCII,
)


class Reference(Struct, frozen=True):
    """An image's name, parsed."""

    shown: str  # as written, with a protocol and without secrets
    key: str  # the same for every spelling of one image
    source: str  # what to pull, or the path of a local image
    is_local: bool = False


def parse_reference(name: str) -> Reference:
    """Raises ValueError with the cause."""
    name = name.strip()
    scheme = scheme_of(name)
    if scheme == "file" or (not scheme and _is_path(name)):
        path = os.path.abspath(os.path.expanduser(local_path(name) or ""))
        return Reference(f"file://{path}", f"file://{path}", path, is_local=True)
    if scheme in ("", "docker", "oras"):
        return _in_registry(scheme or "docker", name.split("://", 1)[-1])
    if scheme not in _PULLED_SCHEMES:
        raise ValueError(f"{scheme}:// is not a kind of image; use docker://, oras://, library:// or a path")
    return Reference(redact(name), name, name)


def anchor(name: str, folder: str) -> str:
    """The name with a relative path made absolute, starting from `folder`."""
    is_relative = not scheme_of(name) and _is_path(name) and not name.startswith("~")
    return os.path.normpath(os.path.join(folder, name)) if is_relative else name


def anchored(images: tuple[tuple[str, ...], ...], folder: str) -> tuple[tuple[str, ...], ...]:
    """As `anchor`, for a shard's images."""
    return tuple(tuple(anchor(name, folder) for name in names) for names in images)


def _is_path(name: str) -> bool:
    return name.startswith(("/", "./", "../", "~")) or (name.endswith((".sif", ".simg")) and ":" not in name)


def _in_registry(scheme: str, name: str) -> Reference:
    found = _REGISTRY_NAME.fullmatch(name)
    if not found:
        raise ValueError("not a valid image name; expected [REGISTRY/]name[:TAG][@DIGEST], or a path")
    host, repository = (found["host"] or "docker.io").lower(), found["repository"]
    if host in _HUB_ALIASES:
        host, repository = "docker.io", repository if "/" in repository else f"library/{repository}"
    # The digest decides, and the runtime refuses a name that has a tag as well.
    version = f"@{found['digest']}" if found["digest"] else f":{found['tag'] or 'latest'}"
    source = name[: found.end("repository")] + version
    return Reference(f"{scheme}://{name}", f"{scheme}://{host}/{repository}{version}", f"{scheme}://{source}")
