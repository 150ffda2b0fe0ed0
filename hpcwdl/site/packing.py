"""What an element asks for, so that it can run more than one shard."""

from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import NodeShape, Partition, Placement
from hpcwdl.site.fitting import Reduce, satisfies
from hpcwdl.site.placement import Placer
from hpcwdl.units import MIB


class ElementSize(NamedTuple):
    """An element's own request, and how many shards of its queue it holds at once."""

    placement: Placement
    slots: int = 1


def fits(placer: Placer, placement: Placement) -> bool:
    """Whether the partition's and the site's limits allow a placement that has been made larger."""
    cut = _cut_to_limits(placer, placement)
    return cut is not None and (cut.memory, cut.time) == (placement.memory, placement.time)


def with_more_time(placer: Placer, placement: Placement, more: int) -> Placement:
    """Add time for more shards in the same job, as far as the partition allows. Each keeps its own limit."""
    if not (placement.time and more):
        return placement
    longer = replace(placement, time=placement.time + more // 60 * 60)
    cut = _cut_to_limits(placer, longer)
    return replace(placement, time=cut.time) if cut and (cut.time or 0) > placement.time else placement


def whole_node(placer: Placer, partition: Partition, placement: Placement) -> ElementSize:
    """The request on a partition that gives whole nodes. Memory must be asked for, unlike CPUs."""
    shapes = [shape for shape in partition.shapes if _slots(shape, placement)]
    if not shapes:
        return ElementSize(placement)
    shape = min(shapes, key=lambda each: (each.memory, each.cpu))  # so that any of them will do
    if placement.memory_option == "mem":
        cut = _cut_to_limits(placer, replace(placement, memory=shape.memory // MIB * MIB))
        shape = replace(shape, memory=max(placement.memory, cut.memory if cut else 0))
    slots = _slots(shape, placement)
    # Memory for each CPU grows with the CPUs by itself.
    memory = {"mem": shape.memory, "mem-per-cpu": placement.memory, "none": slots * placement.memory}
    return ElementSize(
        replace(placement, memory=memory[placement.memory_option], tmp=slots * placement.tmp), slots
    )


def _slots(shape: NodeShape, placement: Placement) -> int:
    """How many shards of this placement fit on such a node at once."""
    if not satisfies(shape.features, placement.constraint or ""):
        return 0
    gpus = sum(count for kind, count in shape.gpus if placement.gpu_type in (None, kind))
    memory = placement.memory * (shape.memory > MIB)  # 1 MiB is what nodes report whose memory is not counted
    amounts = (
        (shape.cpu, placement.cpu),
        (shape.memory, memory),
        (gpus, placement.gpus),
        (shape.tmp, placement.tmp),
    )
    return min(there // wanted for there, wanted in amounts if wanted)


def _cut_to_limits(placer: Placer, placement: Placement) -> Placement | None:
    request = Request(
        cpu=placement.cpu,
        memory=placement.memory,
        time=placement.time,
        gpus=placement.gpus,
        gpu_type=placement.gpu_type,
        partition=placement.partition,
        account=placement.account,
        qos=placement.qos,
        constraint=placement.constraint,
    )
    site_partition = placer.partition(placement.partition)
    fit = site_partition and site_partition.fit(request, Reduce.ANYTHING)
    return (
        fit.placement
        if fit and (fit.placement.cpu, fit.placement.gpus) == (placement.cpu, placement.gpus)
        else None
    )
