"""The processes that move a run on away from any terminal or job."""

import gc
import os
import time

from hpcwdl.engine.context import Context
from hpcwdl.engine.drivers import follow, has_result, move_on, start_in_background
from hpcwdl.engine.helper import log
from hpcwdl.errors import HpcwdlError
from hpcwdl.store.folder import RunFolder

_PASS_SECONDS = 20
_GIVE_UP_SECONDS = 7 * 86400


def main(run_path: str, mode: str) -> int:
    gc.enable()
    try:
        context = Context(RunFolder(run_path), log)
        if mode == "once":
            _pass_for_cron(context)
        elif context.on_slurm:
            _wait_for_a_helper(context.run)
        else:
            follow(context.run, log, None)
    except (OSError, HpcwdlError) as error:
        log(str(error))
        return 1
    return 0


def _pass_for_cron(context: Context) -> None:
    if context.obstacle is None and context.on_slurm:
        move_on(context, _PASS_SECONDS)
    elif context.obstacle is None:
        start_in_background(context)


def _wait_for_a_helper(run: RunFolder) -> None:
    """For a run that was submitted into a full quota, or while the controller was away."""
    began = time.time()
    while os.path.exists(run.info) and not has_result(run) and time.time() - began < _GIVE_UP_SECONDS:
        time.sleep(min(60, 3 + (time.time() - began) / 4))
        if move_on(Context(run, log), _PASS_SECONDS):
            return
