"""Reading from Google Cloud Storage, through gcsfs."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpcwdl.transfer.buckets import why_unsupported
from hpcwdl.transfer.remote import Body, BucketObject, T, is_broken_connection
from hpcwdl.transfer.urls import TransferError
from hpcwdl.transfer.web import WebFile

# gcsfs logs a traceback for each request that it gives up.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class GoogleObject(BucketObject):
    """A gs URL."""

    @contextmanager
    def open(self, start: int) -> Iterator[Body]:
        """gcsfs reads in blocks, of which each may be of another version. This is one stream."""
        filesystem, etag = self._filesystem(), self.file_info().etag
        download = WebFile(filesystem.url(self.url), None)
        filesystem.credentials.apply(download.headers)
        with download.open(start) as body:
            yield body._replace(file_info=body.file_info._replace(etag=etag, modified=""))

    def _call(self, verb: str, action: Callable[[Any], T]) -> T:
        """gcsfs itself tries for half a minute."""
        return self.with_retries(verb, lambda: action(self._filesystem()), retries=False)

    def _filesystem(self) -> Any:
        if why := why_unsupported(self.url):
            raise TransferError(why)
        # This, and naming the token, keep gcsfs from asking a metadata server, which a cluster has not.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
        from gcsfs.core import GCSFileSystem  # the package's default class needs gRPC, and more rights

        file = credentials_file()
        try:
            return GCSFileSystem(
                token=file or "anon",
                access="read_only",
                use_listings_cache=False,
                session_kwargs={"trust_env": True},  # proxies
            )
        except (KeyError, ValueError):
            raise TransferError(f"{file} holds neither a service account's key nor a gcloud login") from None

    def _underlying(self, error: Exception) -> Exception:
        is_denied = str(error).startswith("Forbidden") or _status(error) in (401, 403)
        return PermissionError() if is_denied else error

    def _describe(self, error: Exception) -> str:
        if "requester pays" in str(error).lower():
            return "its bucket charges its readers; copy it with `gcloud storage cp --billing-project`"
        if not isinstance(error, PermissionError):
            return super()._describe(error)
        if file := credentials_file():
            return f"access is denied with the credentials in {file}"
        return (
            "it is not public; run `gcloud auth application-default login`, "
            "or set GOOGLE_APPLICATION_CREDENTIALS"
        )

    def _is_transient(self, error: Exception) -> bool:
        status = _status(error)
        return is_broken_connection(error) if status is None else status in (408, 429) or status >= 500


def credentials_file() -> str | None:
    """Where Google's own tools look. Raises TransferError if a named file is not there."""
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        if not os.path.isfile(named):  # gcsfs would send the text itself as a token
            raise TransferError("GOOGLE_APPLICATION_CREDENTIALS names no file; correct it, or unset it")
        return named
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return path if os.path.isfile(path := f"{folder}/application_default_credentials.json") else None


def _status(error: Exception) -> int | None:
    """aiohttp and gcsfs have different names for it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return int(status) if str(status).isdigit() and status else None
