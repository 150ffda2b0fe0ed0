"""How the holder of a lock shows that it is alive, and how others tell, without comparing their clocks."""

import os
import time
from collections.abc import Callable

from hpcwdl import log, timing


class Heartbeat:
    """Touches a file or folder every few seconds, until it is stopped or `still_ours` says no."""

    def __init__(self, path: str, still_ours: Callable[[], bool] = lambda: True) -> None:
        import contextvars
        import threading

        self._path = path
        self._still_ours = still_ours
        self._stopped = threading.Event()
        threading.Thread(
            target=contextvars.copy_context().run, args=[self._keep_beating], daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_beating(self) -> None:
        while not self._stopped.wait(timing.HEARTBEAT) and self._still_ours():
            with log.tolerating(f"touch {self._path}", OSError):
                os.utime(self._path)


class ChangeWatch:
    """Times the silence since a lock last looked different."""

    def __init__(self) -> None:
        self.changes = -1  # changes seen since the first look
        self._last: object = None
        self._since = 0.0

    def unchanged_for(self, looks_like: object) -> float:
        if self.changes < 0 or looks_like != self._last:
            self.changes, self._last, self._since = self.changes + 1, looks_like, time.monotonic()
        return time.monotonic() - self._since
