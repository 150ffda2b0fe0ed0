"""Finding Apptainer or Singularity, what it is started with, and reading what it says."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hpcwdl.store.files import read_bytes

PROGRAMS = ("apptainer", "singularity")
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
USER_SETTINGS = ("APPTAINER", "SINGULARITY")  # variables that start so would add binds and variables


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
    if "," in temporary or ":" in temporary:  # it could not unpack an image there
        temporary = "/tmp"
    path = os.pathsep.join([*os.get_exec_path(env), os.path.dirname(os.path.realpath(runtime))])
    return {**env, "PATH": path, "APPTAINER_TMPDIR": temporary, "SINGULARITY_TMPDIR": temporary}


def exec_options(configured: Sequence[str], gpus: bool) -> list[str]:
    return [*configured, *_gpu_options(gpus), *_options_for_root()]


def _gpu_options(granted: bool) -> list[str]:
    is_amd = os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
    return ["--rocm" if is_amd else "--nv"] if granted else []


def _options_for_root() -> list[str]:
    """Root without every capability needs a user namespace. Foreseeing that saves a failed start."""
    if os.geteuid() == 0:
        with suppress(OSError, IndexError):
            held = int(read_bytes("/proc/self/status").split(b"CapPrm:")[1].split()[0], 16)
            if held + 1 != 2 << int(read_bytes("/proc/sys/kernel/cap_last_cap")):
                return ["--userns"]
    return []


def complaint(output: str) -> str:
    """The program's last words, on one line."""
    lines = [" ".join(line.split()) for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines()]
    first_error = next((n for n, line in enumerate(lines) if line.startswith(("FATAL", "ERROR"))), -5)
    return " ".join(filter(None, lines[first_error:]))[:2000]
