"""Checking a task."""

from hpcwdl.model import Json
from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language.formulas import FormulaMaker
from hpcwdl.wdl.language.program import Declaration, Formula, Task, needed_by
from hpcwdl.wdl.language.provided import KNOWN_BEFORE_START, members_used, task_type, wdl_type
from hpcwdl.wdl.language.scopes import TaskScope
from hpcwdl.wdl.language.types import ANY, STRING, Type
from hpcwdl.wdl.language.versions import EARLY_TASK


def check_task(node: syntax.TaskNode, task_id: str, maker: FormulaMaker) -> Task:
    dialect = maker.dialect
    if_run = maker.expressions.if_run = maker.errors.empty_copy()
    # Without an input section, Cromwell takes every declaration for an input.
    inputs = node.declarations if node.inputs is None and dialect.lenient else node.inputs or []
    private = [] if inputs is node.declarations else node.declarations
    declared, made = _types([*inputs, *private], maker), _types(node.outputs, maker)
    provided = {"wdl": wdl_type(literals_among([*node.runtime, *node.hints]), node.meta, node.parameter_meta)}
    if dialect.has("the `task` variable"):
        provided["task"] = task_type(node.meta, node.parameter_meta, dialect, finished=False)
    provided = {name: each for name, each in provided.items() if name not in declared | made}
    scope = TaskScope(provided | declared)
    by_name = {
        each.name: maker.declaration(each, each.name, declared[each.name], scope, is_input)
        for group, is_input in ((inputs, True), (private, False))
        for each in group
    }
    ordered = _in_order(by_name, [*inputs, *private], maker)
    runtime, hints = (_attributes(section, scope, maker) for section in (node.runtime, node.hints))
    command = maker.formula(node.command, STRING, scope)
    if "task" in provided:
        provided["task"] = task_type(node.meta, node.parameter_meta, dialect, finished=True)
    outputs = _outputs(node.outputs, made, declared, TaskScope(provided | made | declared, True), maker)

    maker.expressions.if_run = None
    attributes = [*runtime.items(), *hints.items()]
    _refuse_provided(attributes, by_name, maker)
    formulas = [command, *(each.formula for each in (*ordered, *outputs) if each.formula)]
    mentioned = {
        name for formula in (*formulas, *runtime.values(), *hints.values()) for name in formula.needs
    }
    runtime_needs = needed_by((name for _, formula in attributes for name in formula.needs), by_name)
    path_needs = needed_by(_naming_files(ordered), by_name)
    per_attempt = {"task"} & runtime_needs & provided.keys()
    for declaration in ordered if per_attempt else ():
        if not per_attempt.isdisjoint(declaration.needs):
            per_attempt.add(declaration.name)
    return Task(
        id=task_id,
        name=node.name,
        inputs={name: each for name, each in by_name.items() if each.is_input},
        declarations=ordered,
        for_runtime=[each for each in ordered if each.name in runtime_needs],
        for_paths=[each for each in ordered if each.name in path_needs],
        runtime=runtime,
        hints=hints,
        command=command,
        outputs=outputs,
        meta=node.meta,
        parameter_meta=node.parameter_meta,
        provided=tuple(name for name in provided if name in mentioned),
        per_attempt=frozenset(per_attempt),
        errors_if_run=if_run.messages(),
    )


def literals_among(attributes: list[syntax.NamedValue]) -> dict[str, Json]:
    """The values of those that are a plain number, Boolean or string."""
    found: dict[str, Json] = {}
    for each in attributes:
        if isinstance(each.value, e.Constant) and each.value.value is not None:
            found[each.name] = each.value.value
        elif isinstance(each.value, e.Interpolation):
            found[each.name] = e.plain_text(each.value) or ""
    return found


def _types(nodes: list[syntax.DeclarationNode], maker: FormulaMaker) -> dict[str, Type]:
    types: dict[str, Type] = {}
    for node in nodes:
        maker.refuse_reserved(node.name, node.at)
        if node.name in types:
            maker.errors.add(node.at, f"{node.name} is declared twice")
        types[node.name] = maker.types.resolve(node.type)
    return types


def _in_order(
    by_name: dict[str, Declaration], nodes: list[syntax.DeclarationNode], maker: FormulaMaker
) -> list[Declaration]:
    needs = {name: each.needs for name, each in by_name.items()}
    return [by_name[name] for name in maker.in_order(needs, {node.name: node.at for node in nodes})]


def _attributes(nodes: list[syntax.NamedValue], scope: TaskScope, maker: FormulaMaker) -> dict[str, Formula]:
    return {node.name: maker.formula(node.value, ANY, scope) for node in nodes if node.value}


def _outputs(
    nodes: list[syntax.DeclarationNode],
    types: dict[str, Type],
    declared: dict[str, Type],
    scope: TaskScope,
    maker: FormulaMaker,
) -> list[Declaration]:
    outputs = {}
    for node in nodes:
        if not node.value:
            maker.errors.add(node.at, f"the output {node.name} needs a value")
            node.value = e.Constant(None, at=node.at)
            node.type.optional, types[node.name] = True, ANY
        if node.name in declared and not maker.dialect.lenient:
            maker.errors.add(node.at, f"{node.name} is declared twice")
        # Cromwell lets an output have another declaration's name, which goes on meaning that other one.
        name = f"output {node.name}" if node.name in declared else node.name
        outputs[name] = maker.declaration(node, name, types[node.name], scope)
    return _in_order(outputs, nodes, maker)


def _naming_files(ordered: list[Declaration]) -> list[str]:
    """Those whose paths can be told before the shard starts, without reading or writing a file."""
    early: set[str] = set()
    for each in ordered:
        nodes = e.descendants(each.formula.expr) if each.formula else ()
        functions = (node.function for node in nodes if isinstance(node, e.Apply))
        if early.issuperset(each.needs) and not any(
            name.startswith(("read_", "write_")) for name in functions
        ):
            early.add(each.name)
    return [each.name for each in ordered if each.formula and each.type.holds_paths and each.name in early]


def _refuse_provided(
    attributes: list[tuple[str, Formula]], by_name: dict[str, Declaration], maker: FormulaMaker
) -> None:
    knows_early = maker.dialect.has(EARLY_TASK)
    for attribute, formula in attributes:
        for need in formula.needs:
            needed = [by_name[name].formula for name in needed_by([need], by_name) & by_name.keys()]
            users = [each for each in needed if each] if need in by_name else [formula]
            for name, *members in (chain for each in users for chain in members_used(each.expr)):
                if name in by_name:
                    continue
                if name == "task" and members and members[0] in KNOWN_BEFORE_START:
                    maker.require(EARLY_TASK, formula.expr.at)
                    continue
                shown = ".".join([name, *members[: name == "task" and knows_early]])
                way = f" through {need}" * (need in by_name)
                maker.errors.add(
                    formula.expr.at,
                    f"the runtime section may not use `{shown}` ({attribute}{way}): it is known only once"
                    " the job has started; use it in the command, the outputs or declarations that only"
                    " they need",
                )
