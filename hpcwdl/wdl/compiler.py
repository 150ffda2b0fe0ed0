"""From miniwdl's syntax tree to a Program."""

from collections.abc import Iterable
from typing import Any

from hpcwdl.errors import BadInput, Problems
from hpcwdl.wdl.language import Expr, Type
from hpcwdl.wdl.language.checking import Namesake, Tree, in_order, where
from hpcwdl.wdl.language.expressions import Application, descendants, names_in
from hpcwdl.wdl.language.provided import PROVIDED
from hpcwdl.wdl.language.transformer import HINT
from hpcwdl.wdl.language.types import fits, holds_paths
from hpcwdl.wdl.meaning import meaning_of
from hpcwdl.wdl.program import Call, Declaration, Formula, Section, Task, Workflow, calls_in, needed_by

MAX_CALLS = 50_000
Compiled = dict[int, Task | Workflow]  # by the id() of the tree's node


class Compiler:
    """Compiles one document, whose imports are in `compiled` already."""

    def __init__(self, document: Tree.Document, folder: str, compiled: Compiled) -> None:
        self.document = document
        self.folder = folder
        self.compiled = compiled

    def task(self, node: Tree.Task, task_id: str) -> Task:
        inputs = node.postinputs if node.inputs is None else node.inputs
        private = [] if node.inputs is None else node.postinputs
        by_name = {d.name: self._declaration(d, is_input=True) for d in inputs}
        by_name |= {d.name: self._declaration(d) for d in private}
        ordered = _in_order(by_name)
        attributes = {name: self._formula(expr, Type.Any()) for name, expr in node.runtime.items()}
        _refuse_provided(attributes, by_name)
        command = self._formula(node.command, Type.String())
        outputs = {output.name: output for output in map(self._declaration, node.outputs)}
        formulas = [command, *(d.formula for d in (*ordered, *outputs.values()) if d.formula)]
        mentioned = {name for formula in formulas for name in formula.needs} - by_name.keys() - outputs.keys()
        runtime_needs = needed_by((name for f in attributes.values() for name in f.needs), by_name)
        path_needs = needed_by((d.name for d in ordered if _names_files(d, by_name)), by_name)
        task = self.compiled[id(node)] = Task(
            id=task_id,
            name=node.name,
            inputs={name: d for name, d in by_name.items() if d.is_input},
            declarations=ordered,
            for_runtime=[d for d in ordered if d.name in runtime_needs],
            for_paths=[d for d in ordered if d.name in path_needs],
            runtime={name: f for name, f in attributes.items() if not name.startswith(HINT)},
            hints={name.removeprefix(HINT): f for name, f in attributes.items() if name.startswith(HINT)},
            command=command,
            outputs=_in_order(outputs),
            meta=node.meta,
            parameter_meta=node.parameter_meta,
            provided=tuple(name for name in PROVIDED if name in mentioned),
        )
        task.meaning = meaning_of(task)
        return task

    def workflow(self, node: Tree.Workflow) -> Workflow:
        body: list[Declaration | Call | Section] = [self._declaration(d, True) for d in node.inputs or []]
        body += self._body(node.body, are_inputs=node.inputs is None)
        calls = sum(call.callee.calls if isinstance(call.callee, Workflow) else 1 for call in calls_in(body))
        if calls > MAX_CALLS:
            raise BadInput(f"{where(node.pos)}: {node.name} holds more than {MAX_CALLS:,} calls")
        workflow = self.compiled[id(node)] = Workflow(
            calls=calls,
            name=node.name,
            inputs={d.name: d for d in body if isinstance(d, Declaration) and d.is_input},
            body=body,
            outputs=[self._declaration(d) for d in node.outputs or []],
            nested_inputs=node.meta.get("allow_nested_inputs", node.meta.get("allowNestedInputs"))
            is not False,
        )
        return workflow

    def _body(self, nodes: Iterable[Any], are_inputs: bool = False) -> list[Declaration | Call | Section]:
        return [
            self._declaration(n, are_inputs) if isinstance(n, Tree.Decl) else self._step(n) for n in nodes
        ]

    def _step(self, node: Any) -> Call | Section:
        if isinstance(node, Tree.Scatter):
            return Section(
                node.variable, self._formula(node.expr, node.expr.type.copy(False)), self._body(node.body)
            )
        if isinstance(node, Tree.Conditional):
            return Section(None, self._formula(node.expr, Type.Boolean()), self._body(node.body))
        callee = self.compiled[id(node.callee)]
        inputs = {}
        for name, expr in node.inputs.items():
            target = callee.inputs[name]
            inputs[name] = self._formula(
                expr, target.type.copy(optional=True) if target.formula else target.type
            )
        return Call(node.name, callee, inputs, node.after)

    def _declaration(self, node: Tree.Decl, is_input: bool = False) -> Declaration:
        formula = self._formula(node.expr, node.type) if node.expr else None
        is_env = node.decor.get("env", False)
        name = f"output {node.name}" if isinstance(node, Namesake) else node.name
        return Declaration(name, node.type, formula, is_input, is_env, label=node.name)

    def _formula(self, expr: Expr.Base, target: Type.Base) -> Formula:
        needs = names_in(expr)
        for node in descendants(expr):
            if isinstance(node, Expr.Ident):
                node.referee = None  # or the whole tree would be kept
            elif isinstance(node, Application) and not node.function_name.startswith("_"):
                node.names = tuple(names_in(node))
        bare = expr.expr if isinstance(expr, Expr.Get) and not expr.member else expr
        copies = bare.name if isinstance(bare, Expr.Ident) and fits(bare.type, target) else None
        return Formula(
            expr, target, needs, self.document.effective_wdl_version, where(expr.pos), self.folder, copies
        )


def _in_order(by_name: dict[str, Declaration]) -> list[Declaration]:
    needs = {name: [need for need in each.needs if need in by_name] for name, each in by_name.items()}
    return [by_name[name] for name in in_order(needs)]


def _names_files(declaration: Declaration, by_name: dict[str, Declaration]) -> bool:
    """Whether it gives paths that can be told before the shard starts, without reading or writing a file."""
    if not declaration.formula or not holds_paths(declaration.type):
        return False
    needed = needed_by([declaration.name], by_name)
    formulas = [by_name[name].formula for name in needed & by_name.keys()]
    functions = [getattr(node, "function_name", "") for f in formulas if f for node in descendants(f.expr)]
    return needed <= by_name.keys() and not any(name.startswith(("read_", "write_")) for name in functions)


def _refuse_provided(attributes: dict[str, Formula], by_name: dict[str, Declaration]) -> None:
    problems = Problems()
    for attribute, formula in attributes.items():
        for need in formula.needs:
            for name in sorted(needed_by([need], by_name) - by_name.keys()):
                through = "" if need == name else f" through {need}"
                problems.add(
                    f"{formula.where}: the runtime section may not use `{name}` ({attribute}{through}):"
                    f" it is known only once the job has started;"
                    " use it in the command, the outputs or declarations that only they need"
                )
    problems.raise_any()
