"""Choosing the partition and the sbatch settings for a task's request, and for helper jobs."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from msgspec.structs import replace

from hpcwdl.errors import ErrorType, ShardError, did_you_mean
from hpcwdl.model import Request
from hpcwdl.scheduler.protocol import Cluster, Partition, Placement
from hpcwdl.site.fitting import Fit, Reduce, SitePartition, Size, show_resources
from hpcwdl.site.lookup import UNLISTED
from hpcwdl.site.sbatch_check import SbatchAnswer, SbatchCheck
from hpcwdl.site.settings import Overrides, Site, SlurmAnswers, SlurmTable
from hpcwdl.site.value_readers import read_name


class Placer:
    """Chooses the partition, and the job's settings, for each request.

    It goes by Slurm's description of the cluster. Where that is incomplete or rules a request out, it asks
    `sbatch --test-only`.
    """

    def __init__(self, site: Site, cluster: Cluster, sbatch: SbatchCheck | None = None) -> None:
        names = [partition.name for partition in cluster.partitions]
        self._local = (cluster.name, names) == ("local", ["local"]) and site.executor != "slurm"
        self._site = _for_one_machine(site) if self._local else site
        self._cluster, self._sbatch = cluster, None if self._local else sbatch
        self._counts_gpus = any(shape.gpus for partition in cluster.partitions for shape in partition.shapes)
        self._partitions = {
            partition.name: self._with_settings(partition) for partition in cluster.partitions
        }
        foreign = {node: None for partition in cluster.partitions for node in partition.foreign_nodes}
        self._unnamed = self._with_settings(
            Partition("", (), nodes_unknown=True, foreign_nodes=tuple(foreign))
        )
        site = self._site
        self._slurm_chooses = (
            site.overrides.partition == "" or site.settled.refuses_partitions or not site.slurm.name_partition
        )
        self._cached_place = lru_cache(maxsize=4096)(self._place)

    def place(self, request: Request, *, preemptible: bool = False, clamp: bool = False) -> Placement:
        """Raises ShardError if no partition can hold the request, and it may not be cut to fit.

        `preemptible` prefers a partition that the site marks so. A placement's time is None where neither the
        task, the site nor the partition has a default: Slurm then gives the most that it allows.
        """
        found = self._cached_place(request, preemptible, clamp)
        if isinstance(found, str):
            raise ShardError(ErrorType.SUBMIT, found)
        return found

    def explain(self, request: Request) -> list[str]:
        """Where the request would go, then a line on each partition in the order that they are tried."""
        preemptible = request.preemptible > 0
        found = self._cached_place(request, preemptible, False)
        if isinstance(found, str):
            return [f"Refused: {found}"]
        request = self._with_options(request)
        chosen, candidates = self._partitions.get(found.partition), self._candidates(request, preemptible)
        lines = [f"Goes to {found.partition or 'a partition'}, with {_show_placement(found)}."]
        if not found.names_partition or chosen not in candidates:
            return [*lines, "That is what `sbatch --test-only` accepts."]
        for partition, why in candidates.items():
            if partition.fit(request, Reduce.NOTHING):
                answer = "chosen" if partition is chosen else partition.slurm.paused or "fits too"
            elif partition is chosen:
                answer = f"chosen as the nearest fit, though it {partition.why_no_fit(request)}"
            else:
                answer = partition.why_no_fit(request)
            lines.append(f"{partition.name} ({why}): {answer}")
        for partition in self._partitions.values():
            if partition not in candidates and not request.partition:
                why_unused = "is not listed in the site file" if self._site.partitions else "is hidden"
                lines.append(f"{partition.name}: {partition.why_barred(request) or why_unused}")
        return lines

    def preferences(self) -> dict[str, str]:
        """The partitions that a default request is tried on, in order, each with the reason."""
        if self._slurm_chooses:
            return {}
        return {
            partition.name: why
            for partition, why in self._candidates(self._with_options(Request()), False).items()
        }

    def partition(self, name: str) -> SitePartition | None:
        """A partition's nodes and limits under the site's settings, by a placement's name for it."""
        return self._partitions.get(name)

    def place_helper(self) -> Placement:
        """The helper job's placement that Slurm accepted at submission, else the best. Raises ShardError."""
        if settled := self._site.settled.helper:
            partition = self._partitions.get(settled.partition)
            if not (partition and partition.slurm.paused):
                return settled
        return self.helper_placements()[0]

    def helper_placements(self, tasks: Sequence[Placement] = ()) -> list[Placement]:
        """Each way to run a helper job, the best first. `tasks` are the run's own. Raises ShardError.

        The best is one CPU on an ordinary partition, cut to its limits. A reservation ends, and GPUs are
        scarce, so those come last.
        """
        site, helper = self._site, self._site.helper
        request = Request(cpu=1, memory=helper.memory, time=helper.time)
        request = replace(request, partition=None if self._local else helper.partition)
        partitions = self._helper_partitions(request, tasks)
        unreserved = replace(site, defaults=replace(site.defaults, reservation=None))
        ranks: dict[Placement, tuple[object, ...]] = {}
        for partition, (account, qos), reserved in product(
            partitions, self._helper_accounts(tasks), (False, True)
        ):
            partition = partition if reserved else SitePartition(unreserved, partition.slurm, partition.table)
            plain = replace(request, account=account, qos=qos)
            least, access = partition.with_minimums(plain), partition.access(plain)
            # Some sites' plugins keep jobs that have no GPU off the GPU nodes.
            for wanted in (least, replace(least, gpus=least.gpus or int(partition.only_gpu_nodes))):
                if not partition.why_barred(wanted) and (fit := partition.fit(wanted, Reduce.ANYTHING)):
                    found = self._unnamed_if_needed(partition, fit.placement)
                    # Where its limits cannot be read, the tasks' QOS may have a minimum.
                    qos_unread = found.qos == site.overrides.qos is not None and not (access and access.qos)
                    paused = bool(partition.slurm.paused)
                    ranks.setdefault(
                        found, (wanted != plain, reserved, paused, qos_unread, _special_traits(partition))
                    )
        if not ranks:
            account, qos = self._helper_accounts(tasks)[0]
            request = replace(request, account=account, qos=qos)
            why = self._explain_refusal(
                request, [partition for partition in partitions if not partition.why_barred(request)], {}
            )
            raise ShardError(ErrorType.SUBMIT, f"helper jobs have nowhere to run: {why}")
        return sorted(ranks, key=ranks.__getitem__)

    def _helper_partitions(self, request: Request, tasks: Sequence[Placement]) -> list[SitePartition]:
        if request.partition:
            return [*self._ranked(request, False)] or self._unlisted(request.partition)
        if self._slurm_chooses or not self._partitions:
            return [self._unnamed]
        # --partition is for the tasks. A helper job goes there only if no partition ranks higher.
        option = self._site.overrides.partition or ""
        used = ",".join(placement.partition for placement in tasks)
        partitions = [*self._named(option), *self._ranked(request, False), *self._named(used)]
        return [
            *dict.fromkeys(partitions),
            *self._unlisted(option),
            *(each.without_uncertain_rules() for each in self._named(option)),
        ]

    def _helper_accounts(self, tasks: Sequence[Placement]) -> list[tuple[str | None, str | None]]:
        """Accounts and QOS: the run's first, since the user chose that budget, then the user's defaults."""
        helper, options = self._site.helper, self._site.overrides
        if self._local:
            return [(None, None)]
        pairs = [*product((options.account, None, ""), (options.qos, None, ""))]
        pairs += [(placement.account, placement.qos) for placement in tasks]
        return [*dict.fromkeys((helper.account or account, helper.qos or qos) for account, qos in pairs)]

    def _with_settings(self, described: Partition) -> SitePartition:
        table = self._site.partitions.get(described.name, UNLISTED)
        # Where Slurm counts no GPUs at all, only a partition's name says that its nodes have some.
        uncounted = not (self._counts_gpus or described.nodes_unknown or table.gpu_option)
        if uncounted and "gpu" in described.name.lower():
            table = replace(table, gpu_option="none")
        return SitePartition(self._site, described, table)

    def _unlisted(self, names: str) -> list[SitePartition]:
        """Partitions that Slurm does not list, but that may exist because of a plugin or PrivateData."""
        possible = self._cluster.has_submit_plugin or not self._partitions
        unknown = [name for name in names.split(",") if name and name not in self._partitions and possible]
        return [self._with_settings(replace(self._unnamed.slurm, name=name)) for name in unknown]

    def _unnamed_if_needed(self, partition: SitePartition, placement: Placement) -> Placement:
        return placement if partition.name else replace(placement, names_partition=False)

    def _place(self, request: Request, preemptible: bool, clamp: bool) -> Placement | str:
        """The placement, or why there is none. A reason is returned, not raised, so that it is cached too."""
        request = self._with_options(request)
        try:
            for name in (request.partition, request.account, request.qos, request.constraint):
                read_name(name or "")
        except ValueError as error:
            return str(error)
        partitions, refusals = list(self._candidates(request, preemptible)), dict[str, str]()
        if not self._partitions:
            named = request.partition or self._site.defaults.partition or ",".join(self._site.partitions)
            partitions = self._unlisted(named) or [self._unnamed]
        if self._slurm_chooses and not request.partition:
            cut = [(self._unnamed, fit) for _, fit in self._fits(request, partitions, clamp) if fit.share < 1]
            fits = [*self._fits(request, partitions := [self._unnamed], clamp), *cut]
            found = self._first_admitted(request, iter(fits), refusals)
        else:
            found = self._first_admitted(request, self._fits(request, partitions, clamp), refusals)
            found = found or self._accepted_by_sbatch(request, preemptible, refusals)
        return found or self._explain_refusal(request, partitions, refusals)

    def _fits(
        self, request: Request, partitions: list[SitePartition], clamp: bool
    ) -> Iterator[tuple[SitePartition, Fit]]:
        """Where the whole request fits, in order. Then where a reduced one does, the least reduced first."""
        clamping = [partition for partition in partitions if clamp or partition.clamps or self._local]
        for reduce, allowed in (
            (Reduce.NOTHING, partitions),
            (Reduce.DEFAULTS, partitions),
            (Reduce.ANYTHING, clamping),
        ):
            fits = ((partition, fit) for partition in allowed if (fit := partition.fit(request, reduce)))
            yield from fits if reduce is Reduce.NOTHING else sorted(fits, key=lambda each: -each[1].share)

    def _first_admitted(
        self, request: Request, fits: Iterator[tuple[SitePartition, Fit]], refusals: dict[str, str]
    ) -> Placement | None:
        """The first fit. Where nodes are unknown, sbatch must accept it, or at least not refuse it."""
        undecided = None
        for partition, fit in fits:
            if not partition.slurm.nodes_unknown:
                return fit.placement
            placement, answer = self._ask_sbatch(request, partition, fit)
            if answer.refusal:
                refusals.setdefault(partition.name, answer.refusal)
            elif answer.is_accepted:
                return placement
            else:
                undecided = undecided or placement
        return undecided

    def _accepted_by_sbatch(
        self, request: Request, preemptible: bool, refusals: dict[str, str]
    ) -> Placement | None:
        """A placement that sbatch accepts, although the partition's rules seemed to forbid it."""
        if not self._sbatch:
            return None
        named = request.partition or ""
        to_ask = [
            partition
            for partition in self._ranked(request, preemptible)
            if named or (partition.why_barred(request) and partition.fit(request, Reduce.DEFAULTS))
        ]
        # A reservation-only partition is tried only if it was named.
        to_ask = [partition for partition in to_ask if named or not partition.slurm.needs_reservation]
        to_ask += self._unlisted(named)
        if self._cluster.has_submit_plugin and not (named or self._site.partitions):
            to_ask.append(self._unnamed)
        for partition in to_ask:
            relaxed = partition.without_uncertain_rules()
            for _, fit in self._fits(request, [relaxed], False) if not relaxed.why_barred(request) else ():
                placement, answer = self._ask_sbatch(request, relaxed, fit)
                # If the partition lists no nodes, only a refusal by sbatch rules it out.
                if answer.is_accepted or (named and not (answer.refusal or partition.slurm.shapes)):
                    return placement
                if answer.refusal:
                    refusals.setdefault(partition.name, answer.refusal)
        return None

    def _ask_sbatch(
        self, request: Request, partition: SitePartition, fit: Fit
    ) -> tuple[Placement, SbatchAnswer]:
        """Ask sbatch about a fit. If it chooses another partition, the request is fitted to that one."""
        placement = self._unnamed_if_needed(partition, fit.placement)
        answer = self._sbatch.ask(placement) if self._sbatch else SbatchAnswer()
        if answer.partition == partition.name or not (chosen := self._partitions.get(answer.partition or "")):
            return placement, answer
        # sbatch does not check the limits of the partition that it chose.
        chosen = chosen.without_uncertain_rules()
        cut = {"cpu": placement.cpu, "memory": placement.memory, "gpus": placement.gpus}
        wanted = replace(request, **cut, time=request.time and placement.time) if fit.share < 1 else request
        wanted = replace(wanted, gpu_type=placement.gpu_type)
        if (barred := chosen.why_barred(wanted)) or not (there := chosen.fit(wanted, Reduce.DEFAULTS)):
            return placement, SbatchAnswer(
                f"it would go to {chosen.name}, which {barred or chosen.why_no_fit(wanted)}"
            )
        naming = {"partition": partition.name or chosen.name, "names_partition": bool(partition.name)}
        return replace(there.placement, **naming, excluded_nodes=placement.excluded_nodes), answer

    def _with_options(self, request: Request) -> Request:
        """The request with --partition, --account, --qos and --time applied."""
        options = self._site.overrides
        request = replace(request, time=request.time or options.time)
        if self._local:
            shapes = self._partitions["local"].slurm.shapes
            gpus = request.gpus if any(shape.gpus for shape in shapes) else 0
            return Request(cpu=request.cpu, memory=request.memory, time=request.time, gpus=gpus)
        return replace(
            request,
            partition=options.partition or request.partition,
            account=options.account or request.account or None,
            qos=options.qos or request.qos or None,
        )

    def _candidates(self, request: Request, preemptible: bool) -> dict[SitePartition, str]:
        """The partitions to try, in order, each with the reason for its place."""
        ranked = self._ranked(request, preemptible).items()
        return {partition: why for partition, why in ranked if not partition.why_barred(request)}

    def _ranked(self, request: Request, preemptible: bool) -> dict[SitePartition, str]:
        """As `_candidates`, with the barred ones too. One that starts no jobs for now comes last."""
        site = self._site
        if request.partition:
            ranked = [(partition, "asked for by name") for partition in self._named(request.partition)]
        else:
            listed = [self._partitions[name] for name in site.partitions if name in self._partitions]
            marked = [
                (partition, "for preemptible tasks") for partition in listed if partition.table.preemptible
            ]
            ranked = marked[:] if preemptible else []
            ranked += [
                (partition, "your default") for partition in self._named(site.defaults.partition or "")
            ]
            ranked += [
                (partition, "listed in the site file")
                for partition in listed
                if not partition.table.preemptible
            ]
            ranked += marked if site.partitions else self._in_default_order(request)
        candidates: dict[SitePartition, str] = {}
        for partition, why in sorted(ranked, key=lambda each: bool(each[0].slurm.paused)):
            candidates.setdefault(partition, why)
        return candidates

    def _in_default_order(self, request: Request) -> list[tuple[SitePartition, str]]:
        """Without a site file's order: Slurm's default partition, then ordinary ones, then special ones."""

        def rank(partition: SitePartition) -> tuple[bool, tuple[bool, ...], float]:
            # A task of unknown length should not land in a queue meant for debugging.
            return (
                not partition.slurm.default,
                _special_traits(partition),
                -partition.max_time if has_no_time else 0,
            )

        has_no_time = not (request.time or self._site.defaults.time)
        shown = [each for each in self._partitions.values() if each.slurm.default or not each.slurm.hidden]
        return [(partition, _describe_kind(partition)) for partition in sorted(shown, key=rank)]

    def _named(self, names: str) -> list[SitePartition]:
        return [self._partitions[name] for name in names.split(",") if name in self._partitions]

    def _explain_refusal(
        self, request: Request, partitions: list[SitePartition], refusals: dict[str, str]
    ) -> str:
        """Why no partition takes the request. `refusals` has sbatch's message for each that it refused."""
        names = request.partition or ",".join(self._site.partitions) or ",".join(self._partitions)
        barred = [partition for partition in self._named(names) if partition not in partitions]
        causes: dict[str, list[str]] = {}  # the partitions of each
        for partition in partitions:
            is_answered = partition.slurm.nodes_unknown and partition.name in refusals
            cause = (
                f"refuses it ({refusals[partition.name]})" if is_answered else partition.why_no_fit(request)
            )
            causes.setdefault(cause, []).append(partition.name or "Slurm")
        for partition in barred:
            cause = (
                partition.why_barred(request)
                or "is hidden, and so used only by name" * partition.slurm.hidden
            )
            if cause and (not partitions or partition.fit(request, Reduce.DEFAULTS)):
                cause += f" (sbatch says: {refusals[partition.name]})" if partition.name in refusals else ""
                causes.setdefault(cause, []).append(partition.name)
        lines = [
            f"{'each of ' * (len(where) > 1)}{', '.join(where)} {cause}" for cause, where in causes.items()
        ]
        if not causes and not self._partitions and refusals:
            return f"Slurm refuses the partition {names!r}: {refusals.popitem()[1]}"
        if not causes:
            near = did_you_mean(names, list(self._partitions)) or "; choose another with --partition"
            known = ", ".join(self._partitions) or "none"
            return f"there is no partition {names!r} (the cluster has {known}){near}"
        if not partitions:
            return "; ".join(line if line.startswith("each of ") else f"partition {line}" for line in lines)
        asked = show_resources(partitions[0].wanted(request))
        asked += f" of type {request.gpu_type}" if request.gpus and request.gpu_type else ""
        asked += f" on a node with {request.constraint}" if request.constraint else ""
        advice = "Ask for less, or override the request under [tasks.NAME] in a --site file"
        if request.gpus and not any(
            shape.gpus for each in self._partitions.values() for shape in each.shapes
        ):
            advice = 'Slurm knows of no GPUs; if a partition has some, set gpu_option = "none" for it'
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


def _special_traits(partition: SitePartition) -> tuple[bool, ...]:
    return partition.preemptible, partition.only_gpu_nodes, partition.slurm.exclusive


def _describe_kind(partition: SitePartition) -> str:
    traits = zip(("preemptible", "GPU nodes", "whole nodes"), _special_traits(partition), strict=True)
    words = ["the cluster's default"] * partition.slurm.default + [word for word, holds in traits if holds]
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
