"""The limits of a QOS or an association that one job can break all by itself."""

import re
from collections.abc import Sequence
from typing import Literal

from hpcwdl.scheduler.protocol import Bound
from hpcwdl.scheduler.records import Record, names, number
from hpcwdl.units import MIB

# Slurm's name for a limit, and the field that holds it.
QOS_FIELDS = {
    "MaxTRESPerJob": "MaxTRES",
    "MaxTRESPerNode": "MaxTRESPerNode",
    "MaxTRESPerUser": "MaxTRESPU",
    "MaxTRESPerAccount": "MaxTRESPA",
    "GrpTRES": "GrpTRES",
    "GrpTRESMins": "GrpTRESMins",
    "MinTRESPerJob": "MinTRES",
    "MaxJobs": "MaxJobsPU",
    "MaxJobsPerAccount": "MaxJobsPA",
    "GrpJobs": "GrpJobs",
    "MaxSubmitJobs": "MaxSubmitPU",
    "MaxSubmitJobsPerAccount": "MaxSubmitPA",
    "GrpSubmitJobs": "GrpSubmit",
}
SHARED_FIELDS = {name: name for name in ("GrpTRES", "GrpTRESMins", "GrpJobs", "GrpSubmitJobs")}
USER_FIELDS = SHARED_FIELDS | {
    "MaxTRESPerJob": "MaxTRESPJ",
    "MaxTRESPerNode": "MaxTRESPN",
    "MaxJobs": "MaxJobs",
    "MaxSubmitJobs": "MaxSubmitJobs",
}
_AMOUNT = re.compile(r"(cpu|mem|node|billing|gres/gpu)(?::([^=]+))?=(\d+(?:\.\d+)?)([KMGTP]?)")
_RESOURCES: dict[str, Literal["cpu", "memory", "gpus", "jobs"]] = {
    "cpu": "cpu",
    "mem": "memory",
    "gres/gpu": "gpus",
    "node": "jobs",  # each of our jobs takes one node
    "billing": "jobs",
}


def read_bounds(record: Record, fields: dict[str, str], owner: str) -> tuple[Bound, ...]:
    """`owner` is such as "the QOS small"."""
    bounds = []
    for limit, field in fields.items():
        if (count := number(record, field)) is not None:
            bounds.append(Bound(limit, owner, "jobs", count))
        for found in filter(None, map(_AMOUNT.match, names(record, field))):
            kind, gpu_type, figure, suffix = found.groups("")
            unit = 1024 ** ("KMGTP".index(suffix) + 1) if suffix else MIB if kind == "mem" else 1
            amount = int(float(figure) * unit)
            # What a job is billed, and what is left of a budget, are unknown. Only none at all is clear.
            if not (amount and (kind == "billing" or limit == "GrpTRESMins")):
                bounds.append(Bound(limit, owner, _RESOURCES[kind], amount, gpu_type))
    return tuple(bounds)


def in_force(ranked: Sequence[Sequence[Bound]]) -> list[Bound]:
    """Of two that set the same limit on the same resource, the earlier replaces the later, even if higher."""
    bounds: list[Bound] = []
    for level in ranked:
        taken = {_slot(bound) for bound in bounds}
        bounds += [bound for bound in level if _slot(bound) not in taken]
    return bounds


def _slot(bound: Bound) -> tuple[str, str, str]:
    return bound.limit, bound.resource, bound.gpu_type
