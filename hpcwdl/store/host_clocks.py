"""Times from several hosts on one scale, for the durations that users see.

Each host that works on a run notes once how far its clock is from the file server's. A host that only looks
cannot write a file to find out, and is taken to agree with the server.
"""

import os
import time

from hpcwdl import log
from hpcwdl.store.files import mark, unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.notes import read_note, write_note

_KIND = "clock"
_RESOLUTION = 2  # seconds; some filesystems keep no finer times


def note_clock(run: RunFolder, host: str) -> None:
    """`host` is this one, as the run's records name it."""
    with log.tolerating("compare this host's clock with the file server's", OSError):
        if read_note(run, _KIND, host) is not None:
            return
        before = time.time()
        mark(probe := f"{run.path}/.draft-{unique_name()}")
        after, made = time.time(), os.stat(probe).st_mtime
        os.unlink(probe)
        ahead = min(max(made, before), after) - made
        write_note(run, _KIND, host, f"{ahead if abs(ahead) > _RESOLUTION else 0:.1f}")


class HostClocks:
    """Turns any host's times into those of the host that submitted the run."""

    def __init__(self, run: RunFolder, home: str) -> None:
        self._run, self._home = run, home
        self._ahead: dict[str, float] = {}

    def shift(self, host: str) -> float:
        """What to add to that host's times."""
        return (
            0 if host in ("", self._home) else self._ahead_of_server(self._home) - self._ahead_of_server(host)
        )

    def now(self) -> float:
        return time.time() + self.shift(os.uname().nodename)

    def _ahead_of_server(self, host: str) -> float:
        if host not in self._ahead:
            self._ahead[host] = float(read_note(self._run, _KIND, host) or 0)
        return self._ahead[host]
