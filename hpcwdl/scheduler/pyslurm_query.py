"""A program that runs one pyslurm query and prints the answer as JSON.

It runs apart from hpcwdl because Slurm's library reads one slurm.conf a process, has no timeout to set, and
exits on some errors.
"""

import importlib.metadata
import json
import os
import sys
from typing import Any

# scontrol's names for pyslurm's attributes. Bare times are minutes and sizes MiB in both.
PARTITION_FIELDS = {
    "PartitionName": "name",
    "Default": "is_default",
    "State": "state",
    "AllowGroups": "allowed_groups",
    "AllowAccounts": "allowed_accounts",
    "DenyAccounts": "denied_accounts",
    "AllowQos": "allowed_qos",
    "DenyQos": "denied_qos",
    "QoS": "qos",
    "RootOnly": "is_root_only",
    "MaxTime": "max_time",
    "DefaultTime": "default_time",
    "MinNodes": "min_nodes",
    "MaxCPUsPerNode": "max_cpus_per_node",
    "MaxMemPerNode": "max_memory_per_node",
    "MaxMemPerCPU": "max_memory_per_cpu",
    "OverSubscribe": "oversubscribe",
    "PreemptMode": "preempt_mode",
    "PriorityTier": "priority_tier",
    "Hidden": "is_hidden",
    "ReqResv": "requires_reservation",
}
NODE_FIELDS = {
    "NodeName": "name",
    "NodeHostName": "hostname",
    "NodeAddr": "address",
    "Arch": "architecture",
    "State": "state",
    "Partitions": "partitions",
    "CPUEfctv": "effective_cpus",
    "RealMemory": "real_memory",
    "MemSpecLimit": "memory_reserved_for_system",
    "TmpDisk": "temporary_disk",
    "AvailableFeatures": "available_features",
    "Gres": "configured_gres",
}


def answer(question: str, *arguments: str) -> object:
    if question == "version":
        return next((each.version for each in importlib.metadata.distributions(name="pyslurm")), None)
    import pyslurm

    if question == "partitions":
        return [_record(each, PARTITION_FIELDS) for each in pyslurm.Partitions.load().values()]
    if question == "nodes":
        return [_record(each, NODE_FIELDS) for each in pyslurm.Nodes.load().values()]
    if question == "jobs":
        own = (job for job in pyslurm.Jobs.load().values() if job.user_id == os.getuid())
        return [_row(job, job.allocated_nodes) for job in own]
    if question == "history":
        since, *ids = map(int, arguments)
        jobs = pyslurm.db.Jobs.load(pyslurm.db.JobFilter(ids=ids, start_time=since))
        return [_row(job, job.nodelist) for job in jobs.values()]
    return None  # the query only checks that pyslurm loads


def _row(job: Any, node: str | None) -> dict[str, object]:
    return {
        "id": str(job.array_id or job.id),
        "name": job.name or "",
        "indexes": job.array_tasks_waiting or job.array_task_id,  # index 0 reads None, like no array
        "state": job.state,
        "node": node or "",
        "reason": job.state_reason or "",
        "code": job.exit_code or 0,
        "signal": job.exit_code_signal or 0,
        "used": getattr(job, "run_time", 0) or 0,
        "partitions": job.partition or "",
    }


def _record(item: object, fields: dict[str, str]) -> dict[str, str]:
    values = {name: getattr(item, attribute) for name, attribute in fields.items()}
    return {name: _text(value) for name, value in values.items() if value and value != "UNLIMITED"}


def _text(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{name}:{count}" for name, count in value.items()]
    return ",".join(value) if isinstance(value, list) else "YES" if value is True else str(value)


if __name__ == "__main__":
    try:
        json.dump(answer(*sys.argv[1:]), sys.stdout)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
