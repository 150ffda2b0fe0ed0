"""Checking a document whose imports are checked."""

import re
from collections.abc import Mapping

from msgspec import Struct

from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.formulas import FormulaMaker
from hpcwdl.wdl.language.program import Task, Workflow
from hpcwdl.wdl.language.task_checker import check_task
from hpcwdl.wdl.language.type_names import TypeNames
from hpcwdl.wdl.language.types import Type
from hpcwdl.wdl.language.workflow_checker import WorkflowChecker

_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)


class CheckedDocument(Struct, eq=False):
    """What a document offers to those that import it."""

    version: str
    types: dict[str, Type]
    tasks: dict[str, Task]
    imports: "Mapping[str, CheckedDocument | None]"  # by namespace; None for one that could not be read
    is_complete: bool  # all its imports could be read, and theirs too
    workflow: Workflow | None = None


def check_document(
    node: syntax.DocumentNode,
    imports: Mapping[str, CheckedDocument | None],
    errors: Diagnostics,
    folder: str,
    task_prefix: str,
) -> CheckedDocument:
    """The result is fit to run only if there are no errors. A task's id is `task_prefix` and its name."""
    types = TypeNames(node.dialect, errors, folder)
    types.is_complete = all(each and each.is_complete for each in imports.values())
    maker = FormulaMaker(node.dialect, errors, types, folder)
    for entry in node.imports:
        if not node.dialect.lenient:
            maker.refuse_reserved(entry.namespace, entry.at)
            if not _NAME.fullmatch(entry.namespace):
                errors.add(
                    entry.at, f"{entry.namespace!r} cannot be a name; add `as` and a name to the import"
                )
        if imported := imports[entry.namespace]:
            types.add_import(entry, imported.types)
    types.add_own(node.types)
    document = CheckedDocument(node.dialect.version, types.known, {}, imports, types.is_complete)
    for task in node.tasks:
        maker.refuse_reserved(task.name, task.at)
        if task.name in document.tasks:
            errors.add(task.at, f"there is a task named {task.name} already")
        document.tasks[task.name] = check_task(task, task_prefix + task.name, maker)
    for workflow in node.workflows:
        maker.refuse_reserved(workflow.name, workflow.at)
        if workflow is not node.workflows[0]:
            errors.add(
                workflow.at, "a document may have only one workflow; move this one to a file of its own"
            )
            continue
        if workflow.name in document.tasks and not node.dialect.lenient:
            errors.add(workflow.at, f"there is a task named {workflow.name} already")
        document.workflow = WorkflowChecker(
            workflow, maker, lambda call: _callee(call, document, errors)
        ).check()
    return document


def _callee(call: syntax.CallNode, document: CheckedDocument, errors: Diagnostics) -> Task | Workflow | None:
    *namespaces, name = call.callee
    for namespace in namespaces:
        if namespace not in document.imports:
            errors.add_unknown(call.at, f"no import is named {namespace}", namespace, document.imports)
        if not (imported := document.imports.get(namespace)):
            return None
        document = imported
    offered = _offered(document)
    if name not in offered:
        elsewhere = [
            f"{namespace}.{each}"
            for namespace, imported in document.imports.items()
            if imported and not namespaces
            for each in _offered(imported)
        ]
        same = [each for each in elsewhere if each.endswith(f".{name}")]
        message = f"there is no task or workflow {'.'.join(call.callee)}"
        errors.add_unknown(call.at, message, next(iter(same), name), same or [*offered, *elsewhere])
    return offered.get(name)


def _offered(document: CheckedDocument) -> dict[str, Task | Workflow]:
    return {**document.tasks, **({document.workflow.name: document.workflow} if document.workflow else {})}
