"""The lease, which says which process is moving a run on, and the heartbeat that shows it to be alive.

The lease only saves duplicate work. If two processes hold it, the ledger lets only one go on.
"""

import os
import time
from collections.abc import Callable

from hpcwdl import liveness, log, timing
from hpcwdl.store.files import write_atomically
from hpcwdl.store.folder import RunFolder


class Heartbeat:
    """Touches a file or folder every few seconds, until it is stopped or `still_ours` says no."""

    def __init__(self, path: str, still_ours: Callable[[], bool] = lambda: True) -> None:
        import contextvars
        import threading

        self._path = path
        self._still_ours = still_ours
        self._stopped = threading.Event()
        threading.Thread(
            target=contextvars.copy_context().run, args=[self._keep_touching], daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_touching(self) -> None:
        while not self._stopped.wait(timing.HEARTBEAT) and self._still_ours():
            with log.tolerating(f"touch {self._path}", OSError):
                os.utime(self._path)


class ChangeWatch:
    """Measures how long a lock has stayed the same, on this host's clock alone."""

    def __init__(self) -> None:
        self.changes = -1  # changes seen since the first look
        self._last: object = None
        self._since = 0.0

    def unchanged_for(self, looks_like: object) -> float:
        if self.changes < 0 or looks_like != self._last:
            self.changes, self._last, self._since = self.changes + 1, looks_like, time.monotonic()
        return time.monotonic() - self._since


def _read(run: RunFolder) -> tuple[str, int]:
    """The lease's holder, and the time of its last heartbeat."""
    try:
        with open(run.lease, "rb", buffering=0) as stream:
            return stream.read().decode(errors="replace"), os.fstat(stream.fileno()).st_mtime_ns
    except OSError:
        return "", 0


class Lease:
    """The lease in the process that holds it. Making one takes it, from whoever held it."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._holder = liveness.own_name()
        self.lost = False
        write_atomically(run.lease, self._holder.encode())
        self._heartbeat = Heartbeat(run.lease, self._is_ours)

    def release(self) -> None:
        self._heartbeat.stop()
        if self._is_ours():
            with log.tolerating("give up the lease", OSError):
                os.unlink(self._run.lease)

    def _is_ours(self) -> bool:
        self.lost = _read(self._run)[0] != self._holder
        return not self.lost


class LeaseWatch:
    """The lease as others see it. A holder on another host counts as alive until its heartbeat stops."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._watch = ChangeWatch()

    def is_held(self) -> bool:
        holder, beat = _read(self._run)
        silence = self._watch.unchanged_for((holder, beat))
        return bool(holder) and not liveness.has_exited(holder) and silence < timing.LEASE_SILENCE

    def is_surely_held(self) -> bool:
        """Waits until a heartbeat is seen, or the holder counts as gone."""
        while self.is_held():
            if self._watch.changes:
                return True
            time.sleep(timing.SLEEP_LONGEST / 4)
        return False
