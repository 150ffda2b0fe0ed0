"""A run's report, in each of its forms. All of them work while the run is still going."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from hpcwdl.errors import BadInput
from hpcwdl.report import figures
from hpcwdl.report.status import summarise
from hpcwdl.store.history import History

if TYPE_CHECKING:
    from hpcwdl.api.run import Run

_WRITERS = {"json": figures.as_json, "tsv": figures.as_tsv, "toml": figures.as_site_file}


def run_figures(run: "Run") -> figures.Figures:
    """What each call asked for and used, and what to ask for next time."""
    status = summarise(run.folder, run.info, run.tally())
    return figures.work_out(status, list(History(run.folder).attempts()), time.time())


def report_text(run: "Run", form: str = "html") -> str:
    """The page, or its figures as JSON or TSV, or (toml) its suggestions as a site file."""
    if form in _WRITERS:
        return _WRITERS[form](run_figures(run))
    if form not in ("html", "htm"):
        raise BadInput(f"a report comes as html, json, tsv or toml, not as {form}; choose one with --format")

    from hpcwdl.report.page import render_page

    tally = run.tally()
    status, attempts = summarise(run.folder, run.info, tally), list(History(run.folder).attempts())
    found = figures.work_out(status, attempts, time.time())
    return render_page(run.folder, status, tally, attempts, found, run.site().templates)


def write_report(run: "Run", file: str | os.PathLike[str], form: str | None = None) -> str:
    """In the form that the file's name ends with, unless `form` says. Gives the file's absolute path."""
    path = Path(file).absolute()
    folder = run.folder
    if os.path.realpath(path) in (folder.info, folder.outputs, folder.error):
        raise BadInput(f"{file} belongs to the run's record; choose another name")
    content = report_text(run, form or path.suffix[1:].lower() or "html").encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return str(path)
