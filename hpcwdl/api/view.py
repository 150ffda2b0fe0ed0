"""Looking at a run without changing it. What an engine would decide is applied only in memory."""

import math
from typing import NamedTuple

from hpcwdl.engine import bad_nodes, reconcile, retry
from hpcwdl.engine.context import Context
from hpcwdl.engine.finish import outcome_without_outputs
from hpcwdl.engine.helper_schedule import MOST_DEATHS
from hpcwdl.engine.poller import Answer, Evidence, ask
from hpcwdl.errors import ErrorType, HpcwdlError
from hpcwdl.model import Failure
from hpcwdl.scheduler.protocol import JobState
from hpcwdl.store import ledger
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.lease import LeaseWatch
from hpcwdl.store.reader import RunReader
from hpcwdl.store.state import RunState
from hpcwdl.store.transaction import Transaction


class RunView(NamedTuple):
    """A run as it stands now: its state, Slurm's rows for its jobs, and what holds it up."""

    state: RunState
    jobs: list[JobState]
    notes: list[str]


def look(folder: RunFolder) -> RunView:
    context = Context(run := RunFolder(folder.path, read_only=True), lambda _: None)
    reader = RunReader(run)
    state, unsaved = reader.state, Transaction(reader)
    if state.outcome or context.read_only_reason:
        return RunView(state, [], [])
    try:
        answer = ask(context, reader, unsaved.clock.now())
        if state.last_writer[0] != unsaved.clock.host:
            answer.unlisted.clear()  # from here, a job would look new for ever
        if not answer.rows and (elsewhere := context.other_cluster(state)):
            return RunView(state, [], [f"its jobs cannot be seen from here: {elsewhere}"])
    except HpcwdlError as error:
        return RunView(state, [], [str(error)])
    rows, notes = answer.all_rows(), list(state.holdups)
    stuck = [row for row in rows if row.stuck]
    has_no_live_job = not answer.unlisted and all(row.phase == "ended" or row.stuck for row in rows)
    if not (LeaseWatch(run).is_held() or reader.read_ledger() or state.is_behind):
        _apply_decisions(context, unsaved, answer, has_no_live_job)
        if has_no_live_job and not state.outcome:
            notes.insert(0, f"{_why_no_live_job(state, stuck)}; `hpcwdl wait {context.info.id}` moves it on")
    return RunView(state, rows, [] if state.outcome else notes)


def _apply_decisions(context: Context, unsaved: Transaction, answer: Answer, has_no_live_job: bool) -> None:
    """Apply the failures that are final, and the end of a run whose jobs have all been cancelled."""
    state, evidence = unsaved.state, Evidence(context)
    for decisions_from in reconcile.STEPS:
        unsaved.decide_all(decisions_from(state, answer, evidence))
    unsaved.decide_all(bad_nodes.node_faults(state))
    against_nodes = bad_nodes.NodeEvidence(state, context.node_count)
    for judgement in list(
        retry.judgements(state, lambda job, name: job.notices[name].ending != reconcile.FORGOTTEN)
    ):
        spec = unsaved.reader.spec(judgement.queue.number, judgement.position)
        if not retry.next_attempt(spec, judgement, context.site, against_nodes):
            unsaved.decide(retry.failure_record(spec, judgement))
    if not has_no_live_job:
        return
    unsaved.decide_all(reconcile.after_grace(state, math.inf, 0, context.site))
    if not state.stopped and reconcile.was_all_cancelled(state, answer, unsaved.clock.opened):
        unsaved.decide(ledger.Stopped(reconcile.SCANCELLED, cancelled=True))
    if state.stopped:
        for number, position in list(state.open.values()):
            judgement = retry.Judgement(
                state.queues[number], position, Failure(ErrorType.CANCELLED, state.stopped.reason)
            )
            unsaved.decide(retry.failure_record(unsaved.reader.spec(number, position), judgement))
    # Only the plan could tell what a success has made ready.
    more_may_follow = state.open or (state.successes and context.info.chained)
    if state.stopped or (state.cancels and state.failed and not more_may_follow):
        unsaved.decide(ledger.Ended(outcome_without_outputs(state)))


def _why_no_live_job(state: RunState, stuck: list[JobState]) -> str:
    if stuck:
        return f"its job {stuck[0].job.name} would never start: {stuck[0].waiting_for}"
    if state.helpers.deaths >= MOST_DEATHS:
        return "its helper jobs kept dying, as engine.log and their logs in jobs/ may explain"
    return "none of its jobs is in the queue"
