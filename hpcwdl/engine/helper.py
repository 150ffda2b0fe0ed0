"""The helper job: moves a run on while that is worth an allocation, and leaves a successor."""

import gc
import os
import sys
import time
from contextlib import suppress

from hpcwdl.engine.alarm import MOST_DEATHS
from hpcwdl.engine.context import Context
from hpcwdl.engine.engine import Engine
from hpcwdl.errors import HpcwdlError
from hpcwdl.scheduler.allocation import element_identity
from hpcwdl.scheduler.protocol import JobRef, Start, Unreachable
from hpcwdl.store import lease, ledger
from hpcwdl.store.folder import RunFolder

_PATIENCE = 10  # seconds without news
_WORKING_SHARE = 0.7  # of its time limit
_RETRY_SECONDS = 10


def log(message: str) -> None:
    with suppress(OSError):  # the log is on the run's disk, which may be full
        print(time.strftime("%F %T"), message, file=sys.stderr, flush=True)


def main(run_path: str, token: str, number: str) -> int:
    gc.enable()
    run, began = RunFolder(run_path), time.time()
    while os.path.exists(run.info):
        context = Context(run, log, helper=int(number))
        if context.info.token != token:
            break  # its run was deleted, and another submitted in its place
        me = JobRef(element_identity("slurm")[0], context.job_name("helper", int(number)))
        deadline = began + _WORKING_SHARE * context.site.helper.time
        try:
            # It takes the lease even from a live holder, since it could not tell whether that one will stay.
            with Engine(context) as engine:
                _serve(engine, int(number), me, began)
            break
        except ledger.Superseded:
            # Its rival may have committed once more and left, counting on this job.
            if lease.is_held(run):
                break
        except (OSError, HpcwdlError) as error:
            log(str(error))
            if not isinstance(error, OSError | Unreachable):
                return 1
            if time.time() > deadline:
                context.scheduler.requeue(me)
                return 1
            time.sleep(_RETRY_SECONDS)
    return 0


def _serve(engine: Engine, number: int, me: JobRef, began: float) -> None:
    context, tally = engine.context, engine.tally
    if not tally.state:
        engine.book.decide(ledger.Woke(number))
        engine.inquest.poll()
        # The successor comes first, in case this job dies.
        if tally.helper_deaths < MOST_DEATHS:
            engine.alarm.set(Start(after_any=(me.id,)), "trouble")
    if engine.alarm.refusal:
        # Arrays would be refused from this node too, and their shards would fail for it.
        raise HpcwdlError(f"use `hpcwdl wait` or cron, as this job cannot submit: {engine.alarm.refusal}")
    deadline = began + _WORKING_SHARE * (context.placer.place_helper().time or context.site.helper.time)
    engine.step()
    while not tally.state and time.time() < deadline and _worth_staying(engine):
        engine.nap()
        engine.step()
    if not tally.state:
        _leave(engine, number, me, deadline)


def _worth_staying(engine: Engine) -> bool:
    now = time.time()
    if engine.due < now + _PATIENCE and not engine.feed.plan.blocked() and not engine.arrays.starved:
        return True
    if engine.census.unreachable or engine.tally.stopped:
        return True
    # With no element running, this job may be what keeps them from starting.
    return engine.results_matter and now - engine.heard < _PATIENCE and bool(engine.running())


def _leave(engine: Engine, number: int, me: JobRef, deadline: float) -> None:
    engine.tally.helper_deaths = 0
    armed = engine.set_alarm()
    while not armed and engine.census.unreachable and time.time() < deadline:
        engine.nap()
        engine.step()
        armed = engine.set_alarm()
    if engine.alarm.refusal:
        log(f"no helper job will follow; use `hpcwdl wait` or cron: {engine.alarm.refusal}")
    requeue = not armed and not engine.tally.state and not engine.alarm.refusal
    engine.book.decide(ledger.Rested(number, requeue))
    engine.save()
    engine.hand_over()
    if requeue:
        engine.context.scheduler.requeue(me)
