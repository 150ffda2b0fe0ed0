"""Converts the times of several hosts to one clock, for the durations that users see.

Each host that works on a run notes once how far its clock is from the file server's. A host that only reads
the run cannot write a file to find out, and is taken to agree with the server.
"""

import os
import time
from functools import lru_cache

from hpcwdl import log
from hpcwdl.store.files import mark, unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.notes import read_note, write_note

_KIND = "clock"
_RESOLUTION = 2  # seconds; some filesystems keep no finer times


def note_clock(run: RunFolder, host: str) -> None:
    """Record how far this host's clock is from the file server's. `host` is its name in the run's records."""
    with log.tolerating("compare this host's clock with the file server's", OSError):
        if read_note(run, _KIND, host) is not None:
            return
        before = time.time()
        mark(probe := f"{run.path}/.draft-{unique_name()}")
        after, made = time.time(), os.stat(probe).st_mtime
        os.unlink(probe)
        ahead = min(max(made, before), after) - made
        write_note(run, _KIND, host, f"{ahead if abs(ahead) > _RESOLUTION else 0:.1f}")


@lru_cache(maxsize=4)
def _noted(path: str, token: str) -> dict[str, float]:
    """A cache of one run's notes, since `wait` asks several times a second. The token tells runs apart."""
    return {}


class HostClocks:
    """Turns any host's times into those of the host that submitted the run."""

    def __init__(self, run: RunFolder, info: RunInfo) -> None:
        self._run, self._home = run, info.host
        self._ahead = _noted(run.path, info.token)
        self._unknown: set[str] = set()  # these may note theirs later

    def shift(self, host: str) -> float:
        """What to add to that host's times."""
        if host in ("", self._home):
            return 0
        return self._ahead_of_server(self._home) - self._ahead_of_server(host)

    def now(self) -> float:
        return time.time() + self.shift(os.uname().nodename)

    def _ahead_of_server(self, host: str) -> float:
        if host not in self._ahead and host not in self._unknown:
            if note := read_note(self._run, _KIND, host):
                self._ahead[host] = float(note)
            else:
                self._unknown.add(host)
        return self._ahead.get(host, 0)
