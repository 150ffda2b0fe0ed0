"""What `hpcwdl site init` and `hpcwdl site show` print."""

import os
from pathlib import Path

from hpcwdl.errors import BadInput
from hpcwdl.model import Request
from hpcwdl.scheduler.connect import connect, has_slurm
from hpcwdl.scheduler.protocol import Cluster, Partition, Scheduler
from hpcwdl.site import templates
from hpcwdl.site.admission import connect_slurm, find_cluster, settle
from hpcwdl.site.listing import list_settings
from hpcwdl.site.loading import Overrides, load_site, merge_layers, origin_of, read_layers
from hpcwdl.site.offers import Size, show_resources
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.site.site_file import show_key, show_text
from hpcwdl.site.trials import Trials
from hpcwdl.units import show_duration

_ALIGNED_WIDTH = 48


def uses_slurm(site: Site) -> bool:
    return site.executor == "slurm" or (site.executor is None and has_slurm(os.environ))


def reach(site: Site) -> tuple[Site, Cluster, Scheduler]:
    """The settings with their cluster chosen, its description, and a scheduler with no run behind it."""
    if not uses_slurm(site):
        local = connect("local", site.client, os.environ, os.devnull)
        return site, local.describe(), local
    site, cluster = find_cluster(site)
    return site, cluster, connect_slurm(site)


def draft_site_file() -> str:
    """A commented site file for the live cluster, which places requests as no file would."""
    if not has_slurm(os.environ):
        raise BadInput("sbatch is not on PATH; run this on the cluster, with its Slurm module loaded")
    site, cluster, _ = reach(Site(executor="slurm"))
    kinds = Placer(site, cluster).preferences()
    usable = [partition for name in kinds for partition in cluster.partitions if partition.name == name]
    barred = [partition for partition in cluster.partitions if partition.name not in kinds]
    gpus = (kind for partition in usable for shape in partition.shapes for kind, _ in shape.gpus if kind)
    return templates.render(
        "site.toml.j2",
        None,
        cluster=cluster,
        partitions=usable + barred,
        kinds=kinds,
        gpu_type=next(gpus, ""),
        describe=_describe,
        key=lambda name: show_key((name,)),
        text=show_text,
    )


def show_settings(file: Path | None = None, overrides: Overrides | None = None) -> list[str]:
    """A line of TOML for each setting, with its origin as a comment."""
    layers = read_layers(file, overrides)
    files = ", ".join(str(layer.file) for layer in layers if layer.file)
    lines = [f"# Site files, the weakest first: {files}" if files else "# No site file was found."]
    for key, value in list_settings(merge_layers(layers)):
        if value is None:
            lines.append(f"# {show_key(key)} is not set")
        else:
            setting = f"{show_key(key)} = {value}"
            lines.append(f"{setting:{_ALIGNED_WIDTH}}  # {origin_of(layers, key) or 'built in'}")
    return lines


def explain_request(
    request: Request, file: Path | None = None, overrides: Overrides | None = None
) -> list[str]:
    """Where the request would go on the live cluster, and why."""
    site, cluster, scheduler = reach(load_site(file, overrides))
    trials = Trials(site, scheduler)
    if uses_slurm(site):
        site, _ = settle(site, cluster, trials, [request])
    return Placer(site, cluster, trials).explain(request)


def _describe(partition: Partition) -> list[str]:
    lines = []
    for shape in partition.shapes:
        gpus = [f"{count} {kind or 'untyped'} GPU{'s' * (count > 1)}" for kind, count in shape.gpus]
        features = [f"features {' '.join(shape.features)}"] * bool(shape.features)
        size = show_resources(Size(shape.cpu, shape.memory, time=0, gpus=0, tmp=0))
        lines.append("; ".join([f"Nodes of {size}", *gpus, *features]))
    limit = f"At most {show_duration(partition.max_time)}" if partition.max_time else "No time limit"
    default = f"; {show_duration(partition.default_time)} by default" if partition.default_time else ""
    return [*dict.fromkeys(lines), limit + default]
