"""`hpcwdl site check`: the settings in force, against this machine and the live cluster."""

import math
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl.containers.runtime import find_runtime
from hpcwdl.errors import BadInput, Problems, ShardError, did_you_mean
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Partition, Placement
from hpcwdl.site import templates
from hpcwdl.site.admission import add_slurm_answers, open_cluster, uses_slurm
from hpcwdl.site.loading import merge_layers, origin_of, read_layers
from hpcwdl.site.lookup import with_override
from hpcwdl.site.placement import Placer
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site
from hpcwdl.site.site_file import Key, show_key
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


class _Amount(NamedTuple):
    """An amount of a resource, and the key that sets it."""

    key: tuple[str, ...]
    amount: int


def contradictions(site: Site) -> Iterator[Finding]:
    """Defaults and floors above the maximum that applies with them."""
    for partition in (None, *site.partitions):
        for resource, show in _SHOW.items():
            *lower, most = _amounts(site, partition, resource)
            for each in filter(None, lower):
                # A partition with a low maximum just cuts, or passes on, the site's default.
                if most and each.amount > most.amount and (partition is None or each.key[0] == "partitions"):
                    limit = f"{'.'.join(most.key)} ({show(most.amount)})"
                    yield Finding(each.key, f"{show(each.amount)} is more than {limit}")


def mismatches(site: Site, cluster: Cluster) -> Iterator[Finding]:
    """Settings that contradict the cluster as Slurm describes it."""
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
    yield from _beyond_cluster(site, None, list(cluster.partitions))
    for name in site.partitions:
        if name in partitions:
            yield from _beyond_cluster(site, name, [partitions[name]])
    yield from _quota_faults(site, cluster)
    yield from _unplaceable_tasks(site, cluster)


def _amounts(site: Site, partition: str | None, resource: str) -> list[_Amount | None]:
    """The default, the floor and the maximum of a resource, where a file or an option changed them."""
    built_in = Site()
    amounts: list[_Amount | None] = []
    for table, name in (("defaults", resource), ("limits", f"min_{resource}"), ("limits", f"max_{resource}")):
        own_name = f"default_{name}" if table == "defaults" else name
        general = getattr(getattr(site, table), name, None)
        if partition and (own := getattr(site.partitions[partition], own_name, None)) is not None:
            amounts.append(_Amount(("partitions", partition, own_name), own))
        elif general != getattr(getattr(built_in, table), name, None):
            amounts.append(_Amount((table, name), general or 0))
        else:
            amounts.append(None)
    return amounts


def _partitions_named(site: Site) -> Iterator[tuple[tuple[str, ...], str]]:
    choices: dict[tuple[str, ...], str | None] = {("partitions", name): name for name in site.partitions}
    choices |= {
        ("defaults", "partition"): site.defaults.partition,
        ("helper", "partition"): site.helper.partition,
        ("transfers", "partition"): site.transfers.partition,
    }
    return ((key, name) for key, names in choices.items() if names for name in names.split(","))


def _beyond_cluster(site: Site, name: str | None, partitions: list[Partition]) -> Iterator[Finding]:
    """Amounts and GPU types that one partition, or with no name the whole cluster, cannot give."""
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
        for each in filter(None, _amounts(site, name, resource)):
            if each.amount > most and (name is None or each.key[0] == "partitions"):
                yield Finding(each.key, f"{show(each.amount)} is more than {where} offers ({show(most)})")
    kinds = sorted({kind.lower() for shape in shapes for kind, _ in shape.gpus if kind})
    table = ("partitions", name) if name else ()
    for alias, kind in (site.partitions[name] if name else site).gpu_types.items():
        if kind and kind.lower() not in kinds:
            text = f"there is no GPU of type {kind!r} in {where} (the types: {', '.join(kinds) or 'none'})"
            yield Finding((*table, "gpu_types", alias), text)


def _quota_faults(site: Site, cluster: Cluster) -> Iterator[Finding]:
    key, jobs = ("limits", "max_submitted_jobs"), site.limits.max_submitted_jobs or 0
    if jobs > (cluster.max_job_count or jobs):
        yield Finding(
            key, f"{jobs} is more than Slurm holds for all users (MaxJobCount={cluster.max_job_count})"
        )
    elif jobs > (cluster.max_submit_jobs or jobs):
        yield Finding(key, f"Slurm lets you submit only {cluster.max_submit_jobs} jobs", fatal=False)
    if site.helper.enabled and 1 in (jobs, cluster.max_submit_jobs):
        text = "a quota of one job leaves no room for a helper job, so runs need `wait` or cron"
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


