"""What a user does to a run that has been submitted."""

import os
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from hpcwdl.engine.alarm import MOST_DEATHS
from hpcwdl.engine.census import Census
from hpcwdl.engine.context import Context
from hpcwdl.engine.drivers import Watch, follow
from hpcwdl.engine.engine import Engine
from hpcwdl.engine.launch import launch, submit_first_jobs
from hpcwdl.errors import BadInput, HpcwdlError, Problems, ShardError
from hpcwdl.report.status import Status
from hpcwdl.scheduler.protocol import JobState
from hpcwdl.site.placement import override
from hpcwdl.store import lease, ledger
from hpcwdl.store.files import publish_record, read_bytes
from hpcwdl.store.info import save_environment
from hpcwdl.store.queue import Tries
from hpcwdl.store.reader import RunReader
from hpcwdl.store.seen import changed_since_seen, gone_around
from hpcwdl.store.tally import Tally
from hpcwdl.units import show_ranges

if TYPE_CHECKING:
    from hpcwdl.cache.recheck import Findings

_CANCEL_PATIENCE = 120
_SETTLE_PATIENCE = 4


class Change(NamedTuple):
    memory: int | None
    time: int | None
    only: list[range] | None
    keep_finished: bool


class Sight(NamedTuple):
    tally: Tally
    jobs: list[JobState]
    notes: list[str]


def look(context: Context) -> Sight:
    """Submits nothing; but it records what has died unseen, and the end of a run that has no job left."""
    run, tally = context.run, RunReader(context.run).tally
    if tally.state or context.obstacle:
        return Sight(tally, [], [])
    census = Census(context, has_jobs=True)
    if not census.take():
        return Sight(tally, [], [str(census.unreachable)])
    states, notes = census.states(), []
    stuck = [state for state in states if state.stuck]
    deserted = all(state.phase == "ended" or state.stuck for state in states)
    at_work = sum(len(job.alive()) for job in tally.jobs.values())
    unseen = stuck or at_work > sum(state.phase == "running" for state in states)
    if (deserted or unseen) and not lease.is_held(run):
        with suppress(ledger.Superseded, OSError), Engine(context) as engine:
            _settle(engine, _SETTLE_PATIENCE)
            tally = engine.tally
        if not tally.state and not deserted:
            context.wake_helper()
        elif not tally.state:
            notes = [f"{_why_deserted(tally, stuck)}; `hpcwdl wait {context.info.id}` moves it on"]
    return Sight(tally, states, notes + tally.holdups)


def _why_deserted(tally: Tally, stuck: list[JobState]) -> str:
    if stuck:
        return f"its job {stuck[0].job.name} would never start: {stuck[0].waiting_for}"
    if tally.helper_deaths >= MOST_DEATHS:
        return "its helper jobs kept dying, as their logs in jobs/ may explain"
    return "none of its jobs is in the queue"


def _settle(engine: Engine, seconds: float) -> None:
    """Record what has happened or is just happening, without submitting anything."""
    deadline = time.time() + seconds
    engine.step(submit=False)
    while not engine.tally.state and (now := time.time()) < deadline:
        if not (engine.tally.stopped or engine.inquest.due < deadline or engine.arrays.unclear_until() > now):
            break
        engine.nap()
        engine.step(submit=False)


def _require_owner(context: Context) -> None:
    if context.obstacle:
        raise BadInput(f"run {context.info.id} cannot be changed here: {context.obstacle}")


def cancel(context: Context) -> Status:
    _require_owner(context)
    deadline = time.time() + _CANCEL_PATIENCE
    while True:
        with suppress(ledger.Superseded), Engine(context) as engine:
            engine.stop("the run was cancelled", cancelled=True)
            engine.step()
            while not engine.tally.state and time.time() < deadline:
                engine.nap()
                engine.step()
            if not engine.tally.state:
                why = engine.census.unreachable or "its jobs are slow to end"
                raise HpcwdlError(f"the run is being cancelled, but {why}; `hpcwdl wait` sees that through")
            return engine.status()
        if RunReader(context.run).tally.stopped:
            return follow(context.run, context.notify, None)


