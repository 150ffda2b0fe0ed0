"""A workflow as numbered slots, and steps that fill them once the slots that they need are filled.

The steps of subworkflows and conditionals stand among the others, so that each waits only for its own inputs.
Only a scatter starts a block of its own, which a plan instantiates once for each item.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from hpcwdl.wdl.language.expressions import as_written
from hpcwdl.wdl.language.program import (
    Call,
    Declaration,
    Formula,
    Section,
    Statement,
    Task,
    Workflow,
    calls_in,
)
from hpcwdl.wdl.language.types import Type

Slot = int
_ENDED = ".(ended)"  # after a call's name: the slot that is filled when the call has ended


@dataclass(eq=False)
class Block:
    """The steps of one scatter's body, or those outside every scatter."""

    opener: "Scatter | None" = None
    path: "tuple[Scatter, ...]" = ()  # the scatters around it, outermost first
    steps: "list[Step]" = field(default_factory=list)


@dataclass(eq=False)
class BoundFormula:
    """A formula, with the slots that its names refer to."""

    formula: Formula
    slots: dict[str, Slot]
    depth: int  # of the deepest of those: its value is the same throughout deeper scatters


@dataclass(eq=False, kw_only=True)
class Step:
    """A node of the graph, which fills some slots once those that it needs are filled."""

    block: Block
    guard: Slot | None  # where this holds anything but True, the step fills its slots with None
    fills: list[Slot]
    needs: list[Slot] = field(default_factory=list)
    number: int = 0  # in the graph
    position: int = 0  # in its block


@dataclass(eq=False, kw_only=True)
class Compute(Step):
    """A step that takes the value in `source` if there is one, else that of its formula."""

    name: str
    bound: BoundFormula | None = None
    source: Slot | None = None
    optional: bool = False  # None in `source` counts as a value
    result: Type | None = None  # its type, if it is an output of the run, whose files must be local
    joins: bool = False  # its value stands for the executions in the slots that it needs


@dataclass(eq=False, kw_only=True)
class Invoke(Step):
    """A step that calls a task, and fills its slots with the task's outputs."""

    task: Task
    key: str  # what follows the instance's name in a shard's key, with {} for each index
    call: str
    outputs: list[str]  # one for each slot that it fills; a further slot gets the name of its execution
    given: dict[str, Slot]  # inputs from the user
    overrides: dict[str, Slot]
    inputs: dict[str, BoundFormula] = field(default_factory=dict)
    after: list[Slot] = field(default_factory=list)  # of the calls that it must run after
    once: bool = False  # one shard serves every row

    def output_slots(self) -> dict[str, Slot]:
        return dict(zip(self.outputs, self.fills, strict=False))


@dataclass(eq=False, kw_only=True)
class Scatter(Step):
    """A step that runs a block once for each item. Each slot that it fills gathers one of that block's."""

    body: Block = field(default_factory=Block)
    bound: BoundFormula | None = None  # None goes over the run's rows
    variable: Slot = -1
    name: str = ""  # of that variable
    gathers: dict[Slot, Slot] = field(default_factory=dict)  # the body's -> its own
    gate: list[Slot] = field(default_factory=list)  # outer slots without which no item can do anything


@dataclass(frozen=True)
class _Scope:
    """Where in a workflow a node is."""

    names: dict[str, Slot | Callable[[], Slot]]  # all of that workflow's, in whichever section
    variables: dict[str, Slot]
    block: Block
    guard: Slot | None = None
    path: str = ""  # the calls that lead here, each followed by a dot
    key: str = ""
    scatters: int = 0  # since the last of those calls
    after: tuple[Callable[[], Slot], ...] = ()


