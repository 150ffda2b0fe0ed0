"""How far a run has come."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.error_json import run_reason
from hpcwdl.scheduler.protocol import JobState
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.host_clocks import HostClocks
from hpcwdl.store.info import RunInfo
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import CallCounts, OpenAttempt
from hpcwdl.transfer.lists import Fetching, TransferFolder

State = Literal["running", "succeeded", "failed", "cancelled"]


class CallStatus(Struct, AsDict, rename="camel"):
    """How many of one call's shards are in each state."""

    name: str
    total: int  # as far as it is known; a workflow may add more
    waiting: int
    running: int
    succeeded: int
    failed: int  # with those that were cancelled
    cancelled: int
    reused: int
    retries: int
    mean_seconds: float | None  # of the shards that succeeded
    waiting_for: list[str]  # why its jobs are pending, in plain words
    running_labels: list[str] = []
    failed_labels: list[str] = []  # without those that were cancelled


class Status(Struct, AsDict, rename="camel"):
    """How far a run has come, as a whole and for each call."""

    id: str
    name: str
    folder: str
    state: State
    executor: str
    submitted: float
    ended: float | None
    seconds: float  # since it was submitted, up to its end
    calls: list[CallStatus]
    reason: str | None  # what has failed so far
    notes: list[str]  # what else holds the run up
    seconds_left: float | None  # at the present pace
    more_to_come: bool  # there may be work that seconds_left leaves out
    fetching: Fetching | None = None  # the downloads and pulls that are under way


def summarise(
    run: RunFolder, info: RunInfo, state: RunState, jobs: Iterable[JobState] = (), notes: Iterable[str] = ()
) -> Status:
    """A run's status from its state. `jobs` are Slurm's rows, which say why jobs are pending."""
    waiting: Counter[str] = Counter()
    running_seconds: dict[str, list[float]] = {}  # by each running shard
    running_labels: dict[str, list[str]] = {}
    failed_labels: dict[str, list[str]] = {}
    reasons = _pending_reasons(state, jobs)
    waiting_for: dict[str, set[str]] = {}
    clocks = HostClocks(run, info)
    now, ended = clocks.now(), state.ended and state.ended + clocks.shift(state.last_writer[0])
    for queue in state.queues.values():
        calls = Counter(attempt.call for attempt in queue.waiting.values())
        waiting += calls
        for name in calls:
            waiting_for.setdefault(name, set()).update(reasons.get(queue.number, ()))
        for attempt in queue.started.values():
            running_seconds.setdefault(attempt.call, []).append(
                max(0, now - _started(attempt, state, clocks))
            )
            running_labels.setdefault(attempt.call, []).append(attempt.label)
    for each in state.failed.values():
        if each.shard.label and each.failure.error_type is not ErrorType.CANCELLED:
            failed_labels.setdefault(each.shard.call, []).append(each.shard.label)
    failed = Counter(failure.shard.call for failure in state.failed.values())
    cancelled = Counter(
        f.shard.call for f in state.failed.values() if f.failure.error_type is ErrorType.CANCELLED
    )
    rows = []
    for name in dict.fromkeys([*state.calls, *info.totals]):
        call, running = state.calls.get(name) or CallCounts(), len(running_seconds.get(name, ()))
        unused, unused_reused = state.unused.get(name, (0, 0))
        known = call.succeeded - unused + failed[name] + running + waiting[name]
        # The total that was foreseen at submission may be too high after a resubmission.
        total = known if state.outcome == "succeeded" else max(known, info.totals.get(name, 0))
        rows.append(
            CallStatus(
                name=name,
                total=total,
                waiting=waiting[name] + (0 if state.outcome else total - known),
                running=running,
                succeeded=call.succeeded - unused,
                failed=failed[name],
                cancelled=cancelled[name],
                reused=call.reused - unused_reused,
                retries=call.retries,
                mean_seconds=call.seconds / call.succeeded if call.succeeded > 0 else None,
                waiting_for=sorted(waiting_for.get(name, ())),
                running_labels=sorted(set(running_labels.get(name, ())) - {""}),
                failed_labels=sorted(set(failed_labels.get(name, ()))),
            )
        )
    has_failures = state.failed or state.faults or state.stopped
    return Status(
        id=info.id,
        name=info.name,
        folder=run.path,
        state=state.outcome or "running",
        executor=info.executor,
        submitted=info.created,
        ended=ended,
        seconds=round(max(0, (ended or now) - info.created), 3),
        calls=rows,
        reason=run_reason(info, state) if has_failures else None,
        notes=list(notes),
        seconds_left=None if state.outcome else _seconds_left(rows, running_seconds),
        more_to_come=not state.outcome and (info.chained or any(map(_is_unmeasured, rows))),
        fetching=None if state.outcome else TransferFolder(run).fetching(),
    )


def _started(attempt: OpenAttempt, state: RunState, clocks: HostClocks) -> float:
    job = state.jobs.get(attempt.job)
    allocation = job.elements[attempt.element].allocation if job else None
    return attempt.started + clocks.shift(allocation.node if allocation else "")


def _pending_reasons(state: RunState, jobs: Iterable[JobState]) -> dict[int | None, set[str]]:
    queues = {job.intent.name: job.intent.queue for job in state.jobs.values()}
    reasons: dict[int | None, set[str]] = {}
    for row in jobs:
        if row.phase == "pending" and row.waiting_for and row.job.name in queues:
            reasons.setdefault(queues[row.job.name], set()).add(row.waiting_for)
    return reasons


def _is_unmeasured(call: CallStatus) -> bool:
    return call.mean_seconds is None and call.waiting + call.running > 0


def _seconds_left(calls: list[CallStatus], running_seconds: dict[str, list[float]]) -> float | None:
    """An estimate for the calls of which a shard has finished, if as many keep running as now."""
    work = longest = 0.0
    for call in calls:
        if call.mean_seconds is not None:
            begun = running_seconds.get(call.name, [])
            # The first to finish are the quick ones, so one that is overdue is expected to be twice as late.
            remaining = [abs(call.mean_seconds - seconds) for seconds in begun]
            ran = call.succeeded
            mean = (ran * call.mean_seconds + sum(begun) + sum(remaining)) / (ran + len(begun))
            work += sum(remaining) + call.waiting * mean
            longest = max(longest, mean if call.waiting else 0, *remaining)
    width = sum(call.running for call in calls)
    return max(work / width, longest) if width and work else None
