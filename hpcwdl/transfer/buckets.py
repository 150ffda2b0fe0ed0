"""Buckets that the site keeps a copy of, and those that this installation cannot reach."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec

from hpcwdl.errors import ErrorType, ShardError, install_advice
from hpcwdl.store.files import read_record, write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.transfer.urls import BUCKET_SCHEMES, redact, scheme_of

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs"}  # each comes with the extra that is named like its scheme


def mapped(url: str, buckets: Mapping[str, str]) -> str:
    """The path or URL that `[buckets]` puts in its place, or else itself. Raises ValueError."""
    if scheme_of(url) not in BUCKET_SCHEMES:
        return url
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket:
        raise ValueError(f"{url!r} names no bucket")
    if ".." in key.split("/"):
        raise ValueError(f"the key {key!r} may not contain '..'")
    return f"{buckets[bucket].rstrip('/')}/{key.lstrip('/')}" if bucket in buckets else url


@cache
def unsupported_schemes() -> list[str]:
    return [scheme for scheme, library in _LIBRARIES.items() if find_spec(library) is None]


def why_unsupported(url: str) -> str | None:
    """Says what to do if the library for this URL is not installed."""
    if (scheme := scheme_of(url)) not in unsupported_schemes():
        return None
    return (
        f"{redact(url)} cannot be fetched until you {install_advice(scheme)}; if the cluster has "
        f"a copy of the bucket {redact(url).split('/')[2]}, name its folder under [buckets] in the site file"
    )


def record_buckets(run: RunFolder, buckets: Mapping[str, str]) -> None:
    """For the nodes, and for colleagues, who cannot read the run's settings."""
    if buckets or os.path.exists(_record(run)):
        os.makedirs(run.provenance, exist_ok=True)
        write_record(_record(run), {name: redact(place) for name, place in buckets.items()})


class RunBuckets:
    """A run's `[buckets]`, read when the first URL of a bucket comes up."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    @cached_property
    def places(self) -> Mapping[str, str]:
        with suppress(FileNotFoundError):
            return read_record(_record(self._run), dict[str, str])
        return {}

    def mapped(self, url: str) -> str:
        """Raises ShardError."""
        try:
            return mapped(url, self.places) if scheme_of(url) in BUCKET_SCHEMES else url
        except ValueError as error:
            raise ShardError(ErrorType.INPUT, str(error)) from None


def _record(run: RunFolder) -> str:
    return f"{run.provenance}/buckets.json"
