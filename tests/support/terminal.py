"""Runs `hpcwdl` on a pseudo-terminal."""

import fcntl
import os
import pty
import select
import termios
from contextlib import suppress


class Terminal:
    def __init__(self, hpcwdl, *arguments, env=None):
        self._master, slave = pty.openpty()
        self.process = hpcwdl.popen(
            *arguments,
            env={"TERM": "xterm", "NO_COLOR": None, "COLUMNS": 120, "LINES": 40} | (env or {}),
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._seen = b""

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, text):
        while text.encode() not in self._seen:
            assert self._read(), f"{text!r} never came:\n{self._seen.decode()}"

    def finish(self):
        """The exit status, and all that was written."""
        while self._read():
            pass
        os.close(self._master)
        return self.process.wait(), self._seen.decode()

    def _read(self):
        assert select.select([self._master], [], [], 90)[0], f"it went quiet:\n{self._seen.decode()}"
        with suppress(OSError):  # how Linux says that the other side has closed
            content = os.read(self._master, 65536)
            self._seen += content
            return bool(content)
        return False
