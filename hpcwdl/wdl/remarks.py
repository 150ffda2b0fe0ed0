"""Warnings about runtime attributes that are valid, but probably do not mean what their author thinks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hpcwdl.model import Json
from hpcwdl.wdl.attributes import ATTRIBUTES, spellings_of

if TYPE_CHECKING:
    from hpcwdl.wdl.language.program import Task

_NAMED = 3
_LEAST_LIKENESS = 0.8
# Other engines' attributes and the specification's hints that resemble ours, in lower case without `_`.
_NO_MISSPELLINGS = ("disk", "fpga", "cputype", "cpumin", "memorymin", "maxcpu", "maxmemory", "gpumemory")
_OTHER_ENGINES = ("dx_", "sge_", "lsf_", "pbs_", "bsub_", "aws", "gcp", "azure")
_OTHER_WORDS = {
    "cpu": ("cores", "threads", "ncores", "numcpu", "numcpus", "cpucount", "cpucores", "cpuspertask"),
    "memory": ("mem", "ram"),
    "memory_gb": ("memgb", "ramgb"),
    "memory_mb": ("memmb", "rammb"),
    "gpuCount": ("numgpu", "numgpus"),
    "time": ("timelimit", "timehours", "timehr", "hours"),
    "docker": ("image", "dockerimage"),
    "preemptible": ("preemptibletries", "preemptibleattempts"),
}


def meant_attribute(name: str) -> str | None:
    """The attribute that this one, which has no effect, is probably a misspelling of."""
    from difflib import get_close_matches

    plain, known = _plain(name), {_plain(each): each for each in reversed(ATTRIBUTES)}
    if name in ATTRIBUTES or plain in _NO_MISSPELLINGS or name.startswith(_OTHER_ENGINES):
        return None
    swapped = [each for each in known if sorted(each) == sorted(plain)]
    return next(map(known.get, swapped or get_close_matches(plain, known, 1, _LEAST_LIKENESS)), None)


def misspellings(tasks: Iterable[Task]) -> list[str]:
    """A line for each such name. A task that also has the right one is written for several engines."""
    places: dict[str, list[Task]] = {}
    for task in tasks:
        for name in (task.runtime | task.hints).keys() - ATTRIBUTES:
            places.setdefault(name, []).append(task)
    lines = []
    for name, having in sorted(places.items()):
        other_word = next((meant for meant, words in _OTHER_WORDS.items() if _plain(name) in words), None)
        if meant := other_word or meant_attribute(name):
            lacking = [
                task for task in having if (task.runtime | task.hints).keys().isdisjoint(spellings_of(meant))
            ]
            if where := _listed(task.where_set(name) for task in lacking):
                lines.append(f"{where}: the runtime attribute {name} has no effect; did you mean {meant!r}?")
    return lines


def unmet(tasks: Iterable[Task]) -> list[str]:
    """A line if some task may require an FPGA, for which Slurm has no standard name."""
    where = _listed(
        formula.where
        for task in tasks
        if (formula := task.runtime.get("fpga"))
        and formula.dialect.has("requirements")
        and str(formula.expr) != "false"
    )
    advice = "give the task a partition or constraint that has one, under [tasks.NAME] in a site file"
    return [f"{where}: hpcwdl does not ask Slurm for an FPGA; {advice}"] if where else []


def unit_remarks(found: Iterable[tuple[Task, dict[str, Json]]]) -> dict[str, str]:
    """At most one line on "time" and one on "memory", from tasks with their `RuntimeRequest.unitless`."""
    places: dict[str, list[tuple[str, str, Json]]] = {}
    for task, unitless in found:
        for name, value in unitless.items():
            subject = "memory" if name == "memory" else "time"
            places.setdefault(subject, []).append((task.where_set(name), name, value))
    return {
        subject: f"{_listed((where for where, _, _ in each), 1)}: {_unit_remark(*each[0][1:])}"
        for subject, each in places.items()
    }


def _unit_remark(name: str, value: Json) -> str:
    if name == "memory":
        return (
            f"memory: {value} has no unit, so it is read as bytes; "
            f'write the unit, as in "{value} GB" or "{value} MB"'
        )
    shown = name if value is None else f"{name}: {value}"
    return (
        f"{shown} has no unit, and is read as hours; "
        'set time_unit = "minutes" or "hours" under [defaults] in the site file to say which is meant'
    )


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _listed(places: Iterable[str], named: int = _NAMED) -> str:
    distinct = list(dict.fromkeys(places))
    return ", ".join(distinct[:named]) + f" and {len(distinct) - named} more" * (len(distinct) > named)
