"""An element's turn at moving its run on, so that what its result makes ready need not wait for a helper job.

The engine runs in a process of its own, whose memory is free again when the next shard starts.
"""

import subprocess

from hpcwdl import boot
from hpcwdl.store.folder import RunFolder


class Turn:
    """The engine's process, as the element sees it. It waits `stay` seconds for more news."""

    def __init__(self, run: RunFolder, job: int, stay: float) -> None:
        argv = boot.command("hpcwdl.engine.in_element", run.path, str(job), str(stay))
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait(self, *, hurry: bool) -> bool:
        """True if it went well. With its input closed, the engine leaves after its next step."""
        if not hurry:
            self._process.wait()
        self._process.communicate()
        return self._process.returncode == 0
