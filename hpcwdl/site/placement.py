"""Choosing a partition for a request, and the settings that follow from it."""

from fnmatch import fnmatchcase
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from hpcwdl.errors import ErrorType, ShardError, did_you_mean
from hpcwdl.model import NodeSettings, Request, Shard
from hpcwdl.scheduler.protocol import Cluster, Placement
from hpcwdl.site.offers import Give, Offer, Size, first_set, show_resources
from hpcwdl.site.settings import Overrides, PartitionSettings, Site, Slurm, TaskOverride
from hpcwdl.site.spelling import read_name

_UNLISTED = PartitionSettings()


class Placer:
    """Chooses the partition, and the job's settings, for each request."""

    def __init__(self, site: Site, cluster: Cluster) -> None:
        names = [partition.name for partition in cluster.partitions]
        self._local = (cluster.name, names) == ("local", ["local"]) and site.executor != "slurm"
        self._site = _for_one_machine(site) if self._local else site
        self._offers = {
            partition.name: Offer(self._site, partition, self._site.partitions.get(partition.name, _UNLISTED))
            for partition in cluster.partitions
        }
        self._remembered = lru_cache(maxsize=4096)(self._place)

    def place(self, request: Request, *, preemptible: bool = False, clamp: bool = False) -> Placement:
        """Raises ShardError if no partition can hold the request, and it may not be cut to fit.

        `preemptible` prefers a partition that the site marks so. A placement's time is None where neither the
        task, the site nor the partition has a default: Slurm then gives the most that it allows.
        """
        found = self._remembered(request, preemptible, clamp)
        if isinstance(found, str):
            raise ShardError(ErrorType.SUBMIT, found)
        return found

    def explain(self, request: Request) -> list[str]:
        """Where the request would go, then a line on each partition in the order that they are tried."""
        preemptible = request.preemptible > 0
        found = self._remembered(request, preemptible, False)
        if isinstance(found, str):
            return [f"Refused: {found}"]
        request = self._with_options(request)
        chosen = self._offers[found.partition]
        lines = [f"Goes to {found.partition}, with {_show_placement(found)}."]
        candidates = self._candidates(request, preemptible)
        for offer, why in candidates.items():
            if offer.fit(request, Give.NOTHING):
                verdict = "chosen" if offer is chosen else "fits too"
            elif offer is chosen:
                verdict = f"chosen as the nearest fit, though it {offer.shortfall(request)}"
            else:
                verdict = offer.shortfall(request)
            lines.append(f"{offer.name} ({why}): {verdict}")
        for offer in self._offers.values():
            if offer not in candidates and not request.partition:
                lines.append(f"{offer.name}: {offer.barrier(request) or 'is not listed in the site file'}")
        return lines

    def preferences(self) -> dict[str, str]:
        """The partitions that a request with no wishes is tried on, in order, each with the reason."""
        return {
            offer.name: why for offer, why in self._candidates(self._with_options(Request()), False).items()
        }

    def place_helper(self) -> Placement:
        """One CPU on the plainest partition, cut to its limits. Raises ShardError."""
        helper, options = self._site.helper, self._site.overrides
        request = Request(cpu=1, memory=helper.memory, time=helper.time)
        if not self._local:
            account, qos = helper.account or options.account, helper.qos or options.qos
            request = replace(request, partition=helper.partition, account=account, qos=qos)
        # --partition is for the tasks. A helper follows them only if no other partition is plainer.
        typed = self._candidates(replace(request, partition=request.partition or options.partition), False)
        offers = sorted(typed | self._candidates(request, False), key=_specialness)
        fits = (offer.fit(request, Give.ANYTHING) for offer in offers)
        if fit := next(filter(None, fits), None):
            return fit.placement
        raise ShardError(
            ErrorType.SUBMIT, f"helper jobs have nowhere to run: {self._refusal(request, offers)}"
        )

    def _place(self, request: Request, preemptible: bool, clamp: bool) -> Placement | str:
        """A refusal is returned rather than raised, so that it is remembered too."""
        request = self._with_options(request)
        try:
            for name in (request.partition, request.account, request.qos, request.constraint):
                read_name(name or "")
        except ValueError as error:
            return str(error)
        offers = list(self._candidates(request, preemptible))
        for offer in offers:
            if fit := offer.fit(request, Give.NOTHING):
                return fit.placement
        clamping = [offer for offer in offers if clamp or offer.clamps or self._local]
        for give, willing in ((Give.DEFAULTS, offers), (Give.ANYTHING, clamping)):
            if fits := [fit for offer in willing if (fit := offer.fit(request, give))]:
                return max(fits, key=lambda fit: fit.share).placement  # of equals, the first
        return self._refusal(request, offers)

    def _with_options(self, request: Request) -> Request:
        options = self._site.overrides
        request = replace(request, time=request.time or options.time)
        if self._local:
            shapes = self._offers["local"].partition.shapes
            gpus = request.gpus if any(shape.gpus for shape in shapes) else 0
            return Request(cpu=request.cpu, memory=request.memory, time=request.time, gpus=gpus)
        return replace(
            request,
            partition=options.partition or request.partition,
            account=options.account or request.account,
            qos=options.qos or request.qos,
        )

    def _candidates(self, request: Request, preemptible: bool) -> dict[Offer, str]:
        """The partitions to try, in order, each with the reason for its place."""
        site = self._site
        if request.partition:
            ranked = [(offer, "asked for by name") for offer in self._named(request.partition)]
        else:
            listed = [self._offers[name] for name in site.partitions if name in self._offers]
            marked = [(offer, "for preemptible tasks") for offer in listed if offer.own.preemptible]
            ranked = marked[:] if preemptible else []
            ranked += [(offer, "your default") for offer in self._named(site.defaults.partition or "")]
            ranked += [(offer, "listed in the site file") for offer in listed if not offer.own.preemptible]
            ranked += marked if site.partitions else self._by_plainness(request)
        candidates: dict[Offer, str] = {}
        for offer, why in ranked:
            if not offer.barrier(request):
                candidates.setdefault(offer, why)
        return candidates

    def _by_plainness(self, request: Request) -> list[tuple[Offer, str]]:
        def rank(offer: Offer) -> tuple[bool, tuple[bool, ...], float]:
            # A task of unknown length should not land in a queue meant for debugging.
            return not offer.partition.default, _specialness(offer), -offer.max_time if timeless else 0

        timeless = not (request.time or self._site.defaults.time)
        return [(offer, _kind(offer)) for offer in sorted(self._offers.values(), key=rank)]

    def _named(self, names: str) -> list[Offer]:
        return [self._offers[name] for name in names.split(",") if name in self._offers]

    def _refusal(self, request: Request, offers: list[Offer]) -> str:
        names = request.partition or ",".join(self._site.partitions) or ",".join(self._offers)
        barred = [offer for offer in self._named(names) if offer not in offers]
        causes = [f"{offer.name} {offer.shortfall(request)}" for offer in offers]
        causes += [
            f"{offer.name} {offer.barrier(request)}"
            for offer in barred
            if not offers or offer.fit(request, Give.DEFAULTS)
        ]
        if not causes:
            near = did_you_mean(names, list(self._offers)) or "; choose another with --partition"
            return (
                f"there is no partition {names!r} (the cluster has {', '.join(self._offers) or 'none'}){near}"
            )
        if not offers:
            return "; ".join(f"partition {cause}" for cause in causes)
        asked = show_resources(offers[0].wanted(request))
        asked += f" of type {request.gpu_type}" if request.gpus and request.gpu_type else ""
        asked += f" on a node with {request.constraint}" if request.constraint else ""
        advice = "Ask for less, or override the request under [tasks.NAME] in a --site file"
        return f"no partition can hold {asked}: {'; '.join(causes)}. {advice}"