def check_site(file: Path | None, notify: Callable[[str], None]) -> str:
    """Gives a one-line summary. Raises BadInput with every fault; warnings go to `notify`."""
    layers = read_layers(file)
    site = merge_layers(layers)
    template_faults = [*_template_faults(site)]
    findings = [*contradictions(site), *template_faults, *_setup_faults(site), *_missing_files(site)]
    against = "; no cluster was asked, as runs here are local"
    if uses_slurm(site):
        site, cluster, scheduler = open_cluster(site)
        sbatch = SbatchCheck(replace(site, templates=None) if template_faults else site, scheduler)
        site, _ = add_slurm_answers(site, cluster, sbatch, ())
        findings += [
            *mismatches(site, cluster),
            *_unusable_partitions(site, cluster, sbatch),
            *_refusals(site, cluster, sbatch),
        ]
        against = f" on the cluster {cluster.name}"
    problems = Problems()
    for key, text, fatal in dict.fromkeys(findings):
        place = [origin_of(layers, key), show_key(key)] if key else []
        message = ": ".join(filter(None, [*place, text]))
        if fatal:
            problems.add(message)
        else:
            notify(f"note: {message}")
    problems.raise_any()
    files = ", ".join(str(layer.file) for layer in layers if layer.file)
    return f"{files or 'The built-in settings'}: no faults{against}"


def placements_to_test(
    site: Site, cluster: Cluster, sbatch: SbatchCheck, request: Request
) -> dict[str, Placement]:
    """The request, cut to fit each partition in use. One that has only GPU nodes is asked for a GPU."""
    placer = Placer(site, cluster, sbatch)
    placements = {}
    for name in placer.preferences() or [""]:
        site_partition = placer.partition(name)
        own = replace(
            request, partition=name or None, gpus=int(bool(site_partition and site_partition.only_gpu_nodes))
        )
        with suppress(ShardError):
            placement = placer.place(own, clamp=True)
            placements[placement.partition] = placement
    return placements


def _unusable_partitions(site: Site, cluster: Cluster, sbatch: SbatchCheck) -> Iterator[Finding]:
    """Partitions that the settings send jobs to, where even the smallest job cannot go."""
    placer = Placer(site, cluster, sbatch)
    open_to_us = [partition.name for partition in cluster.partitions if not partition.closed]
    named: dict[Key, str | None] = {
        ("partitions", name): name for name in site.partitions if name in open_to_us
    }
    if site.helper.partition in open_to_us:
        named[("helper", "partition")] = site.helper.partition
    for key, partition in (named if site.partitions else {(): None, **named}).items():
        try:
            if key[:1] == ("helper",):
                placer.place_helper()
            else:
                placer.place(Request(partition=partition if placer.preferences() else None), clamp=True)
        except ShardError as error:
            yield Finding(key, str(error))


def _refusals(site: Site, cluster: Cluster, sbatch: SbatchCheck) -> Iterator[Finding]:
    """What `sbatch --test-only` refuses. Only it can check accounts, QOS, options and the site's plugins."""
    placements = placements_to_test(site, cluster, sbatch, Request())
    tried: dict[Key, Placement] = {("partitions", name): placements[name] for name in placements}
    if site.helper.enabled:
        with suppress(ShardError):
            tried[("helper",)] = Placer(site, cluster).place_helper()
    for key, placement in tried.items():
        if refusal := sbatch.ask(placement, helper=key == ("helper",)).refusal:
            chosen = {"account": placement.account, "QOS": placement.qos}
            under = "".join(f", {name} {value}" for name, value in chosen.items() if value)
            # An odd partition that nobody listed, late in the order, is no fault of the settings.
            fatal = bool(site.partitions) or key in (("helper",), next(iter(tried)))
            yield Finding(key, f"Slurm refuses a job on {placement.partition}{under}: {refusal}", fatal)


def _template_faults(site: Site) -> Iterator[Finding]:
    if site.templates is None:
        return
    if not os.path.isdir(site.templates):
        yield Finding(("templates",), f"{site.templates} is not a folder")
        return
    ours = os.listdir(templates.SHIPPED)
    names = sorted(name for name in os.listdir(site.templates) if name.endswith(".j2"))
    if not set(names) & set(ours):
        yield Finding(("templates",), f"no file in {site.templates} has the name of one of ours", fatal=False)
    for name in names:
        try:
            templates.compile_template(name, site.templates)
        except BadInput as error:
            yield Finding((), str(error))


def _setup_faults(site: Site) -> Iterator[Finding]:
    scripts: dict[Key, str] = {("node", "setup"): site.node.setup}
    scripts |= {("partitions", name, "setup"): own.setup for name, own in site.partitions.items()}
    for key, script in scripts.items():
        if script:
            parsed = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
            if parsed.returncode:
                yield Finding(key, parsed.stderr.partition("\n")[0])


def _missing_files(site: Site) -> Iterator[Finding]:
    """Warnings only, since the nodes may have what this machine lacks."""
    containers = site.containers
    paths: list[tuple[Key, str]] = [
        *((("containers", "images", name), path) for name, path in containers.images.items()),
        *((("containers", "read_only_caches"), path) for path in containers.read_only_caches),
        *((("containers", "binds"), bind.partition(":")[0]) for bind in containers.binds),
        *((("buckets", name), path) for name, path in site.buckets.items()),
    ]
    for key, path in paths:
        if path.startswith("/") and "$" not in path and not os.path.exists(path):
            yield Finding(key, f"{path} does not exist on this machine", fatal=False)
    if containers.runtime and not find_runtime(containers.runtime, os.environ):
        yield Finding(("containers", "runtime"), f"{containers.runtime} is not on this machine", fatal=False)
    if site.notify and not shutil.which(site.notify[0]):
        yield Finding(("notify",), f"{site.notify[0]} is not on this machine", fatal=False)
