"""Forwards `Run`'s methods."""

from typing import Any

from hpcwdl.report import forms
from hpcwdl.report.figures import Figures


def run_figures(run: Any) -> Figures:
    return forms.run_figures(run.folder)


def write_report(run: Any, *arguments: Any) -> str:
    return forms.write_report(run.folder, *arguments)
