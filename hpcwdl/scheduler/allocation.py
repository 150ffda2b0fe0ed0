"""What an element asks of its scheduler. Every element imports this, so it imports little."""

import os
import re
from collections.abc import Mapping
from typing import Protocol

from msgspec.structs import replace

from hpcwdl import timing
from hpcwdl.model import Allocation
from hpcwdl.scheduler.commands import Commands
from hpcwdl.scheduler.protocol import JobRef, Placement, Start, Unreachable

_MIB = 1 << 20  # hpcwdl.units would bring in decimal


class NodeClient(Protocol):
    """The calls that an element makes to its scheduler."""

    def cancel(self, job: JobRef, *, pending_only: bool = False) -> None: ...

    def reschedule(self, job: JobRef, start: Start) -> bool: ...

    def has_any(self, job: JobRef) -> bool: ...


class _LocalClient:
    """A `NodeClient` that does nothing, for the local executor.

    The driving process trims local arrays itself, and there is no helper job to wake.
    """

    def cancel(self, job: JobRef, *, pending_only: bool = False) -> None:
        pass

    def reschedule(self, job: JobRef, start: Start) -> bool:
        return False

    def has_any(self, job: JobRef) -> bool:
        return True


def node_client(executor: str) -> NodeClient:
    """The client for calls from an element. They may raise Unreachable."""
    return _LocalClient() if executor == "local" else Commands(os.environ)


def element_identity(executor: str) -> tuple[str, int, int]:
    """The array's id, this element's index (0 in a job that is no array), and how often it was requeued."""
    env = os.environ
    if executor == "local":
        return env["HPCWDL_LOCAL_JOB"], int(env["HPCWDL_LOCAL_INDEX"]), 0
    job_id = env.get("SLURM_ARRAY_JOB_ID") or env["SLURM_JOB_ID"]
    return job_id, int(env.get("SLURM_ARRAY_TASK_ID", 0)), int(env.get("SLURM_RESTART_COUNT", 0))


def node_name(env: Mapping[str, str] = os.environ) -> str:
    return env.get("SLURMD_NODENAME") or os.uname().nodename


def cpus_on_node() -> int:
    """The job's CPUs according to Slurm's variables; 0 outside Slurm."""
    return int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)


def job_name() -> str | None:
    """The name of this job as it started, which the site may have changed since submission."""
    return os.environ.get("SLURM_JOB_NAME")


def read_allocation(executor: str, placement: Placement) -> Allocation:
    """What this element was granted: from scontrol, or from Slurm's variables if that does not answer."""
    env = os.environ
    if executor == "local":
        return _local_share(env, placement)
    fallback = from_variables(env, placement)
    # One element's job id is also the whole array's, so an element is always named by its index.
    job_id, index, _ = element_identity(executor)
    element = f"{job_id}_{index}" if "SLURM_ARRAY_JOB_ID" in env else job_id
    try:
        text = Commands(env).ask(
            "scontrol", "--details", "show", "job", element, timeout=timing.ALLOCATION_TIMEOUT
        )
    except Unreachable:
        return fallback
    found = from_scontrol(text, fallback)
    return replace(found, gpu_ids=fallback.gpu_ids) if placement.gpu_option == "none" else found


def from_scontrol(text: str, fallback: Allocation) -> Allocation:
    cpu = re.search(r"^ +NumNodes=\S+ NumCPUs=(\d+)", text, re.MULTILINE)
    share = re.search(r"^ +Nodes=\S+ CPU_IDs=\S+ Mem=(\d+) GRES=(\S*)", text, re.MULTILINE)
    end = re.search(r"^ +StartTime=(\d+) EndTime=(\d+) ", text, re.MULTILINE)
    age = re.search(r"^ +RunTime=(\d\d):(\d\d):(\d\d) ", text, re.MULTILINE)
    if not (cpu and share):
        return fallback
    gpu_ids = _gpu_indexes(share[2])
    return Allocation(
        cpu=int(cpu[1]),
        memory=int(share[1]) * _MIB or fallback.memory,  # 0 where Slurm does not count memory
        source="scontrol",
        # Under cgroups a job sees its GPUs renumbered, and the variables have those numbers.
        gpu_ids=fallback.gpu_ids if len(fallback.gpu_ids) == len(gpu_ids) else gpu_ids,
        end_time=int(end[2]) if end else None,
        time_limit=int(end[2]) - int(end[1]) if end else None,
        age=3600 * int(age[1]) + 60 * int(age[2]) + int(age[3]) if age else 0,
        node=fallback.node,
        partition=fallback.partition,
    )


def from_variables(env: Mapping[str, str], placement: Placement) -> Allocation:
    """Slurm's variables, and the request for whatever they leave out."""

    def number(name: str) -> int:
        return int(env[name]) if env.get(name, "").isdecimal() else 0

    granted = number("SLURM_CPUS_ON_NODE")
    cpu = granted or placement.cpu
    mebibytes = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpu
    gpus = number("SLURM_GPUS_ON_NODE") or placement.gpus
    visible = _split(env.get("CUDA_VISIBLE_DEVICES") or env.get("SLURM_JOB_GPUS", ""))
    return Allocation(
        cpu=cpu,
        memory=mebibytes * _MIB or placement.memory,
        source="environment" if granted else "request",
        gpu_ids=visible if len(visible) == gpus else tuple(map(str, range(gpus))),
        end_time=number("SLURM_JOB_END_TIME") or None,
        node=node_name(env),
        partition=env.get("SLURM_JOB_PARTITION") or placement.partition,
    )


def _local_share(env: Mapping[str, str], placement: Placement) -> Allocation:
    return Allocation(
        cpu=int(env.get("HPCWDL_LOCAL_CPU", placement.cpu)),
        memory=int(env.get("HPCWDL_LOCAL_MEMORY", placement.memory)),
        source="local",
        gpu_ids=_split(env.get("HPCWDL_LOCAL_GPUS", "")),
        end_time=int(env.get("HPCWDL_LOCAL_END_TIME", 0)) or None,
        node=os.uname().nodename,
        partition=placement.partition,
    )


def _gpu_indexes(gres: str) -> tuple[str, ...]:
    """From gpu:a100:3(IDX:0-1,3),nic:1(CNT:1), or gpu(CNT:2) where GPUs have no device files."""
    indexes: list[int] = []
    for kind, ranges in re.findall(r"(?:^|,)gpu(?::[^(,]*)?\((IDX|CNT):([\d,-]+)\)", gres):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            indexes += range(int(first)) if kind == "CNT" else range(int(first), int(last or first) + 1)
    return tuple(map(str, indexes))


def _split(ids: str) -> tuple[str, ...]:
    return tuple(filter(None, ids.split(",")))
