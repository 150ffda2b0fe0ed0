"""Makes this process's file operations fail as they do while a file server is in trouble."""

import builtins
import errno
import os
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

LOOKS = ("stat", "lstat", "fstat", "listdir", "scandir", "readlink", "read", "pread", "open")
CHANGES = (
    "mkdir",
    "rmdir",
    "rename",
    "replace",
    "link",
    "symlink",
    "unlink",
    "utime",
    "chmod",
    "write",
    "close",
)


class Outage:
    """Of the operations below `folder`, counted from 0, `length` in a row fail from the `first` on.

    With `late`, a change is carried out although it fails. Otherwise data that was not yet sent is lost.
    """

    def __init__(self, folder, first=-1, length=1, late=False):
        self._folder = f"{folder}/"
        self._failing = range(first, first + length) if first >= 0 else ()
        self._late = late
        self._readlink, self._truncate, self._stat = os.readlink, os.truncate, os.stat
        self._unsent = {}  # by path: where it starts
        self.operations = []

    @contextmanager
    def in_force(self):
        """Pauses take no time, but count on the clock."""
        slept, monotonic = [], time.monotonic
        with ExitStack() as patches:
            for owner, name in [*((os, name) for name in LOOKS + CHANGES), (builtins, "open")]:
                patches.enter_context(
                    patch.object(owner, name, self._standing_in(name, getattr(owner, name)))
                )
            patches.enter_context(patch.object(time, "sleep", slept.append))
            patches.enter_context(patch.object(time, "monotonic", lambda: monotonic() + sum(slept)))
            yield self

    def _standing_in(self, name, real):
        def operation(*arguments, **options):
            path = self._path(arguments[1 if name == "symlink" else 0]) if arguments else ""
            if not path.startswith(self._folder):
                return real(*arguments, **options)
            self.operations.append(f"{name} {path.removeprefix(self._folder)}")
            if name == "write":
                self._unsent.setdefault(path, self._stat(arguments[0]).st_size)
            unsent = self._unsent.pop(path, None) if name == "close" else None
            if (number := len(self.operations) - 1) not in self._failing:
                return real(*arguments, **options)
            if name == "close" or (self._late and name in CHANGES):
                real(*arguments, **options)
            if unsent is not None and not self._late:
                size = self._stat(path).st_size
                self._truncate(path, unsent)
                self._truncate(path, size)  # which leaves zeros
            code = errno.ESTALE if number % 2 else errno.EIO
            raise OSError(code, os.strerror(code), path)

        return operation

    def _path(self, target):
        try:
            return (
                self._readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fsdecode(target)
            )
        except OSError:
            return ""
