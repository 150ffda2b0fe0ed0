"""Telling URLs from paths, and showing them without their secrets."""

import re

from hpcwdl.errors import HpcwdlError

BUCKET_SCHEMES = ("s3", "gs")
REMOTE_SCHEMES = ("http", "https", *BUCKET_SCHEMES)
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# The second form is a password with an unescaped / ? or # in it.
_USER = re.compile(r"://(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)")
# The fields that show a way of signing, and all those that then grant access and do not choose the content.
# A `signature` or `sig` alone may well name the data.
_SIGNINGS = (
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    ({"signature", "expires"}, r"signature|expires|key-pair-id|awsaccesskeyid|googleaccessid|x-amz-.*"),
    ({"signature", "key-pair-id"}, r"signature|policy|key-pair-id"),  # CloudFront
    ({"sig", "sv"}, r"sig|s[eiprstv]|srt|sip|spr|sk(?:oid|tid|[estv])"),  # Azure
)


class TransferError(HpcwdlError):
    """A file could not be fetched or delivered."""


class Refusal(TransferError):
    """A server says that it has no such file, or none for this user."""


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


def fields_without_signature(query: str) -> list[tuple[str, str]]:
    """The fields of a URL's query that choose its content."""
    from urllib.parse import parse_qsl

    fields = parse_qsl(query, keep_blank_values=True)
    keys = {key.lower() for key, _ in fields}
    signing = [pattern for signs, pattern in _SIGNINGS if signs <= keys]
    return [field for field in fields if not any(re.fullmatch(each, field[0].lower()) for each in signing)]


def unsigned(url: str) -> str:
    """A text that is the same however often the URL is signed anew."""
    address, _, query = url.partition("?")
    return (
        f"{address} {fields_without_signature(query)}"
        if query and scheme_of(url) not in BUCKET_SCHEMES
        else url
    )


def redact(url: str) -> str:
    """A URL without its user, password and query. Paths and the keys of buckets are kept whole."""
    scheme = scheme_of(url)
    if scheme in ("", "file"):
        return url
    url = _USER.sub("://", url, count=1) if _USER.match(url, len(scheme)) else url
    return url if scheme in BUCKET_SCHEMES else re.split(r"[?#]", url, maxsplit=1)[0]
