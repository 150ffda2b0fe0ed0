"""`hpcwdl site init`: a commented site file for the live cluster."""

import os

from hpcwdl.errors import BadInput
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.scheduler.protocol import Partition
from hpcwdl.site import templates
from hpcwdl.site.admission import open_cluster
from hpcwdl.site.fitting import Size, show_resources
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.site.site_file import show_key, show_text
from hpcwdl.units import show_duration


def draft_site_file() -> str:
    """A commented site file for the live cluster, which places requests as no file would."""
    if not has_slurm(os.environ):
        raise BadInput("sbatch is not on PATH; run this on the cluster, with its Slurm module loaded")
    site, cluster, _ = open_cluster(Site(executor="slurm"))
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
        describe=_describe_partition,
        key=lambda name: show_key((name,)),
        text=show_text,
    )


def _describe_partition(partition: Partition) -> list[str]:
    lines = []
    for shape in partition.shapes:
        gpus = [f"{count} {kind or 'untyped'} GPU{'s' * (count > 1)}" for kind, count in shape.gpus]
        features = [f"features {' '.join(shape.features)}"] * bool(shape.features)
        size = show_resources(Size(shape.cpu, shape.memory, time=0, gpus=0, tmp=0))
        lines.append("; ".join([f"Nodes of {size}", *gpus, *features]))
    limit = f"At most {show_duration(partition.max_time)}" if partition.max_time else "No time limit"
    default = f"; {show_duration(partition.default_time)} by default" if partition.default_time else ""
    return [*dict.fromkeys(lines), limit + default]
