"""What a task can know of itself: the `wdl` object, and from WDL 1.2 on `task`."""

import os

from hpcwdl.attempt import Attempt
from hpcwdl.model import EarlierAttempt, Json
from hpcwdl.wdl.language.program import Task
from hpcwdl.wdl.language.provided import PREVIOUS


def provide(task: Task, attempt: Attempt, return_code: int | None) -> dict[str, Json]:
    """The values of those of `wdl` and `task` that the task uses."""
    if not task.provided:
        return {}
    shard, allocation = attempt.shard, attempt.allocation
    container = attempt.images[0].reference if attempt.images else None
    disks = _disks(attempt)
    slurm = {
        "partition": allocation.partition or None,
        "node": allocation.node or None,
        "allocation_source": allocation.source,
        "end_time": allocation.end_time,
        "gpu_ids": list(allocation.gpu_ids),
    }
    asked = shard.hints.get("slurm")
    values = {
        "wdl": {
            "runtime": {
                "container": container,
                "cpu": allocation.cpu,
                "memory": allocation.memory,
                "disks": {mount: float(size) for mount, size in disks.items()},
                "gpu": len(allocation.gpu_ids),
                "retries": attempt.number,
                "returnCode": return_code,
            },
            "hints": {**shard.hints, "slurm": {**(asked if isinstance(asked, dict) else {}), **slurm}},
            "meta": task.meta,
            "parameter_meta": task.parameter_meta,
        },
        "task": {
            **task_before_start(
                task, shard.key, shard.details.get("attempt", attempt.number), shard.previous
            ),
            "container": container,
            "cpu": float(allocation.cpu),
            "memory": allocation.memory,
            "gpu": list(allocation.gpu_ids),
            "fpga": [],
            "disks": disks,
            "max_retries": shard.max_retries,
            "end_time": allocation.end_time,
            "return_code": return_code,
            "ext": {"slurm": slurm},
        },
    }
    return {name: values[name] for name in task.provided}


def task_before_start(task: Task, key: str, number: int, previous: EarlierAttempt | None) -> Json:
    """The members of `task` that requirements and hints can use."""
    earlier: dict[str, Json] = dict.fromkeys(PREVIOUS)
    if previous:
        earlier = {
            "container": previous.image,
            "cpu": float(previous.cpu),
            "memory": previous.memory,
            "gpu": list(previous.gpu_ids),
            "fpga": [],
            "disks": {mount or ".": size for mount, size in previous.disks},
            "max_retries": previous.max_retries,
        }
    return {
        "name": task.name,
        "id": key,
        "attempt": number,
        "previous": earlier,
        "meta": task.meta,
        "parameter_meta": task.parameter_meta,
        "ext": {},
    }


def _disks(attempt: Attempt) -> dict[str, int]:
    """Slurm sets no disk space aside, so this is the request, or else what is free in the working folder."""
    work = attempt.folder.work
    if asked := attempt.shard.request.disks:
        return {mount or work: size for mount, size in asked}
    space = os.statvfs(work)
    return {work: space.f_bavail * space.f_frsize}
