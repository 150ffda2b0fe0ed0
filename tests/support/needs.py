"""What a test needs of the machine. Outside CI a lack skips the test; in CI it fails it."""

import os
import shutil
import stat
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))
# What scripts/set-up-tests fills.
TOOLS = Path(__file__).parents[2] / ".tools"
DEBIAN = TOOLS / "debian"


def put_tools_on_path():
    """Debian's unpacked programs come first, so that the parts of Slurm are all of one release."""
    first, last = [SCRIPTS, DEBIAN / "usr/bin", DEBIAN / "usr/sbin"], ["/usr/sbin", "/sbin", TOOLS / "bin"]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(map(str, [*first, *os.get_exec_path(), *last])))


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(program, why, path=None):
    """The program's path."""
    return shutil.which(program, path=path) or lacking(f"{program} is not installed: {why}")


def require_for_other_users(program):
    """A checkout in /root, and so its tools, is closed to the user that a test changes to."""
    for folder in Path(require(program, "another user runs it")).resolve().parents:
        if not folder.stat().st_mode & stat.S_IXOTH:
            lacking(f"another user cannot run {program}, since {folder} is closed to them")
