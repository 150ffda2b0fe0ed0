"""Ends a run: its result file, the notify command, and what it leaves in the queue and on disk."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from hpcwdl import timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.ready import ReadyShards
from hpcwdl.errors import ErrorType
from hpcwdl.model import FETCH_CALL
from hpcwdl.report.error_json import error_document
from hpcwdl.report.notify import run_notify_command
from hpcwdl.store import ledger
from hpcwdl.store.files import mark
from hpcwdl.store.state import RunState
from hpcwdl.store.transaction import Transaction
from hpcwdl.store.visibility import really_missing


def decide_end(context: Context, transaction: Transaction, ready: ReadyShards) -> None:
    """Decide the outcome, and have the next commit write outputs.json or error.json."""
    run, info, state = context.run, context.info, transaction.state
    outputs = None if state.failed or state.faults or state.stopped else ready.plan.outputs()
    ready.record_faults()
    if outputs is not None and (missing := _missing_outputs(context, ready, state)):
        more = f" and {len(missing) - 1:,} more are" if len(missing) > 1 else " is"
        fault = f"the output {missing[0]}{more} gone; resubmit makes it again"
        transaction.decide(ledger.Faulted(fault), fault)
    elif outputs is not None:
        transaction.decide(ledger.Ended("succeeded", _unused_successes(state)), "the run has succeeded")
        return transaction.write_file(run.outputs, [msgspec.json.format(msgspec.json.encode(outputs)), b"\n"])
    outcome = outcome_without_outputs(state)
    transaction.decide(ledger.Ended(outcome), f"the run has ended, {outcome}: nothing more can run")
    ready.plan.stopped(lambda: msgspec.json.decode(b"".join(error_document(run, info, state))))
    return transaction.write_file(run.error, error_document(run, info, state))


def _unused_successes(state: RunState) -> dict[str, tuple[int, int]]:
    """Count those that the finished plan never asked for. No plan asks for the shards that fetch."""
    unused: dict[str, tuple[int, int]] = {}
    for success in state.successes.values():
        if success.call != FETCH_CALL:
            count, reused = unused.get(success.call, (0, 0))
            unused[success.call] = count + 1, reused + success.reused
    return unused


def _missing_outputs(context: Context, ready: ReadyShards, state: RunState) -> list[str]:
    """The outputs that do not exist, after waiting for those that a node has only just written."""
    own, keep_finished = f"{context.run.path}/", state.repairs.keep_finished
    missing = [path for path in ready.plan.output_paths() if path.startswith(own) or not keep_finished]
    deadline = time.monotonic() + context.filesystem_delay
    while (missing := really_missing(missing)) and time.monotonic() < deadline:
        time.sleep(timing.CATCH_UP_PAUSE)
    return missing


def outcome_without_outputs(state: RunState) -> ledger.Outcome:
    causes = {failed.failure.error_type for failed in state.failed.values()}
    only_cancelled = causes == {ErrorType.CANCELLED} and not state.faults
    return "cancelled" if (state.stopped.cancelled if state.stopped else only_cancelled) else "failed"


def tidy_up(
    context: Context, transaction: Transaction, own_job: int | None, commit: Callable[[], None]
) -> None:
    """Run the notify command and cancel the helper jobs, once the end is committed. Safe to repeat.

    The helper jobs go last, so that one of them does this if this process dies.
    """
    state, command = transaction.state, context.site.notify
    is_due = mark(context.run.notified(state.epoch)) and command
    if is_due and (problem := run_notify_command(command, context.environment, context.info, state)):
        context.notify(problem)
    for job in state.helper_jobs():
        if job.number != own_job:
            transaction.decide(ledger.Closed(job.number))
    commit()
    if state.outcome == "succeeded":
        # Last, since cron takes the tidying up for unfinished while the file is there.
        with suppress(FileNotFoundError):
            os.unlink(context.run.environment)
