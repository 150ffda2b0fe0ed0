"""Showing progress while a command waits: redrawn on a terminal, else in occasional lines."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from importlib import import_module
from typing import Protocol

from hpcwdl.cli.terminal import is_fancy, say
from hpcwdl.report.status import Status
from hpcwdl.report.status_text import call_line, fetching_lines, headline
from hpcwdl.transfer.lists import Fetching

_LEAST_PAUSE = 5
_MOST_PAUSE = 900
_PAUSE_SHARE = 0.25  # of the time waited so far


class ProgressDisplay(Protocol):
    """Shows a run's status and notices while a command waits."""

    def watch(self, status: Status) -> None: ...

    def watch_fetching(self, fetching: Fetching) -> None: ...

    def notify(self, message: str) -> None: ...

    def close(self) -> None: ...


def progress_display() -> AbstractContextManager[ProgressDisplay]:
    """A display that suits standard error: bars on a terminal, else lines."""
    import_module("hpcwdl.report.explanations")  # needed at the end, when hpcwdl may have been upgraded
    if is_fancy(sys.stderr):
        from hpcwdl.cli.live import LiveProgress

        return closing(LiveProgress())
    return closing(PlainProgress())


class PlainProgress:
    """Shows progress as lines of what has changed, ever less often so that a long run's log stays short."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._due = self._began
        self._said: set[str] = set()
        self._notified: set[str] = set()  # a status may repeat one among its notes

    def watch(self, status: Status) -> None:
        now = self._clock()
        if now < self._due and status.state == "running":
            return
        lines = [call_line(call) for call in status.calls] + status.notes + fetching_lines(status.fetching)
        if changed := [f"  {line}" for line in lines if line not in self._said | self._notified]:
            say("\n".join([headline(status), *changed] if status.state == "running" else changed))
            self._said = set(lines)
            self._pause(now)

    def watch_fetching(self, fetching: Fetching) -> None:
        if (now := self._clock()) >= self._due:
            say("\n".join(fetching_lines(fetching)))
            self._pause(now)

    def _pause(self, now: float) -> None:
        self._due = now + min(max((now - self._began) * _PAUSE_SHARE, _LEAST_PAUSE), _MOST_PAUSE)

    def notify(self, message: str) -> None:
        self._notified.add(message)
        say(message)

    def close(self) -> None:
        pass
