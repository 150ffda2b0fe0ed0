"""A run's own clock: seconds that have surely passed since it was submitted.

Hosts' clocks differ, so a process only adds what its own host's clock shows to what the ledger says. The time
since the last entry goes uncounted if another host wrote that, so a wait on this clock is never too short.
"""

import os
import time

from hpcwdl.store.state import RunState


class RunClock:
    """The run's clock in one process."""

    def __init__(self, state: RunState) -> None:
        self.host = os.uname().nodename
        host, then = state.last_writer
        self.opened = state.clock + (max(0, time.time() - then) if host == self.host else 0)
        self._began = time.monotonic()

    def now(self) -> float:
        return self.opened + time.monotonic() - self._began
