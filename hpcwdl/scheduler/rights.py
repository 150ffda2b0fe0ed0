"""The limits of a QOS or an association that one job can break all by itself."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from hpcwdl.scheduler.protocol import Bound
from hpcwdl.scheduler.records import Record, least, names, number
from hpcwdl.units import MIB, parse_duration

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
GRANT_COLUMNS = ("Account", "Partition", "QOS", "DefaultQOS")
ACCOUNT_COLUMNS = ("Account", "User", "ParentName", *SHARED_FIELDS)
_QOS_FIRST = ("Name", "MaxWall", "MaxSubmitPU", "MaxSubmitPA", "GrpSubmit", "Flags", "Preempt")
QOS_COLUMNS = tuple(dict.fromkeys((*_QOS_FIRST, *QOS_FIELDS.values())))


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


class Qos(Struct, frozen=True):
    """A Slurm QOS and its limits."""

    name: str
    max_time: int | None = None
    max_submit_jobs: int | None = None
    flags: tuple[str, ...] = ()
    preemptible: bool = False
    bounds: tuple[Bound, ...] = ()


class Right(Struct, frozen=True):
    """One way to submit: an association with one of its QOS."""

    accounts: tuple[str, ...]  # the account, then those above it
    partition: str | None  # where the association is for one partition only
    qos: Qos | None  # None where the database did not say
    default_account: bool
    default_qos: bool
    max_time: int | None
    max_submit_jobs: int | None
    bounds: tuple[Bound, ...] = ()  # the association's, and those of the accounts above it
    granted: bool = True  # if not, the QOS can be used only since Slurm does not enforce who has which

    @property
    def is_usual(self) -> bool:
        return self.default_account and self.default_qos


class Rights(Struct, frozen=True):
    """The accounts and QOS that a user may use. Empty where nothing is enforced or nothing can be read."""

    held: tuple[Right, ...] = ()
    qos: dict[str, Qos] = {}


def read_rights(
    user: str,
    associations: Sequence[Record],
    grants: Sequence[Record],
    qos_rows: Sequence[Record],
    account_rows: Sequence[Record] = (),
    *,
    any_qos: bool = False,
) -> Rights:
    """`associations` are the controller's; the others are the database's."""
    victims = {name for row in qos_rows for name in names(row, "Preempt")}
    qos = {row["Name"]: _qos(row, row["Name"] in victims) for row in qos_rows if "Name" in row}
    accounts: dict[str, Record] = {
        row["Account"]: {**row, "ParentAccount": row.get("ParentName", "")}
        for row in account_rows
        if "Account" in row and "User" not in row
    }
    accounts |= {record["Account"]: record for record in associations if "UserName" not in record}
    granted = {(row.get("Account"), row.get("Partition")): row for row in grants}
    held: list[Right] = []
    for association in associations:
        if _without_id(association.get("UserName", "")) == user:
            grant = granted.get((association["Account"], association.get("Partition")), {})
            held += _rights(association, accounts, grant, qos, any_qos)
    return Rights(tuple(held), qos)


def _qos(row: Record, preemptible: bool) -> Qos:
    return Qos(
        row["Name"],
        parse_duration(row["MaxWall"]) if "MaxWall" in row else None,
        least(*(number(row, field) for field in ("MaxSubmitPU", "MaxSubmitPA", "GrpSubmit"))),
        tuple(names(row, "Flags")),
        preemptible,
        read_bounds(row, QOS_FIELDS, f"the QOS {row['Name']}"),
    )


def _rights(
    association: Record, accounts: dict[str, Record], grant: Record, known: dict[str, Qos], any_qos: bool
) -> Iterator[Right]:
    lineage = [association["Account"]]
    while parent := accounts.get(lineage[-1], {}).get("ParentAccount"):
        lineage.append(_without_id(parent))
    shared = (number(accounts.get(name, {}), "GrpSubmitJobs") for name in lineage)
    max_jobs = least(number(association, "MaxSubmitJobs"), number(association, "GrpSubmitJobs"), *shared)
    minutes = number(association, "MaxWallPJ")
    choices: list[Qos | None] = [known.get(name, Qos(name)) for name in names(grant, "QOS")]
    others = [qos for qos in known.values() if qos not in choices] if choices and any_qos else []
    bounds = read_bounds(association, USER_FIELDS, f"your association with the account {lineage[0]}")
    for name in lineage:
        bounds += read_bounds(accounts.get(name, {}), SHARED_FIELDS, f"the account {name}")
    for qos in [*choices, *others] or [None]:
        granted = qos not in others
        # A QOS's limit replaces the association's, even a lower one.
        yield Right(
            tuple(lineage),
            association.get("Partition"),
            qos,
            default_account=association.get("DefAssoc") == "Yes",
            default_qos=granted
            and (not qos or len(choices) == 1 or qos.name == grant.get("DefaultQOS", "normal")),
            max_time=(qos and qos.max_time) or (minutes and minutes * 60),
            max_submit_jobs=qos.max_submit_jobs if qos and qos.max_submit_jobs is not None else max_jobs,
            bounds=bounds,
            granted=granted,
        )


def _without_id(name: str) -> str:
    return name.partition("(")[0]
