"""The checks of a new or resubmitted run against its cluster, made before any job goes in."""

import os
from collections.abc import Collection, Sequence

import hpcwdl
from hpcwdl import log
from hpcwdl.containers.runtime import find_runtime, missing_runtime, too_old
from hpcwdl.engine.context import Context
from hpcwdl.errors import BadInput, Problems
from hpcwdl.frontend import Prepared
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Unreachable
from hpcwdl.site.admission import add_slurm_answers, find_cluster
from hpcwdl.site.disks import Disks
from hpcwdl.site.lookup import override
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site
from hpcwdl.store.files import write_record

_WAYS_ON = "Name a partition, account or qos that admits it under [helper] in the site file"


def admit(context: Context, prepared: Prepared, inputs: Collection[str], *, attended: bool) -> None:
    """Raises BadInput if the run could not finish. An `attended` one needs no helper job to do so."""
    if prepared.uses_images and context.info.containers:
        _require_runtime(context)
    if not context.on_slurm:
        return
    context.site, context.cluster = find_cluster(context.site)
    _require_shared(context.site, context.cluster, context.run.path, inputs)
    requests = [override(context.site, shard).request for shard in prepared.foreseen]
    if why := _settle(context, requests):
        if not attended:
            raise BadInput(
                f"nothing could carry this run on: {why}. {_WAYS_ON}; or add --wait; "
                "or set enabled = false there, and use cron"
            )
        context.notify(f"only `hpcwdl wait` or cron will carry this run on: {why}. {_WAYS_ON}")
    write_record(context.run.settings, context.site)


def admit_again(context: Context, before: Site) -> None:
    """For `resubmit`, whose settings may have changed. The run stays on its cluster."""
    context.site.defaults.clusters = context.site.overrides.clusters = before.defaults.clusters
    context.site.settled = before.settled
    if context.on_slurm and context.site != before and not context.read_only_reason:
        with log.tolerating("ask which jobs Slurm admits", Unreachable):
            # The helper job's place may have come from a task, whose request is not at hand now.
            known = before.settled.helper
            own = [Request(partition=known.partition, account=known.account, qos=known.qos)] if known else []
            if why := _settle(context, [Request(), *own]):
                context.notify(f"only `hpcwdl wait` or cron will carry this run on: {why}. {_WAYS_ON}")


def _settle(context: Context, requests: Sequence[Request]) -> str | None:
    sbatch = SbatchCheck(context.site, context.scheduler)
    context.site, why = add_slurm_answers(context.site, context.cluster, sbatch, requests)
    return why


def _require_runtime(context: Context) -> None:
    """The nodes may have one that this machine lacks, and then a job pulls the images."""
    site = context.site
    if runtime := find_runtime(site.containers.runtime, os.environ):
        nodes_have_own = context.on_slurm and any(own.container_runtime for own in site.partitions.values())
        if not nodes_have_own and (why := too_old(runtime)):
            raise BadInput(f"a task names an image, but {why}")
        return
    node = site.node
    if not (context.on_slurm or find_runtime(site.containers.runtime, os.environ, node.setup, node.modules)):
        raise BadInput(f"a task names an image, but {missing_runtime(site.containers.runtime)}")


def _require_shared(site: Site, cluster: Cluster, run_folder: str, inputs: Collection[str]) -> None:
    if not any(partition.has_other_hosts for partition in cluster.partitions):
        return
    disks, problems = Disks(site.node.shared), Problems()
    own = f"that only {os.uname().nodename} has, so the nodes cannot reach it"
    if kind := disks.unshared(run_folder):
        problems.add(f"the run's folder {run_folder} is on a disk ({kind}) {own}; choose another with --dir")
    if kind := disks.unshared(package := os.path.dirname(hpcwdl.__file__), may_have_copies=True):
        problems.add(f"hpcwdl is installed in {package}, on a disk ({kind}) {own}; install it elsewhere")
    for path in inputs:
        if kind := disks.unshared(path, may_have_copies=True):
            problems.add(f"the input {path} is on a disk ({kind}) {own}; move it to a shared filesystem")
    if problems.count:
        problems.add("If the nodes do have such a folder, list it in `shared` under [node] in the site file")
    problems.raise_any()
