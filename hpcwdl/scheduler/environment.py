"""Keeping stray variables away from Slurm's commands and from jobs."""

import os
from collections.abc import Mapping

_STRAY_PREFIXES = (
    *("SLURM_", "SLURMD_", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SCANCEL_", "SACCT_", "SCONTROL_"),
    *("PMI_", "PMIX_", "HPCWDL_LOCAL_"),
)
_STRAY = {
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"),
    *("HPCWDL_CPU", "HPCWDL_MEMORY", "HPCWDL_GPU", "HPCWDL_ATTEMPT", "TASK_INDEX"),
}
_LEADS_TO_SLURM = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET"}
# Inside a job these name its node, or folders that go when it ends.
_OF_PARENT_JOB = {"TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR", "HOSTNAME", "ENVIRONMENT"}


def scrub(env: Mapping[str, str]) -> dict[str, str]:
    """The user's environment without what would change a request, hide a job or mislead a task."""
    unwanted = _STRAY | _OF_PARENT_JOB if "SLURM_JOB_ID" in env else _STRAY
    return {
        name: value
        for name, value in env.items()
        if name in _LEADS_TO_SLURM or not (name in unwanted or name.startswith(_STRAY_PREFIXES))
    }


def with_own_slurm(env: Mapping[str, str]) -> dict[str, str]:
    """`env`, with this process's own values of the variables that say which Slurm to ask."""
    own = {name: os.environ[name] for name in _LEADS_TO_SLURM & os.environ.keys()}
    return {name: value for name, value in env.items() if name not in _LEADS_TO_SLURM} | own
