"""What one partition offers a request, under the site's settings for it."""

import math
import re
from enum import IntEnum
from typing import NamedTuple, TypeVar

from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import NodeShape, Partition, Placement
from hpcwdl.site.features import satisfies
from hpcwdl.site.settings import PartitionSettings, Site
from hpcwdl.units import MIB, show_duration, show_size

T = TypeVar("T")
_NO_LIMIT = 2**60  # bytes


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


def first_set(preferred: T | None, otherwise: T) -> T:
    return otherwise if preferred is None else preferred


class Offer:
    """One partition under the site's settings for it. It fits a request, or says why it cannot."""

    def __init__(self, site: Site, partition: Partition, own: PartitionSettings) -> None:
        self.site = site
        self.partition = partition
        self.own = own
        self.name = partition.name
        self.preemptible = first_set(own.preemptible, partition.preemptible)
        self.clamps = first_set(own.clamp, site.limits.clamp)
        self.only_gpu_nodes = all(shape.gpus for shape in partition.shapes)
        self.gpu_types = {kind.lower(): kind for shape in partition.shapes for kind, _ in shape.gpus if kind}
        # Nodes whose memory Slurm was never told report 1 MiB, and any --mem would be refused.
        self.unmetered = all(shape.memory <= MIB for shape in partition.shapes)
        site_time = first_set(own.max_time, site.limits.max_time)
        limits = [max(limit // 60 * 60, 60) for limit in (partition.max_time, site_time) if limit]
        self.max_time: float = min(limits, default=math.inf)

    def fit(self, request: Request, give: Give) -> Fit | None:
        """The placement that keeps most of the request, if a node can hold it."""
        wanted, least = self.wanted(request), self._least(request, give)
        gpu_type = self._gpu_type(request, give)
        best = None
        for room in self._rooms(request, gpu_type):
            if all(have >= need for have, need in zip(room, least, strict=True)):
                size = Size(*map(min, room, wanted))  # type: ignore[arg-type]
                share = math.prod(got / asked for got, asked in zip(size, wanted, strict=True) if asked)
                if best is None or share > best.share:
                    best = Fit(self._placement(request, size, gpu_type), share)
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
        partition = self.partition
        if partition.closed:
            return f"is closed to you: {partition.closed}"
        # Another account may be another budget, so we never pick one for the user.
        if partition.needs_account and self._account(request) not in partition.needs_account:
            return f"needs --account {' or '.join(partition.needs_account)}"
        if partition.needs_qos and self._qos(request) not in partition.needs_qos:
            return f"needs --qos {' or '.join(partition.needs_qos)}"
        return None

    def shortfall(self, request: Request) -> str:
        """Why `fit` finds nothing, with the largest on offer."""
        rooms = self._rooms(request, self._gpu_type(request, Give.NOTHING))
        if not rooms:
            constraint = self._constraint(request)
            return f"has no node with the features {constraint}" if self.partition.shapes else "has no nodes"
        wanted = self.wanted(request)
        rooms = [room._replace(tmp=room.tmp if wanted.tmp else 0) for room in rooms]
        largest = [room for room in rooms if not any(_exceeds(other, room) for other in rooms)]
        text = "offers at most " + ", or ".join(
            show_resources(room, say_no_gpu=wanted.gpus > 0) for room in dict.fromkeys(largest)
        )
        if wanted.gpus and (kind := self._gpu_type(request, Give.NOTHING)) and self.gpu_types:
            text += f" of type {kind} (its types: {', '.join(self.gpu_types.values())})"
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
        shapes = [shape for shape in self.partition.shapes if satisfies(shape.features, constraint or "")]
        return [self._room(shape, gpu_type) for shape in shapes]

    def _room(self, shape: NodeShape, gpu_type: str | None) -> Size:
        own, limits = self.own, self.site.limits
        gpus = sum(count for kind, count in shape.gpus if gpu_type in (None, kind))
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
        if give is not Give.NOTHING and (model != asked or not self.gpu_types):
            return None
        alike = (kind for name, kind in self.gpu_types.items() if model in (name, *re.split("[-_]", name)))
        return next(alike, asked)

    def _account(self, request: Request) -> str | None:
        return request.account or first_set(self.own.account, self.site.defaults.account) or None

    def _qos(self, request: Request) -> str | None:
        only_choice = self.partition.needs_qos[0] if len(self.partition.needs_qos) == 1 else None
        return request.qos or first_set(self.own.qos, self.site.defaults.qos) or only_choice

    def _constraint(self, request: Request) -> str | None:
        return request.constraint or first_set(self.own.constraint, self.site.defaults.constraint) or None

    def _unasked_time(self) -> int | None:
        """Slurm's own default is spelt out where we know it, since Slurm can pick one that never starts."""
        if default := self.partition.default_time:
            return int(min(_round_up(default, 60), self.max_time))
        return int(self.max_time) if self.max_time < (self.partition.max_time or math.inf) else None

    def _placement(self, request: Request, size: Size, gpu_type: str | None) -> Placement:
        site, own = self.site, self.own
        options = (*site.slurm.sbatch_options, *own.sbatch_options)
        gpu_option = own.gpu_option or site.slurm.gpu_option
        if gpu_option == "gres" and any(option.startswith("--gres=") for option in options):
            gpu_option = "gpus-per-node"  # sbatch keeps only the last --gres
        return Placement(
            partition=self.name,
            cpu=size.cpu,
            memory=size.memory,
            time=int(size.time) or self._unasked_time(),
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
        )


def show_resources(size: Size, *, say_no_gpu: bool = False) -> str:
    memory = "any memory" if size.memory == _NO_LIMIT else show_size(size.memory)
    parts = [f"{size.cpu} CPU{'s' * (size.cpu != 1)}", memory]
    if size.tmp:
        parts.append(f"{show_size(size.tmp)} of disk")
    if 0 < size.time < math.inf:
        parts.append(show_duration(size.time))
    if size.gpus or say_no_gpu:
        parts.append(f"{size.gpus or 'no'} GPU{'s' * (size.gpus != 1)}")
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def _exceeds(one: Size, other: Size) -> bool:
    return one != other and all(a >= b for a, b in zip(one, other, strict=True))


def _round_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit
