"""Choosing the scheduler."""

import os
import shutil
from collections.abc import Mapping
from typing import Literal

from hpcwdl.errors import BadInput
from hpcwdl.scheduler.environment import with_own_slurm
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
    cluster: str | None = None,
    reservation: str | None = None,
) -> Scheduler:
    """`env` is the user's environment at submission. `cluster` is as for sbatch's --clusters.

    Only the local executor uses `state_folder` and `read_only`.
    """
    if executor == "local":
        from hpcwdl.scheduler.local import LocalScheduler

        return LocalScheduler(env, state_folder, read_only=read_only)
    if not has_slurm(env):
        raise BadInput("sbatch is not on PATH; load your site's Slurm module, or use --executor local")
    if cluster and os.environ.get("SLURM_CLUSTER_NAME") == cluster and "SLURM_JOB_ID" in os.environ:
        # In a job of that cluster its own controller is at hand, while the database may be out of reach.
        env, cluster = with_own_slurm(env), None
    if client == "pyslurm" and not cluster:  # it can ask only the local cluster
        from hpcwdl.scheduler.pyslurm_client import PySlurm

        return PySlurm(env, reservation)
    from hpcwdl.scheduler.slurm import Slurm

    return Slurm(env, cluster, reservation)
