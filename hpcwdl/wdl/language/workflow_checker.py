"""Checking a workflow.

A name may be used before it is declared, so all names are gathered first, and expressions are checked then.
The two branches of an if become two sections. A name that both declare is marked in each, as `2:name`, and
a declaration after them takes whichever has a value.
"""

from collections.abc import Callable
from itertools import count

from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language.formulas import FormulaMaker
from hpcwdl.wdl.language.program import Call, Declaration, Section, Statement, Task, Workflow, calls_in
from hpcwdl.wdl.language.scopes import Binding, WorkflowScope
from hpcwdl.wdl.language.task_checker import literals_among
from hpcwdl.wdl.language.types import (
    ANY,
    BOOLEAN,
    MAPPINGS,
    ONE_OR_MANY,
    Kind,
    array_of,
    coerces,
    common_type,
    pairs_of,
)

MAX_CALLS = 50_000
FindCallee = Callable[[syntax.CallNode], Task | Workflow | None]
_Check = Callable[[], list[Statement]]  # checks a part, once all names are known


class WorkflowChecker:
    """Checks one workflow."""

    def __init__(self, node: syntax.WorkflowNode, maker: FormulaMaker, find_callee: FindCallee) -> None:
        self._node, self._maker, self._find_callee = node, maker, find_callee
        self._errors, self._lenient = maker.errors, maker.dialect.lenient
        self._numbers = count(2)
        self._taken: set[str] = set()
        self._places: dict[str, e.Position] = {}  # by a declaration's or a call's name in the program
        self._call_outputs: dict[str, None] = {}

    def check(self) -> Workflow:
        node, scope = self._node, WorkflowScope()
        # Without an input section, Cromwell takes every declaration outside the sections for an input.
        all_are_inputs = node.inputs is None and self._lenient
        checks = [self._declaration(each, scope, is_input=True) for each in node.inputs or []]
        checks += self._body(node.body, scope, 0, all_are_inputs)
        body = _run(checks)
        needs: dict[str, list[str]] = {}
        _add_needs(body, [], needs)
        self._maker.in_order(needs, self._places)
        calls = sum(call.callee.calls if isinstance(call.callee, Workflow) else 1 for call in calls_in(body))
        if calls > MAX_CALLS:
            self._errors.add(node.at, f"{node.name} holds more than {MAX_CALLS:,} calls")
        meta = node.meta | literals_among(node.hints)
        return Workflow(
            name=node.name,
            inputs={each.name: each for each in body if isinstance(each, Declaration) and each.is_input},
            body=body,
            outputs=self._outputs(scope),
            nested_inputs=meta.get("allow_nested_inputs", meta.get("allowNestedInputs")) is not False,
            calls=calls,
        )

    # Gathering the names.

    def _body(
        self, nodes: list[syntax.Statement], scope: WorkflowScope, depth: int, are_inputs: bool = False
    ) -> list[_Check]:
        checks = []
        for node in nodes:
            if isinstance(node, syntax.DeclarationNode):
                checks.append(self._declaration(node, scope, are_inputs))
            elif isinstance(node, syntax.CallNode):
                checks.append(self._call(node, scope))
            elif depth >= syntax.MAX_SECTIONS:
                self._errors.add(node.at, f"a document may nest at most {depth} levels of sections")
            elif isinstance(node, syntax.ScatterNode):
                checks.append(self._scatter(node, scope, depth + 1))
            else:
                checks.append(self._conditional(node, scope, depth + 1))
        return checks

    def _new_name(self, name: str, at: e.Position) -> str:
        own = f"{next(self._numbers)}:{name}" if name in self._taken else name
        self._taken.add(name)
        self._places[own] = at
        return own

    def _bind(self, scope: WorkflowScope, name: str, binding: Binding) -> None:
        if name not in scope.own:
            scope.own[name] = binding
        elif "." not in name:
            advice = f"; name one call otherwise, with `call {name} as`" * (binding.type is None)
            self._errors.add(self._places[binding.names[0]], f"{name} is declared twice{advice}")

    def _declaration(self, node: syntax.DeclarationNode, scope: WorkflowScope, is_input: bool) -> _Check:
        self._maker.refuse_reserved(node.name, node.at)
        name, wdl_type = self._new_name(node.name, node.at), self._maker.types.resolve(node.type)
        self._bind(scope, node.name, Binding((name,), wdl_type))
        return lambda: [self._maker.declaration(node, name, wdl_type, scope, is_input)]

    def _call(self, node: syntax.CallNode, scope: WorkflowScope) -> _Check:
        self._maker.refuse_reserved(node.name, node.at)
        name, callee = self._new_name(node.name, node.at), self._find_callee(node)
        self._bind(scope, node.name, Binding((name,), None, callee is not None))
        for output in callee.outputs if callee else ():
            self._bind(
                scope,
                f"{node.name}.{output.written_name}",
                Binding((f"{name}.{output.written_name}",), output.type),
            )
            self._call_outputs[f"{node.name}.{output.written_name}"] = None
        return lambda: self._check_call(node, name, callee, scope)

    def _scatter(self, node: syntax.ScatterNode, scope: WorkflowScope, depth: int) -> _Check:
        inner = WorkflowScope(scope)
        checks = self._body(node.body, inner, depth)
        for name, binding in inner.own.items():
            self._bind(scope, name, binding._replace(type=binding.type and array_of(binding.type)))
        return lambda: self._check_scatter(node, scope, inner, checks)

    def _conditional(self, node: syntax.IfNode, scope: WorkflowScope, depth: int) -> _Check:
        if node.otherwise is not None:
            self._maker.require("an else section", node.at)
        chosen, otherwise = WorkflowScope(scope), WorkflowScope(scope)
        chosen.hidden, otherwise.hidden = otherwise.own, chosen.own
        checks = self._body(node.body, chosen, depth), self._body(node.otherwise or [], otherwise, depth)
        joined: list[Statement] = []
        for name, binding in (chosen.own | otherwise.own).items():
            if name in chosen.own and name in otherwise.own:
                binding = self._joined(name, chosen.own[name], binding, node.at, joined)
            elif binding.type:
                binding = binding._replace(type=binding.type.with_optional())
            self._bind(scope, name, binding)

        def check() -> list[Statement]:
            condition = self._maker.formula(node.condition, BOOLEAN, scope)
            sections: list[Statement] = [Section(None, condition, _run(checks[0]))]
            if node.otherwise:
                opposite = e.Unary("!", condition.expr, at=node.condition.at, type=BOOLEAN)
                sections.append(Section(None, self._maker.of_checked(opposite, BOOLEAN), _run(checks[1])))
            return sections + joined

        return check

    def _joined(
        self, name: str, one: Binding, other: Binding, at: e.Position, declarations: list[Statement]
    ) -> Binding:
        """The binding, after an if, of a name that both its branches declare."""
        if not (one.type or other.type):
            return Binding(one.names + other.names, None, one.is_sound and other.is_sound)
        types = [each.type for each in (one, other) if each.type]
        common = common_type(types, lenient=False) if len(types) == 2 else None
        if (
            common
            and common.kind is Kind.STRING
            and {each.kind for each in types} <= {Kind.STRING, Kind.FILE}
        ):
            common = types[0].with_optional(common.optional)
        elif not common or (common.kind is Kind.STRING and types[0].kind is not types[1].kind):
            kinds = " and ".join(str(each.type or "a call") for each in (one, other))
            self._errors.add(at, f"the branches declare {name} as {kinds}, which have no type in common")
            common = ANY
        first, second = (
            e.Name(each.names[0], at=at, type=(each.type or ANY).with_optional()) for each in (one, other)
        )
        has_value = e.Apply("defined", [first], (first.name,), at=at, type=BOOLEAN)
        either = e.IfElse(has_value, first, second, at=at)
        expr = self._maker.expressions.coercer.convert(either, common.with_optional())
        own = f"{next(self._numbers)}:{name}"
        self._places[own] = at
        formula = self._maker.of_checked(expr, common.with_optional())
        declarations.append(Declaration(own, common, formula, written_name=name))
        return Binding((own,), common)

    # Checking the expressions.

    def _check_call(
        self, node: syntax.CallNode, name: str, callee: Task | Workflow | None, scope: WorkflowScope
    ) -> list[Statement]:
        maker, inputs = self._maker, {}
        if node.inputs and not node.says_input:
            maker.require("a call without `input:`", node.inputs[0].at)
        for given in node.inputs:
            if not given.value:
                maker.require("a call's input without `=`", given.at)
            if given.name in inputs and not self._lenient:
                self._errors.add(given.at, f"the input {given.name} is given twice")
            target = callee.inputs.get(given.name) if callee else None
            if callee and not target:
                self._errors.add_unknown(given.at, _no_input(callee, given.name), given.name, callee.inputs)
            # None asks for the default of an input that has one.
            wdl_type = target.type.with_optional(not target.required) if target else ANY
            inputs[given.name] = maker.formula(
                given.value or e.Name(given.name, at=given.at), wdl_type, scope
            )
        after: list[str] = []
        for other in node.after:
            if (found := scope.binding(other)) and not found.type:
                after += found.names
            else:
                self._errors.add_unknown(
                    node.at, f"there is no call {other} to come after", other, scope.names()
                )
        return [Call(name, node.name, callee, inputs, after)] if callee else []

    def _check_scatter(
        self, node: syntax.ScatterNode, scope: WorkflowScope, inner: WorkflowScope, checks: list[_Check]
    ) -> list[Statement]:
        maker = self._maker
        maker.refuse_reserved(node.variable, node.at)
        shadowed = scope.binding(node.variable)
        is_earlier = shadowed and self._places.get(shadowed.names[0], (0, 0)) < node.at
        if node.variable in inner.own or (is_earlier and not self._lenient):
            self._errors.add(node.at, f"{node.variable} is declared twice")
        items = maker.expressions.check(node.items, scope)
        given = items.type
        if given.kind in MAPPINGS and self._lenient:
            given = pairs_of(given)
        elif given is ONE_OR_MANY:
            given = array_of(ANY)
        elif given.kind is Kind.ANY:
            given = array_of(ANY)
            items = e.Apply("scattered", [items], tuple(e.names_in(items)), at=items.at, type=given)
        elif given.kind is not Kind.ARRAY:
            self._errors.add(items.at, f"a scatter goes over an array, but {items} is {given}")
            given = ANY
        given = given.with_optional(False)
        if not coerces(items.type, given, self._lenient):
            items = maker.expressions.coercer.convert(items, given)  # None is an error only when it turns up
        variable = self._new_name(node.variable, node.at) if shadowed else node.variable
        inner.variables[node.variable] = Binding((variable,), given.item if given.parameters else ANY)
        return [Section(variable, maker.of_checked(items, given), _run(checks))]

    def _outputs(self, body: WorkflowScope) -> list[Declaration]:
        nodes = self._node.outputs
        if nodes is None or (not nodes and self._maker.dialect.names_outputs):
            nodes = [syntax.OutputReference(self._node.at, name) for name in self._call_outputs]
        references = [each for each in nodes if isinstance(each, syntax.OutputReference)]
        outputs = {each.name: each for node in references for each in self._referred_to(node, body)}
        scope, checks = WorkflowScope(body), []
        for node in (each for each in nodes if isinstance(each, syntax.DeclarationNode)):
            # Cromwell lets an output have another declaration's name, which goes on meaning that other one.
            is_namesake = node.name in body.own
            name, wdl_type = (
                f"output {node.name}" if is_namesake else node.name,
                self._maker.types.resolve(node.type),
            )
            if name in scope.own or (is_namesake and not self._lenient):
                self._errors.add(node.at, f"{node.name} is declared twice")
            elif not node.value and node.type.optional:
                self._errors.add(node.at, f"the output {node.name} needs a value")
            self._maker.refuse_reserved(node.name, node.at)
            scope.own[name], self._places[name] = Binding((name,), wdl_type), node.at
            checks.append((node, name, wdl_type))
        outputs |= {name: self._maker.declaration(node, name, kind, scope) for node, name, kind in checks}
        needs = {name: [need for need in each.needs if need in scope.own] for name, each in outputs.items()}
        return [outputs[name] for name in self._maker.in_order(needs, self._places)]

    def _referred_to(self, node: syntax.OutputReference, scope: WorkflowScope) -> list[Declaration]:
        wanted = (
            node.name
            if node.name.partition(".")[0] in scope.own
            else node.name.removeprefix(f"{self._node.name}.")
        )
        call, _, member = wanted.partition(".")
        names = [wanted]
        if wanted.endswith(".*") and (found := scope.binding(call)) and not found.type:
            names = [name for name in self._call_outputs if name.startswith(wanted[:-1])]
        outputs = []
        for name in names:
            if value := scope.find(name):
                formula = self._maker.of_checked(e.Name(value[0], at=node.at, type=value[1]), value[1])
                outputs.append(Declaration(f"output {name}", value[1], formula, written_name=name))
            elif missing := scope.why_missing(call, member):
                self._errors.add_unknown(node.at, *missing)
        return outputs


def _run(checks: list[_Check]) -> list[Statement]:
    return [statement for check in checks for statement in check()]


def _no_input(callee: Task | Workflow, name: str) -> str:
    own = callee.declarations if isinstance(callee, Task) else callee.body
    is_private = any(isinstance(each, Declaration) and each.name == name for each in own)
    return f"{callee.name} has no input {name}" + "; it is declared outside its input section" * is_private


def _add_needs(body: list[Statement], around: list[str], needs: dict[str, list[str]]) -> None:
    """What each name needs. `around` stands for the section that holds the body."""
    for statement in body:
        if isinstance(statement, Section):
            needs[section := f"section {len(needs)}"] = [*around, *statement.formula.needs]
            _add_needs(statement.body, [section], needs)
        elif isinstance(statement, Declaration):
            needs[statement.name] = [*around, *statement.needs]
        else:
            given = [name for formula in statement.inputs.values() for name in formula.needs]
            needs[statement.name] = [*around, *given, *statement.after]
            needs |= {
                f"{statement.name}.{output.written_name}": [statement.name]
                for output in statement.callee.outputs
            }
