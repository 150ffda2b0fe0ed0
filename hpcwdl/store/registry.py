"""The user's list of runs: a link for each, by id."""

import os
from contextlib import suppress

from hpcwdl.errors import BadInput, did_you_mean
from hpcwdl.store.folder import RunFolder


def state_folder() -> str:
    # Not $XDG_STATE_HOME: cron would not have it, and would look elsewhere.
    return os.path.expanduser("~/.local/state/hpcwdl")


def _registry() -> str:
    return f"{state_folder()}/runs"


def ids() -> set[str]:
    return set(os.listdir(_registry()))


def folder_of(run_id: str) -> str:
    return os.readlink(f"{_registry()}/{run_id}")


def register(run_id: str, run: RunFolder) -> None:
    os.makedirs(_registry(), mode=0o700, exist_ok=True)
    forget(run_id)
    os.symlink(run.path, f"{_registry()}/{run_id}")


def forget(run_id: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{_registry()}/{run_id}")


def registered() -> dict[str, RunFolder]:
    """Also runs that are gone, since a filesystem may only be away for now."""
    runs = {}
    with suppress(FileNotFoundError):
        for entry in os.scandir(_registry()):
            with suppress(OSError):
                runs[entry.name] = RunFolder(os.readlink(entry.path))
    return runs


def find_run(text: str) -> RunFolder:
    """The run with this folder or id."""
    run = RunFolder(os.path.realpath(os.path.expanduser(text)))
    if os.path.exists(run.info):
        return run
    known = registered()
    if text not in known:
        hint = did_you_mean(text, list(known)) or "; `hpcwdl list` shows your runs"
        raise BadInput(f"{text} is neither a run's folder nor its id{hint}")
    if not os.path.exists(known[text].info):
        raise BadInput(f"the folder of run {text} is gone: {known[text].path}")
    return known[text]
