"""The runtime attributes of real pipelines, in all their spellings, as a request to the scheduler."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import Json, Request
from hpcwdl.units import GIB, MIB, parse_duration, parse_size

T = TypeVar("T")

IMAGES = ("singularity", "container", "docker")
# What the specification calls requirements. Any other attribute is also a hint.
REQUIREMENTS = frozenset(
    ("container", "docker", "cpu", "memory", "gpu", "fpga", "disks"),
) | {"maxRetries", "max_retries", "returnCodes", "return_codes"}
TIMES_OF_NO_FIXED_UNIT = ("time", "timeout")
_LEAST_BYTES_MEANT = 10_000_000  # more than any node's memory in MB, and less than any program's in bytes
_NUMBER = re.compile(r"\s*\d+\.?\d*\s*")
_DISK = re.compile(
    r"(?:(/.*?|local-disk)\s+)?(\d+(?:\.\d*)?)\s*([KMGT]i?B?|B)?(?:\s+(?:HDD|SSD|LOCAL))?", re.IGNORECASE
)


class Defaults(Struct, frozen=True):
    """What holds where a task is silent."""

    attributes: dict[str, Json] = {}  # Cromwell's default_runtime_attributes
    time_unit: str | None = None  # of a `time` that has none: "hours", "minutes", or None if nobody has said

    def without(self, names: Collection[str]) -> "Defaults":
        """Without any spelling of these attributes."""
        dropped = {spelling for name in names for spelling in spellings_of(name)}
        return replace(
            self, attributes={name: v for name, v in self.attributes.items() if name not in dropped}
        )


NO_DEFAULTS = Defaults()


class RuntimeRequest(Struct):
    """What a task's runtime attributes ask for: resources, images, retries and hints."""

    request: Request
    images: tuple[tuple[str, ...], ...]
    max_retries: int
    hints: dict[str, Json]
    details: dict[str, Json]  # for the runner
    unitless: dict[str, Json] = {}  # the attributes whose number may have been meant in another unit


