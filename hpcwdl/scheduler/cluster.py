"""Slurm's settings, partitions and nodes, put together as the cluster that one user sees."""

import grp
import os
import pwd
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.scheduler.protocol import Access, Bound, Cluster, NodeShape, Partition
from hpcwdl.scheduler.records import Record, least, names, number
from hpcwdl.scheduler.rights import Qos, Right, Rights, in_force
from hpcwdl.units import MIB, parse_duration

_GPUS = re.compile(r"(?:^|,)gpu(?::(?!no_consume)([^:,(]+))?(?::no_consume)?:(\d+)(?=[(,]|$)")
_PAUSED = {"DOWN": "is down", "DRAIN": "is drained", "INACTIVE": "is inactive"}
# From this release, a partition that admits an account admits those below it.
_NESTED_ACCOUNTS_SINCE = (23, 2)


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
    config: Record,
    partitions: Sequence[Record],
    nodes: Sequence[Record] | None,
    user: User,
    rights: Rights,
    reserved: Collection[str] = (),
) -> Cluster:
    """The cluster as this user can use it.

    `nodes` is None where Slurm does not show them. `reserved` names those that the run must keep to.
    """
    view = _View(config, partitions, nodes, user, rights, reserved)
    found = [view.partition(record) for record in partitions]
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
        has_submit_plugin="JobSubmitPlugins" in config,
    )


