"""Starting, cancelling and resubmitting a run. Each is a first step, which the engine's loop follows."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.driver import Engine, Policy, drive
from hpcwdl.engine.jobs import JobScript
from hpcwdl.engine.policies import SubmitPolicy, WaitPolicy, Watch
from hpcwdl.errors import PROBLEMS_SHOWN, BadInput, ErrorType, HpcwdlError, ShardError, refuse_shards
from hpcwdl.model import Shard
from hpcwdl.report.status import Status, summarise
from hpcwdl.scheduler.protocol import JobRef, Scheduler
from hpcwdl.site.lookup import override
from hpcwdl.store import ledger
from hpcwdl.store.files import read_tail, write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import save_environment
from hpcwdl.store.queue import Tries
from hpcwdl.store.reader import RunReader
from hpcwdl.transfer.buckets import record_buckets


class NothingSubmitted(BadInput):
    """Slurm refused a new run's every array, so the run need not be kept."""


class Change(NamedTuple):
    """The options of `resubmit`."""

    memory: int | None
    time: int | None
    only: Callable[[list[Shard]], list[Shard]] | None  # chooses among the failed shards
    keep_finished: bool


def start(
    context: Context,
    foreseen: Sequence[Shard],
    accept: Callable[[], None],
    *,
    wait: bool,
    watch: Watch | None,
) -> None:
    """Submit a new run. `accept` is called once its requests are known to fit, before any sbatch."""

    def first(engine: Engine) -> bool:
        _validate(engine, foreseen)
        accept()
        _submit_first_arrays(engine)
        context.notify(f"run {context.info.id} in {context.run.path}")
        return True

    drive(context, WaitPolicy(watch) if wait else SubmitPolicy(context), first)


def dry_run(context: Context, foreseen: Sequence[Shard]) -> list[JobScript]:
    """The scripts of the arrays that `start` would submit first."""
    scripts = []

    def first(engine: Engine) -> bool:
        state = engine.state
        _validate(engine, foreseen)
        engine.ready.pull(timing.DRY_RUN)
        engine.transaction.commit()
        engine.jobs.submit_arrays(not_before=0, gather=False)
        for key, failed in state.failed.items():
            context.notify(f"{key} would fail: {failed.failure.reason}")
        if engine.awaits_transfers:
            context.notify(
                "what depends on the content of a URL is left out, since a dry run fetches nothing"
            )
        if context.info.reuse:
            reused = sum(call.reused for call in state.calls.values())
            context.notify(
                f"of the shards, {reused:,} would be reused and {len(state.open):,} would be ready"
            )
            for line in read_tail(context.run.reuse_log, 1 << 20).splitlines()[:PROBLEMS_SHOWN]:
                context.notify(line)
        scripts.extend(engine.jobs.dry_run_scripts)
        return False

    drive(context, Policy(), first)
    return scripts


def _validate(engine: Engine, foreseen: Sequence[Shard]) -> None:
    """Refuse the run if a request that is known by now fits nowhere."""
    context, state = engine.context, engine.state
    if not context.cluster.max_array_size:
        raise BadInput("this cluster has job arrays switched off (MaxArraySize=0)")
    _require_places(engine, foreseen, Tries())
    engine.transfers.begin(foreseen)
    engine.ready.pull(timing.STEP)
    failures = ((key, failed.failure) for key, failed in state.failed.items())
    refuse_shards({key: each.reason for key, each in failures if each.error_type is ErrorType.SUBMIT})
    engine.transaction.commit()


def _require_places(engine: Engine, shards: Sequence[Shard], tries: Tries) -> None:
    """Raises BadInput that names each of the shards that fits no partition."""
    reasons = {}
    for shard in shards:
        try:
            engine.enqueuer.place(tries.applied_to(override(engine.context.site, shard)), tries)
        except ShardError as error:
            reasons[shard.key] = str(error)
    refuse_shards(reasons)


def _submit_first_arrays(engine: Engine) -> None:
    state = engine.state
    if not (engine.context.on_slurm and (state.open or engine.blocked or engine.awaits_transfers)):
        return
    try:
        engine.helpers.ensure_pending()
        if engine.jobs.needs_fresh_count:
            engine.poll()
        engine.submit(gather=False)
        refusals = [queue.halted.reason for queue in state.queues.values() if queue.halted]
        if refusals and not state.arrays():
            raise BadInput("\n".join(dict.fromkeys(refusals)))
    except BadInput as error:
        for number in list(state.jobs):
            engine.transaction.decide(ledger.Closed(number))
        engine.commit()
        raise NothingSubmitted(str(error)) from None


class _CancelPolicy(WaitPolicy):
    """Stops the run, and waits a limited time for its jobs to end."""

    author = "cancel"

    def begin(self, engine: Engine) -> None:
        engine.stop("the run was cancelled", cancelled=True)

    def should_stay(self, engine: Engine) -> bool:
        if time.monotonic() > self._began + timing.CANCEL_PATIENCE:
            why = engine.poller.unreachable or "its jobs are slow to end"
            raise HpcwdlError(
                f"the run is being cancelled, but {why}; `hpcwdl wait` waits until they have ended"
            )
        return True

    def should_retry(self, context: Context, error: Exception) -> bool:
        if isinstance(error, OSError):
            raise error
        return super().should_retry(context, error)


