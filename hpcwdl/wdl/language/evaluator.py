"""Computing the value of a checked expression."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from hpcwdl.model import Json
from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language.conversion import (
    Convert,
    NoValue,
    as_text,
    converter,
    key_text,
    mismatch,
    short_floats,
)
from hpcwdl.wdl.language.library import Files, Library, key_in
from hpcwdl.wdl.language.operators import ARITHMETIC, ORDERINGS, as_number, equal
from hpcwdl.wdl.language.types import PATHS, Kind, Type
from hpcwdl.wdl.language.versions import Dialect

_NONE_IS_A_VALUE = ("select_first", "write_json", "size", "sub", "basename")


class EvaluationError(Exception):
    """An expression has no value. `cause` is what it ran into."""

    def __init__(self, expr: e.Expr, cause: Exception) -> None:
        super().__init__(str(cause))
        self.expr, self.cause = expr, cause


class ExpressionEvaluator:
    """Evaluates expressions one at a time.

    It remembers the latest result of each function and conversion, so that `keys(table)[i]` in a scatter
    lists the keys once.
    """

    _values: Mapping[str, Json]
    _dialect: Dialect
    _files: Files
    _declares_paths: bool

    def __init__(self) -> None:
        self._converters: dict[e.Conversion, Convert] = {}
        self._latest: dict[e.Expr, tuple[list[Json], Json]] = {}

    def forget(self) -> None:
        """Needed when the same path may have come to mean another file."""
        self._latest.clear()

    def evaluate(
        self,
        expr: e.Expr,
        values: Mapping[str, Json],
        dialect: Dialect,
        files: Files,
        declares_paths: bool = True,
    ) -> Json:
        """Without `declares_paths`, a String that becomes a File stays as it is. Raises EvaluationError."""
        self._values, self._dialect, self._files, self._declares_paths = (
            values,
            dialect,
            files,
            declares_paths,
        )
        try:
            return self._value(expr)
        finally:
            self._values = {}

    def _value(self, expr: e.Expr) -> Json:
        try:
            return _METHODS[type(expr)](self, expr)
        except EvaluationError:
            raise
        except Exception as error:  # values whose types were unknown can be wrong in any way
            raise EvaluationError(expr, error) from None

    def _defined(self, expr: e.Expr) -> Json:
        if (value := self._value(expr)) is None:
            raise _no_value(expr)
        return value

    def _remembered(self, expr: e.Expr, given: list[Json], compute: Callable[[], Json]) -> Json:
        latest = self._latest.get(expr)
        if not (latest and all(map(operator.is_, given, latest[0]))):
            latest = self._latest[expr] = given, compute()
        return latest[1]

    def _constant(self, expr: e.Constant) -> Json:
        return expr.value

    def _name(self, expr: e.Name) -> Json:
        return self._values[expr.name]

    def _interpolation(self, expr: e.Interpolation) -> str:
        return "".join([part if isinstance(part, str) else self._value(part) for part in expr.parts])

    def _placeholder(self, expr: e.Placeholder) -> str:
        options, lenient = expr.options, self._dialect.lenient
        try:
            value = self._value(expr.operand)
        except EvaluationError as error:
            if not isinstance(error.cause, NoValue):
                raise
            value = None  # as the specification has it for any error that None causes
        if value is None:
            return options.get("default", "")
        if isinstance(value, list) and "sep" in options:
            return options["sep"].join([as_text(item, lenient) for item in value])
        if expr.operand.type.kind is Kind.ARRAY:
            raise ValueError(f'{expr.operand} is an array; write ~{{sep=" " {expr.operand}}}')
        text = as_text(value, lenient)
        if options and not lenient and (misfit := _misfit_option(options, value)):
            raise ValueError(f"the option {misfit}= cannot take {text[:60]}")
        if isinstance(value, bool) and ("true" in options or "false" in options):
            return options.get(text, "")
        return text

    def _member(self, expr: e.Member) -> Json:
        owner = self._value(expr.owner)
        if isinstance(owner, dict) and expr.name in owner:
            return owner[expr.name]
        if expr.type.optional:
            return None
        raise (
            _no_value(expr.owner) if owner is None else ValueError(f"{expr.owner} has no member {expr.name}")
        )

    def _subscript(self, expr: e.Subscript) -> Json:
        if (owner := self._value(expr.owner)) is None:
            if expr.type.optional:
                return None
            raise _no_value(expr.owner)
        index = self._defined(expr.index)
        if isinstance(owner, dict):
            key = key_in(owner, expr.owner.type, index, self._files)
            if key not in owner and not expr.owner.type.null_safe:
                raise ValueError(f"{expr.owner} has no key {key!r}")
            return owner.get(key)
        if not isinstance(owner, list):
            raise mismatch(owner, "an array or a Map")
        if not 0 <= (index := as_number(index, Kind.INT)) < len(owner):
            raise ValueError(f"index {index} is out of bounds: {expr.owner} has length {len(owner)}")
        return owner[index]

    def _apply(self, expr: e.Apply) -> Json:
        return self._remembered(expr, [self._values[name] for name in expr.names], lambda: self._call(expr))

    def _call(self, expr: e.Apply) -> Json:
        arguments = list(map(self._value, expr.arguments))
        try:
            return getattr(Library(expr, self._dialect, self._files), expr.function)(*arguments)
        except (ValueError, TypeError, AttributeError, LookupError):
            for argument, value in zip(expr.arguments, arguments, strict=True):
                if value is None and expr.function not in _NONE_IS_A_VALUE:
                    raise _no_value(argument) from None
            raise

    def _unary(self, expr: e.Unary) -> Json:
        value = self._defined(expr.operand)
        if expr.operator == "!":
            return not value
        number = as_number(value, expr.type.kind)
        return as_number(-number, expr.type.kind) if expr.operator == "-" else number

    def _binary(self, expr: e.Binary) -> Json:
        symbol, kind = expr.operator, expr.type.kind
        if symbol == "&&":
            return self._defined(expr.left) and self._defined(expr.right)
        if symbol == "||":
            return self._defined(expr.left) or self._defined(expr.right)
        left, right = self._value(expr.left), self._value(expr.right)
        if symbol in ("==", "!="):
            return self._equal(expr, left, right) == (symbol == "==")
        if left is None or right is None:
            if symbol == "+" and (expr.type.optional or self._dialect.lenient):
                return None
            raise _no_value(expr.left if left is None else expr.right)
        if symbol in ORDERINGS:
            return ORDERINGS[symbol](left, right)
        if kind is Kind.STRING or (kind is Kind.ANY and symbol == "+" and str in (type(left), type(right))):
            return as_text(left, self._dialect.lenient) + as_text(right, self._dialect.lenient)
        return as_number(ARITHMETIC[symbol](as_number(left, kind), as_number(right, kind)), kind)

    def _equal(self, expr: e.Binary, left: Json, right: Json) -> bool:
        kinds = expr.left.type.kind, expr.right.type.kind
        if isinstance(left, str) and isinstance(right, str) and any(kind in PATHS for kind in kinds):
            return bool(self._files.meanings(left) & self._files.meanings(right))
        if self._dialect.paths_must_exist and expr.left.type.holds_paths and expr.right.type.holds_paths:
            left, right = (
                converter(wdl_type, lambda path, _: min(self._files.meanings(path)))(value)
                for value, wdl_type in ((left, expr.left.type), (right, expr.right.type))
            )
        # Maps are equal only with their keys in the same order.
        return equal(left, right) and (kinds[0] is not Kind.MAP or list(left or ()) == list(right or ()))

    def _if_else(self, expr: e.IfElse) -> Json:
        if (condition := self._value(expr.condition)) is None:
            # Not NoValue: a placeholder would then silently give neither branch.
            raise ValueError(f"the condition {expr.condition} has no value")
        return self._value(expr.chosen if condition else expr.otherwise)

    def _array(self, expr: e.ArrayLiteral) -> Json:
        return list(map(self._value, expr.items))

    def _pair(self, expr: e.PairLiteral) -> Json:
        return {"left": self._value(expr.left), "right": self._value(expr.right)}

    def _map(self, expr: e.MapLiteral) -> Json:
        mapping: dict[str, Json] = {}
        for key, value in expr.entries:
            if (text := key_text(self._value(key))) in mapping and not self._dialect.lenient:
                raise ValueError(f"the map has the key {text!r} twice")
            mapping[text] = self._value(value)
        return mapping

    def _object(self, expr: e.ObjectLiteral) -> Json:
        return {name: self._value(value) for name, value in expr.members}

    def _conversion(self, expr: e.Conversion) -> Json:
        if (convert := self._converters.get(expr)) is None:
            read = short_floats if self._dialect.lenient else None
            convert = self._converters[expr] = converter(expr.type, self._declared, read, expr.operand.type)
        value = self._value(expr.operand)
        if value is None and not expr.type.optional:
            raise NoValue(f"expected {expr.type}, but {expr.operand} has no value")
        if isinstance(value, (list, dict)):
            return self._remembered(expr, [value], lambda: convert(value))
        return convert(value)

    def _declared(self, path: str, wdl_type: Type) -> str | None:
        return self._files.declared(path, wdl_type) if self._declares_paths else path


_METHODS: dict[type, Callable[[ExpressionEvaluator, Any], Json]] = {
    e.Constant: ExpressionEvaluator._constant,
    e.Name: ExpressionEvaluator._name,
    e.Interpolation: ExpressionEvaluator._interpolation,
    e.Placeholder: ExpressionEvaluator._placeholder,
    e.Member: ExpressionEvaluator._member,
    e.Subscript: ExpressionEvaluator._subscript,
    e.Apply: ExpressionEvaluator._apply,
    e.Unary: ExpressionEvaluator._unary,
    e.Binary: ExpressionEvaluator._binary,
    e.IfElse: ExpressionEvaluator._if_else,
    e.ArrayLiteral: ExpressionEvaluator._array,
    e.PairLiteral: ExpressionEvaluator._pair,
    e.MapLiteral: ExpressionEvaluator._map,
    e.ObjectLiteral: ExpressionEvaluator._object,
    e.Conversion: ExpressionEvaluator._conversion,
}


def _no_value(expr: e.Expr) -> NoValue:
    return NoValue(f"{expr} has no value")


def _misfit_option(options: dict[str, str], value: Json) -> str | None:
    """For a value whose type could not be checked beforehand."""
    is_boolean = isinstance(value, bool)
    suits = {"true": is_boolean, "false": is_boolean, "default": not isinstance(value, (list, dict))}
    return next((name for name in options if not suits.get(name)), None)
