"""The pipes that carry a command's standard output and error to their files.

A command that had the files themselves would empty them with `> /dev/stdout`.
"""

import fcntl
import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.store import outages
from hpcwdl.store.appending import OwnFile

_CHUNK = 1 << 16
_LARGE_PIPE = 1 << 20


class Pipes:
    """Appends what arrives on some pipes to their files. It copies only inside `wait` and `close`."""

    def __init__(self) -> None:
        self._open: dict[int, OwnFile] = {}  # by the pipe's reading end
        self._enlarged: set[int] = set()
        self._pipes: list[int] = []
        self._files: list[OwnFile] = []
        self._broken: set[OwnFile] = set()  # what arrives for these is dropped
        self._error: ShardError | None = None

    @property
    def ended(self) -> bool:
        """Whether every writer has closed them."""
        return not self._open

    def add(self, pipe: int, path: str) -> None:
        """Take over the reading end of a pipe."""
        self._pipes.append(pipe)
        self._files.append(file := OwnFile(path))
        self._open[pipe] = file

    def wait(self, descriptor: int | None, timeout: float) -> bool:
        """Copy until `descriptor` is readable, and say whether it is. With None, until the pipes end."""
        deadline = time.monotonic() + timeout
        while True:
            poller = select.poll()
            for each in (*self._open, *(() if descriptor is None else (descriptor,))):
                poller.register(each, select.POLLIN)
            ready = dict(poller.poll(max(0.0, deadline - time.monotonic()) * 1000))
            for pipe in self._open.keys() & ready:
                if ready[pipe] == select.POLLHUP:  # nothing is left in it
                    del self._open[pipe]
                else:
                    self._copy(pipe)
            if descriptor in ready or (descriptor is None and self.ended):
                return True
            if time.monotonic() >= deadline:
                return False

    def close(self) -> None:
        """Copy what is left. Raises ShardError if anything could not be written."""
        # A writer that could not be killed might never stop.
        for _ in range(_LARGE_PIPE // _CHUNK + 2):
            if self.ended or self.wait(None, 0):
                break
        while self._pipes:
            os.close(self._pipes.pop())
        while self._files:
            try:
                (file := self._files.pop()).close()
            except OSError as error:  # NFS reports a full quota only now
                self._record_error(error, file)
        if self._error:
            raise self._error

    def _copy(self, pipe: int) -> None:
        file = self._open[pipe]
        try:
            data = os.read(pipe, _LARGE_PIPE if pipe in self._enlarged else _CHUNK)
        except BlockingIOError:  # a named pipe has found a new writer
            return
        if not data:
            del self._open[pipe]
        elif len(data) == _CHUNK and pipe not in self._enlarged:
            self._enlarged.add(pipe)
            with suppress(OSError, AttributeError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)
        try:
            if data and file not in self._broken:
                file.write(data)
        except OSError as error:
            self._record_error(error, file)

    def _record_error(self, error: OSError, file: OwnFile) -> None:
        self._broken.add(file)
        plain = ShardError(ErrorType.OUTPUT, f"cannot write {file.path}: {error.strerror}")
        self._error = outages.node_failure(error) if outages.is_outage(error) else plain


@contextmanager
def named_pipes(folder: str, stdout: str, stderr: str) -> Iterator[tuple[Pipes, str, str]]:
    """Open the named pipes `stdout` and `stderr` in `folder`. Gives them, and the name for each stream."""
    pipes, names = Pipes(), {stderr: "stderr", stdout: "stdout"}
    try:
        for path, name in names.items():
            pipes.add(os.open(f"{folder}/{name}", os.O_RDONLY | os.O_NONBLOCK), path)
        yield pipes, names[stdout], names[stderr]
    finally:
        pipes.close()
