"""The objects that a task may use without declaring them: `wdl`, and from WDL 1.2 on `task`."""

from hpcwdl.model import Json
from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language.types import (
    ANY,
    BOOLEAN,
    FLOAT,
    INT,
    NONE,
    STRING,
    Kind,
    Type,
    array_of,
    map_of,
    object_of,
    struct_of,
)
from hpcwdl.wdl.language.versions import EARLY_TASK, Dialect

PROVIDED = ("wdl", "task")
KNOWN_BEFORE_START = ("name", "id", "attempt", "previous", "meta", "parameter_meta", "ext")  # of `task`
_SLURM_HINTS = {"partition": "", "node": "", "allocation_source": "", "end_time": 0, "gpu_ids": [""]}
_GRANTED = {
    "container": STRING.with_optional(),
    "cpu": FLOAT,
    "memory": INT,
    "gpu": array_of(STRING),
    "fpga": array_of(STRING),
    "disks": map_of(STRING, INT),
}
PREVIOUS = {name: each.with_optional() for name, each in (_GRANTED | {"max_retries": INT}).items()}


def wdl_type(hints: Json, meta: Json, parameter_meta: Json) -> Type:
    runtime = {
        "container": STRING.with_optional(),
        "cpu": INT,
        "memory": INT,
        "disks": map_of(STRING, FLOAT),
        "gpu": INT,
        "retries": INT,
        "returnCode": INT.with_optional(),
    }
    members = {
        "runtime": struct_of("wdl.runtime", runtime),
        "hints": _type_of({**hints, "slurm": _SLURM_HINTS}, optional=True),
        "meta": _type_of(meta),
        "parameter_meta": _type_of(parameter_meta),
    }
    return struct_of("wdl", members)


def task_type(meta: Json, parameter_meta: Json, dialect: Dialect, *, finished: bool) -> Type:
    members = {
        "name": STRING,
        "id": STRING,
        **_GRANTED,
        "attempt": INT,
        "end_time": INT.with_optional(),
        "return_code": INT.with_optional(not finished),
        "meta": _type_of(meta),
        "parameter_meta": _type_of(parameter_meta),
        "ext": _type_of({"slurm": _SLURM_HINTS}),
    }
    if dialect.has(EARLY_TASK):
        members |= {"max_retries": INT, "previous": struct_of("task.previous", PREVIOUS)}
    return struct_of("task", members)


def _type_of(value: Json, optional: bool = False) -> Type:
    """The type of a value from a meta section."""
    if isinstance(value, dict):
        return object_of({name: _type_of(member, optional) for name, member in value.items()}, null_safe=True)
    if isinstance(value, list):
        items = {str(item): item for item in map(_type_of, value)}
        item = next(iter(items.values())) if len(items) == 1 else ANY
        return array_of(object_of({}, True) if item.kind is Kind.OBJECT else item).with_optional(optional)
    simple = {bool: BOOLEAN, int: INT, float: FLOAT, str: STRING}.get(type(value))
    return simple.with_optional(optional) if simple else NONE


def members_used(expr: e.Expr) -> list[list[str]]:
    """Each use of `wdl` or `task`, as far as its dots go: ["wdl", "runtime", "cpu"]."""
    chain: list[str] = []
    while isinstance(expr, e.Member):
        chain.insert(0, expr.name)
        expr = expr.owner
    if isinstance(expr, e.Name) and expr.name in PROVIDED:
        return [[expr.name, *chain]]
    return [used for child in expr.children() for used in members_used(child)]
