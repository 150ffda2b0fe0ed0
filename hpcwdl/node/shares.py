"""Dividing an element's CPUs, memory and GPUs among the shards that it runs side by side."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl.model import Allocation
from hpcwdl.scheduler.protocol import Placement


class Resources(NamedTuple):
    """Amounts of each resource."""

    cpu: int
    memory: int
    gpus: int

    @classmethod
    def of(cls, size: Placement | Allocation) -> "Resources":
        return cls(size.cpu, size.memory, size.gpus if isinstance(size, Placement) else len(size.gpu_ids))

    def holds(self, other: "Resources") -> bool:
        return self.cpu >= other.cpu and self.memory >= other.memory and self.gpus >= other.gpus

    def less(self, other: "Resources") -> "Resources":
        return Resources(self.cpu - other.cpu, self.memory - other.memory, self.gpus - other.gpus)

    def is_mostly_filled_by(self, other: "Resources") -> bool:
        """At most a quarter of each resource would be idle."""
        return all(4 * used >= 3 * there for there, used in zip(self, other, strict=True))


class ShardShare(NamedTuple):
    """The part of an allocation that one shard has. CPUs and GPUs are counted from the allocation's first."""

    cpus: tuple[int, ...]
    memory: int
    gpus: tuple[int, ...]

    @property
    def size(self) -> Resources:
        return Resources(len(self.cpus), self.memory, len(self.gpus))

    def within(self, allocation: Allocation) -> Allocation:
        gpu_ids = tuple(name for number, name in enumerate(allocation.gpu_ids) if number in self.gpus)
        return replace(allocation, cpu=len(self.cpus), memory=self.memory, gpu_ids=gpu_ids)


def with_spare(wanted: Sequence[Resources], free: Resources) -> list[Resources]:
    """The wanted sizes, with what is left of `free` spread evenly. Spare GPUs go only to GPU shards."""
    spare = Resources(*(there - sum(amounts) for there, *amounts in zip(free, *wanted, strict=True)))
    cpus, mebibytes = _evenly(spare.cpu, len(wanted)), _evenly(spare.memory >> 20, len(wanted))
    gpus = iter(_evenly(spare.gpus, sum(each.gpus > 0 for each in wanted)))
    return [
        Resources(each.cpu + cpu, each.memory + (more << 20), each.gpus and each.gpus + next(gpus))
        for each, cpu, more in zip(wanted, cpus, mebibytes, strict=True)
    ]


def _evenly(amount: int, parts: int) -> list[int]:
    return [amount // parts + (part < amount % parts) for part in range(parts)]


def assign(sizes: Iterable[Resources], whole: Resources, taken: Sequence[ShardShare]) -> list[ShardShare]:
    """The lowest CPUs and GPUs that are free, so that a shard tends to get the share of the one before."""
    cpus = iter(sorted(set(range(whole.cpu)).difference(*(share.cpus for share in taken))))
    gpus = iter(sorted(set(range(whole.gpus)).difference(*(share.gpus for share in taken))))
    return [
        ShardShare(tuple(islice(cpus, size.cpu)), size.memory, tuple(islice(gpus, size.gpus)))
        for size in sizes
    ]


def confine_to(share: ShardShare, allocation: Allocation) -> None:
    """Make this process, and the commands that it starts, see the share as Slurm would show a job's."""
    from hpcwdl.containers.runtime import GPU_VARIABLES

    own, env = share.within(allocation), os.environ
    if allocation.gpu_ids:
        for name in {"CUDA_VISIBLE_DEVICES", *(env.keys() & GPU_VARIABLES)}:
            env[name] = ",".join(own.gpu_ids)
    amounts = {"CPUS_PER_TASK": own.cpu, "CPUS_ON_NODE": own.cpu, "JOB_CPUS_PER_NODE": own.cpu}
    amounts |= {"MEM_PER_NODE": own.memory >> 20, "GPUS_ON_NODE": len(own.gpu_ids)}
    env.update({f"SLURM_{name}": str(value) for name, value in amounts.items() if f"SLURM_{name}" in env})
    # Where Slurm does not tie a job to its CPUs, other jobs would choose the same ones.
    if hasattr(os, "sched_getaffinity") and len(usable := sorted(os.sched_getaffinity(0))) == allocation.cpu:
        os.sched_setaffinity(0, [usable[cpu] for cpu in share.cpus])
