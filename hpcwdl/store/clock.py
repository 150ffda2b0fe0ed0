"""A run's own clock: seconds that have surely passed since it was submitted.

Hosts' clocks differ, so a process only adds what its own host's clock shows to what the ledger says. Time in
which no one host saw both ends goes uncounted, and so a wait on this clock is never too short.
"""

import os
import time

from hpcwdl.store.state import RunState


class RunClock:
    """The run's clock in one process."""

    def __init__(self, state: RunState) -> None:
        self.host = os.uname().nodename
        reading, own_time = state.clock_by_host.get(self.host, (0, time.time()))
        self.opened = max(state.clock, reading + time.time() - own_time)
        self._began = time.monotonic()

    def now(self) -> float:
        return self.opened + time.monotonic() - self._began
