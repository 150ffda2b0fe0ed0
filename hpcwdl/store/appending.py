"""Appending to files on NFS: so that other hosts see it at once, and so that an outage loses nothing."""

import os
from contextlib import suppress

from hpcwdl.store import outages

APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_MOST_UNCONFIRMED = 4 << 20


def append(descriptor: int, content: bytes) -> int:
    """Append and send to the file server. Returns the offset after the content."""
    _write_all(descriptor, content)
    os.close(os.dup(descriptor))  # any close makes an NFS client send what it holds
    return os.lseek(descriptor, 0, os.SEEK_CUR)


def append_to(path: str, content: bytes) -> int:
    descriptor = os.open(path, APPEND, 0o666)
    try:
        return append(descriptor, content)
    finally:
        os.close(descriptor)


class OwnFile:
    """A file that only this process adds to.

    An NFS client may report an error long after the write that failed, and leave a hole in its place. So what
    the server has not confirmed is kept, and after an error it is written again where it belongs.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None  # None after an error
        self._unconfirmed = bytearray()
        self._start = outages.with_retries(self._open_at_end)  # of what is unconfirmed

    def write(self, content: bytes) -> None:
        """If this raises OSError, the content is kept for the next `flush` or `close`."""
        self._unconfirmed += content
        try:
            if self._descriptor is not None:
                _write_all(self._descriptor, content)
        except OSError:
            self._drop_descriptor()
        if self._descriptor is None or len(self._unconfirmed) > _MOST_UNCONFIRMED:
            self.flush()

    def flush(self) -> None:
        """Have the server confirm all that was written. After an OSError, this may be called again."""
        outages.with_retries(self._confirm, keep_open=True)

    def write_through(self, content: bytes) -> None:
        """Write and flush. After an OSError, the next content takes its place and must begin with it."""
        try:
            self.write(content)
            self.flush()
        finally:
            self._unconfirmed.clear()

    def close(self) -> None:
        outages.with_retries(self._confirm, keep_open=False)

    def _open_at_end(self) -> int:
        self._descriptor = os.open(self.path, APPEND, 0o666)
        try:
            return os.fstat(self._descriptor).st_size
        except OSError:
            self._drop_descriptor()
            raise

    def _confirm(self, keep_open: bool) -> None:
        if not self._unconfirmed:
            return None if keep_open else self._drop_descriptor()
        try:
            if self._descriptor is None:
                self._descriptor = self._rewritten()
            # Any close makes an NFS client send what it holds.
            closed, self._descriptor = (
                (os.dup(self._descriptor), self._descriptor) if keep_open else (self._descriptor, None)
            )
            os.close(closed)
        except OSError:
            self._drop_descriptor()
            raise
        self._start += len(self._unconfirmed)
        self._unconfirmed.clear()
        return None

    def _rewritten(self) -> int:
        """Open the file again, since a stale handle stays stale, and write all that is unconfirmed."""
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        found = os.fstat(self._descriptor)
        if found.st_size < self._start:
            raise OSError(0, "it has become shorter than what was written to it", self.path)
        if self._start or found.st_size:  # else it may be a device, which has no positions
            os.lseek(self._descriptor, self._start, os.SEEK_SET)
        _write_all(self._descriptor, bytes(self._unconfirmed))
        return self._descriptor

    def _drop_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):  # nothing is unconfirmed, or the error is already known
                os.close(descriptor)


def _write_all(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]
