"""Choosing the client for a URL."""

from urllib.parse import urlsplit

from hpcwdl.transfer.google import GoogleObject
from hpcwdl.transfer.remote import Outages, Remote
from hpcwdl.transfer.s3 import S3Object
from hpcwdl.transfer.urls import REMOTE_SCHEMES, TransferError, redact, scheme_of
from hpcwdl.transfer.web import WebFile


def open_remote(url: str, profile: str | None, outages: Outages | None = None) -> Remote:
    scheme = scheme_of(url)
    if scheme == "s3":
        return S3Object(url, profile, outages)
    if scheme == "gs":
        return GoogleObject(url, None, outages)
    if scheme not in REMOTE_SCHEMES:
        raise TransferError(
            f"{redact(url)}: {scheme}:// is not supported; use http, https, s3, gs, or a path on the cluster"
        )
    try:
        urlsplit(url).port  # noqa: B018 (reading it validates it)
    except ValueError:
        raise TransferError(f"{redact(url)} is not a valid URL") from None
    return WebFile(url, outages)
