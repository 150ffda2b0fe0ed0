"""The first steps of a run, or of its resubmission, in which a fault can still be the command's own error."""

from collections.abc import Sequence

from hpcwdl.engine.drivers import Watch, attend, pass_over, start_in_background
from hpcwdl.engine.engine import Engine
from hpcwdl.engine.jobs import Script
from hpcwdl.errors import PROBLEMS_SHOWN, BadInput, ErrorType, Problems, ShardError
from hpcwdl.model import Shard
from hpcwdl.report.status import Status
from hpcwdl.scheduler.protocol import Unreachable
from hpcwdl.site.placement import override
from hpcwdl.store import ledger
from hpcwdl.store.files import read_tail
from hpcwdl.store.queue import Tries

_FIRST_SECONDS = 0.5
_REHEARSAL_SECONDS = 10


def vet(engine: Engine, foreseen: Sequence[Shard]) -> None:
    """Refuse the run if a request that is known by now fits nowhere."""
    context, refused = engine.context, {}
    try:
        if not context.cluster.max_array_size:
            raise BadInput("this cluster has job arrays switched off (MaxArraySize=0)")
    except Unreachable as error:
        raise BadInput(f"{error}; nothing was submitted, so try again later") from None
    for shard in foreseen:
        try:
            engine.intake.place(override(context.site, shard), Tries())
        except ShardError as error:
            refused[str(error)] = [shard.key]
    if not refused:
        engine.feed.pull(_FIRST_SECONDS)
    for key, failed in engine.tally.failed.items():
        if failed.failure.error_type is ErrorType.SUBMIT:
            refused.setdefault(failed.failure.reason, []).append(key)
    problems = Problems()
    for reason, keys in refused.items():
        more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
        problems.add(f"{', '.join(keys[:5])}{more}: {reason}")
    problems.raise_any()
    engine.book.commit()
    # Here there is a network, which the helper job that meets these calls may lack.
    for shard in (later for later in foreseen if later.call not in engine.tally.calls):
        try:
            engine.intake.obtain_images(override(context.site, shard))
        except ShardError as error:
            context.notify(f"{shard.call} will fail unless this is mended: {error}")


def rehearse(engine: Engine) -> list[Script]:
    engine.feed.pull(_REHEARSAL_SECONDS)
    engine.book.commit()
    engine.arrays.supply(gather=False, seconds=_REHEARSAL_SECONDS)
    for key, failed in engine.tally.failed.items():
        engine.context.notify(f"{key} would fail: {failed.failure.reason}")
    if engine.context.info.reuse:
        reused = sum(call.reused for call in engine.tally.calls.values())
        engine.context.notify(
            f"{reused:,} would be reused and {len(engine.tally.open):,} would be ready to run"
        )
        for line in read_tail(engine.context.run.reuse_log, 1 << 20).splitlines()[:PROBLEMS_SHOWN]:
            engine.context.notify(line)
    return engine.jobs.rehearsed


def submit_first_jobs(engine: Engine, *, refuse: bool) -> None:
    """With `refuse`, raises BadInput if no array could be submitted and none ever will be."""
    if not engine.context.on_slurm or not (engine.tally.open or engine.feed.plan.blocked()):
        return
    try:
        engine.ensure_standby()
        engine.arrays.supply(gather=False, seconds=_FIRST_SECONDS)
        engine.book.commit()
        refusals = [queue.halted.reason for queue in engine.tally.queues.values() if queue.halted]
        if refuse and refusals and not engine.arrays.by_queue():
            raise BadInput("\n".join(dict.fromkeys(refusals)))
    except BadInput:
        for job in engine.tally.jobs.values() if refuse else ():
            engine.jobs.cancel(job)
        raise


def launch(engine: Engine, *, wait: bool, watch: Watch | None, first: bool) -> Status | None:
    """The run's end, if `wait` is set and this engine saw it through."""
    context = engine.context
    context.notify(f"run {context.info.id} in {context.run.path}")
    try:
        if wait:
            return attend(engine, watch, guarded=first)
        if not context.on_slurm:
            engine.save()
            engine.release()
            start_in_background(context)
        elif not pass_over(engine, 0):
            _arrange_without_helper(engine)
    except ledger.Superseded:
        pass
    except (OSError, Unreachable) as error:
        if not wait:
            context.notify(f"submitting was cut short, and `hpcwdl wait` carries the run on: {error}")
    return None


def _arrange_without_helper(engine: Engine) -> None:
    context = engine.context
    if context.uses_helper and not engine.alarm.refusal:
        why = engine.census.unreachable or "your job quota is full"
        context.notify(f"{why}; a background process keeps trying, and ends once the run's helper job is in")
        start_in_background(context)
    else:
        why = f" ({engine.alarm.refusal})" if engine.alarm.refusal else ""
        context.notify(
            f"no helper job runs here{why}; `hpcwdl wait` or cron's `resubmit --all` moves the run on"
        )
