"""What is settled with Slurm once, when a run is submitted: its cluster, and how its jobs get in."""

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

_HELPER_TRIALS = 12  # besides those on the run's own partitions
_NO_CLUSTER = ("configuration source", "configuration file", "Unable to contact", "slurm.conf")


def connect_slurm(site: Site) -> Scheduler:
    """With no run behind it."""
    wishes = site.defaults
    return connect(
        "slurm", site.client, os.environ, os.devnull, cluster=wishes.clusters, reservation=wishes.reservation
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
            elif any(words in str(error) for words in _NO_CLUSTER):
                failures.append(f"Slurm's commands are installed, but no cluster answers ({error})")
            else:
                failures.append(f"{error}; try again later")
    raise BadInput("; ".join([*failures, advice]))


def add_slurm_answers(
    site: Site, cluster: Cluster, sbatch: SbatchCheck, requests: Sequence[Request]
) -> tuple[Site, str | None]:
    """The settings with Slurm's answers in them, and why no helper job would be admitted, if none would.

    Where the run's own jobs are refused too, nothing is said: their refusal will be the better message.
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
        found = admitted_helper(placer.helper_placements(tasks), tasks, sbatch)
    except ShardError as error:
        found = str(error)
    if isinstance(found, Placement):
        site.settled.helper = found
        return site, None
    return site, found if tasks and not sbatch.ask(tasks[0]).refusal else None


def admitted_helper(
    candidates: Sequence[Placement], tasks: Sequence[Placement], sbatch: SbatchCheck
) -> Placement | str:
    """The first that sbatch does not refuse, or else its words."""
    own = {placement.partition for placement in tasks}
    last_resorts = [candidate for candidate in candidates[_HELPER_TRIALS:] if candidate.partition in own]
    refused: dict[str, list[str]] = {}
    for candidate in (*candidates[:_HELPER_TRIALS], *last_resorts):
        if not (words := sbatch.ask(candidate, helper=True).refusal):
            return candidate
        refused.setdefault(words, []).append(candidate.partition or "its own choice")
    answers = (f"on {', '.join(dict.fromkeys(where))}: {words}" for words, where in refused.items())
    return f"Slurm refuses helper jobs {'; '.join(answers)}"


def _refuses_partitions(site: Site, cluster: Cluster, sbatch: SbatchCheck) -> bool:
    """Whether a plain job gets in only if it names no partition. A name that someone chose is kept."""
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
    return sbatch.ask(replace(plain, names_partition=False), helper=helper).is_sure


def uses_slurm(site: Site) -> bool:
    return site.executor == "slurm" or (site.executor is None and has_slurm(os.environ))


def open_cluster(site: Site) -> tuple[Site, Cluster, Scheduler]:
    """The settings with their cluster chosen, its description, and a scheduler with no run behind it."""
    if not uses_slurm(site):
        local = connect("local", site.client, os.environ, os.devnull)
        return site, local.describe(), local
    site, cluster = find_cluster(site)
    return site, cluster, connect_slurm(site)
