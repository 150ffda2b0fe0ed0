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

_CHUNK = 1 << 16
_LARGE_PIPE = 1 << 20


class Pipes:
    """Copies what arrives on some pipes to the end of their files, whenever it is asked to wait."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[int, str]] = {}  # a pipe's reading end -> its file and that file's path
        self._enlarged: set[int] = set()
        self._pipes: list[int] = []
        self._files: dict[int, str] = {}
        self._problem = ""

    @property
    def ended(self) -> bool:
        """Whether every writer has closed them."""
        return not self._open

    def add(self, pipe: int, path: str) -> None:
        """Take over the reading end of a pipe."""
        self._pipes.append(pipe)
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._files[file] = path
        self._open[pipe] = file, path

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
            self._close_file(*self._files.popitem())
        if self._problem:
            raise ShardError(ErrorType.OUTPUT, self._problem)

    def _copy(self, pipe: int) -> None:
        file, path = self._open[pipe]
        try:
            data = memoryview(os.read(pipe, _LARGE_PIPE if pipe in self._enlarged else _CHUNK))
        except BlockingIOError:  # a named pipe has found a new writer
            return
        if not data:
            del self._open[pipe]
        elif len(data) == _CHUNK and pipe not in self._enlarged:
            self._enlarged.add(pipe)
            with suppress(OSError, AttributeError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError as error:
            self._problem = f"cannot write {path}: {error.strerror}"

    def _close_file(self, file: int, path: str) -> None:
        try:
            os.close(file)
        except OSError as error:  # NFS reports a full quota only now
            self._problem = f"cannot write {path}: {error.strerror}"


@contextmanager
def named_pipes(folder: str, stdout: str, stderr: str) -> Iterator[tuple[Pipes, str, str]]:
    """The pipes `stdout` and `stderr` in `folder`. Gives them, and the name that each stream is to use."""
    pipes, names = Pipes(), {stderr: "stderr", stdout: "stdout"}
    try:
        for path, name in names.items():
            pipes.add(os.open(f"{folder}/{name}", os.O_RDONLY | os.O_NONBLOCK), path)
        yield pipes, names[stdout], names[stderr]
    finally:
        pipes.close()
