"""Says who is moving a run on, to save others the work.

Nothing rests on it being exclusive: of two holders, the ledger lets only one go on.
"""

import os
import time
from contextlib import suppress

from hpcwdl.store.files import publish, read_bytes, unique_name
from hpcwdl.store.folder import RunFolder

RENEW_SECONDS = 10
EXPIRY_SECONDS = 45


def _machine() -> str:
    """Equal for two processes only if a pid means the same to both."""
    with suppress(OSError):
        return f"{os.uname().nodename}/{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename


_MACHINE = _machine()


def _read(run: RunFolder) -> tuple[str, float]:
    try:
        with open(run.lease, "rb", buffering=0) as stream:
            return stream.read().decode(errors="replace"), os.fstat(stream.fileno()).st_mtime
    except OSError:
        return "", 0


def is_held(run: RunFolder) -> bool:
    holder, renewed = _read(run)
    machine, _, rest = holder.partition(" ")
    pid = rest.partition(" ")[0]
    if not pid.isdecimal() or abs(time.time() - renewed) > EXPIRY_SECONDS:
        return False
    return machine != _MACHINE or _is_alive(int(pid))


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        # A killed process that its parent has not yet collected still takes signals.
        return not read_bytes(f"/proc/{pid}/stat").rpartition(b") ")[2].startswith(b"Z")
    with suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


class Lease:
    """Taken when made, from whoever held it."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._holder = f"{_MACHINE} {os.getpid()} {unique_name()}"
        publish(run.lease, self._holder.encode())

    def renew(self) -> bool:
        """False if another has taken it."""
        mine = _read(self._run)[0] == self._holder
        if mine:
            with suppress(OSError):
                os.utime(self._run.lease)
        return mine

    def release(self) -> None:
        if _read(self._run)[0] == self._holder:
            with suppress(OSError):
                os.unlink(self._run.lease)