def resubmit(
    context: Context, change: Change, *, wait: bool, watch: Watch | None
) -> tuple[int, Status | None]:
    _require_owner(context)
    count = _reopen(context, change)
    if count is None:
        context.notify(f"run {context.info.id} has succeeded; there is nothing to run again")
        return 0, None
    with suppress(ledger.Superseded), Engine(context) as engine:
        engine.feed.pull(0.5)
        engine.book.commit()
        submit_first_jobs(engine, refuse=False)
        return count, launch(engine, wait=wait, watch=watch, first=False)
    return count, None


def _reopen(context: Context, change: Change) -> int | None:
    """How many shards were taken back; None for a run that has succeeded and whose results all stand."""
    while True:
        with suppress(ledger.Superseded), Engine(context) as engine:
            tally = engine.tally
            _settle(engine, _CANCEL_PATIENCE / 4)
            if tally.stopped and not tally.state:
                raise BadInput(
                    f"the run's jobs are still being stopped; try after `hpcwdl wait {context.info.id}`"
                )
            keys = [] if tally.state == "succeeded" else _chosen(engine, change)
            findings = _recheck(engine, change)
            if tally.state == "succeeded" and not _is_outdated(engine, findings, change):
                return None
            _take_back(engine, keys, findings, change)
            publish_record(context.run.settings, context.site)
            return len(keys) + len(findings.stale)


def _recheck(engine: Engine, change: Change) -> "Findings":
    from hpcwdl.cache.recheck import recheck

    context = engine.context
    if os.path.exists(context.run.downloads):
        from hpcwdl.transfer.fetch import fetch_changed

        # A TES shard fetches what it lacks by itself.
        missing_too = context.info.kind != "tes" and engine.tally.state != "succeeded"
        fetch_changed(context.run.downloads, context.notify, missing_too=missing_too)
    engine.book.commit()
    return recheck(context.run, engine.intake.images_at_hand, () if change.keep_finished else None)


def _is_outdated(engine: Engine, findings: "Findings", change: Change) -> bool:
    """Whether a fresh run would give something else than this one, which has succeeded."""
    run = engine.context.run
    if findings.stale or (not change.keep_finished and any(changed_since_seen(run))):
        return True
    listed = set(re.findall(r'"(/[^"]*)"', read_bytes(run.outputs).decode())) if findings.gone else set()
    return any(not os.path.exists(path) and any(gone_around(path, findings.gone)) for path in listed)


def _take_back(engine: Engine, keys: list[str], findings: "Findings", change: Change) -> None:
    context, book, tally = engine.context, engine.book, engine.tally
    run, succeeded = context.run, tally.state == "succeeded"
    unchecked = [] if change.keep_finished else list(tally.open)
    book.decide(
        ledger.Reopened(keys, change.memory, change.time, findings.gone, unchecked, change.keep_finished)
    )
    for result_file, earlier in ((run.error, run.earlier_error), (run.outputs, run.earlier_outputs)):
        if os.path.exists(result_file):
            book.move(result_file, earlier(tally.epoch))
    if succeeded:
        save_environment(run, context.environment)
    else:
        context.notify(f"{len(keys) or 'no'} failed shard{' runs' if len(keys) == 1 else 's run'} again")
    for result, reason in findings.stale:
        book.decide(ledger.Withdrawn.of(result))
        engine.intake.note_rerun(result.ticket.shard.key, reason, reason)
    book.commit()
    engine.intake.report_reruns()
    if findings.stale:
        context.notify("whatever depends on their results follows; --keep-finished would have kept them")


def _chosen(engine: Engine, change: Change) -> list[str]:
    failed = [
        failure.shard
        for failure in engine.tally.failed.values()
        if change.only is None
        or any(index in span for index in failure.shard.index[:1] for span in change.only)
    ]
    if change.only and not failed:
        indexes = show_ranges(index for f in engine.tally.failed.values() for index in f.shard.index[:1])
        raise BadInput(f"--only: none of these has failed; the failed indexes are: {indexes or 'none'}")
    engine.context.describe_afresh()
    refusals = {}
    for shard in failed if change.memory or change.time else ():
        tries = Tries(memory=change.memory, time=change.time)
        try:
            engine.intake.place(tries.applied_to(override(engine.context.site, shard)), tries)
        except ShardError as error:
            refusals[str(error)] = shard.key
    problems = Problems()
    for reason, key in refusals.items():
        problems.add(f"{key}: {reason}")
    problems.raise_any()
    return [shard.key for shard in failed]
