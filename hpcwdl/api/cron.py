"""Cron's pass over all of the user's unfinished runs."""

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
    runs = [item for item in registry.registered().items() if _needs_a_pass(item[1])]
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        return [message for message in pool.map(lambda item: _pass_over(*item), runs) if message]


def _needs_a_pass(run: RunFolder) -> bool:
    # A run that has succeeded keeps no environment, unless its last engine died while tidying up.
    return os.path.exists(run.environment) and not os.path.exists(run.error)


def _pass_over(run_id: str, run: RunFolder) -> str | None:
    """In a process of its own, with the environment of its submission, where it can harm no other run."""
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
        return f"{run_id}: the pass did not end within an hour"
    except (HpcwdlError, OSError) as error:
        return f"{run_id}: {error}"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"{run_id}: {last_line or 'the pass was killed'}" if done.returncode else None
