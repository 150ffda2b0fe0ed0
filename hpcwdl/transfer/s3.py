"""Reading from and writing to S3, through s3fs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hpcwdl.errors import install_advice
from hpcwdl.transfer.remote import (
    CHUNK_BYTES,
    Body,
    BucketObject,
    FileInfo,
    is_broken_connection,
    parse_content_range,
)
from hpcwdl.transfer.urls import (
    TransferError,
)

REQUESTER_PAYS = "HPCWDL_REQUESTER_PAYS"  # names the buckets whose charges the user accepts
# The checksums that AWS's library adds by default are refused by Ceph and most other providers.
_S3_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


class S3Object(BucketObject):
    """An s3 URL."""

    @contextmanager
    def open(self, start: int) -> Iterator[Body]:
        from fsspec.asyn import sync

        s3 = self._filesystem()
        get = partial(s3.call_s3, "get_object", Bucket=self._bucket, Key=self._key, **s3.req_kw)
        start *= start < (s3.size(self.url) if start else 0)  # the object may have become shorter
        answer = get(Range=f"bytes={start}-") if start else get()
        try:
            start, size = 0, answer["ContentLength"]
            if "ContentRange" in answer:
                start, size = parse_content_range(answer["ContentRange"])
            chunks = iter(partial(sync, s3.loop, answer["Body"].read, CHUNK_BYTES), b"")
            # As with AWS's own tools, an object is what was stored, whatever encoding it is labelled with.
            yield Body(FileInfo(size, answer.get("ETag", ""), ""), start, "", chunks)
        finally:
            s3.loop.call_soon_threadsafe(answer["Body"].close)

    def upload(self, path: str, tagging: str) -> None:
        extra = {"Tagging": tagging} if tagging else {}
        self._call("deliver to", lambda fs: fs.put_file(path, self.url, **extra))

    def remove(self) -> None:
        self._call("remove", lambda fs: fs.rm_file(self.url))

    def _filesystem(self) -> Any:
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise TransferError(f"{self.url} needs S3 support; {install_advice('s3')}") from None
        from fsspec.asyn import sync

        config = dict.fromkeys(_S3_CHECKSUM_SETTINGS, "when_required")
        config = {name: value for name, value in config.items() if f"AWS_{name.upper()}" not in os.environ}
        options = {"use_listings_cache": False, "config_kwargs": config}
        signed = S3FileSystem(profile=self.profile, requester_pays=self._is_paid_for, **options)
        signed.connect()
        if sync(signed.loop, signed.session.get_credentials):
            return signed
        return S3FileSystem(anon=True, **options)  # public buckets need no account

    @property
    def _is_paid_for(self) -> bool:
        return self._bucket in os.environ.get(REQUESTER_PAYS, "").replace(",", " ").split()

    def _describe(self, error: Exception) -> str:
        message = super()._describe(error)
        if isinstance(error, PermissionError) and not self._is_paid_for:
            message += (
                f"; if the bucket charges its readers, accept that with {REQUESTER_PAYS}={self._bucket}"
            )
        return message

    def _is_transient(self, error: Exception) -> bool:
        from botocore import exceptions

        unreached = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(error, unreached):
            return not isinstance(error, exceptions.SSLError)
        return is_broken_connection(error)
