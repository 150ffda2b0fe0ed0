"""The runtime attributes of real pipelines, in all their spellings, as a request to the scheduler."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, TypeVar

from msgspec import Struct

from hpcwdl.model import Json, Request
from hpcwdl.units import GIB, MIB, parse_duration, parse_size

T = TypeVar("T")

IMAGES = ("singularity", "container", "docker")
# What the specification calls requirements. Any other attribute is also a hint.
REQUIREMENTS = frozenset(
    ("container", "docker", "cpu", "memory", "gpu", "fpga", "disks"),
) | {"maxRetries", "max_retries", "returnCodes", "return_codes"}
_OURS = REQUIREMENTS | {
    *(
        "cpus",
        "memory_mb",
        "memory_gb",
        "gpuCount",
        "gpu_count",
        "gpuType",
        "gpu_type",
        "singularity",
        "modules",
    ),
    *("time", "timeout", "time_minutes", "runtime_minutes", "walltime", "preemptible", "queue"),
    *("continueOnReturnCode", "failOnStderr", "partition", "account", "qos", "slurm_constraint"),
    *(f"slurm_{name}{kind}" for name in ("partition", "account", "qos") for kind in ("", "_gpu")),
    "disk",  # a cloud's: it has no effect, but is no misspelling
}
_DISK = re.compile(
    r"(?:(/.*?|local-disk)\s+)?(\d+(?:\.\d*)?)\s*([KMGT]i?B?|B)?(?:\s+(?:HDD|SSD|LOCAL))?", re.IGNORECASE
)


class Needs(Struct):
    """What a task's runtime attributes ask for: resources, images, retries and hints."""

    request: Request
    images: tuple[tuple[str, ...], ...]
    max_retries: int
    hints: dict[str, Json]
    details: dict[str, Json]  # for the runner


