"""From a job's `config` to a request: CPUs, memory and disk."""

import math
import re
from collections.abc import Mapping

from hpcwdl.model import Request
from hpcwdl.site.settings import InstanceType
from hpcwdl.tes.task import TesInput
from hpcwdl.tibanna.schema import Config, FieldError, as_list
from hpcwdl.transfer.fetch import size_of
from hpcwdl.units import GIB

_MIN_DISK_GIB = 10
_SPARE_DISK_GIB = 5
_SPARE_MEMORY_GIB = 1
_LARGEST = 1e9
_ALWAYS_PREEMPTIBLE = 100  # more attempts than any site's budget for preemptions

_INSTANCE = re.compile(r"([a-z][a-z0-9-]*)\.(nano|micro|small|medium|large|(\d{0,3})xlarge)")
_BURSTABLE_GIB = {"nano": 0.5, "micro": 1, "small": 2, "medium": 4, "large": 8, "xlarge": 16, "2xlarge": 32}
_GIB_PER_CPU = (  # the first that matches a family counts
    (r"c[34]", 1.875),
    (r"c5n", 2.625),
    (r"m3", 3.75),
    (r"r[34]|i3|p3", 7.625),
    (r"c[5-9].*|a1", 2),
    (r"m[4-9].*|g4dn|g5|g6", 4),
    (r"r[5-9].*|z1d|i3en|i4i|g6e", 8),
    (r"x2gd|x2idn|x8g", 16),
    (r"x2iedn|x2iezn", 32),
)
_IRREGULAR = {"c4.8xlarge": (36, 60), "c5n.9xlarge": (36, 96), "c5n.18xlarge": (72, 192)}


def instance_size(name: str, site_types: Mapping[str, InstanceType]) -> InstanceType | None:
    """The size of an EC2 instance type: from the site file, else worked out from its name."""
    if name in site_types:
        return site_types[name]
    if not (match := _INSTANCE.fullmatch(name.strip().lower())):
        return None
    family, size, multiple = match.groups()
    cpu = {"medium": 1, "large": 2}.get(size, 0) if multiple is None else 4 * int(multiple or 1)
    if family in ("t2", "t3", "t3a", "t4g") and size in _BURSTABLE_GIB:
        cpu, memory = max(cpu, 1 if family == "t2" and _BURSTABLE_GIB[size] < 4 else 2), _BURSTABLE_GIB[size]
    else:
        ratio = next((ratio for families, ratio in _GIB_PER_CPU if re.fullmatch(families, family)), 0)
        cpu, memory = _IRREGULAR.get(match[0], (cpu, cpu * ratio))
    return InstanceType(cpu, int(memory * GIB), _gpus(family, cpu)) if memory else None


def _gpus(family: str, cpu: int) -> int:
    if family == "p3":
        return cpu // 8
    return {48: 4, 96: 4, 192: 8}.get(cpu, 1) if family.startswith("g") else 0


def read_request(config: Config, site_types: Mapping[str, InstanceType]) -> Request:
    """A job's request, without the disk. As in Tibanna, an instance type wins over cpu and mem."""
    attempts = 1 if config.behavior_on_capacity_limit == "retry_without_spot" else _ALWAYS_PREEMPTIBLE
    preemptible = attempts * config.spot_instance
    if names := as_list(config.instance_type):
        if sizes := [size for name in names if (size := instance_size(name, site_types))]:
            least = min(sizes, key=lambda size: (size.gpus, size.cpu, size.memory))
            return Request(cpu=least.cpu, memory=least.memory, gpus=least.gpus, preemptible=preemptible)
        if not (config.cpu and config.mem):
            raise FieldError(
                "config.instance_type",
                f"the size of {names[0]!r} is not known; give cpu and mem, "
                f'or add [instance_types."{names[0]}"] to the site file',
            )
    cpu, memory = _amount("cpu", config.cpu), _amount("mem", config.mem)
    if memory and not config.mem_as_is:
        memory += _SPARE_MEMORY_GIB
    return Request(
        cpu=math.ceil(cpu) or None, memory=math.ceil(memory * GIB) or None, preemptible=preemptible
    )


def read_disk(config: Config) -> tuple[float, bool]:
    """`ebs_size` as a number, and whether that multiplies the size of the inputs."""
    text = str(config.ebs_size).strip().lower()
    try:
        number = float(text.removesuffix("x"))
    except ValueError:
        raise FieldError(
            "config.ebs_size", f"{text!r} must be a number of GB, or a multiple like 3x"
        ) from None
    return _amount("ebs_size", number), text.endswith("x")


def disks(gib: float, as_is: bool) -> tuple[tuple[str, int], ...]:
    return (("", (max(math.ceil(gib), _MIN_DISK_GIB) + _SPARE_DISK_GIB * (not as_is)) * GIB),)


def disks_for_inputs(factor: float, as_is: bool, inputs: list[TesInput]) -> tuple[tuple[str, int], ...]:
    """The disk for an ebs_size such as 3x, from the inputs' sizes. Raises TransferError."""
    return disks(factor * sum(size_of(entry.url or "", entry.profile) for entry in inputs) / GIB, as_is)


def _amount(name: str, number: float) -> float:
    if not 0 <= number <= _LARGEST:
        raise FieldError(f"config.{name}", f"must be a number from 0 to {_LARGEST:,.0f}")
    return number
