"""The types of the objects that a task may use without declaring them: `wdl`, and `task` of WDL 1.2."""

from hpcwdl.model import Json
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.language.types import Object, Struct, struct_of, type_of

PROVIDED = ("wdl", "task")
_SLURM_HINTS = {"partition": "", "node": "", "allocation_source": "", "end_time": 0, "gpu_ids": [""]}


def _optional(wdl_type: Type.Base) -> Type.Base:
    if isinstance(wdl_type, Object):
        return Object(
            known={name: _optional(member) for name, member in wdl_type.known.items()}, null_safe=True
        )
    return wdl_type.copy(optional=True)


def wdl_type(hints: Json, meta: Json, parameter_meta: Json) -> Struct:
    runtime: dict[str, Type.Base] = {
        "container": Type.String(optional=True),
        "cpu": Type.Int(),
        "memory": Type.Int(),
        "disks": Type.Map((Type.String(), Type.Float())),
        "gpu": Type.Int(),
        "retries": Type.Int(),
        "returnCode": Type.Int(optional=True),
    }
    members = {
        "runtime": struct_of("wdl.runtime", runtime),
        "hints": _optional(type_of({**hints, "slurm": _SLURM_HINTS})),
        "meta": type_of(meta),
        "parameter_meta": type_of(parameter_meta),
    }
    return struct_of("wdl", members)


def task_type(meta: Json, parameter_meta: Json, *, finished: bool) -> Struct:
    members: dict[str, Type.Base] = {
        "name": Type.String(),
        "id": Type.String(),
        "container": Type.String(optional=True),
        "cpu": Type.Float(),
        "memory": Type.Int(),
        "gpu": Type.Array(Type.String()),
        "fpga": Type.Array(Type.String()),
        "disks": Type.Map((Type.String(), Type.Int())),
        "attempt": Type.Int(),
        "end_time": Type.Int(optional=True),
        "return_code": Type.Int(optional=not finished),
        "meta": type_of(meta),
        "parameter_meta": type_of(parameter_meta),
        "ext": type_of({"slurm": _SLURM_HINTS}),
    }
    return struct_of("task", members)
