"""The container program, Apptainer or Singularity: finding it, its options, and its error messages."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hpcwdl import log
from hpcwdl.store.files import read_bytes

PROGRAMS = ("apptainer", "singularity")
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
USER_SETTINGS = ("APPTAINER", "SINGULARITY")  # prefixes of the variables that would add binds and settings
FIND_MODULE = r"""
hpcwdl_find_module() {
    local init
    for init in "${MODULESHOME-}/init/bash" /etc/profile.d/{lmod,z00_lmod,modules}.sh; do
        type module >/dev/null 2>&1 || [ ! -r "$init" ] || . "$init"
    done
}
"""
# Arguments: the set-up script, the program's names with spaces between them, then modules.
_PRINT_SEARCH_PATH = (
    FIND_MODULE
    + r"""
hpcwdl_setup=$1 hpcwdl_names=$2 hpcwdl_modules=("${@:3}")
set --
{
    hpcwdl_find_module
    eval "$hpcwdl_setup"
    for hpcwdl_module in ${hpcwdl_modules[@]+"${hpcwdl_modules[@]}"}; do module load "$hpcwdl_module"; done
    for hpcwdl_module in $hpcwdl_names; do
        type -P $hpcwdl_names | grep -q . || module load "$hpcwdl_module" || :
    done
} >&2
echo "$PATH"
"""
)
_TIMEOUT_SECONDS = 120  # a module system may be slow on a busy filesystem
_OLDEST_SINGULARITY = (3, 9)  # the first with --mount


def find_runtime(
    configured: str | None, env: Mapping[str, str], setup: str = "", modules: Sequence[str] = ()
) -> str | None:
    """The container program's absolute path, or None if there is none.

    If it is not on PATH, the site's `setup` and `modules` may bring it, or else a module of its own name.
    """
    names = (os.path.expanduser(configured),) if configured else PROGRAMS
    if (found := _first_program(names, os.get_exec_path(env))) or "/" in names[0]:
        return found
    path = _output(["/bin/bash", "-c", _PRINT_SEARCH_PATH, "hpcwdl", setup, " ".join(names), *modules], env)
    return _first_program(names, [folder for folder in path.strip().split(os.pathsep) if folder])


def _first_program(names: Sequence[str], folders: Sequence[str]) -> str | None:
    for name in names:
        for folder in ("",) if "/" in name else folders:
            path = os.path.abspath(os.path.join(folder, name))
            if is_program(path):
                return path
    return None


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def too_old(runtime: str) -> str | None:
    """An error message if the program is a Singularity that lacks options we need, else None."""
    if os.path.basename(os.path.realpath(runtime)) == "apptainer":
        return None
    version = _output([runtime, "--version"], os.environ).strip()
    found = re.match(r"(?:singularity\S* version )?((\d+)\.(\d+)\S*)", version, re.IGNORECASE)
    if not found or (int(found[2]), int(found[3])) >= _OLDEST_SINGULARITY:
        return None
    oldest = ".".join(map(str, _OLDEST_SINGULARITY))
    return (
        f"{runtime} is Singularity {found[1]}, and hpcwdl needs Singularity {oldest} or later, or Apptainer; "
        "load a newer one's module, or set containers.runtime in the site file"
    )


def explain_start(runtime: str, message: str) -> str:
    """Why a container did not start: the program's `message`, with advice where we have some."""
    if re.search(r"destination /hpcwdl\S* doesn't exist in container", message):
        return (
            f"{message}; ask an admin for `enable overlay` or `enable underlay` in the program's .conf file"
        )
    return too_old(runtime) or message


def _output(argv: list[str], env: Mapping[str, str]) -> str:
    with log.tolerating(f"run {argv[0]}", OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        return os.fsdecode(done.stdout)
    return ""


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
    """Root without every capability needs a user namespace. Asking for it at once saves a failed start."""
    if os.geteuid() == 0:
        with suppress(OSError, IndexError):
            held = int(read_bytes("/proc/self/status").split(b"CapPrm:")[1].split()[0], 16)
            if held + 1 != 2 << int(read_bytes("/proc/sys/kernel/cap_last_cap")):
                return ["--userns"]
    return []


def error_summary(output: str) -> str:
    """The program's output from its first error on, or else its last lines, as one line."""
    lines = [" ".join(line.split()) for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines()]
    first_error = next((n for n, line in enumerate(lines) if line.startswith(("FATAL", "ERROR"))), -5)
    return " ".join(filter(None, lines[first_error:]))[:2000]