class Graph:
    """The steps and slots of a task or workflow, with those of its subworkflows."""

    def __init__(
        self,
        target: Task | Workflow,
        common: Collection[str],
        columns: Collection[str] | None,
        once: Collection[str] = (),
    ) -> None:
        """`common` names the inputs given for the whole run, `columns` those that rows may give.

        The calls in `once` run a single time for all rows.
        """
        self._once = once
        self.name = target.name
        self.root = Block()
        self.steps: list[Step] = []
        self.blocks: list[Block] = []  # by slot
        self._unbound: list[Callable[[], None]] = []
        self.common = {name: self._slot(self.root) for name in common}
        self.rows = None if columns is None else self._scatter(_Scope({}, {}, self.root))
        self.instance = self.rows.body if self.rows else self.root
        self.columns = {name: self._slot(self.instance) for name in columns or ()}
        self._given = self.common | self.columns
        scope = _Scope({}, {}, self.instance)
        if isinstance(target, Task):
            self.instance_outputs = self._invoke(target, scope, "", "").output_slots()
        else:
            self.instance_outputs = self._workflow(target, scope, {})
        for bind in self._unbound:
            bind()
        self.outputs = {name: self._lift(slot, self.root) for name, slot in self.instance_outputs.items()}
        self.depths = [len(block.path) for block in self.blocks]
        self.fillers = {slot: step for step in self.steps for slot in step.fills}
        self.dependents: dict[Slot, list[Step]] = defaultdict(list)
        for step in self.steps:
            for slot in {*step.needs, step.guard} - {None}:
                self.dependents[slot].append(step)  # type: ignore[index]
        self.gated: dict[Slot, list[Scatter]] = defaultdict(list)
        self._set_gates()

    def _slot(self, block: Block) -> Slot:
        self.blocks.append(block)
        return len(self.blocks) - 1

    def _add(self, step: Step) -> None:
        step.number, step.position = len(self.steps), len(step.block.steps)
        self.steps.append(step)
        step.block.steps.append(step)

    # Names. They are resolved once every slot exists, since WDL lets a name be used before its declaration.

    def _lift(self, slot: Slot, user: Block) -> Slot:
        """The slot as a block sees it: gathered by each scatter that is not around that block."""
        while (scatter := self.blocks[slot].opener) and scatter not in user.path:
            if slot not in scatter.gathers:
                scatter.gathers[slot] = self._slot(scatter.block)
                scatter.fills.append(scatter.gathers[slot])
            slot = scatter.gathers[slot]
        return slot

    def _resolve(self, name: str, scope: _Scope) -> Slot:
        found = scope.variables[name] if name in scope.variables else scope.names[name]
        return self._lift(found() if callable(found) else found, scope.block)

    def _bind(self, formula: Formula, scope: _Scope, step: Step) -> BoundFormula:
        bound = BoundFormula(formula, {}, 0)

        def bind() -> None:
            bound.slots = {name: self._resolve(name, scope) for name in formula.needs}
            bound.depth = max((len(self.blocks[slot].path) for slot in bound.slots.values()), default=0)
            step.needs += bound.slots.values()

        self._unbound.append(bind)
        return bound

    # Nodes.

    def _workflow(self, workflow: Workflow, scope: _Scope, supplied: dict[str, Slot]) -> dict[str, Slot]:
        """Lay a workflow out and give its outputs. `scope.names` has the inputs that need no step."""
        awaited = {name for call in calls_in(workflow.body) for name in call.after}
        self._body(workflow.body, scope, supplied, awaited)
        outputs = {}
        for output in workflow.outputs:
            step = self._compute(output.written_name, output.formula, scope)
            step.result = None if scope.path else output.type
            outputs[output.written_name] = step.fills[0]
            scope.names.setdefault(output.name, outputs[output.written_name])
        return outputs

    def _body(
        self, body: list[Statement], scope: _Scope, supplied: dict[str, Slot], awaited: set[str]
    ) -> None:
        for node in body:
            if isinstance(node, Section):
                self._body(node.body, self._section(node, scope), {}, awaited)
            elif isinstance(node, Call):
                self._call(node, scope, node.name in awaited)
            elif node.name not in scope.names:
                scope.names[node.name] = self._declare(node, scope, supplied.get(node.name))

    def _declare(self, declaration: Declaration, scope: _Scope, source: Slot | None) -> Slot:
        name = scope.path + declaration.name
        if declaration.is_input and source is None:
            source = self._given.get(name)
            if name in self.common and name not in self.columns:
                return self.common[name]
        step = self._compute(declaration.written_name, declaration.formula, scope)
        if source is not None:
            step.source, step.optional = source, declaration.type.optional
            step.needs.append(source)
        return step.fills[0]

    def _compute(self, name: str, formula: Formula | None, scope: _Scope) -> Compute:
        step = Compute(block=scope.block, guard=scope.guard, fills=[self._slot(scope.block)], name=name)
        step.bound = self._bind(formula, scope, step) if formula else None
        self._add(step)
        return step

    def _scatter(self, scope: _Scope) -> Scatter:
        step = Scatter(block=scope.block, guard=scope.guard, fills=[])
        step.body = Block(step, (*scope.block.path, step))
        step.variable = self._slot(step.body)
        self._add(step)
        return step

    def _section(self, section: Section, scope: _Scope) -> _Scope:
        if section.variable is None:
            return replace(scope, guard=self._compute("condition", section.formula, scope).fills[0])
        step = self._scatter(scope)
        step.name, step.bound = as_written(section.variable), self._bind(section.formula, scope, step)
        variables = scope.variables | {section.variable: step.variable}
        return replace(scope, variables=variables, block=step.body, guard=None, scatters=scope.scatters + 1)

    def _call(self, call: Call, scope: _Scope, awaited: bool) -> None:
        after = (
            *scope.after,
            *(lambda name=name: self._resolve(name + _ENDED, scope) for name in call.after),
        )
        key = f"{scope.key}.{call.written_name}{'[{}]' * scope.scatters}"
        path = f"{scope.path}{call.written_name}."
        first = len(self.steps)
        if isinstance(call.callee, Task):
            step = self._invoke(call.callee, scope, key, path)
            step.given = {name: slot for name, slot in step.given.items() if name not in call.inputs}
            step.inputs = {name: self._bind(formula, scope, step) for name, formula in call.inputs.items()}
            self._unbound.append(lambda: step.after.extend(slot() for slot in after))
            self._unbound.append(lambda: step.needs.extend(step.after))
            outputs = step.output_slots()
        else:
            inner = _Scope({}, {}, scope.block, scope.guard, path, key, after=after)
            outputs = self._workflow(call.callee, inner, self._supply(call, scope, inner))
        scope.names.update({f"{call.name}.{name}": slot for name, slot in outputs.items()})
        if awaited:
            ends = [step.fills[-1] for step in self.steps[first:] if isinstance(step, Invoke)]
            join = self._compute(call.name, None, scope)
            join.joins = True
            join.needs += [self._lift(slot, scope.block) for slot in ends]
            scope.names[call.name + _ENDED] = join.fills[0]

    def _supply(self, call: Call, scope: _Scope, inner: _Scope) -> dict[str, Slot]:
        """Pass a subworkflow its inputs; those returned may be None, and then take their defaults."""
        may_be_none = {}
        for name, formula in call.inputs.items():
            declaration = call.callee.inputs[name]
            if declaration.formula and not declaration.type.optional and formula.expr.type.optional:
                may_be_none[name] = self._compute(name, formula, scope).fills[0]
            elif formula.copies:
                inner.names[name] = lambda copied=formula.copies: self._resolve(copied, scope)  # type: ignore[misc]
            else:
                inner.names[name] = self._compute(name, formula, scope).fills[0]
        return may_be_none

    def _invoke(self, task: Task, scope: _Scope, key: str, path: str) -> Invoke:
        own = {name.removeprefix(path): slot for name, slot in self._given.items() if name.startswith(path)}
        step = Invoke(
            block=scope.block,
            guard=scope.guard,
            fills=[self._slot(scope.block) for _ in range(len(task.outputs) + 1)],
            task=task,
            key=key,
            call=f".{path}".removesuffix("."),
            outputs=[output.written_name for output in task.outputs],
            given={name: slot for name, slot in own.items() if name in task.inputs},
            overrides={name: slot for name, slot in own.items() if name.startswith(("runtime.", "hints."))},
        )
        step.once = step.call in self._once
        self._add(step)
        return step

    def _set_gates(self) -> None:
        """Find what all of a scatter's items would wait for, so that a plan need not make them until then."""
        for scatter in reversed([step for step in self.steps if isinstance(step, Scatter)]):
            memo: dict[Slot, set[Slot]] = {}
            waits = [self._outer_needs([slot], scatter, memo) for slot in scatter.gathers]
            for step in scatter.body.steps:
                if not isinstance(step, Compute):
                    needs = [*step.needs, *getattr(step, "gate", ())]
                    waits.append(
                        self._outer_needs(needs + [step.guard] * (step.guard is not None), scatter, memo)
                    )
            scatter.gate = sorted(set.intersection(*waits)) if waits else []
            for slot in scatter.gate:
                self.gated[slot].append(scatter)

    def _outer_needs(self, slots: list[Slot], scatter: Scatter, memo: dict[Slot, set[Slot]]) -> set[Slot]:
        """The slots outside a scatter that are surely filled before these of its body are."""
        for slot in slots:
            if slot not in memo:
                step = self.fillers.get(slot)
                if self.blocks[slot] is not scatter.body:
                    memo[slot] = {slot}
                else:
                    needs = [] if step is None else step.needs if step.guard is None else [step.guard]
                    memo[slot] = self._outer_needs(needs, scatter, memo)
        return set().union(*(memo[slot] for slot in slots))
