"""A digest of the parts of a task that can change its result: not its comments, layout or requests."""

import os
import re

import msgspec

from hpcwdl.model import Json
from hpcwdl.store.values import digest
from hpcwdl.transfer.urls import is_url
from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language.program import Declaration, Formula, Meaning, Task, needed_by
from hpcwdl.wdl.language.provided import PROVIDED, members_used
from hpcwdl.wdl.language.types import describe

# How a command can learn of each field of its request, or of its place in the run: by a member of `wdl` or
# `task`, or in the shell.
_SEEN_THROUGH = {
    "cpu": ({"cpu"}, r"HPCWDL_CPU|SLURM_\w*CPU|\bnproc\b"),
    "memory": ({"memory"}, r"HPCWDL_MEMORY|SLURM_MEM"),
    "time": ({"end_time"}, r"SLURM_JOB_END_TIME"),
    "disks": ({"disks"}, r"(?!)"),
    "index": (set(), r"TASK_INDEX"),
    "key": ({"id"}, r"(?!)"),
    "max_retries": ({"max_retries"}, r"(?!)"),
    "hints": ({"hints"}, r"(?!)"),
    "meta": ({"meta", "parameter_meta"}, r"(?!)"),
    "name": ({"name"}, r"(?!)"),
}
_WHOLE_OBJECTS = (*PROVIDED, "runtime")


def meaning_of(task: Task) -> Meaning:
    by_name = {declaration.name: declaration for declaration in task.declarations}
    results = [task.command, *(output.formula for output in task.outputs if output.formula)]
    roots = [name for formula in results for name in formula.needs]
    roots += [d.name for d in task.declarations if d.is_env or d.type.holds_paths]
    used, for_runtime = needed_by(roots, by_name), {d.name for d in task.for_runtime}
    kept = sorted((d for d in task.declarations if d.name in used), key=lambda d: d.name)
    sees = _seen([*results, *(d.formula for d in kept if d.formula)])
    essence = [
        task.command.dialect.version,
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


def files_read(task: Task) -> list[str]:
    """The files that a WDL 1.3 task's declarations and command read by a path that is written out."""
    if not task.command.dialect.paths_must_exist:
        return []
    formulas = [task.command, *(d.formula for d in task.declarations if d.formula)]
    written = (
        e.plain_text(node.arguments[0])
        for formula in formulas
        for node in e.descendants(formula.expr)
        if isinstance(node, e.Apply) and node.function.startswith(("read_", "size"))
    )
    paths = {os.path.join(task.command.folder, path) for path in written if path and not is_url(path)}
    return sorted(map(os.path.normpath, filter(os.path.isabs, paths)))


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


def _shape(expr: e.Expr) -> Json:
    """An expression as plain data, without its place in the document."""
    own: Json = None
    if isinstance(expr, e.Interpolation):
        return ["text", *(part if isinstance(part, str) else _shape(part) for part in expr.parts)]
    if isinstance(expr, e.Placeholder):
        own = sorted(expr.options.items())
    elif isinstance(expr, (e.Name, e.Member)):
        own = expr.name
    elif isinstance(expr, (e.Unary, e.Binary)):
        own = expr.operator
    elif isinstance(expr, e.Apply):
        own = expr.function
    elif isinstance(expr, e.ObjectLiteral):
        own = [name for name, _ in expr.members]
    elif isinstance(expr, (e.Constant, e.Conversion)):
        own = [describe(expr.type), repr(getattr(expr, "value", None))]
    return [type(expr).__name__, own, *map(_shape, expr.children())]


def _seen(formulas: list[Formula]) -> set[str]:
    nodes = (node for formula in formulas for node in e.descendants(formula.expr))
    parts = (part for node in nodes if isinstance(node, e.Interpolation) for part in node.parts)
    text = "\n".join(part for part in parts if isinstance(part, str))
    users = (formula for formula in formulas if not formula.needs.keys().isdisjoint(PROVIDED))
    chains = [chain for formula in users for chain in members_used(formula.expr)]
    if any(chain[-1] in _WHOLE_OBJECTS for chain in chains):
        return set(_SEEN_THROUGH)
    members = {name for chain in chains for name in chain}
    return {
        fact for fact, (names, words) in _SEEN_THROUGH.items() if names & members or re.search(words, text)
    }