def override(site: Site, shard: Shard) -> Shard:
    """The shard under the site's [tasks.NAME] tables; the shard itself where none applies."""
    if not (site.tasks and shard.is_task) or not (
        patterns := _matching(tuple(site.tasks), shard.name, shard.call)
    ):
        return shard
    request, max_retries, staging, container = shard.request, shard.max_retries, shard.staging, None
    for table in (site.tasks[pattern] for pattern in patterns):
        request = with_override(request, table)
        max_retries = first_set(table.max_retries, max_retries)
        staging, container = table.inputs or staging, table.container or container
    images = shard.images or (((container,),) if container else ())
    return replace(shard, request=request, max_retries=max_retries, staging=staging, images=images)


def with_override(request: Request, task: TaskOverride) -> Request:
    changes = msgspec.to_builtins(task)  # only the fields that are set
    return replace(request, **{name: changes[name] for name in changes.keys() & Request.__struct_fields__})


def node_settings(site: Site, partition: str) -> NodeSettings:
    own, node, containers = site.partitions.get(partition, _UNLISTED), site.node, site.containers
    return NodeSettings(
        scratch=own.scratch or node.scratch,
        setup="\n".join(filter(None, (node.setup, own.setup))),
        modules=(*node.modules, *own.modules),
        runtime=own.container_runtime or containers.runtime,
        container_options=(*containers.options, *own.container_options),
        binds=(*containers.binds, *own.binds),
        pack_window=first_set(own.pack_window, node.pack_window),
        linger=first_set(own.linger, node.linger),
    )


def cluster_retries(site: Site, partition: str) -> int:
    """How often a shard that the cluster broke on this partition may run again."""
    return first_set(site.partitions.get(partition, _UNLISTED).cluster_retries, site.retries.cluster)


@lru_cache(maxsize=4096)
def _matching(patterns: tuple[str, ...], task: str, call: str) -> tuple[str, ...]:
    """The least specific first: globs, the task's name, the call's name, the call's whole name."""
    names = (task, call.rpartition(".")[2], call)
    globs = [
        glob for glob in patterns if glob not in names and any(fnmatchcase(name, glob) for name in names)
    ]
    return (*globs, *(name for name in names if name in patterns))


def _for_one_machine(site: Site) -> Site:
    """Without the settings that only mean something to Slurm."""
    defaults = replace(site.defaults, partition=None, account=None, qos=None, constraint=None)
    return replace(
        site, defaults=defaults, slurm=Slurm(), partitions={}, overrides=Overrides(time=site.overrides.time)
    )


def _specialness(offer: Offer) -> tuple[bool, ...]:
    return offer.preemptible, offer.only_gpu_nodes, offer.partition.exclusive


def _kind(offer: Offer) -> str:
    traits = zip(("preemptible", "GPU nodes", "whole nodes"), _specialness(offer), strict=True)
    words = ["the cluster's default"] * offer.partition.default + [word for word, holds in traits if holds]
    return ", ".join(words) or "ordinary"


def _show_placement(placement: Placement) -> str:
    size = Size(placement.cpu, placement.memory, placement.time or 0, placement.gpus, placement.tmp)
    details = {
        "GPU type": placement.gpu_type,
        "account": placement.account,
        "QOS": placement.qos,
        "constraint": placement.constraint,
        "options": " ".join(placement.options),
    }
    parts = [show_resources(size)] + ["the partition's default time"] * (placement.time is None)
    return "; ".join(parts + [f"{name} {value}" for name, value in details.items() if value])
