"""For a `wait` of hpcwdl 0.1 that was upgraded while it ran, and imports this name when its run ends.

Its other modules are still the old ones, so this imports none of ours and asks a new process.
"""

import os
import subprocess
import sys
from typing import Any


def explain_failures(run: Any, *_: object) -> str:
    installed_in = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    command = [sys.executable, "-m", "hpcwdl", "errors", run.path]
    done = subprocess.run(command, cwd=installed_in, capture_output=True, text=True, check=False)
    return done.stdout.strip()
