"""The engine as a background process: for cron, for a local run, and until a helper job can be submitted."""

import gc
import time

from hpcwdl import timing
from hpcwdl.engine.context import Context, print_with_time
from hpcwdl.engine.driver import drive
from hpcwdl.engine.policies import PassPolicy, WaitPolicy, has_result, start_in_background
from hpcwdl.errors import HpcwdlError
from hpcwdl.store import outages
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.lease import LeaseWatch


def main(run_path: str, mode: str) -> int:
    """`mode` is "once" for one pass by cron, or "stay" for a process that `submit` has left running."""
    gc.enable()
    try:
        context = Context(RunFolder(run_path), print_with_time)
        if mode == "stay" and context.on_slurm:
            _keep_trying_to_submit_a_helper(context.run)
        elif mode == "stay" or context.on_slurm:
            drive(context, WaitPolicy() if mode == "stay" else PassPolicy())
        elif not (context.read_only_reason or LeaseWatch(context.run).is_held()):
            start_in_background(context)
    except (OSError, HpcwdlError) as error:
        print_with_time(str(error))
        return 1
    return 0


def _keep_trying_to_submit_a_helper(run: RunFolder) -> None:
    """For a run that was submitted into a full quota, or while the controller was away."""
    began = time.monotonic()
    while (age := time.monotonic() - began) < timing.BACKGROUND_GIVE_UP:
        time.sleep(min(3 + age / 4, timing.BACKGROUND_PAUSE_LONGEST))
        if has_result(run) or outages.is_gone(run.info):
            return
        try:
            drive(Context(run, print_with_time), policy := PassPolicy())
        except OSError as error:  # no other process would move the run on once the disk has room
            print_with_time(str(error))
            continue
        if policy.is_carried_on:
            return
