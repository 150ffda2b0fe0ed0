"""`resubmit --all`: moving each of the user's unfinished runs on, as cron does."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from hpcwdl import boot, timing
from hpcwdl.errors import HpcwdlError
from hpcwdl.store import registry
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_environment, read_info

_RUNS_AT_ONCE = 2


def resubmit_all() -> list[str]:
    """Move each unfinished run on once. Returns a message for each that could not be."""
    runs = [item for item in registry.registered().items() if _is_unfinished(item[1])]
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        return [message for message in pool.map(lambda item: _move_on(*item), runs) if message]


def _is_unfinished(run: RunFolder) -> bool:
    # A run that has succeeded keeps no environment, unless its last engine died while tidying up.
    return os.path.exists(run.environment) and not os.path.exists(run.error)


def _move_on(run_id: str, run: RunFolder) -> str | None:
    """Move one run on, and return what went wrong, if anything.

    That takes a process of its own, with the environment of the run's submission, so no other run is harmed.
    """
    try:
        if read_info(run).id != run_id:
            registry.forget(run_id)
            return None
        done = subprocess.run(
            boot.command("hpcwdl.engine.background", run.path, "once"),
            env=read_environment(run),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            timeout=timing.PASS_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return f"{run_id}: moving it on took more than an hour, and was stopped"
    except (HpcwdlError, OSError) as error:
        return f"{run_id}: {error}"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"{run_id}: {last_line or 'the process that moved it on was killed'}" if done.returncode else None
