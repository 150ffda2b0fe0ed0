"""A run's report in each of its formats. All of them work while the run is still going."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hpcwdl.errors import BadInput
from hpcwdl.report import figures
from hpcwdl.report.provenance import Provenance, read_provenance
from hpcwdl.report.status import summarise
from hpcwdl.report.trace import Trace, TraceRow
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import read_info
from hpcwdl.store.state import RunState

_WRITERS = {"json": figures.as_json, "tsv": figures.as_tsv, "toml": figures.as_site_file}


@contextmanager
def _without_gc() -> Iterator[None]:
    """Pause the garbage collector. A run's records have no cycles, and looking doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def run_figures(run: RunFolder, state: RunState) -> figures.Figures:
    """What each call asked for and used, and what to ask for next time."""
    status = summarise(run, read_info(run), state)
    history = History(run, brief=True)
    return figures.compute_figures(
        status, [*history.reused_attempts(), *history.attempts()], history.clocks.now()
    )


@_without_gc()
def run_trace(run: RunFolder, state: RunState) -> tuple[list[TraceRow], Provenance]:
    """A row for each attempt, and the provenance with the images that they ran in."""
    history, info = History(run, brief=True), read_info(run)
    trace = Trace(run, info, state, history)
    rows = trace.rows([*history.reused_attempts(), *history.attempts()])
    return rows, replace(read_provenance(run, info), images=list(trace.images))


@_without_gc()
def report_text(run: RunFolder, state: RunState, form: str = "html") -> str:
    """The page, or its figures as JSON or TSV, or (toml) its suggestions as a site file."""
    if form in _WRITERS:
        return _WRITERS[form](run_figures(run, state))
    if form not in ("html", "htm"):
        raise BadInput(f"a report comes as html, json, tsv or toml, not as {form}; choose one with --format")

    from hpcwdl.report.page import render_page

    return render_page(run, state)


def write_report(
    run: RunFolder, state: RunState, file: str | os.PathLike[str], form: str | None = None
) -> str:
    """Write the report in the format `form`, or else that of the file's suffix. Returns its path."""
    path = Path(file).absolute()
    record = (
        run.info,
        run.outputs,
        run.error,
        run.state,
        run.jobs,
        run.calls,
        run.documents,
        run.shared,
        run.provenance,
    )
    if any(path.resolve().is_relative_to(part) for part in record):
        raise BadInput(f"{file} belongs to the run's record; choose another name")
    content = report_text(run, state, form or path.suffix[1:].lower() or "html").encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return str(path)
