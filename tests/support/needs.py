"""What a test needs of the machine. Outside CI a lack skips the test; in CI it fails it."""

import os
import shutil
from pathlib import Path

import pytest

# Debian keeps daemons off ordinary users' PATH, and scripts/test puts Apptainer in .tools.
TOOL_FOLDERS = ("/usr/sbin", "/sbin", str(Path(__file__).parents[2] / ".tools" / "bin"))


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(program, why):
    """The program's path."""
    path = shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *TOOL_FOLDERS]))
    return path or lacking(f"{program} is not installed: {why}")
