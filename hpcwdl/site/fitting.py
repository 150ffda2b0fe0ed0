"""Fitting a request to one partition's nodes and limits, or saying why it does not fit."""

import math
import re
from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Access, Bound, NodeShape, Partition, Placement
from hpcwdl.site.lookup import first_set
from hpcwdl.site.settings import PartitionSettings, Site
from hpcwdl.units import MIB, show_duration, show_size

_NO_LIMIT = 2**60  # bytes, or a count
_ANY_NODE = NodeShape(_NO_LIMIT, _NO_LIMIT, (("", _NO_LIMIT),), tmp=_NO_LIMIT)
_MIG_SLICE = re.compile(r"\dg\.\d+gb")  # as in a100_1g.10gb


class Reduce(IntEnum):
    """How much of a request may be reduced or dropped so that it fits."""

    NOTHING = 0
    DEFAULTS = 1  # what the task did not ask for itself, and a cloud's name for a GPU
    ANYTHING = 2


class Size(NamedTuple):
    """Amounts of each resource: those that a request wants, or those that a node has room for."""

    cpu: int
    memory: int
    time: float  # infinite where there is no limit, and 0 where none is asked for
    gpus: int
    tmp: int


class Fit(NamedTuple):
    """A placement on one partition, and how much of the request it meets."""

    placement: Placement
    share: float  # of the request that it keeps; 1 is all


