"""Slurm's settings, partitions and nodes, put together as the cluster that one user sees."""

import grp
import os
import pwd
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.scheduler.protocol import Cluster, NodeShape, Partition
from hpcwdl.scheduler.records import Record, least, names, number
from hpcwdl.scheduler.rights import Qos, Right, Rights
from hpcwdl.units import MIB, parse_duration

_GPUS = re.compile(r"(?:^|,)gpu(?::(?!no_consume)([^:,(]+))?(?::no_consume)?:(\d+)(?=[(,]|$)")
_DOWN = "it is down"


class User(Struct, frozen=True):
    """A user's name and Unix groups."""

    name: str
    groups: frozenset[str]


def current_user() -> User:
    """Where the name service does not know an id, the number stands in, as it does for Slurm."""
    name, groups = str(os.getuid()), set()
    with suppress(KeyError):
        name = pwd.getpwuid(os.getuid()).pw_name
    for group_id in {os.getgid(), *os.getgroups()}:
        groups.add(str(group_id))
        with suppress(KeyError):
            groups.add(grp.getgrgid(group_id).gr_name)
    return User(name, frozenset(groups))


def survey(
    config: Record, partitions: Sequence[Record], nodes: Sequence[Record], user: User, rights: Rights
) -> Cluster:
    view = _View(config, partitions, nodes, user, rights)
    found = [view.partition(record) for record in partitions]
    if all(partition.closed for partition in found):
        # The whole cluster is in maintenance: jobs are accepted, and wait.
        found = [replace(each, closed=None) if each.closed == _DOWN else each for each in found]
    max_tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    usual = [right for right in rights.held if right.is_usual]
    return Cluster(
        name=config.get("ClusterName", ""),
        partitions=tuple(found),
        max_array_size=least(number(config, "MaxArraySize"), int(max_tasks[1]) if max_tasks else None) or 0,
        max_job_count=number(config, "MaxJobCount"),
        max_submit_jobs=_most([right.max_submit_jobs for right in usual]) or None,
        booted=number(config, "BOOT_TIME") or 0,
        controller=f"{config.get('SlurmctldHost[0]', '')}:{config.get('SlurmctldPort', '')}",
    )


