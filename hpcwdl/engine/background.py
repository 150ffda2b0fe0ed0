"""The processes that move a run on away from any terminal or job."""

import gc
import time

from hpcwdl import timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.driver import drive
from hpcwdl.engine.helper import say
from hpcwdl.engine.policies import Pass, Wait, has_result, start_in_background
from hpcwdl.errors import HpcwdlError
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.lease import LeaseWatch


def main(run_path: str, mode: str) -> int:
    """`mode` is "once" for cron, and else "stay"."""
    gc.enable()
    try:
        context = Context(RunFolder(run_path), say)
        if mode == "stay" and context.on_slurm:
            _get_a_helper_in(context.run)
        elif mode == "stay" or context.on_slurm:
            drive(context, Wait() if mode == "stay" else Pass())
        elif not (context.read_only_reason or LeaseWatch(context.run).is_held()):
            start_in_background(context)
    except (OSError, HpcwdlError) as error:
        say(str(error))
        return 1
    return 0


def _get_a_helper_in(run: RunFolder) -> None:
    """For a run that was submitted into a full quota, or while the controller was away."""
    began = time.monotonic()
    while (age := time.monotonic() - began) < timing.BACKGROUND_GIVE_UP:
        time.sleep(min(3 + age / 4, timing.BACKGROUND_PAUSE_LONGEST))
        if has_result(run) or outages.is_gone(run.info):
            return
        try:
            drive(Context(run, say), policy := Pass())
        except OSError as error:  # nothing else will carry the run on once the disk has room again
            say(str(error))
            continue
        if policy.is_carried_on:
            return
