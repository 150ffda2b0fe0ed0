"""Checking a new or resubmitted run against the site's settings and the cluster, before any job goes in."""

import os
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

import hpcwdl
from hpcwdl import log
from hpcwdl.containers.runtime import find_runtime, missing_runtime, too_old
from hpcwdl.engine.context import Context
from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.frontend import Prepared
from hpcwdl.model import Request, Shard
from hpcwdl.scheduler.protocol import Cluster, Unreachable
from hpcwdl.site.admission import add_slurm_answers, find_cluster
from hpcwdl.site.disks import Disks
from hpcwdl.site.loading import load_site
from hpcwdl.site.lookup import override
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site
from hpcwdl.store.files import write_record

_HELPER_ADVICE = "Name a partition, account or qos that admits it under [helper] in the site file"
_NAMES_SHOWN = 12


def check_new_run(
    context: Context, prepared: Prepared, inputs: Collection[str], *, is_waited_for: bool
) -> None:
    """Raise BadInput if the run could not finish. With `is_waited_for`, it needs no helper job."""
    if prepared.uses_images and context.info.containers:
        _require_runtime(context)
    if not context.on_slurm:
        return
    context.site, context.cluster = find_cluster(context.site)
    _require_shared(context.site, context.cluster, context.run.path, inputs)
    requests = [override(context.site, shard).request for shard in prepared.foreseen]
    if why := _find_helper_placement(context, requests):
        if not is_waited_for:
            raise BadInput(
                f"the run could not go on by itself: {why}. {_HELPER_ADVICE}; or add --wait; "
                "or set enabled = false there, and use cron"
            )
        context.notify(f"the run will go on only with `hpcwdl wait` or cron: {why}. {_HELPER_ADVICE}")
    write_record(context.run.settings, context.site)


def check_resubmission(context: Context, before: Site) -> None:
    """Check the settings again if they have changed since `before`. The run stays on its cluster."""
    context.site.defaults.clusters = context.site.overrides.clusters = before.defaults.clusters
    context.site.settled = before.settled
    if context.on_slurm and context.site != before and not context.read_only_reason:
        with log.tolerating("ask which jobs Slurm admits", Unreachable):
            # The helper job's placement may have come from a task, whose request is not at hand now.
            known = before.settled.helper
            own = [Request(partition=known.partition, account=known.account, qos=known.qos)] if known else []
            if why := _find_helper_placement(context, [Request(), *own]):
                context.notify(f"the run will go on only with `hpcwdl wait` or cron: {why}. {_HELPER_ADVICE}")


def _find_helper_placement(context: Context, requests: Sequence[Request]) -> str | None:
    """Ask Slurm where a helper job can run. Returns why none can, if so."""
    sbatch = SbatchCheck(context.site, context.scheduler)
    context.site, why = add_slurm_answers(context.site, context.cluster, sbatch, requests)
    return why


def _require_runtime(context: Context) -> None:
    """Raise BadInput if no container runtime can be had. The nodes may have one that this host lacks."""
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
    """Raise BadInput if the run's folder, hpcwdl or an input is on a disk that the nodes cannot reach."""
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


def unmatched_tables(site: Site, calls: Sequence[tuple[str, str]]) -> Iterator[str]:
    """A message for each [tasks.NAME] table that matches nothing in the run.

    `calls` has the name of each call's task, and the call's whole name.
    """
    from difflib import get_close_matches

    shards = [Shard(call, call, task, "wdl", "") for task, call in calls]
    unmatched = []
    for pattern, table in site.tasks.items():
        alone = replace(site, tasks={pattern: table})
        if all(override(alone, shard) is shard for shard in shards):
            unmatched.append(pattern)
    tasks = list(dict.fromkeys(task for task, _ in calls))
    names = [*tasks, *(name for _, call in calls for name in (call.rpartition(".")[2], call))]
    always_loaded = load_site().tasks if unmatched else {}
    for pattern in unmatched:
        # The site's and the user's files serve other workflows too, so there only a misspelling counts.
        if pattern not in always_loaded or get_close_matches(pattern, names, cutoff=0.8):
            shown = ", ".join(tasks[:_NAMES_SHOWN]) + ", ..." * (len(tasks) > _NAMES_SHOWN)
            advice = did_you_mean(pattern, names) or f"; the tasks are {shown or 'none'}"
            name = pattern if pattern.isidentifier() else f'"{pattern}"'
            yield f"[tasks.{name}] matches no task or call of this run, so it has no effect{advice}"
