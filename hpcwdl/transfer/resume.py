"""Downloading one file so that a later try, in any process, can resume where this one stopped."""

import gzip
import io
import os
import shutil
import zlib
from contextlib import suppress
from typing import BinaryIO

from hpcwdl.store.files import unique_name
from hpcwdl.store.once import name_digest
from hpcwdl.transfer.remote import Body, FileInfo, Remote
from hpcwdl.transfer.urls import TransferError, redact

# The end of a partial file is fetched again and compared. That shows a change which the server's headers
# do not, and a write that a crash has cut short.
_OVERLAP_BYTES = 64 << 10
_GZIP_START = b"\x1f\x8b"
# Formats that are gzip themselves, which many servers label as compressed in transit.
_GZIP_FORMATS = (".gz", ".tgz", ".bgz", ".bgzf", ".gzip", ".svgz", ".bam", ".bcf", ".tbi", ".csi")


class Meter:
    """How much of one file, or of all the files of a folder, has arrived."""

    def __init__(self) -> None:
        self.files: dict[str, tuple[int, int | None]] = {}  # the bytes so far, and in all
        self.is_stopped = False  # nobody waits for it any more

    def read(self) -> tuple[int, int | None]:
        files = list(self.files.values())
        sizes = [size for _, size in files if size is not None]
        return sum(done for done, _ in files), sum(sizes) if files and len(sizes) == len(files) else None


class PartialFile:
    """What has arrived of a file. It lies alone in a folder, named for its version and for its writer.

    A new writer renames it first, so an earlier writer that was only paused cannot finish it with a gap.
    """

    def __init__(self, remote: Remote, folder: str, meter: Meter) -> None:
        self._remote, self._folder, self._meter = remote, folder, meter
        self._path = ""
        self._size = 0
        self._file_info, self._encoding = FileInfo(None, "", ""), ""

    def complete(self) -> None:
        """Download the rest. Raises TransferError."""
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder)[:1]:
                own = f"{self._folder}/{name.partition('.')[0]}.{unique_name()}"
                os.rename(f"{self._folder}/{name}", own)
                self._path, self._size = own, os.path.getsize(own)
        self._remote.with_retries("fetch", self._resume, progress=lambda: self._size)

    def move_to(self, target: str) -> FileInfo:
        """Move the complete file to `target`, unpacked if need be. Gives what the server reported of it."""
        with open(self._path, "rb") as sent:
            if not _is_packed_for_transit(self._remote, self._encoding, sent):
                os.rename(self._path, target)
            else:
                with open(target, "wb") as plain:
                    _unpack(self._remote, sent, plain)
        return self._file_info._replace(size=None) if _is_encoded(self._encoding) else self._file_info

    def _resume(self) -> None:
        if start := self._size - min(_OVERLAP_BYTES, -(-self._size // 8)):
            with self._remote.open(start) as body:
                if not body.start:
                    return self._start_over(body)
                if self._is_same_version(body) and body.start <= self._size and self._append(body):
                    return None
        with self._remote.open(0) as body:
            return self._start_over(body)

    def _is_same_version(self, body: Body) -> bool:
        return any(body.file_info) and os.path.basename(self._path).startswith(_version_name(body))

    def _start_over(self, body: Body) -> None:
        if body.start:
            raise ValueError("the server sent only a part of the file")
        os.makedirs(self._folder, exist_ok=True)
        if self._path:
            os.unlink(self._path)
        self._path, self._size = f"{self._folder}/{_version_name(body)}.{unique_name()}", 0
        open(self._path, "xb").close()
        self._append(body)

    def _append(self, body: Body) -> bool:
        """False if the bytes that are there already differ from the server's."""
        self._file_info, self._encoding = body.file_info, body.encoding
        position = body.start
        with open(self._path, "r+b") as file:
            file.seek(position)
            for chunk in body.chunks:
                if self._meter.is_stopped:
                    raise TransferError(f"fetching {redact(self._remote.url)} was stopped")
                known = file.read(min(len(chunk), self._size - position))
                if not chunk.startswith(known):
                    return False
                file.write(memoryview(chunk)[len(known) :])
                file.flush()
                position += len(chunk)
                self._size = max(self._size, position)
                self._meter.files[self._folder] = self._size, body.file_info.size
        if body.file_info.size not in (None, position):
            raise ConnectionError(f"the server sent {position:,} of {body.file_info.size:,} bytes")
        return position == self._size


def read_whole(remote: Remote) -> bytes:
    """For a small file, such as a document."""

    def receive() -> tuple[str, BinaryIO]:
        with remote.open(0) as body:
            return body.encoding, io.BytesIO(b"".join(body.chunks))

    encoding, sent = remote.with_retries("read", receive)
    if not _is_packed_for_transit(remote, encoding, sent):
        return sent.read()
    _unpack(remote, sent, plain := io.BytesIO())
    return plain.getvalue()


def _version_name(body: Body) -> str:
    return name_digest(repr((*body.file_info, body.encoding)))


def _is_encoded(encoding: str) -> bool:
    return encoding not in ("", "identity")


def _is_packed_for_transit(remote: Remote, encoding: str, sent: BinaryIO) -> bool:
    """Whether the server has compressed the file, although it was asked not to."""
    codings = set(encoding.lower().replace(",", " ").split())  # S3 may add aws-chunked, which is undone
    if codings & {"br", "zstd", "deflate", "compress"}:
        raise TransferError(f"cannot fetch {redact(remote.url)}: the server sends it only as {encoding}")
    try:
        if not codings & {"gzip", "x-gzip"} or sent.read(2) != _GZIP_START:
            return False
        sent.seek(0)
        if not remote.place()[1].lower().endswith(_GZIP_FORMATS):
            return True
        return gzip.GzipFile(fileobj=sent).read(2) == _GZIP_START
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False
    finally:
        sent.seek(0)


def _unpack(remote: Remote, sent: BinaryIO, plain: BinaryIO) -> None:
    try:
        shutil.copyfileobj(gzip.GzipFile(fileobj=sent), plain)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TransferError(
            f"cannot fetch {redact(remote.url)}: its gzip encoding is damaged: {error}"
        ) from None
