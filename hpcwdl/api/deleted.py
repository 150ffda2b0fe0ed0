"""Cancelling a run whose folder has been deleted."""

import os

from hpcwdl.engine.control import cancel_jobs
from hpcwdl.scheduler.connect import has_slurm
from hpcwdl.site.admission import connect_slurm
from hpcwdl.site.loading import load_site
from hpcwdl.store import registry
from hpcwdl.store.folder import RunFolder


def cancel_deleted(folder_or_id: str) -> str | None:
    """Says what was done; None if the run has a folder, or Slurm knows no job of it."""
    run = registry.registered().get(folder_or_id) or RunFolder(
        os.path.realpath(os.path.expanduser(folder_or_id))
    )
    if os.path.exists(run.info) or not has_slurm(os.environ):
        return None
    count = cancel_jobs(connect_slurm(load_site()), run)
    return f"the folder {run.path} is gone, and its jobs are now cancelled" if count else None
