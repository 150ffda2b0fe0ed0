"""Memory in an element: which shard a kill for lack of it is due to, and the element's own use of it."""

import gc
import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.store.files import read_bytes
from hpcwdl.store.journal import Finished

_SHARE = 0.02  # of the limit, that the element may add to what it started with
_LEAST = 16 << 20


class OomCounter:
    """Counts the job's processes that the kernel has killed for using too much memory.

    Under cgroups only the largest process dies. The job goes on, and its command may even exit with 0.
    """

    def __init__(self, membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> None:
        self._path = None
        with suppress(OSError):
            for line in read_bytes(membership).decode(errors="replace").splitlines():
                _, controllers, group = line.split(":", 2)
                # Any other group also holds processes that are not this job's.
                if "/step_batch" not in group:
                    continue
                if "memory" in controllers.split(","):
                    self._path = f"{root}/memory{group}/memory.oom_control"
                elif not controllers and os.path.exists(f"{root}{group}/memory.events"):
                    self._path = f"{root}{group}/memory.events"
        self._seen = self._read()

    def new_kills(self) -> int:
        """The kills since the last call."""
        before, self._seen = self._seen, max(self._seen, self._read())
        return self._seen - before

    def _read(self) -> int:
        with suppress(OSError):
            if self._path and (found := re.search(rb"^oom_kill (\d+)", read_bytes(self._path), re.MULTILINE)):
                return int(found[1])
        return 0


class MemoryKills:
    """Finds the shard that a kill is due to. The kernel counts them only for the whole job."""

    def __init__(self, counter: OomCounter | None = None) -> None:
        self._counter = counter or OomCounter()
        self._exposed: set[str] = set()  # the shards that were running at a kill
        self._unexplained = 0
        self._peak_over_share = 0
        self.count = 0

    def look(self, running: Iterable[str]) -> None:
        """Note any new kills, and the shards that were running then."""
        if kills := self._counter.new_kills():
            self.count, self._unexplained = self.count + kills, self._unexplained + kills
            self._exposed.update(running)

    def judge(self, shard: str, result: Finished, share: int | None) -> None:
        """Make a shard's result OutOfMemory if a kill may have hit it. `share` is None if it ran alone."""
        if shard not in self._exposed:
            return
        was_killed = result.killed or result.return_code == 128 + signal.SIGKILL
        peak = result.peak_memory
        # A sum over processes may count shared pages twice, so a success must be well over its share.
        is_over_share = share is None or peak > share * (1 if result.failure else 1.5)
        # Exit code 0 proves nothing, since the killed process may have been part of a pipe. But the kernel
        # kills the largest process first, so a much smaller shard was not hit.
        may_be_hit = self._unexplained > 0 and 4 * peak >= self._peak_over_share
        if is_over_share or was_killed or may_be_hit:
            result.failure, result.is_suspect = Failure(ErrorType.OUT_OF_MEMORY, ""), not is_over_share
        self._unexplained -= is_over_share or was_killed
        self._peak_over_share = max(self._peak_over_share, peak * is_over_share)


class OwnMemory:
    """Keeps the element's own memory from growing, since it counts against the limit of its shard."""

    def __init__(self, limit: int, forget: Callable[[], None]) -> None:
        """`forget` drops whatever is kept only to save time."""
        self._allowance = max(_LEAST, int(limit * _SHARE))
        self._forget = forget
        self._at_start = resident_memory()
        self._after_first: int | None = None

    def shrink(self) -> int:
        """Give memory back if much has been taken. Returns the bytes then in use."""
        if (resident := resident_memory()) <= self._at_start + self._allowance:
            return resident
        self._forget()
        gc.collect()
        with suppress(ImportError, AttributeError):  # only glibc has it, and needs it
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)
        return resident_memory()

    def has_grown(self) -> bool:
        """Whether it has grown so much that the next shard needs a new process. Call it after each."""
        resident = self.shrink()
        if self._after_first is None:  # by now most modules have been imported
            self._after_first = resident
            self._at_start = max(self._at_start, resident - self._allowance // 2)
        return resident > self._after_first + self._allowance


def resident_memory() -> int:
    with suppress(OSError):
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)  # twice a shard, so without a file object
        try:
            return int(os.read(descriptor, 256).split()[1]) * os.sysconf("SC_PAGE_SIZE")
        finally:
            os.close(descriptor)
    return 0
