"""Reads how many of the job's processes the kernel has killed for using too much memory.

Under cgroups only the largest process dies. The job goes on, and its command may even exit with 0.
"""

import os
import re
from contextlib import suppress

from hpcwdl.store.files import read_bytes


class OomCounter:
    """Tells whether the kernel has killed more of the job's processes for using too much memory."""

    def __init__(self, membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> None:
        self._path = None
        with suppress(OSError):
            for line in read_bytes(membership).decode(errors="replace").splitlines():
                _, controllers, group = line.split(":", 2)
                # Any other group is shared with strangers, whose deaths are not ours.
                if "/step_batch" not in group:
                    continue
                if "memory" in controllers.split(","):
                    self._path = f"{root}/memory{group}/memory.oom_control"
                elif not controllers and os.path.exists(f"{root}{group}/memory.events"):
                    self._path = f"{root}{group}/memory.events"
        self._seen = self._read()

    def rose(self) -> bool:
        """Since the last call."""
        before, self._seen = self._seen, self._read()
        return self._seen > before

    def _read(self) -> int:
        with suppress(OSError):
            if self._path and (found := re.search(rb"^oom_kill (\d+)", read_bytes(self._path), re.MULTILINE)):
                return int(found[1])
        return 0
