"""What Slurm is asked once, at submission: which cluster answers, and which jobs it accepts."""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from hpcwdl.errors import BadInput, ShardError
from hpcwdl.model import Request
from hpcwdl.scheduler.connect import connect, has_slurm
from hpcwdl.scheduler.protocol import Cluster, Placement, Scheduler, Unreachable
from hpcwdl.site.placement import Placer
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import Site, SlurmAnswers

_HELPER_PLACEMENTS_TRIED = 12  # besides those on the run's own partitions
_NO_CLUSTER = ("configuration source", "configuration file", "Unable to contact", "slurm.conf")


def connect_slurm(site: Site) -> Scheduler:
    """A connection to Slurm for questions that concern no run."""
    defaults = site.defaults
    return connect(
        "slurm",
        site.client,
        os.environ,
        os.devnull,
        cluster=defaults.clusters,
        reservation=defaults.reservation,
    )


def find_cluster(site: Site) -> tuple[Site, Cluster]:
    """The first of `defaults.clusters` that answers, and the settings with only that one. Raises BadInput."""
    advice = "nothing was submitted. To run on this machine instead, add --executor local"
    # Slurm's commands would wait a minute for the file to appear.
    if (conf := os.environ.get("SLURM_CONF")) and not os.path.exists(conf):
        raise BadInput(f"$SLURM_CONF names {conf}, which does not exist; {advice}")
    failures = []
    for name in (site.defaults.clusters or "").split(","):
        own = "" if name == "all" else name
        chosen = replace(site, defaults=replace(site.defaults, clusters=own or None))
        chosen.overrides = replace(site.overrides, clusters=own or None)
        try:
            return chosen, connect_slurm(chosen).describe()
        except Unreachable as error:
            if own:
                failures.append(f"the cluster {own} does not answer ({error}); check --clusters")
            elif any(refusal in str(error) for refusal in _NO_CLUSTER):
                failures.append(f"Slurm's commands are installed, but no cluster answers ({error})")
            else:
                failures.append(f"{error}; try again later")
    raise BadInput("; ".join([*failures, advice]))


def add_slurm_answers(
    site: Site, cluster: Cluster, sbatch: SbatchCheck, requests: Sequence[Request]
) -> tuple[Site, str | None]:
    """The settings with Slurm's answers in them, and the reason if it would accept no helper job.

    If it refuses the run's tasks too, no reason is given here, since that refusal is the better message.
    """
    site = replace(site, settled=SlurmAnswers())
    if _refuses_partitions(site, cluster, sbatch):
        site.settled = SlurmAnswers(refuses_partitions=True)
    placer, tasks = Placer(site, cluster, sbatch), []
    if not site.helper.enabled:
        return site, None
    for request in dict.fromkeys(requests or [Request()]):
        with suppress(ShardError):  # it is reported with its shard's name later
            tasks.append(placer.place(request))
    try:
        found = _first_accepted(placer.helper_placements(tasks), tasks, sbatch)
    except ShardError as error:
        found = str(error)
    if isinstance(found, Placement):
        site.settled.helper = found
        return site, None
    return site, found if tasks and not sbatch.ask(tasks[0]).refusal else None


def _first_accepted(
    candidates: Sequence[Placement], tasks: Sequence[Placement], sbatch: SbatchCheck
) -> Placement | str:
    """The first placement of a helper job that sbatch does not refuse, or else a message."""
    own = {placement.partition for placement in tasks}
    last_resorts = [
        candidate for candidate in candidates[_HELPER_PLACEMENTS_TRIED:] if candidate.partition in own
    ]
    refused: dict[str, list[str]] = {}
    for candidate in (*candidates[:_HELPER_PLACEMENTS_TRIED], *last_resorts):
        if not (refusal := sbatch.ask(candidate, helper=True).refusal):
            return candidate
        refused.setdefault(refusal, []).append(candidate.partition or "its own choice")
    answers = (f"on {', '.join(dict.fromkeys(where))}: {refusal}" for refusal, where in refused.items())
    return f"Slurm refuses helper jobs {'; '.join(answers)}"


def _refuses_partitions(site: Site, cluster: Cluster, sbatch: SbatchCheck) -> bool:
    """Whether Slurm accepts a job only if it names no partition. False if the settings name one."""
    if site.defaults.partition or site.partitions or site.helper.partition:
        return False
    try:
        plain = Placer(site, cluster).helper_placements()[0]
    except ShardError:
        return False
    helper = site.helper.enabled
    if not sbatch.ask(plain, helper=helper).refusal:
        return False
    # If a task gets in by name, the refusal was about something else.
    with suppress(ShardError):
        if not sbatch.ask(Placer(site, cluster).place(Request())).refusal:
            return False
    return sbatch.ask(replace(plain, names_partition=False), helper=helper).is_accepted


def uses_slurm(site: Site) -> bool:
    return site.executor == "slurm" or (site.executor is None and has_slurm(os.environ))


def open_cluster(site: Site) -> tuple[Site, Cluster, Scheduler]:
    """The settings with their cluster chosen, its description, and a scheduler that concerns no run."""
    if not uses_slurm(site):
        local = connect("local", site.client, os.environ, os.devnull)
        return site, local.describe(), local
    site, cluster = find_cluster(site)
    return site, cluster, connect_slurm(site)
