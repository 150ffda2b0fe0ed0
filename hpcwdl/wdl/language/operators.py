"""Operators, and conversions that look like them, which miniwdl lacks or evaluates otherwise."""

import math
import operator
from collections.abc import Callable

from WDL import Expr, StdLib, Type, Value

from hpcwdl.model import Json
from hpcwdl.wdl.language.types import Untold
from hpcwdl.wdl.language.values import as_text, unwrap, wrap


class Sign(StdLib.EagerFunction):
    """Unary plus or minus."""

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        return expr.arguments[0].typecheck(Type.Float()).type

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        return wrap(self.factor * arguments[0].value)


class Untyped(StdLib.EagerFunction):
    """An operator with an operand whose type is known only from its value, like an Object's member."""

    def __init__(self, operate: Callable[[Json, Json], Json], result: Type.Base) -> None:
        self.operate = operate
        self.result = result

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        return self.result

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        return wrap(self.operate(*map(unwrap, arguments)))


class Items(StdLib.EagerFunction):
    """A Map as an array of pairs; anything else as it is."""

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        given = expr.arguments[0].type
        return Type.Array(Type.Pair(*given.item_type)) if isinstance(given, Type.Map) else given

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        if not isinstance(given := arguments[0], Value.Map):
            return given
        return wrap([{"left": unwrap(key), "right": unwrap(value)} for key, value in given.value], expr.type)


class Scattered(StdLib.EagerFunction):
    """Lets a scatter go over `[]`, and over a value whose type is not known beforehand."""

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        given = expr.arguments[0].type
        item = given.item_type if isinstance(given, Type.Array) else given
        return Type.Array(Untold()) if isinstance(item, Type.Any) else given

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        if not isinstance(arguments[0], Value.Array):
            raise ValueError(f"{expr.arguments[0]} is not an array")
        return arguments[0]


class Truths(StdLib.EagerFunction):
    """Lets text and optionals pass for Booleans. What takes the value does the converting."""

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        given = expr.arguments[0].type
        if isinstance(given, Type.Array) and isinstance(given.item_type, Type.String):
            return Type.Array(Type.Boolean(), given.optional)
        return Type.Boolean() if isinstance(given, (Type.String, Type.Boolean)) else given

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        return arguments[0]


def divide(dividend: Json, divisor: Json) -> Json:
    """Integers round toward zero, as in the other engines; Python's round down."""
    if not divisor:
        raise ZeroDivisionError("division by zero")
    if isinstance(dividend, float) or isinstance(divisor, float):
        return dividend / divisor
    return abs(dividend) // abs(divisor) * (-1 if dividend * divisor < 0 else 1)


def remainder(dividend: Json, divisor: Json) -> Json:
    return dividend - divisor * math.trunc(divide(dividend, divisor))


def power(base: Json, exponent: Json) -> Json:
    try:
        result = math.pow(base, exponent)  # fails at once where Python's integers would grow for hours
    except (OverflowError, ValueError):
        raise ValueError(f"{base} ** {exponent} is too large, or is no real number") from None
    if isinstance(base, float):
        return result
    if exponent < 0:
        raise ValueError("an Int cannot be raised to a negative power")
    return base**exponent


def equal(one: Json, other: Json) -> bool:
    """Primitives of different kinds compare as text."""
    kinds = {type(one), type(other)}
    if kinds <= {str, bool, int, float} and kinds & {str, bool}:
        return as_text(one) == as_text(other)
    return bool(one == other)


UNTYPED: dict[str, tuple[Callable[[Json, Json], Json], Type.Base]] = {
    **dict.fromkeys(("_add", "_interpolation_add"), (operator.add, Type.Any())),
    "_sub": (operator.sub, Type.Any()),
    "_mul": (lambda left, right: (left + 0) * (right + 0), Type.Any()),  # Python would repeat a string
    "_div": (divide, Type.Any()),
    "_lt": (operator.lt, Type.Boolean()),
    "_lte": (operator.le, Type.Boolean()),
    "_gt": (operator.gt, Type.Boolean()),
    "_gte": (operator.ge, Type.Boolean()),
}
