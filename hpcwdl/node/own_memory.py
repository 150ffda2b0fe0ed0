"""The element's own memory, which counts against the limit of the shard that it runs."""

import gc
import os
from collections.abc import Callable
from contextlib import suppress

_SHARE = 0.02  # of the limit, that the element may add to what it started with
_LEAST = 16 << 20


class OwnMemory:
    """Keeps the element from growing as it runs one shard after another."""

    def __init__(self, limit: int, forget: Callable[[], None]) -> None:
        """`forget` drops whatever is kept only to save time."""
        self._allowance = max(_LEAST, int(limit * _SHARE))
        self._forget = forget
        self._at_start = resident_memory()
        self._after_first: int | None = None

    def shrink(self) -> int:
        """Give memory back if much has been taken. Gives what is then in use."""
        if (resident := resident_memory()) <= self._at_start + self._allowance:
            return resident
        self._forget()
        gc.collect()
        with suppress(ImportError, AttributeError):  # only glibc has it, and needs it
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)
        return resident_memory()

    def has_grown(self) -> bool:
        """Call this after each shard. If so, the next is better off in a new element."""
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