class _View:
    """Works out each partition as it applies to one user."""

    def __init__(
        self,
        config: Record,
        partitions: Sequence[Record],
        nodes: Sequence[Record],
        user: User,
        rights: Rights,
    ) -> None:
        self._config, self._user, self._rights = config, user, rights
        self._shapes: dict[str, dict[NodeShape, None]] = defaultdict(dict)
        self._outranked: set[str] = set()
        tiers = {record["PartitionName"]: number(record, "PriorityTier") or 0 for record in partitions}
        for node in nodes:
            if "FUTURE" not in node.get("State", ""):
                shape, homes = _shape(node), names(node, "Partitions")
                top = max((tiers.get(name, 0) for name in homes), default=0)
                self._outranked.update(name for name in homes if tiers.get(name, 0) < top)
                for name in homes:
                    self._shapes[name][shape] = None

    def partition(self, record: Record) -> Partition:
        name = record["PartitionName"]
        own_qos = self._rights.qos.get(record.get("QoS", ""), Qos(""))
        usable = [right for right in self._rights.held if _admits(record, right)]
        accounts = {right.accounts[0]: right.default_account for right in usable}
        qos = {right.qos.name for right in usable if right.qos}
        ways: Sequence[Right | None] = [*usable] or [None]
        return Partition(
            name=name,
            shapes=tuple(dict.fromkeys(_within_limits(shape, record) for shape in self._shapes[name])),
            default=record.get("Default") == "YES",
            max_time=_most([_max_time(record, own_qos, right) for right in ways]),
            default_time=_default_time(record, own_qos, usable),
            exclusive=self._is_exclusive(record),
            preemptible=self._is_preemptible(record, usable),
            closed=self._why_closed(record, usable),
            max_submit_jobs=own_qos.max_submit_jobs,
            needs_account=() if any(accounts.values()) else tuple(sorted(accounts)),
            needs_qos=() if any(right.default_qos for right in usable) else tuple(sorted(qos)),
        )

    def _is_exclusive(self, record: Record) -> bool:
        return (
            record.get("OverSubscribe") == "EXCLUSIVE"
            or record.get("Exclusive") in ("NODE", "TOPO")
            or self._config.get("SelectType") == "select/linear"
        )

    def _is_preemptible(self, record: Record, usable: Sequence[Right]) -> bool:
        """Whether jobs there can be killed for others. Being suspended loses no work."""
        kind = self._config.get("PreemptType", "")
        modes = names(self._config if kind == "preempt/qos" else record, "PreemptMode")
        if not {"REQUEUE", "CANCEL"} & set(modes):
            return False
        if kind == "preempt/qos":
            return bool(usable) and all(right.qos and right.qos.preemptible for right in usable)
        return kind == "preempt/partition_prio" and record["PartitionName"] in self._outranked

    def _why_closed(self, record: Record, usable: Sequence[Right]) -> str | None:
        root = self._user.name == "root"
        groups = names(record, "AllowGroups")
        in_group = root or not groups or bool({"ALL", *self._user.groups} & set(groups))
        reasons = {
            "it has no nodes": not self._shapes[record["PartitionName"]],
            "it takes no new jobs": record.get("State") in ("DRAIN", "INACTIVE"),
            "only root may use it": record.get("RootOnly") == "YES" and not root,
            "root may not use it": record.get("DisableRootJobs") == "YES" and root,
            f"it is for the groups {', '.join(groups)}": not in_group,
            "it admits none of your accounts and QOS": self._rights.held and not usable,
            "it is for jobs on several nodes": (number(record, "MinNodes") or 0) > 1,
            _DOWN: record.get("State") == "DOWN",
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def _shape(node: Record) -> NodeShape:
    gpus: Counter[str] = Counter()
    for kind, count in _GPUS.findall(node.get("Gres", "")):
        gpus[kind] += int(count)
    return NodeShape(
        cpu=number(node, "CPUEfctv") or number(node, "CPUTot") or 0,
        memory=((number(node, "RealMemory") or 0) - (number(node, "MemSpecLimit") or 0)) * MIB,
        gpus=tuple(sorted(gpus.items())),
        features=tuple(sorted(names(node, "AvailableFeatures"))),
        tmp=(number(node, "TmpDisk") or 0) * MIB,
    )


def _within_limits(shape: NodeShape, partition: Record) -> NodeShape:
    cpu = min(shape.cpu, number(partition, "MaxCPUsPerNode") or shape.cpu)
    mebibytes = number(partition, "MaxMemPerNode") or (number(partition, "MaxMemPerCPU") or 0) * cpu
    return replace(shape, cpu=cpu, memory=min(shape.memory, mebibytes * MIB or shape.memory))


def _admits(partition: Record, right: Right) -> bool:
    return (
        right.partition in (None, partition["PartitionName"])
        and right.max_submit_jobs != 0
        and _lets_in(partition, "Accounts", right.accounts)
        and (not right.qos or _lets_in(partition, "Qos", [right.qos.name]))
    )


def _lets_in(partition: Record, kind: str, held: Sequence[str]) -> bool:
    allowed = names(partition, f"Allow{kind}")
    if allowed and allowed != ["ALL"]:
        return any(name in allowed for name in held)
    return not any(name in names(partition, f"Deny{kind}") for name in held)


def _max_time(partition: Record, own_qos: Qos, right: Right | None) -> int | None:
    job_qos = (right and right.qos) or Qos("")
    limit = own_qos.max_time or (right.max_time if right else None)
    if "OverPartQOS" in job_qos.flags:
        limit = job_qos.max_time or limit
    return limit if "PartitionTimeLimit" in job_qos.flags else least(limit, _seconds(partition, "MaxTime"))


def _default_time(partition: Record, own_qos: Qos, usable: Sequence[Right]) -> int | None:
    """Slurm falls back on an account's or QOS's limit even above the partition's; the job then hangs."""
    if "DefaultTime" in partition:
        return _seconds(partition, "DefaultTime")
    usual = [right for right in usable if right.is_usual] or usable
    limited = [right for right in usual if right.max_time or own_qos.max_time]
    return least(*(_max_time(partition, own_qos, right) for right in limited))


def _seconds(record: Record, field: str) -> int | None:
    return parse_duration(record[field]) if field in record else None


def _most(limits: Sequence[int | None]) -> int | None:
    """The most generous, so that nothing is ruled out that some account or QOS allows."""
    return None if None in limits else max((limit or 0 for limit in limits), default=None)
