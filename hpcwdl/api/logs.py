"""Forwards `Run`'s methods."""

from typing import Any

from hpcwdl.report import logs
from hpcwdl.report.logs import Logs as Logs
from hpcwdl.report.logs import Piece as Piece


def find_logs(run: Any, *arguments: Any) -> Logs:
    return logs.find_logs(run.folder, *arguments)