class BadAttribute(ValueError):
    """A runtime attribute has a value that cannot be used."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"runtime attribute {name}: {cause}")
        self.name = name


def interpret(
    runtime: dict[str, Json],
    hints: dict[str, Json],
    overrides: dict[str, Json],
    defaults: Defaults = NO_DEFAULTS,
) -> RuntimeRequest:
    """Overrides are named `runtime.NAME` or `hints.NAME`. Raises BadAttribute."""
    asked = {name.removeprefix("runtime."): v for name, v in overrides.items() if name.startswith("runtime.")}
    hinted = {name.removeprefix("hints."): v for name, v in overrides.items() if name.startswith("hints.")}
    own = [asked, _as_attributes(hinted), runtime, _as_attributes(hints)]
    layers = _Layers([*own, defaults.attributes])
    gpus = _gpus(own, defaults.attributes)
    # With GPUs, the spellings that end in _gpu come first.
    skipped = 0 if gpus else 1
    request = Request(
        cpu=layers.pick(_CPU) or None,
        memory=layers.pick(_MEMORY) or None,
        time=layers.pick(_TIME_IN_MINUTES if defaults.time_unit == "minutes" else _TIME) or None,
        gpus=gpus,
        gpu_type=layers.pick(_GPU_TYPE) if gpus else None,
        disks=layers.pick(_DISKS) or (),
        partition=layers.word(_PARTITION[skipped:]),
        account=layers.word(_ACCOUNT[skipped:]),
        qos=layers.word(_QOS[skipped:]),
        constraint=layers.pick(_CONSTRAINT),
        preemptible=layers.pick(_PREEMPTIBLE) or 0,
    )
    details = {name: layers.pick(spellings) for name, spellings in DETAILS.items()}
    others = {name: value for name, value in (runtime | asked).items() if name not in REQUIREMENTS}
    return RuntimeRequest(
        request,
        layers.images(),
        layers.pick(_RETRIES) or 0,
        others | hints | hinted,
        {name: value for name, value in details.items() if value},
        _unitless(layers, request, defaults),
    )


def spellings_of(name: str) -> Collection[str]:
    """All the attributes that set the same thing as this one; none if it has no effect."""
    return next((spellings for spellings in _SETTINGS if name in spellings), ())


def _as_attributes(hints: dict[str, Json]) -> dict[str, Json]:
    """WDL 1.2 allows only its own names as requirements, so ours may be hints, or within a hint `slurm`."""
    slurm = hints["slurm"] if isinstance(hints.get("slurm"), dict) else {}
    named = {"slurm_constraint" if name == "constraint" else name: value for name, value in slurm.items()}
    attributes = {name: value for name, value in (hints | named).items() if name not in REQUIREMENTS}
    # The specification also allows any text there, for engines that understand it.
    count = (hints | named).get("gpu")
    return attributes | ({"gpu": count} if _is_number(count) else {})


def _gpus(own: list[dict[str, Json]], default: dict[str, Json]) -> int:
    """`gpu: true` and an `acceleratorType` ask for one, unless the task says elsewhere how many."""
    least = 0
    for layer in (*own, default):
        given = {name: layer[name] for name in _GPU_COUNTS if layer.get(name) not in (None, "")}
        counts = {name: _read(name, _count, value) for name, value in given.items()}
        if 0 in counts.values() or (least and layer is default):
            return least
        if numbers := [count for name, count in counts.items() if str(given[name]).lower() != "true"]:
            return numbers[0]
        has_only_a_type = layer.get("acceleratorType") and layer.keys().isdisjoint(_GPU_COUNTS)
        least |= bool(counts or has_only_a_type)
    return least


def _unitless(layers: "_Layers", request: Request, defaults: Defaults) -> dict[str, Json]:
    doubted = [*TIMES_OF_NO_FIXED_UNIT] if request.time and not defaults.time_unit else []
    doubted += ["memory"] if 0 < (request.memory or 0) < _LEAST_BYTES_MEANT else []
    deciding = filter(None, (layers.find(_TIME), layers.find(_MEMORY)))
    return {name: value for name, value in deciding if name in doubted and _is_number(value)}


class _Layers:
    """Sets of attributes. The first that has any spelling of a setting decides it."""

    def __init__(self, layers: list[dict[str, Json]]) -> None:
        self.layers = [layer for layer in layers if layer]

    def find(self, spellings: Collection[str]) -> tuple[str, Json] | None:
        for layer in self.layers:
            for name in spellings:
                if layer.get(name) not in (None, ""):
                    return name, layer[name]
        return None

    def pick(self, readers: Mapping[str, Callable[[Json], T]]) -> T | None:
        found = self.find(readers)
        return _read(found[0], readers[found[0]], found[1]) if found else None

    def word(self, spellings: Collection[str]) -> str | None:
        return self.pick(dict.fromkeys(spellings, _word))

    def images(self) -> tuple[tuple[str, ...], ...]:
        layer = next((each for each in self.layers if any(each.get(name) is not None for name in IMAGES)), {})
        names = [image for name in IMAGES for image in _read(name, _words, layer.get(name) or [])]
        named = tuple(dict.fromkeys(name for name in names if name not in ("", "*")))
        return (named,) if named else ()


def _is_number(value: Json) -> bool:
    return value is not None and _NUMBER.fullmatch(str(value)) is not None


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


# Each setting's spellings, the strongest first, with the function that reads each.
_CPU = {"cpu": _count, "cpus": _count}
_MEMORY = {"memory": _size(1), "memory_mb": _size(MIB), "memory_gb": _size(GIB)}
_TIME = {
    "time_minutes": _time(60),
    "runtime_minutes": _time(60),
    **dict.fromkeys(TIMES_OF_NO_FIXED_UNIT, _time(3600)),
    "walltime": _time(60),
}
_TIME_IN_MINUTES = dict.fromkeys(_TIME, _time(60))
_GPU_COUNTS = ("gpuCount", "gpu_count", "gpus", "acceleratorCount", "gpu")
_GPU_TYPE = dict.fromkeys(("gpuType", "gpu_type", "acceleratorType"), _word)
_DISKS = {"disks": _disks}
_PARTITION = ("slurm_partition_gpu", "slurm_partition", "partition", "queue")
_ACCOUNT = ("slurm_account_gpu", "slurm_account", "account")
_QOS = ("slurm_qos_gpu", "slurm_qos", "qos")
_CONSTRAINT = {"slurm_constraint": _word}
_PREEMPTIBLE = {"preemptible": _count}
_RETRIES = {"max_retries": _count, "maxRetries": _count}
_RETURN_CODES = dict.fromkeys(("return_codes", "returnCodes", "continueOnReturnCode"), _codes)
_FAIL_ON_STDERR = {"failOnStderr": _count}
_MODULES = {"modules": _modules}
DETAILS: dict[str, Mapping[str, Callable[[Json], Json]]] = {  # what the runner needs to know
    "return_codes": _RETURN_CODES,
    "fail_on_stderr": _FAIL_ON_STDERR,
    "modules": _MODULES,
}
_SETTINGS: tuple[Collection[str], ...] = (
    *(_CPU, _MEMORY, _TIME, _GPU_COUNTS, _GPU_TYPE, _DISKS, _PARTITION, _ACCOUNT, _QOS, _CONSTRAINT),
    *(_PREEMPTIBLE, _RETRIES, _RETURN_CODES, _FAIL_ON_STDERR, _MODULES, IMAGES),
)
ATTRIBUTES = tuple(name for spellings in _SETTINGS for name in spellings)  # all that have an effect
