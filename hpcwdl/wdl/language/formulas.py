"""What checking a task and checking a workflow share: formulas, declarations and their order."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.expression_checker import ExpressionChecker, Scope
from hpcwdl.wdl.language.program import Declaration, Formula
from hpcwdl.wdl.language.type_names import TypeNames
from hpcwdl.wdl.language.types import Type
from hpcwdl.wdl.language.versions import Dialect

_RESERVED = {
    *("Array", "File", "Float", "Int", "Map", "None", "Pair", "String", "Directory", "alias", "as", "call"),
    *("else", "env", "false", "hints", "if", "import", "input", "meta", "object", "output", "requirements"),
    *("parameter_meta", "runtime", "scatter", "struct", "task", "then", "true", "workflow"),
}
_FREE_IN_CROMWELL = ("None", "object")


class FormulaMaker:
    """Checks the expressions and declarations of one document."""

    def __init__(self, dialect: Dialect, errors: Diagnostics, types: TypeNames, folder: str) -> None:
        self.dialect, self.errors, self.types, self._folder = dialect, errors, types, folder
        self.expressions = ExpressionChecker(dialect, errors, types.known)

    def formula(self, expr: e.Expr, wdl_type: Type, scope: Scope) -> Formula:
        return self.of_checked(self.expressions.check(expr, scope), wdl_type)

    def of_checked(self, checked: e.Expr, wdl_type: Type) -> Formula:
        expr = self.expressions.coercer.coerce(checked, wdl_type)
        copies = expr.name if isinstance(expr, e.Name) else None
        return Formula(expr, wdl_type, e.names_in(expr), self.dialect, self.errors.name, self._folder, copies)

    def declaration(
        self, node: syntax.DeclarationNode, name: str, wdl_type: Type, scope: Scope, is_input: bool = False
    ) -> Declaration:
        if not (node.value or is_input or node.type.optional):
            self.errors.add(node.at, f"{node.name} needs a value, or a place in the input section")
        formula = self.formula(node.value, wdl_type, scope) if node.value else None
        return Declaration(name, wdl_type, formula, is_input, node.is_env, written_name=node.name)

    def refuse_reserved(self, name: str, at: e.Position) -> None:
        if (
            name in _RESERVED
            and self.dialect.has(name)
            and not (self.dialect.lenient and name in _FREE_IN_CROMWELL)
        ):
            self.errors.add(at, f"{name} is a word of WDL's own; choose another name")

    def require(self, feature: str, at: e.Position) -> None:
        self.expressions.require(feature, at)

    def in_order(self, needs: Mapping[str, Iterable[str]], places: Mapping[str, e.Position]) -> list[str]:
        """The names as they are, unless one then comes before another that it needs."""
        position = {name: number for number, name in enumerate(needs)}
        within = {name: [need for need in its if need in position] for name, its in needs.items()}
        if all(position[need] < position[name] for name in within for need in within[name]):
            return list(needs)
        try:
            return list(TopologicalSorter(within).static_order())
        except CycleError as error:
            circle = [name for name in reversed(error.args[1]) if name in places]
            through = [e.as_written(name) for name in circle[1:] if name != circle[0]]
            way = f", through {', '.join(through[:10])}" * bool(through)
            self.errors.add(places[circle[0]], f"{e.as_written(circle[0])} depends on itself{way}")
            return list(needs)
