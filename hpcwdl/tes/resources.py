"""A task's `resources` as a request to the cluster."""

import math
from collections.abc import Callable

from hpcwdl.model import Json, Request
from hpcwdl.readers.cells import Cell, as_float
from hpcwdl.units import GIB, parse_duration

PREEMPTIBLE_ATTEMPTS = 3
_LARGEST = 1e9


def amount(text: str) -> float:
    number = as_float(Cell(text))
    if not 0 <= number <= _LARGEST:
        raise ValueError(f"{text!r} must be a number from 0 to {_LARGEST:,.0f}")
    return number


def _count(text: str) -> int:
    number = amount(text)
    if number != int(number):
        raise ValueError(f"{text!r} must be a whole number")
    return int(number)


# A key of backend_parameters: what it sets, and how its text is read.
BACKEND_PARAMETERS: dict[str, tuple[str, Callable[[str], Json]]] = {
    "partition": ("partition", str),
    "queue": ("partition", str),
    "account": ("account", str),
    "qos": ("qos", str),
    "constraint": ("constraint", str),
    "time": ("time", parse_duration),
    "walltime": ("time", parse_duration),
    "time_minutes": ("time", parse_duration),
    "gpus": ("gpus", _count),
    "gpu": ("gpus", _count),
    "gpu_count": ("gpus", _count),
    "gpu_type": ("gpu_type", str),
    "max_retries": ("max_retries", _count),
    "modules": ("modules", str),
}


def read_resources(resources: dict[str, Json]) -> tuple[Request, int]:
    """The request and the number of retries, from fields that have been checked."""
    settings = {}
    for key, text in resources.get("backend_parameters", {}).items():
        if text and key in BACKEND_PARAMETERS:
            name, read = BACKEND_PARAMETERS[key]
            settings[name] = read(text)
    settings.pop("modules", None)
    retries = settings.pop("max_retries", 0)
    cpu, memory, disk = (amount(resources.get(field, "0")) for field in ("cpu_cores", "ram_gb", "disk_gb"))
    request = Request(
        cpu=math.ceil(cpu) or None,
        memory=math.ceil(memory * GIB) or None,
        disks=(("", math.ceil(disk * GIB)),) if disk else (),
        preemptible=PREEMPTIBLE_ATTEMPTS if resources.get("preemptible") else 0,
        **settings,
    )
    return request, retries
