"""`hpcwdl site check`: the settings in force, against this machine and the live cluster."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpcwdl.containers.runtime import find_runtime
from hpcwdl.doctor.describe import reach, uses_slurm
from hpcwdl.errors import BadInput, Problems, ShardError
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Placement
from hpcwdl.site import templates
from hpcwdl.site.admission import settle
from hpcwdl.site.audit import Finding, contradictions, mismatches
from hpcwdl.site.loading import merge_layers, origin_of, read_layers
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import Site
from hpcwdl.site.site_file import Key, show_key
from hpcwdl.site.trials import Trials


def check_site(file: Path | None, notify: Callable[[str], None]) -> str:
    """A line that sums up. Raises BadInput with every fault; what is only doubtful goes to `notify`."""
    layers = read_layers(file)
    site = merge_layers(layers)
    template_faults = [*_template_faults(site)]
    findings = [*contradictions(site), *template_faults, *_setup_faults(site), *_missing_files(site)]
    against = "; no cluster was asked, as runs here are local"
    if uses_slurm(site):
        site, cluster, scheduler = reach(site)
        trials = Trials(replace(site, templates=None) if template_faults else site, scheduler)
        site, _ = settle(site, cluster, trials, ())
        findings += [
            *mismatches(site, cluster),
            *_barriers(site, cluster, trials),
            *_refusals(site, cluster, trials),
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


def trial_placements(site: Site, cluster: Cluster, trials: Trials, request: Request) -> dict[str, Placement]:
    """The request, cut to fit each partition in use. One that has only GPU nodes is asked for a GPU."""
    placer = Placer(site, cluster, trials)
    placements = {}
    for name in placer.preferences() or [""]:
        offer = placer.offer(name)
        own = replace(request, partition=name or None, gpus=int(bool(offer and offer.only_gpu_nodes)))
        with suppress(ShardError):
            placement = placer.place(own, clamp=True)
            placements[placement.partition] = placement
    return placements


def _barriers(site: Site, cluster: Cluster, trials: Trials) -> Iterator[Finding]:
    """Places that the settings send jobs to, where even the smallest cannot go."""
    placer = Placer(site, cluster, trials)
    open_to_us = [partition.name for partition in cluster.partitions if not partition.closed]
    wishes: dict[Key, str | None] = {
        ("partitions", name): name for name in site.partitions if name in open_to_us
    }
    if site.helper.partition in open_to_us:
        wishes[("helper", "partition")] = site.helper.partition
    for key, partition in (wishes if site.partitions else {(): None, **wishes}).items():
        try:
            if key[:1] == ("helper",):
                placer.place_helper()
            else:
                placer.place(Request(partition=partition if placer.preferences() else None), clamp=True)
        except ShardError as error:
            yield Finding(key, str(error))


def _refusals(site: Site, cluster: Cluster, trials: Trials) -> Iterator[Finding]:
    """Only Slurm can judge accounts, QOS and options, and a site's submit filter may have a say."""
    placements = trial_placements(site, cluster, trials, Request())
    tried: dict[Key, Placement] = {("partitions", name): placements[name] for name in placements}
    if site.helper.enabled:
        with suppress(ShardError):
            tried[("helper",)] = Placer(site, cluster).place_helper()
    for key, placement in tried.items():
        if words := trials.judge(placement, helper=key == ("helper",)).refusal:
            chosen = {"account": placement.account, "QOS": placement.qos}
            under = "".join(f", {name} {value}" for name, value in chosen.items() if value)
            # An odd partition that nobody listed, late in the order, is no fault of the settings.
            fatal = bool(site.partitions) or key in (("helper",), next(iter(tried)))
            yield Finding(key, f"Slurm refuses a job on {placement.partition}{under}: {words}", fatal)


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
    """Only doubtful, since the nodes may have what this machine lacks."""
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