class BadAttribute(ValueError):
    """A runtime attribute has a value that cannot be used."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"runtime attribute {name}: {cause}")
        self.name = name


def interpret(runtime: dict[str, Json], hints: dict[str, Json], overrides: dict[str, Json]) -> Needs:
    """Overrides are named `runtime.NAME` or `hints.NAME`. Raises BadAttribute."""
    asked = {name.removeprefix("runtime."): v for name, v in overrides.items() if name.startswith("runtime.")}
    hinted = {name.removeprefix("hints."): v for name, v in overrides.items() if name.startswith("hints.")}
    layers = _Layers([asked, _as_attributes(hinted), runtime, _as_attributes(hints)])
    gpus = layers.pick(gpuCount=_count, gpu_count=_count, gpu=_count) or 0
    if layers.pick(gpu=_count, gpuCount=_count, gpu_count=_count) == 0:
        gpus = 0
    request = Request(
        cpu=layers.pick(cpu=_count, cpus=_count) or None,
        memory=layers.pick(memory=_size(1), memory_mb=_size(MIB), memory_gb=_size(GIB)) or None,
        time=layers.pick(
            time_minutes=_time(60),
            runtime_minutes=_time(60),
            time=_time(3600),
            timeout=_time(3600),
            walltime=_time(60),
        )
        or None,
        gpus=gpus,
        gpu_type=layers.pick(gpuType=_word, gpu_type=_word) if gpus else None,
        disks=layers.pick(disks=_disks) or (),
        partition=layers.word(*["slurm_partition_gpu"] * bool(gpus), "slurm_partition", "partition", "queue"),
        account=layers.word(*["slurm_account_gpu"] * bool(gpus), "slurm_account", "account"),
        qos=layers.word(*["slurm_qos_gpu"] * bool(gpus), "slurm_qos", "qos"),
        constraint=layers.word("slurm_constraint"),
        preemptible=layers.pick(preemptible=_count) or 0,
    )
    details = {
        "return_codes": layers.pick(return_codes=_codes, returnCodes=_codes, continueOnReturnCode=_codes),
        "fail_on_stderr": layers.pick(failOnStderr=_count),
        "modules": layers.pick(modules=_modules),
    }
    others = {name: value for name, value in (runtime | asked).items() if name not in REQUIREMENTS}
    return Needs(
        request,
        layers.images(),
        layers.pick(max_retries=_count, maxRetries=_count) or 0,
        others | hints | hinted,
        {name: value for name, value in details.items() if value},
    )


def meant_attribute(name: str) -> str | None:
    """The attribute that this one, which has no effect, is probably a misspelling of."""
    return None if name in _OURS else next(iter(get_close_matches(name.lower(), _OURS, 1, 0.8)), None)


def _as_attributes(hints: dict[str, Json]) -> dict[str, Json]:
    """WDL 1.2 allows only its own names as requirements, so ours may be hints, or within a hint `slurm`."""
    slurm = hints["slurm"] if isinstance(hints.get("slurm"), dict) else {}
    named = {"slurm_constraint" if name == "constraint" else name: value for name, value in slurm.items()}
    return {name: value for name, value in (hints | named).items() if name not in REQUIREMENTS}


class _Layers:
    """Sets of attributes. The first that has any spelling of a setting decides it."""

    def __init__(self, layers: list[dict[str, Json]]) -> None:
        self.layers = [layer for layer in layers if layer]

    def pick(self, **spellings: Callable[[Json], T]) -> T | None:
        for layer in self.layers:
            for name, read in spellings.items():
                if layer.get(name) not in (None, ""):
                    return _read(name, read, layer[name])
        return None

    def word(self, *spellings: str) -> str | None:
        return self.pick(**dict.fromkeys(spellings, _word))

    def images(self) -> tuple[tuple[str, ...], ...]:
        layer = next((each for each in self.layers if any(each.get(name) is not None for name in IMAGES)), {})
        names = [image for name in IMAGES for image in _read(name, _words, layer.get(name) or [])]
        named = tuple(dict.fromkeys(name for name in names if name not in ("", "*")))
        return (named,) if named else ()


def _read(name: str, read: Callable[[Json], T], value: Json) -> T:
    try:
        return read(value)
    except ValueError as error:
        raise BadAttribute(name, error) from None


def _count(value: Json) -> int:
    """From a Boolean, a number or either as text; a fraction is rounded up."""
    try:
        number = float({"true": "1", "false": "0"}.get(str(value).lower(), str(value)))
    except ValueError:
        number = -1
    if not 0 <= number < 2**31:
        raise ValueError(f"{value!r} is not a number of 0 or more")
    return math.ceil(number)


def _size(bare_unit: int) -> Callable[[Json], int]:
    return lambda value: parse_size(str(value), letter_base=1000, bare_unit=bare_unit)


def _time(bare_unit: int) -> Callable[[Json], int]:
    return lambda value: parse_duration(str(value), bare_unit=bare_unit)


def _word(value: Json) -> str:
    if isinstance(value, (list, dict, bool)) or not str(value).strip().isprintable():
        raise ValueError(f"{value!r} is not a name")
    return str(value).strip()


def _words(value: Json) -> list[str]:
    return [_word(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def _modules(value: Json) -> list[str]:
    return [module for text in _words(value) for module in re.findall(r"[^\s,]+", text)]


def _codes(value: Json) -> Any:
    if value == "*" or str(value).lower() in ("true", "false"):
        return [0] if str(value).lower() == "false" else "*"
    try:
        return [int(code) for code in (value if isinstance(value, list) else [value])]
    except (TypeError, ValueError):
        raise ValueError(f'{value!r} is not a return code, a list of them or "*"') from None


def _disks(value: Json) -> tuple[tuple[str, int], ...]:
    """Slurm sets no disks aside, so a form that only some cloud knows is no reason to fail."""
    disks = []
    for text in ",".join(_words(value)).split(","):
        if match := _DISK.fullmatch(text.strip()):
            mount, number, unit = match.groups("")
            size = parse_size(number + unit, letter_base=1000, bare_unit=GIB)
            disks.append((mount if mount.startswith("/") else "", size))
    return tuple(disks)
