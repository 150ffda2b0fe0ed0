"""What one partition offers a request, under the site's settings for it."""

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


class Give(IntEnum):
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


class Offer:
    """One partition under the site's settings for it. It fits a request, or says why it cannot."""

    def __init__(self, site: Site, partition: Partition, own: PartitionSettings) -> None:
        self.site = site
        self.partition = partition
        self.own = own
        self.name = partition.name
        self.preemptible = first_set(own.preemptible, partition.preemptible)
        self.clamps = first_set(own.clamp, site.limits.clamp)
        self.gpu_option = own.gpu_option or site.slurm.gpu_option
        self.shapes = (_ANY_NODE,) if partition.nodes_unknown else partition.shapes
        if own.gpu_option == "none":  # the nodes have GPUs that Slurm does not count
            self.shapes = tuple(replace(shape, gpus=shape.gpus or _ANY_NODE.gpus) for shape in self.shapes)
        by_name = "gpu" in self.name.lower()
        self.only_gpu_nodes = by_name if partition.nodes_unknown else all(shape.gpus for shape in self.shapes)
        self.gpu_types = {kind.lower(): kind for shape in partition.shapes for kind, _ in shape.gpus if kind}
        # Nodes whose memory Slurm was never told report 1 MiB, and any --mem would be refused.
        self.unmetered = all(shape.memory <= MIB for shape in self.shapes)
        site_time = first_set(own.max_time, site.limits.max_time)
        limits = [max(limit // 60 * 60, 60) for limit in (partition.max_time, site_time) if limit]
        self.max_time: float = min(limits, default=math.inf)

    def unread(self) -> "Offer":
        """Without those of its rules that `sbatch --test-only` checks, in case we have misread them."""
        partition = self.partition
        partition = replace(
            partition,
            closed=None if partition.doubtful else partition.closed,
            accesses=tuple(
                replace(each, barred=None) if each.doubtful else each for each in partition.accesses
            ),
            needs_reservation=False,
            nodes_unknown=True,
        )
        return Offer(self.site, partition, self.own)

    def fit(self, request: Request, give: Give) -> Fit | None:
        """The placement that keeps most of the request, if a node can hold it."""
        wanted, least = self.wanted(request), self._least(request, give)
        gpu_type = self._gpu_type(request, give)
        best = None
        for room in self._rooms(request, gpu_type) if not self._unmet(request) else ():
            if all(have >= need for have, need in zip(room, least, strict=True)):
                size = Size(*map(min, room, wanted))  # type: ignore[arg-type]
                share = math.prod(got / asked for got, asked in zip(size, wanted, strict=True) if asked)
                if best is None or share > best.share:
                    best = Fit(self._placement(request, size, gpu_type, room.time), share)
        return best

    def wanted(self, request: Request) -> Size:
        """The request with its defaults, in whole MiB and minutes."""
        site, own = self.site, self.own
        memory = request.memory or first_set(own.default_memory, site.defaults.memory)
        time = request.time or first_set(own.default_time, site.defaults.time) or 0
        asks_tmp = first_set(own.request_tmp, site.slurm.request_tmp)
        return Size(
            cpu=request.cpu or first_set(own.default_cpu, site.defaults.cpu),
            memory=_round_up(max(memory, first_set(own.min_memory, site.limits.min_memory), 1), MIB),
            time=_round_up(time, 60),
            gpus=request.gpus,
            tmp=_round_up(sum(size for _, size in request.disks), MIB) if asks_tmp else 0,
        )

    def barrier(self, request: Request) -> str | None:
        """Why this user cannot run here, however small the request."""
        partition, access = self.partition, self.access(request)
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
        """That of the account and QOS which the request would run under, where Slurm shows it."""
        account, qos = (self._account(request) or "").lower(), (self._qos(request) or "").lower()
        for each in self.partition.accesses:
            same_account = each.account.lower() == account if account else each.default_account
            same_qos = (each.qos or qos).lower() == qos if qos else each.default_qos
            if same_account and same_qos:
                return each
        return None

    def raised(self, request: Request) -> Request:
        """The request with the least that the QOS demands."""
        for bound in self._unmet(request):
            request = replace(request, **{bound.resource: bound.amount})
            request = replace(request, gpu_type=bound.gpu_type or request.gpu_type)
        return request

    def shortfall(self, request: Request) -> str:
        """Why `fit` finds nothing, with the limit that is in the way or the largest on offer."""
        wanted, gpu_type = self.wanted(request), self._gpu_type(request, Give.NOTHING)
        for bound in self._unmet(request):
            return f"demands at least {_show_bound(bound)}"
        for bound in self._maxima(request, gpu_type):
            if getattr(wanted, bound.resource) > bound.amount:
                return f"allows you at most {_show_bound(bound)}"
            if all(self._takes_too_much(shape, bound) for shape in self.shapes):
                return f"gives whole nodes, but allows you at most {_show_bound(bound)}"
        rooms = self._rooms(request, gpu_type)
        if not rooms:
            constraint = self._constraint(request)
            return f"has no node with the features {constraint}" if self.shapes else "has no nodes"
        rooms = [room._replace(tmp=room.tmp if wanted.tmp else 0) for room in rooms]
        largest = [room for room in rooms if not any(_exceeds(other, room) for other in rooms)]
        text = "offers at most " + ", or ".join(
            show_resources(room, say_no_gpu=wanted.gpus > 0) for room in dict.fromkeys(largest)
        )
        if wanted.gpus and gpu_type and self.gpu_types:
            text += f" of type {gpu_type} (its types: {', '.join(self.gpu_types.values())})"
        return text

    def _least(self, request: Request, give: Give) -> Size:
        wanted = self.wanted(request)
        if give is Give.NOTHING:
            return wanted
        if give is Give.ANYTHING:
            return Size(cpu=1, memory=MIB, time=0, gpus=min(wanted.gpus, 1), tmp=0)
        return wanted._replace(
            cpu=request.cpu or 1, memory=request.memory or MIB, time=wanted.time if request.time else 0
        )

    def _rooms(self, request: Request, gpu_type: str | None) -> list[Size]:
        constraint = self._constraint(request)
        maxima, rooms = self._maxima(request, gpu_type), []
        for shape in self.shapes:
            has_features = self.partition.nodes_unknown or satisfies(shape.features, constraint or "")
            if has_features and not any(self._takes_too_much(shape, bound) for bound in maxima):
                room = self._room(shape, gpu_type)._asdict()
                for bound in maxima:
                    room[bound.resource] = min(room[bound.resource], bound.amount)
                rooms.append(Size(**room))
        return rooms

    def _bounds(self, request: Request) -> tuple[Bound, ...]:
        return access.bounds if (access := self.access(request)) else ()

    def _maxima(self, request: Request, gpu_type: str | None) -> list[Bound]:
        counted = ("", (gpu_type or "").lower())
        return [each for each in self._bounds(request) if not each.is_minimum and each.gpu_type in counted]

    def _unmet(self, request: Request) -> list[Bound]:
        """A job that gets a whole node has its CPUs and GPUs, whatever it asked for."""
        minima = [each for each in self._bounds(request) if each.is_minimum]
        counted = [each for each in minima if each.resource == "memory" or not self.partition.exclusive]
        return [each for each in counted if getattr(self.wanted(request), each.resource) < each.amount]

    def _takes_too_much(self, shape: NodeShape, bound: Bound) -> bool:
        shapes = self.partition.shapes if self.partition.nodes_unknown else (shape,)
        cpu = min((each.cpu for each in shapes), default=0)
        return self.partition.exclusive and bound.resource == "cpu" and cpu > bound.amount

    def _room(self, shape: NodeShape, gpu_type: str | None) -> Size:
        own, limits = self.own, self.site.limits
        gpus = sum(count for kind, count in shape.gpus if gpu_type in (None, kind) or count == _NO_LIMIT)
        memory = _NO_LIMIT if self.unmetered else shape.memory
        return Size(
            cpu=min(shape.cpu, first_set(own.max_cpu, first_set(limits.max_cpu, shape.cpu))),
            memory=min(memory, first_set(own.max_memory, first_set(limits.max_memory, memory))) // MIB * MIB,
            time=self.max_time,
            gpus=min(gpus, first_set(own.max_gpus, first_set(limits.max_gpus, gpus))),
            tmp=shape.tmp // MIB * MIB,
        )

    def _gpu_type(self, request: Request, give: Give) -> str | None:
        """Slurm's name for the type that the task wants; None for any."""
        asked = (request.gpu_type or "").lower()
        if not (request.gpus and asked):
            return None
        names = {name.lower(): kind for name, kind in (self.site.gpu_types | self.own.gpu_types).items()}
        if asked in names:
            return self.gpu_types.get(names[asked].lower(), names[asked]) or None
        if asked in self.gpu_types:
            return self.gpu_types[asked]
        model = re.sub(r"^(nvidia[-_ ])?(tesla[-_ ])?", "", asked)
        # A slice of a GPU has a fraction of its memory, so only the slice's own name gets one.
        whole = {name: kind for name, kind in self.gpu_types.items() if not _MIG_SLICE.search(name)}
        is_untyped = not (self.gpu_types or self.partition.nodes_unknown)
        if give is not Give.NOTHING and (model != asked or is_untyped):
            return None if whole == self.gpu_types else next(iter(whole.values()), asked)
        alike = (kind for name, kind in whole.items() if model in (name, *re.split("[-_]", name)))
        return next(alike, asked)

    def _account(self, request: Request) -> str | None:
        """In a request, None stands for the site's choice and "" for Slurm's. So too for the QOS."""
        return first_set(request.account, first_set(self.own.account, self.site.defaults.account)) or None

    def _qos(self, request: Request) -> str | None:
        only_choice = self.partition.needs_qos[0] if len(self.partition.needs_qos) == 1 else None
        return first_set(request.qos, first_set(self.own.qos, self.site.defaults.qos)) or only_choice

    def _constraint(self, request: Request) -> str | None:
        return request.constraint or first_set(self.own.constraint, self.site.defaults.constraint) or None

    def _unasked_time(self, most: float) -> int | None:
        """Slurm's own default is spelt out where we know it, since Slurm can pick one that never starts."""
        if default := self.partition.default_time:
            return int(min(_round_up(default, 60), most))
        return int(most) if most < (self.partition.max_time or math.inf) else None

    def _placement(self, request: Request, size: Size, gpu_type: str | None, most_time: float) -> Placement:
        site, own = self.site, self.own
        options = (*site.slurm.sbatch_options, *own.sbatch_options)
        gpu_option = self.gpu_option
        if gpu_option == "gres" and any(option.startswith("--gres=") for option in options):
            gpu_option = "gpus-per-node"  # sbatch keeps only the last --gres
        return Placement(
            partition=self.name,
            cpu=size.cpu,
            memory=size.memory,
            time=int(size.time) or self._unasked_time(most_time),
            gpus=size.gpus,
            gpu_type=gpu_type,
            tmp=size.tmp,
            account=self._account(request),
            qos=self._qos(request),
            constraint=self._constraint(request),
            memory_option="none" if self.unmetered else own.memory_option or site.slurm.memory_option,
            gpu_option=gpu_option,
            options=options,
            preemptible=self.preemptible,
            reservation=site.defaults.reservation or None,
            excluded_nodes=self.partition.foreign_nodes,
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
    """For a job of one node, where counts mean nothing and brackets are parentheses."""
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
