"""A run's report, in each of its forms. All of them work while the run is still going."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcwdl.errors import BadInput
from hpcwdl.report import figures
from hpcwdl.report.status import summarise
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import read_info
from hpcwdl.store.reader import RunReader
from hpcwdl.store.state import RunState

_WRITERS = {"json": figures.as_json, "tsv": figures.as_tsv, "toml": figures.as_site_file}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large run's records hold no cycles, and searching them for some would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def run_figures(run: RunFolder, state: RunState | None = None) -> figures.Figures:
    """What each call asked for and used, and what to ask for next time."""
    status = summarise(run, read_info(run), state or RunReader(run).state)
    history = History(run, brief=True)
    return figures.work_out(status, [*history.reused_attempts(), *history.attempts()], time.time())


@_collector_paused()
def report_text(run: RunFolder, form: str = "html", state: RunState | None = None) -> str:
    """The page, or its figures as JSON or TSV, or (toml) its suggestions as a site file."""
    if form in _WRITERS:
        return _WRITERS[form](run_figures(run, state))
    if form not in ("html", "htm"):
        raise BadInput(f"a report comes as html, json, tsv or toml, not as {form}; choose one with --format")

    from hpcwdl.report.page import render_page

    return render_page(run, state)


def write_report(
    run: RunFolder, file: str | os.PathLike[str], form: str | None = None, state: RunState | None = None
) -> str:
    """In the form that the file's name ends with, unless `form` says. Gives the file's absolute path."""
    path = Path(file).absolute()
    record = (run.info, run.outputs, run.error, run.state, run.jobs, run.calls, run.documents)
    if any(path.resolve().is_relative_to(part) for part in record):
        raise BadInput(f"{file} belongs to the run's record; choose another name")
    content = report_text(run, form or path.suffix[1:].lower() or "html", state).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return str(path)
