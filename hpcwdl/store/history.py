"""Every attempt that a run has made, for reports, logs and reuse."""

import math
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from sys import intern

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import Allocation, Failure, Image, Request, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store import journal, ledger
from hpcwdl.store.files import Damaged, read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.host_clocks import HostClocks
from hpcwdl.store.info import read_info
from hpcwdl.store.queue import AttemptSpec, Queue
from hpcwdl.store.reader import read_batch


class Reported(Struct, gc=False):
    """What an element's journal says of an attempt."""

    job: int
    element: str
    started: float
    allocation: Allocation | None = None
    finished: journal.Finished | None = None
    ended: float | None = None  # also where it was killed
    held: float | None = None  # CPU seconds, with its part of the jobs' idle time; None until known


class PastAttempt(Struct, gc=False):
    """An attempt that was queued, with all that became of it."""

    spec: AttemptSpec
    placement: Placement
    queued: float
    reported: Reported | None  # None if it has not started
    verdict: ledger.Judged | None  # set if it does not count
    judged: float | None
    reused: bool = False  # it ran in another run
    origin: str = ""  # its execution there

    @property
    def granted(self) -> Allocation:
        """The resources that it had; until its element has reported, those that were asked for."""
        if self.reported and self.reported.allocation:
            return self.reported.allocation
        asked = self.placement
        return Allocation(asked.cpu, asked.memory, "request", tuple(map(str, range(asked.gpus))))

    @property
    def result(self) -> ledger.Result | None:
        if not (self.succeeded and self.reported and self.reported.finished):
            return None
        return ledger.Result(
            self.spec, self.reported.finished, self.placement, self.reported.allocation, self.reported.started
        )

    @property
    def finished(self) -> journal.Finished | None:
        return self.reported.finished if self.reported else None

    @property
    def succeeded(self) -> bool:
        finished = self.finished
        return self.verdict is None and finished is not None and finished.failure is None

    @property
    def failure(self) -> Failure | None:
        finished = self.finished
        return self.verdict.failure if self.verdict else finished.failure if finished else None


class Listed(Struct):
    """An attempt that was queued or reused."""

    key: str
    label: str
    attempt: int
    folder: str
    is_task: bool


