"""Reading each kind of value in a site file: times, sizes, names, paths and so on.

A reader takes the TOML value and the file's folder, and gives the value in force or raises ValueError.
"""

import datetime
import os
import re
import shlex
from collections.abc import Callable

from hpcwdl.model import Json
from hpcwdl.units import parse_duration, parse_size

# The options that hpcwdl gives itself or cannot work under, with the setting to use where there is one.
_RESERVED_OPTIONS = {
    **dict.fromkeys(("array", "job-name", "output", "error", "input", "open-mode", "chdir", "wrap"), ""),
    **dict.fromkeys(("dependency", "begin", "hold", "requeue", "no-requeue", "kill-on-invalid-dep"), ""),
    **dict.fromkeys(("wait", "parsable", "quiet", "test-only", "help", "usage", "version", "signal"), ""),
    **dict.fromkeys(("export", "export-file", "get-user-env", "uid", "gid"), ""),
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-gpu"), ""),
    "partition": "[partitions.NAME] or defaults.partition",
    "clusters": "defaults.clusters",
    "account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "time": "defaults.time",
    "time-min": "",
    "cpus-per-task": "defaults.cpu",
    "mem": "defaults.memory",
    "mem-per-cpu": "memory_option",
    "mem-per-gpu": "memory_option",
    "gpus": "gpu_option",
    "gpus-per-node": "gpu_option",
    "gpus-per-task": "gpu_option",
}


def read_name(value: Json, folder: str = "") -> str:
    if not _text(value).isprintable() or re.search(r"""[\s"'\\#]""", value):
        raise ValueError(
            f"{value!r} is not a name that Slurm takes; leave out spaces, quotes and line breaks"
        )
    return str(value)


def read_time(value: Json, folder: str = "") -> int:
    if isinstance(value, datetime.time):
        return parse_duration(value.strftime("%H:%M:%S"))
    if _is_bare_number(value):
        raise ValueError(f'{value} has no unit; write it like "{value}s", "{value}m" or "{value}h"')
    return parse_duration(str(value))


def _read_size(value: Json, folder: str) -> int:
    if _is_bare_number(value):
        raise ValueError(f'{value} has no unit; write it like "{value}M" or "{value}G"')
    return parse_size(str(value), bare_unit=1)


def _read_sbatch_option(value: Json, folder: str) -> str:
    option = re.fullmatch(r"--([a-z][a-z0-9-]*)(=.*)?", _text(value))
    if not option or not value.isprintable():
        raise ValueError(f'{value!r} is not one long option on one line; write it like "--mail-type=FAIL"')
    if option[1] == "gres" and re.search(r"[=,](gres[/:])?gpu\b", value):
        raise ValueError("GPUs are asked for by each task; set gpu_option, or gpus under [tasks.NAME]")
    # sbatch takes any unambiguous start of an option's name.
    for name in sorted(_RESERVED_OPTIONS, key=len):
        if name.startswith(option[1]):
            instead = f"set {_RESERVED_OPTIONS[name]} instead" if _RESERVED_OPTIONS[name] else "remove it"
            raise ValueError(f"--{name} would interfere with how hpcwdl runs its jobs; {instead}")
    return str(value)


def _read_path(value: Json, folder: str) -> str:
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", _text(value)):
        if not os.environ.get(name):
            raise ValueError(f"{value!r} uses ${name}, which is not set")
    return _absolute(os.path.expandvars(value), folder)


def _read_node_path(value: Json, folder: str) -> str:
    return str(value) if _text(value).startswith("$") else _absolute(value, folder)


def _read_location(value: Json, folder: str) -> str:
    if re.match(r"(?!file:)[a-z][a-z0-9+-]*://", _text(value)):
        return str(value)
    return _read_path(value.removeprefix("file://"), folder)


def _read_image(value: Json, folder: str) -> str:
    name = _text(value).strip()
    if not name:
        raise ValueError('the name is empty; write it like "ubuntu:22.04" or "/shared/tools.sif"')
    is_file = name.endswith((".sif", ".simg")) and ":" not in name
    return _read_location(name, folder) if is_file or name.startswith(("/", ".", "~", "$", "file:")) else name


def _read_program(value: Json, folder: str) -> str:
    return _read_path(value, folder) if "/" in _text(value) else str(value)


def _read_command(value: Json, folder: str) -> list[str]:
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list):
        raise ValueError(f'{value!r} is not a command; write it like ["mail", "-s", "done", "me"]')
    return [_read_program(word, folder) for word in words[:1]] + [_text(word) for word in words[1:]]


def _read_bind(value: Json, folder: str) -> str:
    source, colon, rest = _text(value).partition(":")
    if colon and not re.fullmatch(r"/[^:]*(:r[ow])?", rest):
        raise ValueError(f'{value!r} is not a bind; write "/data", "/data:/inside" or "/data:/data:ro"')
    return _read_node_path(source, folder) + colon + rest


def _text(value: Json) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"{value!r} is not text; put it in quotes")
    return value


def _absolute(path: str, folder: str) -> str:
    if not path:
        raise ValueError("the path is empty")
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def _is_bare_number(value: Json) -> bool:
    return bool(re.fullmatch(r"\s*[\d.]*[1-9][\d.]*\s*", str(value)))


READERS: dict[str, Callable[[Json, str], Json]] = {
    "time": read_time,
    "size": _read_size,
    "name": read_name,
    "sbatch option": _read_sbatch_option,
    "path": _read_path,
    "node path": _read_node_path,
    "path or url": _read_location,
    "image": _read_image,
    "program": _read_program,
    "command": _read_command,
    "bind": _read_bind,
    "text": lambda value, folder: _text(value),
}
