"""The user's list of runs: a link for each, by id."""

import os
from contextlib import suppress

from hpcwdl.errors import BadInput, HpcwdlError, did_you_mean
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_info

_IDS_NAMED = 3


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
    """Every run by its id, also those whose folder is missing, since a filesystem may be away for now."""
    runs = {}
    with suppress(FileNotFoundError):
        for entry in os.scandir(_registry()):
            with suppress(OSError):
                runs[entry.name] = RunFolder(os.readlink(entry.path))
    return runs


class NoSuchRun(BadInput):
    """A text is no run's folder or id, and no short form of one."""


def newest() -> RunFolder:
    known = registered()
    for run_id in sorted(known, key=lambda name: -os.lstat(f"{_registry()}/{name}").st_mtime_ns):
        if os.path.exists(known[run_id].info):
            return known[run_id]
    raise BadInput("name a run's folder: you have no run of your own to take by default")


def find_run(text: str) -> RunFolder:
    """The run with this folder or id, or the only one whose id starts so or ends with this part."""
    run = RunFolder(os.path.realpath(os.path.expanduser(text)))
    if text and os.path.exists(run.info):
        with suppress(HpcwdlError, OSError):  # whoever reads it next says what is wrong
            if (info := read_info(run)).through_home and not info.displacement(run):
                return RunFolder(info.folder)
        return run
    if os.path.isdir(run.path) and not os.access(run.path, os.X_OK):
        raise BadInput(f"you may not read {text}; its owner can allow that with chmod or setfacl")
    known = registered()
    if text in known:
        if not os.path.exists(known[text].info):
            raise BadInput(f"the folder of run {text} is gone: {known[text].path}")
        return known[text]
    # The name of a folder that holds no run is a mistake, even if some id starts with it.
    short = () if not text or os.path.lexists(run.path) else known
    fitting = sorted(name for name in short if name.startswith(text) or name.endswith(f"-{text}"))
    fitting = [name for name in fitting if os.path.exists(known[name].info)]
    if len(fitting) == 1:
        return known[fitting[0]]
    if fitting:
        some = ", ".join(fitting[-_IDS_NAMED:])
        raise NoSuchRun(
            f"{text} fits {len(fitting):,} runs, such as {some}; give more of the id, or its last part"
        )
    hint = did_you_mean(text, list(known)) or "; `hpcwdl list` shows your runs"
    raise NoSuchRun(f"{text or repr(text)} is neither a run's folder nor its id{hint}")
