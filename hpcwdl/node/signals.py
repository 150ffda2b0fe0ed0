"""Tells a command that ended by itself from one that ended because the job is being stopped."""

import signal
import time
from collections.abc import Callable
from types import FrameType

from hpcwdl import timing

_SIGNALLED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGCONT)


class Termination:
    """Handles the signals that stop a job, and tells whether they explain a command's exit."""

    def __init__(self) -> None:
        self.requested = False
        self.on_request: Callable[[], None] = lambda: None
        self._continued = -float(timing.TERM_FOLLOWS_CONT)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCONT):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGCONT:
            self._continued = time.monotonic()
        else:
            self.requested = True
            self.on_request()

    def explains(self, exit_code: int) -> bool:
        """Whether the job is being stopped. It may wait a moment, as a command can get TERM first."""
        now = time.monotonic()
        if exit_code in _SIGNALLED_CODES or now - self._continued < timing.TERM_FOLLOWS_CONT:
            while not self.requested and time.monotonic() - now < timing.TERM_FOLLOWS_CONT:
                time.sleep(0.02)
        return self.requested
