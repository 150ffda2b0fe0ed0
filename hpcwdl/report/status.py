"""How far a run has come."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hpcwdl.errors import ErrorType
from hpcwdl.report.error_json import run_reason
from hpcwdl.scheduler.protocol import JobState
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.tally import Tally

State = Literal["running", "succeeded", "failed", "cancelled"]


class CallStatus(Struct, rename="camel"):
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
    waiting_for: list[str]  # why its jobs pend, in plain words


class Status(Struct, rename="camel"):
    id: str
    name: str
    folder: str
    state: State
    executor: str
    submitted: float
    ended: float | None
    calls: list[CallStatus]
    reason: str | None  # what has failed so far
    notes: list[str]  # what else holds the run up
    seconds_left: float | None  # for the shards known so far, at the present pace


def summarise(
    run: RunFolder, info: RunInfo, tally: Tally, jobs: Iterable[JobState] = (), notes: Iterable[str] = ()
) -> Status:
    waiting: Counter[str] = Counter()
    running: Counter[str] = Counter()
    spent: dict[str, float] = {}
    reasons = _pending_reasons(tally, jobs)
    waiting_for: dict[str, set[str]] = {}
    now = time.time()
    for queue in tally.queues.values():
        calls = Counter(slot.call for slot in queue.waiting.values())
        waiting += calls
        for name in calls:
            waiting_for.setdefault(name, set()).update(reasons.get(queue.number, ()))
        for slot in queue.started.values():
            running[slot.call] += 1
            spent[slot.call] = spent.get(slot.call, 0) + now - slot.started
    failed = Counter(failure.shard.call for failure in tally.failed.values())
    cancelled = Counter(
        f.shard.call for f in tally.failed.values() if f.failure.error_type is ErrorType.CANCELLED
    )
    rows = []
    for name, call in tally.calls.items():
        known = call.succeeded + failed[name] + running[name] + waiting[name]
        total = max(known, info.totals.get(name, 0))
        ran = call.succeeded - call.reused
        rows.append(
            CallStatus(
                name=name,
                total=total,
                waiting=waiting[name] + (0 if tally.state else total - known),
                running=running[name],
                succeeded=call.succeeded,
                failed=failed[name],
                cancelled=cancelled[name],
                reused=call.reused,
                retries=call.retries,
                mean_seconds=call.seconds / ran if ran > 0 else None,
                waiting_for=sorted(waiting_for.get(name, ())),
            )
        )
    troubled = tally.failed or tally.faults or tally.stopped
    return Status(
        id=info.id,
        name=info.name,
        folder=run.path,
        state=tally.state or "running",
        executor=info.executor,
        submitted=info.created,
        ended=tally.ended,
        calls=rows,
        reason=run_reason(info, tally) if troubled else None,
        notes=list(notes),
        seconds_left=None if tally.state else _seconds_left(rows, spent),
    )


def _pending_reasons(tally: Tally, jobs: Iterable[JobState]) -> dict[int | None, set[str]]:
    queues = {job.intent.name: job.intent.queue for job in tally.jobs.values()}
    reasons: dict[int | None, set[str]] = {}
    for state in jobs:
        if state.phase == "pending" and state.waiting_for and state.job.name in queues:
            reasons.setdefault(queues[state.job.name], set()).add(state.waiting_for)
    return reasons


def _seconds_left(calls: list[CallStatus], spent: dict[str, float]) -> float | None:
    work = 0.0
    for call in calls:
        if unfinished := call.waiting + call.running:
            if call.mean_seconds is None:
                return None
            work += max(0, unfinished * call.mean_seconds - spent.get(call.name, 0))
    width = sum(call.running for call in calls)
    return work / width if width else None
