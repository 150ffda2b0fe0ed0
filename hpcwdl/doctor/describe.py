"""What `hpcwdl site init` and `hpcwdl site show` print."""

import os
from pathlib import Path

from hpcwdl.errors import BadInput
from hpcwdl.model import Request
from hpcwdl.scheduler.connect import connect, has_slurm
from hpcwdl.scheduler.protocol import Partition, Scheduler
from hpcwdl.site import templates
from hpcwdl.site.listing import list_settings
from hpcwdl.site.loading import Overrides, load_site, merge_layers, origin_of, read_layers
from hpcwdl.site.offers import Size, show_resources
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.site.site_file import show_key, show_text
from hpcwdl.units import show_duration

_ALIGNED_WIDTH = 48


def uses_slurm(site: Site) -> bool:
    return site.executor == "slurm" or (site.executor is None and has_slurm(os.environ))


def scheduler_for(site: Site) -> Scheduler:
    """One with no run behind it, so the local executor can only describe the machine."""
    return connect("slurm" if uses_slurm(site) else "local", site.client, os.environ, os.devnull)


def draft_site_file() -> str:
    """A commented site file for the live cluster, which places requests as no file would."""
    if not has_slurm(os.environ):
        raise BadInput("sbatch is not on PATH; run this on the cluster, with its Slurm module loaded")
    site = Site(executor="slurm")
    cluster = scheduler_for(site).describe()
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
    site = load_site(file, overrides)
    return Placer(site, scheduler_for(site).describe()).explain(request)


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