class History:
    """All of a run's records, read at once, with their times on the clock of the host that submitted it."""

    def __init__(self, run: RunFolder, *, brief: bool = False, up_to_damage: bool = False) -> None:
        """`brief` drops inputs, output values and most of fingerprints, which are most of the records."""
        self._run = run
        self.clocks = HostClocks(run, read_info(run))
        self._brief = brief
        self._up_to_damage = up_to_damage
        self.reused: list[ledger.Result] = []
        self._placements: dict[int, Placement] = {}
        self._decisions: list[tuple[ledger.AnyEvent, ledger.Entry]] = []  # on which attempt of a shard counts
        self._verdicts: dict[tuple[int, int], tuple[ledger.Judged, float]] = {}
        self._reports: dict[tuple[int, int], Reported] = {}
        self._helpers_began: dict[int, tuple[float, int]] = {}  # when, and with how many CPUs
        self._killed: dict[tuple[int, str], tuple[int, list[Reported]]] = {}  # elements, with their CPUs
        self._held_for_no_shard = 0.0  # CPU seconds
        with self._stopping_at_damage():
            for entry in ledger.read_entries(run):
                self._read_entry(entry)
        held = [reported for reported in self._reports.values() if reported.held]
        growth = 1 + self._held_for_no_shard / (sum(reported.held or 0 for reported in held) or 1)
        for reported in held:
            reported.held = (reported.held or 0) * growth

    def _stopping_at_damage(self) -> AbstractContextManager[None]:
        return suppress(*[Damaged] * self._up_to_damage)

    def _read_entry(self, entry: ledger.Entry) -> None:
        bare = ledger.Entry(entry.time + self.clocks.shift(entry.host), moves=entry.moves)
        for event in entry.events:
            match event:
                case ledger.QueueOpened():
                    self._placements[event.queue] = event.placement
                case ledger.Judged():
                    self._verdicts[event.queue, event.position] = (event, bare.time)
                case ledger.Submitting(queue=int(queue)):
                    for element in journal.list_elements(self._run.job(event.job)):
                        self._read_reports(queue, event.job, element)
                case ledger.HelperStarted():
                    self._helpers_began[event.job] = bare.time, event.cpus
                case ledger.HelperLeft():
                    began, cpus = self._helpers_began.pop(event.job, (0, 0))
                    self._held_for_no_shard += cpus * (bare.time - began)
                case ledger.EndSeen() if event.elapsed and (event.job, event.element) in self._killed:
                    cpus, reports = self._killed.pop((event.job, event.element))
                    for reported in reports:
                        reported.ended = reported.ended or min(bare.time, reports[0].started + event.elapsed)
                    self._held_for_no_shard += _share_out(cpus * event.elapsed, reports)
                case ledger.Reused() if self._brief:
                    spec, finished = (
                        _brief_spec(event.result.spec),
                        _brief_result(event.result.finished),
                    )
                    self.reused.append(replace(event.result, spec=spec, finished=finished))
                case ledger.Reused():
                    self.reused.append(event.result)
                    self._decisions.append((event, bare))
                case ledger.Queued() | ledger.Withdrawn() | ledger.Remade() | ledger.Failed():
                    self._decisions.append((event, bare))

    def _read_reports(self, queue: int, job: int, element: str) -> None:
        records = journal.read_records(self._run.job(job), element)[0]
        allocated = next((each for each in records if isinstance(each, journal.Allocated)), None)
        allocation = allocated.allocation if allocated else None
        shift = self.clocks.shift(allocation.node if allocation else "")
        reports: dict[tuple[int, int], Reported] = {}
        has_left = False
        for record in records:
            record.time += shift
            match record:
                case journal.Started():
                    place = queue if record.queue is None else record.queue, record.position
                    reports[place] = Reported(job, element, record.time, record.share or allocation)
                case journal.Finished():
                    if reported := reports.get(
                        (queue if record.queue is None else record.queue, record.position)
                    ):
                        reported.finished = _brief_result(record) if self._brief else record
                        reported.ended = record.time
                case journal.Left():
                    has_left = True
                    for reported in reports.values():
                        reported.ended = reported.ended or record.time
        self._reports |= reports
        began_with = next((each.cpus for each in records[:1] if isinstance(each, journal.Began)), 0)
        cpus = allocation.cpu if allocation else began_with or self._placements[queue].cpu
        if not has_left:
            self._killed[job, element] = cpus, list(reports.values())
        else:
            began = min(records[0].time, allocated.time - allocated.allocation.age if allocated else math.inf)
            held = cpus * (records[-1].time - began)
            self._held_for_no_shard += _share_out(held, list(reports.values()))

    def attempts(self) -> Iterator[PastAttempt]:
        """In the order they were queued, so a shard's last attempt comes last."""
        for event, entry in self._decisions:
            if isinstance(event, ledger.Queued):
                yield from self._attempts_in(event, entry)

    def reused_attempts(self) -> Iterator[PastAttempt]:
        """The attempts in other runs whose results this one has."""
        for result in self.reused:
            if result.placement:
                reported = Reported(
                    -1, "", result.started, result.allocation, result.finished, result.finished.time
                )
                yield PastAttempt(
                    result.spec, result.placement, result.started, reported, None, None, True, result.origin
                )

    def results(self) -> dict[str, ledger.Result]:
        """Each shard's success, if it has one that counts, after those whose outputs it took."""
        latest: dict[str, ledger.Result | None] = {}
        places: dict[str, int] = {}  # in the order of results; one that is restored keeps its place
        with self._stopping_at_damage():
            for place, (key, result) in enumerate(self._outcomes_in_order()):
                latest[key] = result
                if result:
                    places.setdefault(result.spec.folder, place)
        standing = sorted(filter(None, latest.values()), key=lambda result: places[result.spec.folder])
        return {result.spec.shard.key: result for result in standing}

    def _outcomes_in_order(self) -> Iterator[tuple[str, ledger.Result | None]]:
        """Each decision on a shard, with the result that it leaves standing."""
        for event, entry in self._decisions:
            match event:
                case ledger.Queued():
                    yield from (
                        (past.spec.shard.key, past.result) for past in self._attempts_in(event, entry)
                    )
                case ledger.Reused(result=result) | ledger.Remade(result=ledger.Result() as result):
                    yield result.spec.shard.key, result
                case ledger.Withdrawn(key=key) | ledger.Failed(shard=Shard(key=key)):
                    yield key, None

    def _attempts_in(self, event: ledger.Queued, entry: ledger.Entry) -> Iterator[PastAttempt]:
        placement = self._placements[event.queue]
        for position, spec in enumerate(read_batch(self._run, event, entry), event.first):
            verdict, judged = self._verdicts.get((event.queue, position), (None, None))
            reported = self._reports.get((event.queue, position))
            kept = _brief_spec(spec) if self._brief else spec
            yield PastAttempt(kept, placement, entry.time, reported, verdict, judged)


