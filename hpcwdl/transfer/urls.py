"""Telling URLs from paths, and showing them without their secrets."""

import re

from hpcwdl.errors import HpcwdlError

REMOTE_SCHEMES = ("http", "https", "s3")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# The second form is a password with an unescaped / ? or # in it.
_USER = re.compile(r"://(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)")
# Query fields that grant access (S3, CloudFront, Google, Azure) and do not choose the content.
_SIGNING_FIELD = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|s[ir]t|spr|ss|sk[a-z]+",
    re.IGNORECASE,
)


class TransferError(HpcwdlError):
    """A file could not be fetched or delivered."""


class Outage(TransferError):
    """A server is busy or out of reach, so a later try may succeed."""

    def __init__(self, message: str, cause: str, *, answered: bool) -> None:
        super().__init__(message)
        self.cause = cause  # the message without the URL
        self.answered = answered


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def is_remote(text: str) -> bool:
    return scheme_of(text) not in ("", "file")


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


def choosing_fields(query: str) -> list[tuple[str, str]]:
    """The fields of a query, without those of a signature."""
    from urllib.parse import parse_qsl

    fields = parse_qsl(query, keep_blank_values=True)
    if any(key.lower().endswith(("signature", "sig")) for key, _ in fields):
        return [field for field in fields if not _SIGNING_FIELD.fullmatch(field[0])]
    return fields


def unsigned(url: str) -> str:
    """A text that is the same however often the URL is signed anew."""
    address, _, query = url.partition("?")
    return f"{address} {choosing_fields(query)}" if query and scheme_of(url) != "s3" else url


def redact(url: str) -> str:
    """A URL without its user, password and query. Paths and S3 keys are kept whole."""
    scheme = scheme_of(url)
    if scheme in ("", "file"):
        return url
    url = _USER.sub("://", url, count=1) if _USER.match(url, len(scheme)) else url
    return url if scheme == "s3" else re.split(r"[?#]", url, maxsplit=1)[0]
