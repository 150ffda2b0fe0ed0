"""What accounting lets one user do: the accounts and QOS they may use, and the limits of each."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from hpcwdl.scheduler.bounds import QOS_FIELDS, SHARED_FIELDS, USER_FIELDS, read_bounds
from hpcwdl.scheduler.protocol import Bound
from hpcwdl.scheduler.records import Record, least, names, number
from hpcwdl.units import parse_duration

GRANT_COLUMNS = ("Account", "Partition", "QOS", "DefaultQOS")
ACCOUNT_COLUMNS = ("Account", "User", "ParentName", *SHARED_FIELDS)
_QOS_FIRST = ("Name", "MaxWall", "MaxSubmitPU", "MaxSubmitPA", "GrpSubmit", "Flags", "Preempt")
QOS_COLUMNS = tuple(dict.fromkeys((*_QOS_FIRST, *QOS_FIELDS.values())))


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