def _share_out(held: float, reports: list[Reported]) -> float:
    """Divide an element's CPU seconds among its shards by their CPUs and time. Returns what none gets."""
    weights = [
        (reported.allocation.cpu if reported.allocation else 1)
        * max((reported.ended or 0) - reported.started, 0.001)
        for reported in reports
    ]
    total = sum(weights)
    for reported, weight in zip(reports, weights, strict=True):
        reported.held = held * weight / total
    return 0 if reports else held


# Shared by all brief records, since even empty values add up.
_BLANK_RESULT = journal.Finished(0, 0)
_BLANK_SPEC = AttemptSpec(Shard("", "", "", "wdl", ""), "", "")


def _brief_result(result: journal.Finished) -> journal.Finished:
    blank = _BLANK_RESULT
    result.outputs, result.output_stamps, result.tied = blank.outputs, blank.output_stamps, blank.tied
    images = result.fingerprint.files.get("image") if result.fingerprint else None
    result.fingerprint = _fingerprint_of_images(images) if isinstance(images, str) else None
    result.format_1_fingerprint = blank.format_1_fingerprint
    result.output_paths = list(map(intern, result.output_paths))
    return result


@lru_cache(maxsize=256)
def _fingerprint_of_images(marks: str) -> journal.Fingerprint:
    return journal.Fingerprint({}, {"image": marks})


@lru_cache(maxsize=256)
def _shared(request: Request, images: tuple[Image, ...]) -> tuple[Request, tuple[Image, ...]]:
    return request, images


def _brief_spec(spec: AttemptSpec) -> AttemptSpec:
    shard, blank = spec.shard, _BLANK_SPEC
    request, images = _shared(shard.request, spec.images)
    names = replace(
        shard,
        call=intern(shard.call),
        name=intern(shard.name),
        task=intern(shard.task),
        request=request,
        images=(),
        **dict.fromkeys(("inputs", "hints", "details"), blank.shard.inputs),
    )
    tries = blank.tries if spec.tries == blank.tries else spec.tries
    return AttemptSpec(names, "", spec.folder, tries, images)


def newest_first(run: RunFolder, containing: str) -> Iterator[Listed]:
    """The attempts whose key or label contains a text.

    It reads no journal, and decodes no batch without that text.
    """
    needle = msgspec.json.encode(containing)[1:-1]
    for entry in reversed(list(ledger.read_entries(run))):
        for event in reversed(entry.events):
            if isinstance(event, ledger.Queued) and not _may_hold(run, event, needle):
                continue
            for spec in reversed(_specs(run, event, entry)):
                if containing in spec.shard.key or containing in spec.shard.label:
                    yield Listed(
                        spec.shard.key,
                        spec.shard.label,
                        spec.tries.attempt,
                        spec.folder,
                        spec.shard.is_task,
                    )


def _may_hold(run: RunFolder, event: ledger.Queued, needle: bytes) -> bool:
    try:
        return needle in read_bytes(Queue(run, event.queue).batch_path(range(event.first, event.end)))
    except FileNotFoundError:
        return True  # it is still a draft


def shards_in(run: RunFolder, keys: Container[str]) -> dict[str, Shard]:
    """Whole, as each was last queued or reused."""
    specs = (
        spec
        for entry in ledger.read_entries(run)
        for event in entry.events
        for spec in _specs(run, event, entry)
    )
    return {spec.shard.key: spec.shard for spec in specs if spec.shard.key in keys}


def _specs(run: RunFolder, event: ledger.AnyEvent, entry: ledger.Entry) -> list[AttemptSpec]:
    if isinstance(event, ledger.Queued):
        return read_batch(run, event, entry)
    return [event.result.spec] if isinstance(event, ledger.Reused) else []
