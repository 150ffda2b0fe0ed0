"""A checked WDL document, reduced to what running it takes. It can be loaded without the parser."""

from collections.abc import Iterable

from msgspec import Struct, field

from hpcwdl.errors import BadInput, did_you_mean
from hpcwdl.model import Json
from hpcwdl.wdl.language.expressions import Expr
from hpcwdl.wdl.language.types import Type
from hpcwdl.wdl.language.versions import Dialect


class Formula(Struct, eq=False):
    """An expression, and the type that its value must take."""

    expr: Expr
    type: Type
    needs: dict[str, Type]  # the names that it mentions
    dialect: Dialect
    document: str  # its name
    folder: str  # of its document, for relative paths
    copies: str | None = None  # set where it is just this name, whose value needs no conversion

    @property
    def where(self) -> str:
        return f"{self.document}:{self.expr.at[0]}"


class Declaration(Struct, eq=False):
    """A named, typed value: an input, an output or a private declaration."""

    name: str
    type: Type
    formula: Formula | None
    is_input: bool = False
    is_env: bool = False
    written_name: str = ""  # `name` may also have a mark that tells it from a namesake

    @property
    def required(self) -> bool:
        return self.formula is None and not self.type.optional

    @property
    def needs(self) -> Iterable[str]:
        return self.formula.needs if self.formula else ()


class Meaning(Struct):
    """The parts of a task that can change its result."""

    digest: str  # of its command, its outputs and the declarations that they may depend on
    inputs: dict[str, str]  # the inputs among those, with their defaults' digests; unused ones, with none
    sees: frozenset[str]  # what else the command looks at: "cpu", "index" and so on


class Task(Struct, eq=False):
    """A checked WDL task."""

    id: str  # Shard.task
    name: str
    inputs: dict[str, Declaration]
    declarations: list[Declaration]  # inputs too, each after those that it needs
    for_runtime: list[Declaration]  # those that the runtime section and the hints need
    for_paths: list[Declaration]  # those that name files, which may have to be fetched beforehand
    runtime: dict[str, Formula]
    hints: dict[str, Formula]
    command: Formula
    outputs: list[Declaration]
    meta: Json
    parameter_meta: Json
    provided: tuple[str, ...]  # which of `wdl` and `task` it uses
    per_attempt: frozenset[str]  # `task`, and the declarations that need it, if requests do
    errors_if_run: list[str]  # those that do not matter if nothing calls it
    meaning: Meaning = field(default_factory=lambda: Meaning("", {}, frozenset()))

    def varies(self, formula: Formula) -> bool:
        """Whether one of its requirements or hints may differ from attempt to attempt."""
        return not self.per_attempt.isdisjoint(formula.needs)

    def where_set(self, attribute: str) -> str:
        return (self.runtime.get(attribute) or self.hints.get(attribute) or self.command).where


class Call(Struct, eq=False):
    """A workflow's call of a task or of another workflow."""

    name: str  # with a mark, if the other branch of an if has a call of the same name
    written_name: str  # without that mark
    callee: "Task | Workflow"
    inputs: dict[str, Formula]
    after: list[str]


class Section(Struct, eq=False):
    """A scatter, or with no variable a conditional."""

    variable: str | None
    formula: Formula
    body: "list[Statement]"


Statement = Declaration | Call | Section


class Workflow(Struct, eq=False):
    """A checked WDL workflow."""

    name: str
    inputs: dict[str, Declaration]
    body: list[Statement]  # inputs too
    outputs: list[Declaration]
    nested_inputs: bool  # whether the inputs file may reach into its calls
    calls: int  # of tasks, with those in its subworkflows


class Program(Struct, eq=False):
    """A checked WDL document, with the tasks of its imports."""

    name: str  # of its main document
    version: str
    workflow: Workflow | None
    tasks: dict[str, Task]  # the document's own, by name
    all_tasks: dict[str, Task]  # with those of its imports, by id

    def target(self, task: str | None) -> Task | Workflow:
        """What to run: the named task, else the workflow, else the only task. Raises BadInput."""
        if self.workflow and task in (None, self.workflow.name) and task not in self.tasks:
            return self.workflow
        if task in self.tasks or (task is None and len(self.tasks) == 1):
            if (chosen := self.tasks[task or next(iter(self.tasks))]).errors_if_run:
                raise BadInput("\n".join(filter(None, chosen.errors_if_run)))
            return chosen
        if not self.tasks:
            raise BadInput(f"{self.name} has no task{f' named {task}' if task else ' or workflow to run'}")
        choice = f"choose one with --task: {', '.join(self.tasks)}"
        if task is None:
            raise BadInput(f"{self.name} has several tasks and no workflow; {choice}")
        raise BadInput(
            f"{self.name} has no task named {task}{did_you_mean(task, list(self.tasks)) or '; ' + choice}"
        )


def needed_by(names: Iterable[str], by_name: dict[str, Declaration]) -> set[str]:
    """These names and all that they need."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending.extend(by_name[name].needs if name in by_name else ())
    return found


def tasks_called(workflow: Workflow) -> list[Task]:
    """With those of its subworkflows, each once."""
    found: dict[Task | Workflow, None] = {}
    pending = [workflow]
    while pending:
        callees = dict.fromkeys(
            call.callee for call in calls_in(pending.pop().body) if call.callee not in found
        )
        found |= callees
        pending += (callee for callee in callees if isinstance(callee, Workflow))
    return [callee for callee in found if isinstance(callee, Task)]


def calls_in(body: list[Statement]) -> list[Call]:
    found = []
    for node in body:
        if isinstance(node, Section):
            found += calls_in(node.body)
        elif isinstance(node, Call):
            found.append(node)
    return found
