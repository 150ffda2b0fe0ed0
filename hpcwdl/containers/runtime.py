"""Finding Apptainer or Singularity, and reading what it says."""

import os
import re
from collections.abc import Mapping

PROGRAMS = ("apptainer", "singularity")


def find_runtime(configured: str | None, env: Mapping[str, str]) -> str | None:
    """The container program's absolute path, or None if there is none."""
    for name in (os.path.expanduser(configured),) if configured else PROGRAMS:
        for folder in ("",) if "/" in name else os.get_exec_path(env):
            path = os.path.abspath(os.path.join(folder, name))
            if is_program(path):
                return path
    return None


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def missing_runtime(configured: str | None) -> str:
    """What to tell the user when `find_runtime` finds none."""
    what = (
        f"the container program {configured} was" if configured else "neither apptainer nor singularity was"
    )
    return (
        f"{what}{' not' if configured else ''} found on {os.uname().nodename}; load its module, "
        "set containers.runtime in the site file, or use --no-container"
    )


def runtime_environment(runtime: str, env: Mapping[str, str], temporary: str) -> dict[str, str]:
    """`env` for the program itself. Its helpers, such as squashfuse, may lie beside it."""
    path = os.pathsep.join([*os.get_exec_path(env), os.path.dirname(os.path.realpath(runtime))])
    return {**env, "PATH": path, "APPTAINER_TMPDIR": temporary, "SINGULARITY_TMPDIR": temporary}


def complaint(output: str) -> str:
    """The program's last words, on one line."""
    lines = [" ".join(line.split()) for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines()]
    first_error = next((n for n, line in enumerate(lines) if line.startswith(("FATAL", "ERROR"))), -5)
    return " ".join(filter(None, lines[first_error:]))[:2000]
