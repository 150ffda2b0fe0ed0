"""Settings that contradict each other, or the cluster as Slurm describes it."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hpcwdl.errors import ShardError, did_you_mean
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Partition
from hpcwdl.site.placement import Placer, with_override
from hpcwdl.site.settings import Site
from hpcwdl.units import MIB, show_duration, show_size

_SHOW: dict[str, Callable[[float], str]] = {
    "cpu": str,
    "memory": show_size,
    "time": show_duration,
    "gpus": str,
}


class Finding(NamedTuple):
    """A problem with one setting. One that is not fatal is a warning."""

    key: tuple[str, ...]
    text: str
    fatal: bool = True


class _Figure(NamedTuple):
    """An amount of a resource, and the key that sets it."""

    key: tuple[str, ...]
    amount: int


def contradictions(site: Site) -> Iterator[Finding]:
    """Defaults and floors above the maximum that applies with them."""
    for partition in (None, *site.partitions):
        for resource, show in _SHOW.items():
            *lower, most = _figures(site, partition, resource)
            for figure in filter(None, lower):
                # A partition with a low maximum just cuts, or passes on, the site's default.
                if (
                    most
                    and figure.amount > most.amount
                    and (partition is None or figure.key[0] == "partitions")
                ):
                    limit = f"{'.'.join(most.key)} ({show(most.amount)})"
                    yield Finding(figure.key, f"{show(figure.amount)} is more than {limit}")


def mismatches(site: Site, cluster: Cluster) -> Iterator[Finding]:
    partitions = {partition.name: partition for partition in cluster.partitions}
    if not partitions:
        return  # PrivateData hides them
    for key, name in _partitions_named(site):
        if name not in partitions:
            near = did_you_mean(name, list(partitions))
            yield Finding(
                key, f"there is no partition {name!r} (the cluster has {', '.join(partitions)}){near}"
            )
        elif partitions[name].closed:
            yield Finding(key, f"partition {name} is closed to you: {partitions[name].closed}", fatal=False)
    yield from _out_of_reach(site, None, list(cluster.partitions))
    for name in site.partitions:
        if name in partitions:
            yield from _out_of_reach(site, name, [partitions[name]])
    yield from _quota(site, cluster)
    yield from _unplaceable_tasks(site, cluster)


def _figures(site: Site, partition: str | None, resource: str) -> list[_Figure | None]:
    """The default, the floor and the maximum of a resource, where a file or an option changed them."""
    built_in = Site()
    figures: list[_Figure | None] = []
    for table, name in (("defaults", resource), ("limits", f"min_{resource}"), ("limits", f"max_{resource}")):
        own_name = f"default_{name}" if table == "defaults" else name
        general = getattr(getattr(site, table), name, None)
        if partition and (own := getattr(site.partitions[partition], own_name, None)) is not None:
            figures.append(_Figure(("partitions", partition, own_name), own))
        elif general != getattr(getattr(built_in, table), name, None):
            figures.append(_Figure((table, name), general or 0))
        else:
            figures.append(None)
    return figures


def _partitions_named(site: Site) -> Iterator[tuple[tuple[str, ...], str]]:
    choices: dict[tuple[str, ...], str | None] = {("partitions", name): name for name in site.partitions}
    choices |= {
        ("defaults", "partition"): site.defaults.partition,
        ("helper", "partition"): site.helper.partition,
        ("transfers", "partition"): site.transfers.partition,
    }
    return ((key, name) for key, names in choices.items() if names for name in names.split(","))


def _out_of_reach(site: Site, name: str | None, partitions: list[Partition]) -> Iterator[Finding]:
    """Figures and GPU types that one partition, or with no name the whole cluster, cannot give."""
    if any(partition.nodes_unknown for partition in partitions):
        return
    where = f"partition {name}" if name else "any partition"
    shapes = [shape for partition in partitions for shape in partition.shapes]
    memory = max((shape.memory for shape in shapes), default=0)
    offered = {
        "cpu": max((shape.cpu for shape in shapes), default=0),
        "memory": memory if memory > MIB else math.inf,
        "time": max((partition.max_time or math.inf for partition in partitions), default=0),
        "gpus": max((sum(count for _, count in shape.gpus) for shape in shapes), default=0),
    }
    if not offered["gpus"] and any(own.gpu_option == "none" for own in site.partitions.values()):
        del offered["gpus"]
    for resource, most in offered.items():
        show = _SHOW[resource]
        for figure in filter(None, _figures(site, name, resource)):
            if figure.amount > most and (name is None or figure.key[0] == "partitions"):
                yield Finding(figure.key, f"{show(figure.amount)} is more than {where} offers ({show(most)})")
    kinds = sorted({kind.lower() for shape in shapes for kind, _ in shape.gpus if kind})
    table = ("partitions", name) if name else ()
    for alias, kind in (site.partitions[name] if name else site).gpu_types.items():
        if kind and kind.lower() not in kinds:
            text = f"there is no GPU of type {kind!r} in {where} (the types: {', '.join(kinds) or 'none'})"
            yield Finding((*table, "gpu_types", alias), text)


def _quota(site: Site, cluster: Cluster) -> Iterator[Finding]:
    key, jobs = ("limits", "max_submitted_jobs"), site.limits.max_submitted_jobs or 0
    if jobs > (cluster.max_job_count or jobs):
        yield Finding(
            key, f"{jobs} is more than Slurm holds for all users (MaxJobCount={cluster.max_job_count})"
        )
    elif jobs > (cluster.max_submit_jobs or jobs):
        yield Finding(key, f"Slurm lets you submit only {cluster.max_submit_jobs} jobs", fatal=False)
    if site.helper.enabled and 1 in (jobs, cluster.max_submit_jobs):
        text = "a quota of one job leaves no place for a helper, so runs need `wait` or cron"
        yield Finding(key if jobs == 1 else (), text, fatal=False)


def _unplaceable_tasks(site: Site, cluster: Cluster) -> Iterator[Finding]:
    if site.partitions and not any(partition.name in site.partitions for partition in cluster.partitions):
        return  # said already
    placer = Placer(site, cluster)
    for name, task in site.tasks.items():
        try:
            placer.place(with_override(Request(), task))
        except ShardError as error:
            yield Finding(("tasks", name), str(error))
