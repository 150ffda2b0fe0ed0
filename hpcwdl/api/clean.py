"""Forwards `Run`'s methods."""

from typing import Any

from hpcwdl.results import clean
from hpcwdl.results.clean import Cleaned as Cleaned


def clean_run(run: Any, *, dry_run: bool) -> Cleaned:
    return clean.clean_run(run.folder, dry_run=dry_run)
