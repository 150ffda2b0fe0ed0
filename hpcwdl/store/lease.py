"""Says who is moving a run on, to save others the work.

Nothing rests on it being exclusive: of two holders, the ledger lets only one go on.
"""

import os
import time

from hpcwdl import liveness, log, timing
from hpcwdl.store.files import write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.heartbeat import Heartbeat, ChangeWatch


def _read(run: RunFolder) -> tuple[str, int]:
    """Its holder and the time of its last beat."""
    try:
        with open(run.lease, "rb", buffering=0) as stream:
            return stream.read().decode(errors="replace"), os.fstat(stream.fileno()).st_mtime_ns
    except OSError:
        return "", 0


class Lease:
    """The lease as its holder has it. It is taken when made, from whoever held it."""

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
    """The lease as others see it. A holder on another host counts as alive until it is seen to be silent."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._watch = ChangeWatch()

    def is_held(self) -> bool:
        holder, beat = _read(self._run)
        silence = self._watch.unchanged_for((holder, beat))
        return bool(holder) and not liveness.has_exited(holder) and silence < timing.LEASE_SILENCE

    def is_surely_held(self) -> bool:
        """Waits for a sign of life."""
        while self.is_held():
            if self._watch.changes:
                return True
            time.sleep(timing.NAP_LONGEST / 4)
        return False
