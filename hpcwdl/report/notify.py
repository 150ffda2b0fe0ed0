"""Runs the site's notify command for a run that has ended."""

import subprocess
from collections.abc import Mapping

from hpcwdl import log, timing
from hpcwdl.report.error_json import run_reason
from hpcwdl.store.info import RunInfo
from hpcwdl.store.state import RunState


def run_notify_command(
    command: list[str], env: Mapping[str, str], info: RunInfo, state: RunState
) -> str | None:
    """Run the command with the run's outcome in its environment. Returns what went wrong, if anything."""
    facts = {
        "HPCWDL_RUN": info.folder,
        "HPCWDL_RUN_ID": info.id,
        "HPCWDL_STATE": str(state.outcome),
        "HPCWDL_REASON": "" if state.outcome == "succeeded" else run_reason(info, state),
    }
    log.note(f"running the notify command {command[0]}")
    try:
        subprocess.run(
            command,
            env={**env, **facts},
            cwd=info.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            timeout=timing.NOTIFY_TIMEOUT,
            check=True,
        )
    except subprocess.SubprocessError:
        return f"the notify command {command[0]} failed or did not end in time"
    except OSError as error:
        return f"the notify command cannot be started: {error}"
    return None
