"""Telling URLs from paths, and showing them without their secrets."""

import re

from hpcwdl.errors import HpcwdlError

REMOTE_SCHEMES = ("http", "https", "s3")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# The second form is a password with an unescaped / ? or # in it.
_USER = re.compile(r"://(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)")


class TransferError(HpcwdlError):
    """A file could not be fetched or delivered."""


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def scheme_of(text: str) -> str:
    """In lower case; empty for a plain path."""
    found = _SCHEME.match(text)
    return found[1].lower() if found else ""


def local_path(url_or_path: str) -> str | None:
    """The path that a file URL or a plain path names; None for a remote URL."""
    scheme = scheme_of(url_or_path)
    if scheme != "file":
        return None if scheme else url_or_path
    from urllib.parse import unquote

    path = url_or_path[len("file://") :]
    return unquote(path.removeprefix("localhost") if path.startswith("localhost/") else path)


def redact(url: str) -> str:
    """A URL without its user, password and query. Paths and S3 keys are kept whole."""
    scheme = scheme_of(url)
    if scheme in ("", "file"):
        return url
    url = _USER.sub("://", url, count=1) if _USER.match(url, len(scheme)) else url
    return url if scheme == "s3" else re.split(r"[?#]", url, maxsplit=1)[0]
