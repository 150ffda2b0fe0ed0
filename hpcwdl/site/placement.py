"""Choosing a partition for a request, and the settings that follow from it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from msgspec.structs import replace

from hpcwdl.errors import ErrorType, ShardError, did_you_mean
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Partition, Placement
from hpcwdl.site.fitting import Fit, Give, Offer, Size, show_resources
from hpcwdl.site.lookup import UNLISTED
from hpcwdl.site.sbatch_check import SbatchAnswer, SbatchCheck
from hpcwdl.site.settings import Overrides, Site, SlurmAnswers, SlurmTable
from hpcwdl.site.value_readers import read_name


class Placer:
    """Chooses the partition, and the job's settings, for each request.

    It goes by the cluster's description. Where that says no or too little, `sbatch` asks sbatch.
    """

    def __init__(self, site: Site, cluster: Cluster, sbatch: SbatchCheck | None = None) -> None:
        names = [partition.name for partition in cluster.partitions]
        self._local = (cluster.name, names) == ("local", ["local"]) and site.executor != "slurm"
        self._site = _for_one_machine(site) if self._local else site
        self._cluster, self._sbatch = cluster, None if self._local else sbatch
        self._counts_gpus = any(shape.gpus for partition in cluster.partitions for shape in partition.shapes)
        self._offers = {partition.name: self._offer(partition) for partition in cluster.partitions}
        foreign = {node: None for partition in cluster.partitions for node in partition.foreign_nodes}
        self._unnamed = self._offer(Partition("", (), nodes_unknown=True, foreign_nodes=tuple(foreign)))
        site = self._site
        self._slurm_chooses = (
            site.overrides.partition == "" or site.settled.refuses_partitions or not site.slurm.name_partition
        )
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
        chosen, candidates = self._offers.get(found.partition), self._candidates(request, preemptible)
        lines = [f"Goes to {found.partition or 'a partition'}, with {_show_placement(found)}."]
        if not found.names_partition or chosen not in candidates:
            return [*lines, "That is what `sbatch --test-only` accepts."]
        for offer, why in candidates.items():
            if offer.fit(request, Give.NOTHING):
                verdict = "chosen" if offer is chosen else offer.partition.paused or "fits too"
            elif offer is chosen:
                verdict = f"chosen as the nearest fit, though it {offer.shortfall(request)}"
            else:
                verdict = offer.shortfall(request)
            lines.append(f"{offer.name} ({why}): {verdict}")
        for offer in self._offers.values():
            if offer not in candidates and not request.partition:
                unasked = "is not listed in the site file" if self._site.partitions else "is hidden"
                lines.append(f"{offer.name}: {offer.barrier(request) or unasked}")
        return lines

    def preferences(self) -> dict[str, str]:
        """The partitions that a request with no wishes is tried on, in order, each with the reason."""
        if self._slurm_chooses:
            return {}
        return {
            offer.name: why for offer, why in self._candidates(self._with_options(Request()), False).items()
        }

    def offer(self, partition: str) -> Offer | None:
        """A partition's nodes and limits under the site's settings, by a placement's name for it."""
        return self._offers.get(partition)

    def place_helper(self) -> Placement:
        """The placement that Slurm admitted at submission, or else the plainest. Raises ShardError."""
        if settled := self._site.settled.helper:
            offer = self._offers.get(settled.partition)
            if not (offer and offer.partition.paused):
                return settled
        return self.helper_placements()[0]

    def helper_placements(self, tasks: Sequence[Placement] = ()) -> list[Placement]:
        """Each way to run a helper job, the best first. `tasks` are the run's own. Raises ShardError.

        The best is one CPU on the plainest partition, cut to its limits. A reservation ends, and GPUs are
        scarce, so those are last resorts.
        """
        site, helper = self._site, self._site.helper
        request = Request(cpu=1, memory=helper.memory, time=helper.time)
        request = replace(request, partition=None if self._local else helper.partition)
        offers = self._helper_offers(request, tasks)
        unreserved = replace(site, defaults=replace(site.defaults, reservation=None))
        ranks: dict[Placement, tuple[object, ...]] = {}
        for offer, (account, qos), reserved in product(offers, self._helper_names(tasks), (False, True)):
            offer = offer if reserved else Offer(unreserved, offer.partition, offer.own)
            plain = replace(request, account=account, qos=qos)
            least, access = offer.raised(plain), offer.access(plain)
            # Some sites' plugins keep jobs that have no GPU off the GPU nodes.
            for wish in (least, replace(least, gpus=least.gpus or int(offer.only_gpu_nodes))):
                if not offer.barrier(wish) and (fit := offer.fit(wish, Give.ANYTHING)):
                    found = self._naming(offer, fit.placement)
                    # Where its limits cannot be read, the tasks' QOS may have a minimum.
                    unread = found.qos == site.overrides.qos is not None and not (access and access.qos)
                    paused = bool(offer.partition.paused)
                    ranks.setdefault(found, (wish != plain, reserved, paused, unread, _specialness(offer)))
        if not ranks:
            account, qos = self._helper_names(tasks)[0]
            request = replace(request, account=account, qos=qos)
            why = self._refusal(request, [offer for offer in offers if not offer.barrier(request)], {})
            raise ShardError(ErrorType.SUBMIT, f"helper jobs have nowhere to run: {why}")
        return sorted(ranks, key=ranks.__getitem__)

    def _helper_offers(self, request: Request, tasks: Sequence[Placement]) -> list[Offer]:
        if request.partition:
            return [*self._ranked(request, False)] or self._unlisted(request.partition)
        if self._slurm_chooses or not self._offers:
            return [self._unnamed]
        # --partition is for the tasks. A helper follows them only if no other partition is plainer.
        typed = self._site.overrides.partition or ""
        used = ",".join(placement.partition for placement in tasks)
        offers = [*self._named(typed), *self._ranked(request, False), *self._named(used)]
        return [
            *dict.fromkeys(offers),
            *self._unlisted(typed),
            *(each.unread() for each in self._named(typed)),
        ]

    def _helper_names(self, tasks: Sequence[Placement]) -> list[tuple[str | None, str | None]]:
        """Accounts and QOS: the run's first, since the user chose that budget, then the user's defaults."""
        helper, options = self._site.helper, self._site.overrides
        if self._local:
            return [(None, None)]
        pairs = [*product((options.account, None, ""), (options.qos, None, ""))]
        pairs += [(placement.account, placement.qos) for placement in tasks]
        return [*dict.fromkeys((helper.account or account, helper.qos or qos) for account, qos in pairs)]

    def _offer(self, partition: Partition) -> Offer:
        own = self._site.partitions.get(partition.name, UNLISTED)
        # Where Slurm counts no GPUs at all, only a partition's name says that its nodes have some.
        uncounted = not (self._counts_gpus or partition.nodes_unknown or own.gpu_option)
        if uncounted and "gpu" in partition.name.lower():
            own = replace(own, gpu_option="none")
        return Offer(self._site, partition, own)

    def _unlisted(self, names: str) -> list[Offer]:
        """For names that Slurm does not list, and that a plugin or PrivateData may account for."""
        possible = self._cluster.has_submit_plugin or not self._offers
        unknown = [name for name in names.split(",") if name and name not in self._offers and possible]
        return [self._offer(replace(self._unnamed.partition, name=name)) for name in unknown]

    def _naming(self, offer: Offer, placement: Placement) -> Placement:
        return placement if offer.name else replace(placement, names_partition=False)

    def _place(self, request: Request, preemptible: bool, clamp: bool) -> Placement | str:
        """A refusal is returned rather than raised, so that it is remembered too."""
        request = self._with_options(request)
        try:
            for name in (request.partition, request.account, request.qos, request.constraint):
                read_name(name or "")
        except ValueError as error:
            return str(error)
        offers, answers = list(self._candidates(request, preemptible)), dict[str, str]()
        if not self._offers:
            named = request.partition or self._site.defaults.partition or ",".join(self._site.partitions)
            offers = self._unlisted(named) or [self._unnamed]
        if self._slurm_chooses and not request.partition:
            cut = [(self._unnamed, fit) for _, fit in self._fits(request, offers, clamp) if fit.share < 1]
            fits = [*self._fits(request, offers := [self._unnamed], clamp), *cut]
            found = self._first_admitted(request, iter(fits), answers)
        else:
            found = self._first_admitted(request, self._fits(request, offers, clamp), answers)
            found = found or self._second_opinion(request, preemptible, answers)
        return found or self._refusal(request, offers, answers)

    def _fits(self, request: Request, offers: list[Offer], clamp: bool) -> Iterator[tuple[Offer, Fit]]:
        """Those of the whole request in the offers' order, then those that keep most of it."""
        clamping = [offer for offer in offers if clamp or offer.clamps or self._local]
        for give, willing in ((Give.NOTHING, offers), (Give.DEFAULTS, offers), (Give.ANYTHING, clamping)):
            fits = ((offer, fit) for offer in willing if (fit := offer.fit(request, give)))
            yield from fits if give is Give.NOTHING else sorted(fits, key=lambda each: -each[1].share)

    def _first_admitted(
        self, request: Request, fits: Iterator[tuple[Offer, Fit]], answers: dict[str, str]
    ) -> Placement | None:
        """Where the nodes are unknown, sbatch is asked. If it cannot tell for now, the job is sent anyway."""
        undecided = None
        for offer, fit in fits:
            if not offer.partition.nodes_unknown:
                return fit.placement
            placement, verdict = self._try(request, offer, fit)
            if verdict.refusal:
                answers.setdefault(offer.name, verdict.refusal)
            elif verdict.is_sure:
                return placement
            else:
                undecided = undecided or placement
        return undecided

    def _second_opinion(
        self, request: Request, preemptible: bool, answers: dict[str, str]
    ) -> Placement | None:
        """What sbatch accepts although we read the site's rules as a no."""
        if not self._sbatch:
            return None
        named = request.partition or ""
        doubted = [
            offer
            for offer in self._ranked(request, preemptible)
            if named or (offer.barrier(request) and offer.fit(request, Give.DEFAULTS))
        ]
        # A reservation-only partition is never tried unasked.
        doubted = [offer for offer in doubted if named or not offer.partition.needs_reservation]
        doubted += self._unlisted(named)
        if self._cluster.has_submit_plugin and not (named or self._site.partitions):
            doubted.append(self._unnamed)
        for offer in doubted:
            unread = offer.unread()
            for _, fit in self._fits(request, [unread], False) if not unread.barrier(request) else ():
                placement, verdict = self._try(request, unread, fit)
                # Of a partition with no nodes of its own, we know nothing against the job.
                if verdict.is_sure or (named and not (verdict.refusal or offer.partition.shapes)):
                    return placement
                if verdict.refusal:
                    answers.setdefault(offer.name, verdict.refusal)
        return None

    def _try(self, request: Request, offer: Offer, fit: Fit) -> tuple[Placement, SbatchAnswer]:
        placement = self._naming(offer, fit.placement)
        verdict = self._sbatch.ask(placement) if self._sbatch else SbatchAnswer()
        if verdict.partition == offer.name or not (chosen := self._offers.get(verdict.partition or "")):
            return placement, verdict
        # sbatch does not check the limits of the partition that it chose.
        chosen = chosen.unread()
        cut = {"cpu": placement.cpu, "memory": placement.memory, "gpus": placement.gpus}
        wish = replace(request, **cut, time=request.time and placement.time) if fit.share < 1 else request
        wish = replace(wish, gpu_type=placement.gpu_type)
        if (barrier := chosen.barrier(wish)) or not (there := chosen.fit(wish, Give.DEFAULTS)):
            return placement, SbatchAnswer(
                f"it would go to {chosen.name}, which {barrier or chosen.shortfall(wish)}"
            )
        naming = {"partition": offer.name or chosen.name, "names_partition": bool(offer.name)}
        return replace(there.placement, **naming, excluded_nodes=placement.excluded_nodes), verdict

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
            account=options.account or request.account or None,
            qos=options.qos or request.qos or None,
        )

    def _candidates(self, request: Request, preemptible: bool) -> dict[Offer, str]:
        """The partitions to try, in order, each with the reason for its place."""
        ranked = self._ranked(request, preemptible).items()
        return {offer: why for offer, why in ranked if not offer.barrier(request)}

    def _ranked(self, request: Request, preemptible: bool) -> dict[Offer, str]:
        """Those too that are barred. One that starts no jobs for now comes last, and is waited for."""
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
        for offer, why in sorted(ranked, key=lambda each: bool(each[0].partition.paused)):
            candidates.setdefault(offer, why)
        return candidates

    def _by_plainness(self, request: Request) -> list[tuple[Offer, str]]:
        def rank(offer: Offer) -> tuple[bool, tuple[bool, ...], float]:
            # A task of unknown length should not land in a queue meant for debugging.
            return not offer.partition.default, _specialness(offer), -offer.max_time if timeless else 0

        timeless = not (request.time or self._site.defaults.time)
        shown = [
            each for each in self._offers.values() if each.partition.default or not each.partition.hidden
        ]
        return [(offer, _kind(offer)) for offer in sorted(shown, key=rank)]

    def _named(self, names: str) -> list[Offer]:
        return [self._offers[name] for name in names.split(",") if name in self._offers]

    def _refusal(self, request: Request, offers: list[Offer], answers: dict[str, str]) -> str:
        """`answers` holds sbatch's words for the partitions that it has refused."""
        names = request.partition or ",".join(self._site.partitions) or ",".join(self._offers)
        barred = [offer for offer in self._named(names) if offer not in offers]
        causes: dict[str, list[str]] = {}  # the partitions of each
        for offer in offers:
            is_answered = offer.partition.nodes_unknown and offer.name in answers
            cause = f"refuses it ({answers[offer.name]})" if is_answered else offer.shortfall(request)
            causes.setdefault(cause, []).append(offer.name or "SlurmTable")
        for offer in barred:
            cause = offer.barrier(request) or "is hidden, and so used only by name" * offer.partition.hidden
            if cause and (not offers or offer.fit(request, Give.DEFAULTS)):
                cause += f" (sbatch says: {answers[offer.name]})" if offer.name in answers else ""
                causes.setdefault(cause, []).append(offer.name)
        lines = [
            f"{'each of ' * (len(where) > 1)}{', '.join(where)} {cause}" for cause, where in causes.items()
        ]
        if not causes and not self._offers and answers:
            return f"Slurm refuses the partition {names!r}: {answers.popitem()[1]}"
        if not causes:
            near = did_you_mean(names, list(self._offers)) or "; choose another with --partition"
            return (
                f"there is no partition {names!r} (the cluster has {', '.join(self._offers) or 'none'}){near}"
            )
        if not offers:
            return "; ".join(line if line.startswith("each of ") else f"partition {line}" for line in lines)
        asked = show_resources(offers[0].wanted(request))
        asked += f" of type {request.gpu_type}" if request.gpus and request.gpu_type else ""
        asked += f" on a node with {request.constraint}" if request.constraint else ""
        advice = "Ask for less, or override the request under [tasks.NAME] in a --site file"
        if request.gpus and not any(shape.gpus for each in self._offers.values() for shape in each.shapes):
            advice = 'Slurm knows of no GPUs; if a partition has some, set gpu_option = "none" in its table'
        return f"no partition can hold {asked}: {'; '.join(lines)}. {advice}"


def _for_one_machine(site: Site) -> Site:
    """Without the settings that only mean something to Slurm."""
    defaults = replace(
        site.defaults, partition=None, account=None, qos=None, constraint=None, reservation=None
    )
    overrides = Overrides(time=site.overrides.time)
    return replace(
        site,
        defaults=defaults,
        slurm=SlurmTable(),
        partitions={},
        overrides=overrides,
        settled=SlurmAnswers(),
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
        "reservation": placement.reservation,
        "options": " ".join(placement.options),
    }
    parts = [show_resources(size)] + ["the partition's default time"] * (placement.time is None)
    return "; ".join(parts + [f"{name} {value}" for name, value in details.items() if value])
