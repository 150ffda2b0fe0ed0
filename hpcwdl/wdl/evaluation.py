"""Computing the value of a formula in one place, and saying in a shard's terms why there is none."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json
from hpcwdl.store import outages
from hpcwdl.store.seen import NotFetched
from hpcwdl.wdl.language.conversion import Convert, converter
from hpcwdl.wdl.language.evaluator import EvaluationError, ExpressionEvaluator
from hpcwdl.wdl.language.expressions import Apply
from hpcwdl.wdl.language.library import Files
from hpcwdl.wdl.language.program import Declaration, Formula


class Place(Files, Protocol):
    """The files around an evaluation."""

    formula: Formula  # the one being evaluated


class Evaluator:
    """Computes the values of formulas and declarations, with the files of one place."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._expressions = ExpressionEvaluator()
        self._output_finders: dict[Formula, Convert] = {}

    def move_to(self, place: Place) -> None:
        self._place = place
        self._expressions.forget()

    def evaluate(
        self, formula: Formula, values: Mapping[str, Json], what: str, is_output: bool = False
    ) -> Json:
        """Raises ShardError, whose message names the file, the line and `what`.

        Paths that are merely passed on are taken as they are. Those of a task's output are all looked for.
        """
        self._place.formula = formula
        try:
            value = self._expressions.evaluate(
                formula.expr, values, formula.dialect, self._place, not is_output
            )
            return (
                self._with_outputs_found(value, formula) if is_output and formula.type.holds_paths else value
            )
        except EvaluationError as error:
            raise _explained(error, formula, what) from None

    def _with_outputs_found(self, value: Json, formula: Formula) -> Json:
        if formula not in self._output_finders:
            self._output_finders[formula] = converter(formula.type, lambda *path: self._place.declared(*path))
        try:
            return self._output_finders[formula](value)
        except (ValueError, ShardError) as error:
            raise EvaluationError(formula.expr, error) from None

    def declare(self, declarations: Iterable[Declaration], values: dict[str, Json]) -> None:
        """Add to `values` the declarations that it lacks."""
        for declaration in declarations:
            if (name := declaration.name) not in values:
                values[name] = declaration.formula and self.evaluate(declaration.formula, values, name)


def _explained(error: EvaluationError, formula: Formula, what: str) -> ShardError:
    cause, where = error.cause, f"{formula.document}:{error.expr.at[0]}"
    outages.reraise_outage(cause)  # it says nothing of the formula, which is to be evaluated again
    if isinstance(cause, NotFetched):
        return cause
    if isinstance(cause, ShardError):
        return ShardError(cause.error_type, f"{where}: {what}: {cause}")
    if isinstance(cause, OSError) and cause.filename:
        message = f"cannot read {cause.filename}: {cause.strerror}"
    elif isinstance(error.expr, Apply) and error.expr.function.startswith("read_"):
        message = f"{error.expr}: {cause}"
    else:
        message = str(cause)
    return ShardError(ErrorType.EVALUATION, f"{where}: {what}: {message[:500]}")