class SitePartition:
    """One partition: Slurm's description of it (`slurm`) and its table in the site file (`table`)."""

    def __init__(self, site: Site, partition: Partition, table: PartitionSettings) -> None:
        self.site = site
        self.slurm = partition
        self.table = table
        self.name = partition.name
        self.preemptible = first_set(table.preemptible, partition.preemptible)
        self.clamps = first_set(table.clamp, site.limits.clamp)
        self.gpu_option = table.gpu_option or site.slurm.gpu_option
        self.shapes = (_ANY_NODE,) if partition.nodes_unknown else partition.shapes
        if table.gpu_option == "none":  # the nodes have GPUs that Slurm does not count
            self.shapes = tuple(replace(shape, gpus=shape.gpus or _ANY_NODE.gpus) for shape in self.shapes)
        by_name = "gpu" in self.name.lower()
        self.only_gpu_nodes = by_name if partition.nodes_unknown else all(shape.gpus for shape in self.shapes)
        self.gpu_types = {kind.lower(): kind for shape in partition.shapes for kind, _ in shape.gpus if kind}
        # Nodes whose memory Slurm was never told report 1 MiB, and any --mem would be refused.
        self.memory_unknown = all(shape.memory <= MIB for shape in self.shapes)
        site_time = first_set(table.max_time, site.limits.max_time)
        limits = [max(limit // 60 * 60, 60) for limit in (partition.max_time, site_time) if limit]
        self.max_time: float = min(limits, default=math.inf)

    def without_uncertain_rules(self) -> "SitePartition":
        """A copy without the rules that `sbatch --test-only` checks itself, in case we have misread them."""
        partition = self.slurm
        partition = replace(
            partition,
            closed=None if partition.doubtful else partition.closed,
            accesses=tuple(
                replace(each, barred=None) if each.doubtful else each for each in partition.accesses
            ),
            needs_reservation=False,
            nodes_unknown=True,
        )
        return SitePartition(self.site, partition, self.table)

    def fit(self, request: Request, reduce: Reduce) -> Fit | None:
        """The placement that keeps most of the request, if a node can hold it."""
        wanted, least = self.wanted(request), self._least(request, reduce)
        gpu_type = self._gpu_type(request, reduce)
        best = None
        for capacity in self._capacities(request, gpu_type) if not self._unmet_minimums(request) else ():
            if all(have >= need for have, need in zip(capacity, least, strict=True)):
                size = Size(*map(min, capacity, wanted))  # type: ignore[arg-type]
                share = math.prod(got / asked for got, asked in zip(size, wanted, strict=True) if asked)
                if best is None or share > best.share:
                    best = Fit(self._placement(request, size, gpu_type, capacity.time), share)
        return best

    def wanted(self, request: Request) -> Size:
        """The request with its defaults, in whole MiB and minutes."""
        site, table = self.site, self.table
        memory = request.memory or first_set(table.default_memory, site.defaults.memory)
        time = request.time or first_set(table.default_time, site.defaults.time) or 0
        asks_tmp = first_set(table.request_tmp, site.slurm.request_tmp)
        return Size(
            cpu=request.cpu or first_set(table.default_cpu, site.defaults.cpu),
            memory=_round_up(max(memory, first_set(table.min_memory, site.limits.min_memory), 1), MIB),
            time=_round_up(time, 60),
            gpus=request.gpus,
            tmp=_round_up(sum(size for _, size in request.disks), MIB) if asks_tmp else 0,
        )

    def why_barred(self, request: Request) -> str | None:
        """Why this user cannot run here, however small the request."""
        partition, access = self.slurm, self.access(request)
        # Another account may be another budget, so we never pick one for the user.
        needs = [
            f"needs --{option} {' or '.join(admitted)}"
            for option, admitted, given in (
                ("account", partition.needs_account, self._account(request)),
                ("qos", partition.needs_qos, self._qos(request)),
            )
            if admitted and (given or "").lower() not in map(str.lower, admitted)
        ]
        if access and access.barred:
            return " and ".join([access.barred, *needs])
        if partition.closed:
            return f"is closed to you: {partition.closed}"
        if needs and not access:
            return needs[0]
        if reservation := self.site.defaults.reservation:
            return f"has no node of the reservation {reservation}" if partition.outside_reservation else None
        return "needs --reservation" if partition.needs_reservation else None

    def access(self, request: Request) -> Access | None:
        """The rights of the account and QOS that the request would run under, where Slurm shows them."""
        account, qos = (self._account(request) or "").lower(), (self._qos(request) or "").lower()
        for each in self.slurm.accesses:
            same_account = each.account.lower() == account if account else each.default_account
            same_qos = (each.qos or qos).lower() == qos if qos else each.default_qos
            if same_account and same_qos:
                return each
        return None

    def with_minimums(self, request: Request) -> Request:
        """The request, raised to the least that the QOS demands."""
        for bound in self._unmet_minimums(request):
            request = replace(request, **{bound.resource: bound.amount})
            request = replace(request, gpu_type=bound.gpu_type or request.gpu_type)
        return request

    def why_no_fit(self, request: Request) -> str:
        """Why `fit` finds nothing: the limit that is in the way, or the largest request that would fit."""
        wanted, gpu_type = self.wanted(request), self._gpu_type(request, Reduce.NOTHING)
        for bound in self._unmet_minimums(request):
            return f"demands at least {_show_bound(bound)}"
        for bound in self._maxima(request, gpu_type):
            if getattr(wanted, bound.resource) > bound.amount:
                return f"allows you at most {_show_bound(bound)}"
            if all(self._whole_node_exceeds(shape, bound) for shape in self.shapes):
                return f"gives whole nodes, but allows you at most {_show_bound(bound)}"
        capacities = self._capacities(request, gpu_type)
        if not capacities:
            constraint = self._constraint(request)
            return f"has no node with the features {constraint}" if self.shapes else "has no nodes"
        capacities = [capacity._replace(tmp=capacity.tmp if wanted.tmp else 0) for capacity in capacities]
        largest = [
            capacity for capacity in capacities if not any(_exceeds(other, capacity) for other in capacities)
        ]
        text = "offers at most " + ", or ".join(
            show_resources(capacity, say_no_gpu=wanted.gpus > 0) for capacity in dict.fromkeys(largest)
        )
        if wanted.gpus and gpu_type and self.gpu_types:
            text += f" of type {gpu_type} (its types: {', '.join(self.gpu_types.values())})"
        return text

    def _least(self, request: Request, reduce: Reduce) -> Size:
        """The smallest size that the request may be reduced to."""
        wanted = self.wanted(request)
        if reduce is Reduce.NOTHING:
            return wanted
        if reduce is Reduce.ANYTHING:
            return Size(cpu=1, memory=MIB, time=0, gpus=min(wanted.gpus, 1), tmp=0)
        return wanted._replace(
            cpu=request.cpu or 1, memory=request.memory or MIB, time=wanted.time if request.time else 0
        )

    def _capacities(self, request: Request, gpu_type: str | None) -> list[Size]:
        """The most that one job can have on each kind of node with the right features."""
        constraint = self._constraint(request)
        maxima, capacities = self._maxima(request, gpu_type), []
        for shape in self.shapes:
            has_features = self.slurm.nodes_unknown or satisfies(shape.features, constraint or "")
            if has_features and not any(self._whole_node_exceeds(shape, bound) for bound in maxima):
                capacity = self._capacity(shape, gpu_type)._asdict()
                for bound in maxima:
                    capacity[bound.resource] = min(capacity[bound.resource], bound.amount)
                capacities.append(Size(**capacity))
        return capacities

    def _bounds(self, request: Request) -> tuple[Bound, ...]:
        return access.bounds if (access := self.access(request)) else ()

    def _maxima(self, request: Request, gpu_type: str | None) -> list[Bound]:
        counted = ("", (gpu_type or "").lower())
        return [each for each in self._bounds(request) if not each.is_minimum and each.gpu_type in counted]

    def _unmet_minimums(self, request: Request) -> list[Bound]:
        """The minimums that the request is below. A whole node's CPUs and GPUs count, whatever was asked."""
        minima = [each for each in self._bounds(request) if each.is_minimum]
        counted = [each for each in minima if each.resource == "memory" or not self.slurm.exclusive]
        return [each for each in counted if getattr(self.wanted(request), each.resource) < each.amount]

    def _whole_node_exceeds(self, shape: NodeShape, bound: Bound) -> bool:
        shapes = self.slurm.shapes if self.slurm.nodes_unknown else (shape,)
        cpu = min((each.cpu for each in shapes), default=0)
        return self.slurm.exclusive and bound.resource == "cpu" and cpu > bound.amount

    def _capacity(self, shape: NodeShape, gpu_type: str | None) -> Size:
        table, limits = self.table, self.site.limits
        gpus = sum(count for kind, count in shape.gpus if gpu_type in (None, kind) or count == _NO_LIMIT)
        memory = _NO_LIMIT if self.memory_unknown else shape.memory
        return Size(
            cpu=min(shape.cpu, first_set(table.max_cpu, first_set(limits.max_cpu, shape.cpu))),
            memory=min(memory, first_set(table.max_memory, first_set(limits.max_memory, memory)))
            // MIB
            * MIB,
            time=self.max_time,
            gpus=min(gpus, first_set(table.max_gpus, first_set(limits.max_gpus, gpus))),
            tmp=shape.tmp // MIB * MIB,
        )

    def _gpu_type(self, request: Request, reduce: Reduce) -> str | None:
        """Slurm's name for the type that the task wants; None for any."""
        asked = (request.gpu_type or "").lower()
        if not (request.gpus and asked):
            return None
        names = {name.lower(): kind for name, kind in (self.site.gpu_types | self.table.gpu_types).items()}
        if asked in names:
            return self.gpu_types.get(names[asked].lower(), names[asked]) or None
        if asked in self.gpu_types:
            return self.gpu_types[asked]
        model = re.sub(r"^(nvidia[-_ ])?(tesla[-_ ])?", "", asked)
        # A slice of a GPU has a fraction of its memory, so only the slice's own name gets one.
        whole = {name: kind for name, kind in self.gpu_types.items() if not _MIG_SLICE.search(name)}
        is_untyped = not (self.gpu_types or self.slurm.nodes_unknown)
        if reduce is not Reduce.NOTHING and (model != asked or is_untyped):
            return None if whole == self.gpu_types else next(iter(whole.values()), asked)
        alike = (kind for name, kind in whole.items() if model in (name, *re.split("[-_]", name)))
        return next(alike, asked)

    def _account(self, request: Request) -> str | None:
        """In a request, None stands for the site's choice and "" for Slurm's. So too for the QOS."""
        return first_set(request.account, first_set(self.table.account, self.site.defaults.account)) or None

    def _qos(self, request: Request) -> str | None:
        only_choice = self.slurm.needs_qos[0] if len(self.slurm.needs_qos) == 1 else None
        return first_set(request.qos, first_set(self.table.qos, self.site.defaults.qos)) or only_choice

    def _constraint(self, request: Request) -> str | None:
        return request.constraint or first_set(self.table.constraint, self.site.defaults.constraint) or None

    def _default_time(self, most: float) -> int | None:
        """The time for a request with none. Slurm's default is given explicitly: it may exceed a limit."""
        if default := self.slurm.default_time:
            return int(min(_round_up(default, 60), most))
        return int(most) if most < (self.slurm.max_time or math.inf) else None

    def _placement(self, request: Request, size: Size, gpu_type: str | None, most_time: float) -> Placement:
        site, table = self.site, self.table
        options = (*site.slurm.sbatch_options, *table.sbatch_options)
        gpu_option = self.gpu_option
        if gpu_option == "gres" and any(option.startswith("--gres=") for option in options):
            gpu_option = "gpus-per-node"  # sbatch keeps only the last --gres
        return Placement(
            partition=self.name,
            cpu=size.cpu,
            memory=size.memory,
            time=int(size.time) or self._default_time(most_time),
            gpus=size.gpus,
            gpu_type=gpu_type,
            tmp=size.tmp,
            account=self._account(request),
            qos=self._qos(request),
            constraint=self._constraint(request),
            memory_option="none" if self.memory_unknown else table.memory_option or site.slurm.memory_option,
            gpu_option=gpu_option,
            options=options,
            preemptible=self.preemptible,
            reservation=site.defaults.reservation or None,
            excluded_nodes=self.slurm.foreign_nodes,
        )


def show_resources(size: Size, *, say_no_gpu: bool = False) -> str:
    memory = "any memory" if size.memory == _NO_LIMIT else show_size(size.memory)
    parts = ["any CPUs" if size.cpu == _NO_LIMIT else f"{size.cpu} CPU{'s' * (size.cpu != 1)}", memory]
    if 0 < size.tmp < _NO_LIMIT:
        parts.append(f"{show_size(size.tmp)} of disk")
    if 0 < size.time < math.inf:
        parts.append(show_duration(size.time))
    if (size.gpus or say_no_gpu) and size.gpus < _NO_LIMIT:
        parts.append(f"{size.gpus or 'no'} GPU{'s' * (size.gpus != 1)}")
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def _show_bound(bound: Bound) -> str:
    amount, plural = bound.amount, "s" * (bound.amount != 1)
    shown = {
        "cpu": f"{amount} CPU{plural}",
        "gpus": f"{amount} {bound.gpu_type}{' ' * bool(bound.gpu_type)}GPU{plural}",
        "memory": show_size(amount),
        "time": show_duration(amount),
    }
    return f"{shown[bound.resource]} ({bound.limit} of {bound.owner})"


def _exceeds(one: Size, other: Size) -> bool:
    return one != other and all(a >= b for a, b in zip(one, other, strict=True))


def _round_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Whether features meet a --constraint. For one node, counts mean nothing and brackets only group."""
    tokens = re.findall(r"[][()&|,]|[^][()&|,]+", re.sub(r"\*\d+", "", constraint))
    return _evaluate(iter(tokens), features, depth=0)


def _evaluate(tokens: Iterator[str], features: Collection[str], depth: int) -> bool:
    # Slurm reads the operators from left to right; neither binds tighter.
    result, either = True, False
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            either = token == "|"
            continue
        nested = token in ("(", "[") and depth < 10
        term = _evaluate(tokens, features, depth + 1) if nested else token in features
        result = (result or term) if either else (result and term)
    return result
