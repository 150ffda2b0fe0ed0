"""What of a task can change its result, whatever its comments, layout and requests."""

import re
from collections.abc import Iterable

import msgspec

from hpcwdl.model import Json
from hpcwdl.store.values import digest
from hpcwdl.wdl.language import Expr
from hpcwdl.wdl.language.expressions import descendants
from hpcwdl.wdl.language.provided import PROVIDED
from hpcwdl.wdl.language.types import describe, holds_paths
from hpcwdl.wdl.program import Declaration, Formula, Meaning, Task, needed_by

# How a command can learn of each field of its request, or of its place in the run: by a member of `wdl` or
# `task`, or in the shell.
_SEEN_THROUGH = {
    "cpu": ({"cpu"}, r"HPCWDL_CPU|SLURM_\w*CPU|\bnproc\b"),
    "memory": ({"memory"}, r"HPCWDL_MEMORY|SLURM_MEM"),
    "time": ({"end_time"}, r"SLURM_JOB_END_TIME"),
    "disks": ({"disks"}, r"(?!)"),
    "index": (set(), r"TASK_INDEX"),
    "key": ({"id"}, r"(?!)"),
    "hints": ({"hints"}, r"(?!)"),
    "meta": ({"meta", "parameter_meta"}, r"(?!)"),
    "name": ({"name"}, r"(?!)"),
}
_WHOLE_OBJECTS = (*PROVIDED, "runtime")


def meaning_of(task: Task) -> Meaning:
    by_name = {declaration.name: declaration for declaration in task.declarations}
    results = [task.command, *(output.formula for output in task.outputs if output.formula)]
    roots = [name for formula in results for name in formula.needs]
    roots += [d.name for d in task.declarations if d.is_env or holds_paths(d.type)]
    used, for_runtime = needed_by(roots, by_name), {d.name for d in task.for_runtime}
    kept = sorted((d for d in task.declarations if d.name in used), key=lambda d: d.name)
    sees = _seen([*results, *(d.formula for d in kept if d.formula)])
    essence = [
        task.command.version,
        _shape(task.command.expr),
        [_declared(d) for d in kept],
        [_declared(d) for d in sorted(task.outputs, key=lambda d: d.name)],
        [task.meta, task.parameter_meta] if "meta" in sees else None,
        task.name if "name" in sees else None,
    ]
    defaults = {d.name: _digest(d.formula and _shape(d.formula.expr)) for d in kept if d.is_input}
    # A value for an input that nothing uses is how a caller says that the task must run again.
    defaults |= {d.name: "" for d in task.declarations if d.is_input and d.name not in used | for_runtime}
    return Meaning(_digest(essence), defaults, frozenset(sees))


def _digest(value: Json) -> str:
    return digest(msgspec.json.encode(value))


def _declared(declaration: Declaration) -> Json:
    """An input's default counts only where it is used, so it is left out here."""
    formula = None if declaration.is_input else declaration.formula
    return [
        declaration.name,
        describe(declaration.type),
        declaration.is_env,
        formula and _shape(formula.expr),
    ]


def _shape(expr: Expr.Base) -> Json:
    """An expression as plain data, without its place in the document."""
    if isinstance(expr, Expr.String):
        return ["text", *(part if isinstance(part, str) else _shape(part) for part in expr.parts[1:-1])]
    own: Json
    if isinstance(expr, Expr.Placeholder):
        own = ["placeholder", sorted(expr.options.items())]
    elif isinstance(expr, Expr.Apply):
        own = ["apply", expr.function_name]
    elif isinstance(expr, Expr.Get):
        own = ["get", expr.member]
    elif isinstance(expr, Expr.Ident):
        own = ["name", expr.name]
    elif isinstance(expr, Expr.Struct):
        own = ["struct", *expr.members]
    elif isinstance(expr, (Expr.Boolean, Expr.Int, Expr.Float)):
        own = ["literal", repr(expr.value)]
    else:
        kinds = (Expr.Array, Expr.Map, Expr.Pair, Expr.IfThenElse, Expr.Null)
        own = next(kind.__name__ for kind in kinds if isinstance(expr, kind))
    return [own, *(_shape(child) for child in expr.children if isinstance(child, Expr.Base))]


def _seen(formulas: Iterable[Formula]) -> set[str]:
    nodes = [node for formula in formulas for node in descendants(formula.expr)]
    texts = (part for node in nodes if isinstance(node, Expr.String) for part in node.parts)
    text = "\n".join(part for part in texts if isinstance(part, str))
    chains = {id(node): chain for node in nodes if (chain := _provided_member(node))}
    inner = {id(node.expr) for node in nodes if isinstance(node, Expr.Get)}
    outermost = [chain for key, chain in chains.items() if key not in inner]
    if any(chain[-1] in _WHOLE_OBJECTS for chain in outermost):
        return set(_SEEN_THROUGH)
    members = {name for chain in outermost for name in chain}
    return {
        fact for fact, (names, words) in _SEEN_THROUGH.items() if names & members or re.search(words, text)
    }


def _provided_member(expr: Expr.Base) -> list[str]:
    """As ["wdl", "runtime", "cpu"]; empty for any other expression."""
    if isinstance(expr, Expr.Ident):
        return [expr.name] if expr.name in PROVIDED else []
    if isinstance(expr, Expr.Get) and (chain := _provided_member(expr.expr)):
        return [*chain, expr.member] if expr.member else chain
    return []
