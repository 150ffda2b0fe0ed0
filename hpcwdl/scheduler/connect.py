"""Choosing the scheduler."""

import os
import shutil
from collections.abc import Mapping
from typing import Literal

from hpcwdl.errors import BadInput
from hpcwdl.scheduler.protocol import Scheduler


def has_slurm(env: Mapping[str, str]) -> bool:
    return shutil.which("sbatch", path=env.get("PATH", os.defpath)) is not None


def connect(
    executor: Literal["slurm", "local"],
    client: Literal["commands", "pyslurm"],
    env: Mapping[str, str],
    state_folder: str,
    *,
    read_only: bool = False,
) -> Scheduler:
    """`env` is the user's environment at submission. Only the local executor uses the rest."""
    if executor == "local":
        from hpcwdl.scheduler.local import LocalScheduler

        return LocalScheduler(env, state_folder, read_only=read_only)
    if not has_slurm(env):
        raise BadInput("sbatch is not on PATH; load your site's Slurm module, or use --executor local")
    if client == "pyslurm":
        from hpcwdl.scheduler.pyslurm_client import PySlurm

        return PySlurm(env)
    from hpcwdl.scheduler.slurm import Slurm

    return Slurm(env)