class _View:
    """Works out each partition as it applies to one user."""

    def __init__(
        self,
        config: Record,
        partitions: Sequence[Record],
        nodes: Sequence[Record] | None,
        user: User,
        rights: Rights,
        reserved: Collection[str],
    ) -> None:
        self._config, self._user, self._rights = config, user, rights
        self._nodes_unknown, self._reserved = nodes is None, frozenset(reserved)
        self._nodes: dict[str, list[Record]] = defaultdict(list)
        self._outranked: set[str] = set()
        tiers = {record["PartitionName"]: number(record, "PriorityTier") or 0 for record in partitions}
        for node in nodes or ():
            if "FUTURE" not in node.get("State", ""):
                homes = names(node, "Partitions")
                top = max((tiers.get(name, 0) for name in homes), default=0)
                self._outranked.update(name for name in homes if tiers.get(name, 0) < top)
                for name in homes:
                    self._nodes[name].append(node)

    def partition(self, record: Record) -> Partition:
        name = record["PartitionName"]
        own_qos = self._rights.qos.get(record.get("QoS", ""), Qos(""))
        accesses = [(right, self._access(record, own_qos, right)) for right in self._rights_on(name)]
        usable = [right for right, access in accesses if right.granted and not access.barred]
        nodes = self._nodes[name]
        shapes = dict.fromkeys(_shape(node) for node in nodes if not _is_foreign(node))
        certain, doubtful = self._why_unfit(record), self._why_closed(record, usable)
        accounts = {right.accounts[0]: right.default_account for right in usable}
        qos = {right.qos.name for right in usable if right.qos}
        ways: Sequence[Right | None] = [*usable] or [None]
        return Partition(
            name=name,
            shapes=tuple(dict.fromkeys(_within_limits(shape, record) for shape in shapes)),
            default=record.get("Default") == "YES",
            max_time=_most([_max_time(record, own_qos, right) for right in ways]),
            default_time=_default_time(record, own_qos, usable),
            exclusive=self._is_exclusive(record),
            preemptible=self._is_preemptible(record, usable),
            closed=certain or doubtful,
            max_submit_jobs=own_qos.max_submit_jobs,
            needs_account=() if any(accounts.values()) else tuple(sorted(accounts)),
            needs_qos=() if any(right.default_qos for right in usable) else tuple(sorted(qos)),
            accesses=tuple(access for _, access in accesses),
            doubtful=bool(doubtful and not certain),
            paused=_PAUSED.get(record.get("State", "")),
            hidden=record.get("Hidden") == "YES",
            needs_reservation=record.get("ReqResv") == "YES",
            outside_reservation=bool(self._reserved and nodes)
            and self._reserved.isdisjoint(node.get("NodeName") for node in nodes),
            nodes_unknown=self._nodes_unknown,
            foreign_nodes=tuple(node["NodeName"] for node in nodes if _is_foreign(node)),
            nodes=sum(not _is_foreign(node) for node in nodes),
            has_other_hosts=not all(map(_is_this_host, nodes)),
        )

    def _rights_on(self, partition: str) -> list[Right]:
        """An association for this very partition replaces the account's general one."""
        own = [right for right in self._rights.held if right.partition == partition]
        replaced = {right.accounts[0] for right in own}
        general = [right for right in self._rights.held if right.partition is None]
        return own + [right for right in general if right.accounts[0] not in replaced]

    def _access(self, record: Record, own_qos: Qos, right: Right) -> Access:
        account, qos = right.accounts[0], right.qos
        bounds = self._bounds(own_qos, right)
        release = tuple(map(int, re.findall(r"\d+", self._config.get("SLURM_VERSION", ""))[:2]))
        lineage = right.accounts if release >= _NESTED_ACCOUNTS_SINCE else right.accounts[:1]
        barred, doubtful = None, False
        if frozen := next(filter(_stops_every_job, bounds), None):
            barred = f"takes none of your jobs: {frozen.owner} has {frozen.limit}={frozen.amount}"
        elif qos and not _lets_in(record, "Qos", [qos.name]):
            barred = f"does not admit the QOS {qos.name} ({_rule(record, 'Qos')})"
        elif not _lets_in(record, "Accounts", lineage):
            barred = f"does not admit the account {account} ({_rule(record, 'Accounts')})"
            # A lineage that does not reach the root is partly hidden.
            doubtful = right.accounts[-1] != "root" or _lets_in(record, "Accounts", right.accounts)
        kept = () if barred and not doubtful else tuple(each for each in bounds if each.resource != "jobs")
        return Access(
            account,
            qos.name if qos else None,
            right.default_account,
            right.default_qos,
            barred,
            doubtful,
            kept,
        )

    def _bounds(self, own_qos: Qos, right: Right) -> list[Bound]:
        if "limits" not in self._config.get("AccountingStorageEnforce", ""):
            return []
        job_qos = right.qos or Qos("")
        ranked = [job_qos, own_qos] if "OverPartQOS" in job_qos.flags else [own_qos, job_qos]
        walls = [(qos.max_time, f"the QOS {qos.name}") for qos in ranked]
        walls.append((right.max_time, f"the account {right.accounts[0]}"))
        wall = [Bound("MaxWall", owner, "time", seconds) for seconds, owner in walls if seconds][:1]
        return in_force([*(qos.bounds for qos in ranked), right.bounds]) + wall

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

    def _why_unfit(self, record: Record) -> str | None:
        """Why our jobs cannot work on the partition, even though sbatch would accept them."""
        nodes = self._nodes[record["PartitionName"]]
        if nodes and all(map(_is_foreign, nodes)):
            return f"its nodes are {nodes[0]['Arch']}, and hpcwdl is installed for {os.uname().machine}"
        return "it is for jobs on several nodes" if (number(record, "MinNodes") or 0) > 1 else None

    def _why_closed(self, record: Record, usable: Sequence[Right]) -> str | None:
        root = self._user.name == "root"
        groups = names(record, "AllowGroups")
        in_group = root or not groups or bool({"ALL", *self._user.groups} & set(groups))
        reasons = {
            "it has no nodes": not (self._nodes[record["PartitionName"]] or self._nodes_unknown),
            "only root may use it": record.get("RootOnly") == "YES" and not root,
            "root may not use it": record.get("DisableRootJobs") == "YES" and root,
            f"it is for the groups {', '.join(groups)}": not in_group,
            "it admits none of your accounts and QOS": self._rights.held and not usable,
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


def _is_foreign(node: Record) -> bool:
    """Whether the node has another architecture. One that has never been up has not reported its own."""
    return node.get("Arch", machine := os.uname().machine) != machine


def _is_this_host(node: Record) -> bool:
    own = {"localhost", "127", "::1", os.uname().nodename.partition(".")[0]}
    return any(node.get(field, "").partition(".")[0] in own for field in ("NodeHostName", "NodeAddr"))


def _stops_every_job(bound: Bound) -> bool:
    if bound.is_minimum:
        return bound.resource == "jobs" and bound.amount > 1
    return bound.amount == 0 and bound.resource != "gpus"


def _lets_in(partition: Record, kind: str, held: Sequence[str]) -> bool:
    """Whether the partition admits one of these accounts or QOS. Slurm ignores case in their names."""
    allowed, denied = ({*map(str.lower, names(partition, f"{rule}{kind}"))} for rule in ("Allow", "Deny"))
    if allowed and allowed != {"all"}:
        return not allowed.isdisjoint(map(str.lower, held))
    return denied.isdisjoint(map(str.lower, held))


def _rule(partition: Record, kind: str) -> str:
    field = f"Allow{kind}" if partition.get(f"Allow{kind}", "ALL") != "ALL" else f"Deny{kind}"
    return f"{field}={partition[field]}"


def _max_time(partition: Record, own_qos: Qos, right: Right | None) -> int | None:
    job_qos = (right and right.qos) or Qos("")
    limit = own_qos.max_time or (right.max_time if right else None)
    if "OverPartQOS" in job_qos.flags:
        limit = job_qos.max_time or limit
    return limit if "PartitionTimeLimit" in job_qos.flags else least(limit, _seconds(partition, "MaxTime"))


def _default_time(partition: Record, own_qos: Qos, usable: Sequence[Right]) -> int | None:
    """The time to ask for if a task names none. Slurm's own choice can exceed the partition's limit."""
    if "DefaultTime" in partition:
        return _seconds(partition, "DefaultTime")
    usual = [right for right in usable if right.is_usual] or usable
    limited = [right for right in usual if right.max_time or own_qos.max_time]
    return least(*(_max_time(partition, own_qos, right) for right in limited))


def _seconds(record: Record, field: str) -> int | None:
    return parse_duration(record[field]) if field in record else None


def _most(limits: Sequence[int | None]) -> int | None:
    """The highest limit, so that nothing is ruled out that some account or QOS allows. None is no limit."""
    return None if None in limits else max((limit or 0 for limit in limits), default=None)