def cancel(context: Context) -> Status:
    def first(engine: Engine) -> bool:
        policy.begin(engine)
        engine.commit()
        return True

    try:
        drive(context, policy := _CancelPolicy(), first)
    except OSError as error:
        return _cancel_unrecorded(context, error)
    return policy.status


def _cancel_unrecorded(context: Context, error: OSError) -> Status:
    """Cancel the jobs of a run whose folder cannot be written. The next engine takes that for a scancel."""
    state = RunReader(context.run).state
    known = [job.ref for job in state.jobs.values() if job.ref]
    cancel_jobs(context.scheduler, context.run, known)
    context.notify(
        f"its jobs are cancelled, but that cannot be recorded ({error.strerror}); once the run's folder"
        f" can be written again, `hpcwdl cancel {context.info.id}` writes its error.json"
    )
    state.outcome = state.outcome or "cancelled"
    return summarise(context.run, context.info, state)


def cancel_jobs(scheduler: Scheduler, run: RunFolder, known: Sequence[JobRef] = ()) -> int:
    """Cancel all of a run's jobs, even if its folder is gone. Returns how many there were."""
    cancelled: set[JobRef] = set()
    # A helper job may submit more while it is being cancelled.
    while jobs := {*known, *scheduler.jobs_within(run.jobs)} - cancelled:
        for job in sorted(jobs, key=lambda job: not job.name.startswith("helper.")):
            scheduler.cancel(job)
        cancelled |= jobs
    return len(cancelled)


def resubmit(
    context: Context, change: Change, accept: Callable[[], None], *, wait: bool, watch: Watch | None
) -> int:
    """Returns how many shards will run again. `accept` is called once it is known that some will."""
    counts = []
    # Before the lease is taken, since it may take long.
    if os.path.exists(context.run.downloads) and not context.read_only_reason:
        _refresh_downloads(context, watch)

    def first(engine: Engine) -> bool:
        state, repair = engine.state, engine.enqueuer.repair
        _record_recent_endings(engine)
        keys = [] if (succeeded := state.outcome == "succeeded") else _chosen(engine, change)
        findings = repair.recheck(() if change.keep_finished else None)
        if succeeded and not repair.outdates_outputs(findings, keep_finished=change.keep_finished):
            context.notify(f"run {context.info.id} has succeeded; there is nothing to run again")
            return False
        _reopen(engine, keys, findings.gone, change)
        repair.withdraw(findings.stale)
        engine.start_again()
        engine.transfers.begin()
        accept()
        counts.append(len(keys) + len(findings.stale))
        engine.enqueuer.reruns.report()
        if findings.stale:
            context.notify("whatever depends on their results follows; --keep-finished would have kept them")
        context.notify(f"run {context.info.id} in {context.run.path}")
        return True

    policy = WaitPolicy(watch) if wait else SubmitPolicy(context)
    policy.author = "resubmit"
    drive(context, policy, first)
    return sum(counts)


def _refresh_downloads(context: Context, watch: Watch | None) -> None:
    from hpcwdl.cache.recheck import refresh_downloads

    if not context.other_cluster(state := RunReader(context.run).state):
        status = replace(summarise(context.run, context.info, state), state="running", reason=None)
        show = (lambda fetching: watch(replace(status, fetching=fetching))) if watch else None
        refresh_downloads(context.run, context.site, context.notify, show)


def _record_recent_endings(engine: Engine) -> None:
    """Record what has happened or is just happening, without submitting anything."""
    state, deadline = engine.state, engine.now() + timing.RESUBMIT_PATIENCE
    engine.step(submit=False)
    while not state.outcome and (now := engine.now()) < deadline:
        if not (state.stopped or engine.grace_end < deadline or engine.unclear_until > now):
            break
        engine.sleep()
        engine.step(submit=False)
    if state.stopped and not state.outcome:
        run_id = engine.context.info.id
        raise BadInput(f"the run's jobs are still being stopped; try after `hpcwdl wait {run_id}`")


def _chosen(engine: Engine, change: Change) -> list[str]:
    """The keys of the failed shards that are to run again."""
    failed = [failure.shard for failure in engine.state.failed.values()]
    if change.only:
        failed = change.only(failed)
    if change.memory or change.time:
        _require_places(engine, failed, Tries(memory=change.memory, time=change.time))
    return [shard.key for shard in failed]


def _reopen(engine: Engine, keys: list[str], gone: dict[str, int], change: Change) -> None:
    context, transaction, state, run = engine.context, engine.transaction, engine.state, engine.context.run
    if state.outcome == "succeeded":
        save_environment(run, context.environment)
    else:
        context.notify(f"{len(keys) or 'no'} failed shard{' runs' if len(keys) == 1 else 's run'} again")
    if state.open:
        context.notify(
            f"shards that are queued or running ({len(state.open):,}) keep their resources and partition; "
            "to change those, use `hpcwdl cancel` first"
        )
    write_record(run.settings, context.site)
    record_buckets(run, context.site.buckets)
    unchecked = [] if change.keep_finished else list(state.open)
    reopened = ledger.Reopened(keys, change.memory, change.time, gone, unchecked, change.keep_finished)
    transaction.decide(reopened, "the run was resubmitted")
    for result_file, earlier in ((run.error, run.earlier_error), (run.outputs, run.earlier_outputs)):
        if os.path.exists(result_file):
            transaction.move(result_file, earlier(state.epoch))
