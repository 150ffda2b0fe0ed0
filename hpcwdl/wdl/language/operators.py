"""WDL's arithmetic and comparisons."""

import math
import operator
from collections.abc import Callable

from hpcwdl.model import Json
from hpcwdl.wdl.language.conversion import as_float, as_int, as_text, mismatch
from hpcwdl.wdl.language.types import Kind


def _divide(dividend: Json, divisor: Json) -> Json:
    """Integers round toward zero, as in the other engines; Python's round down."""
    if not divisor:
        raise ZeroDivisionError("division by zero")
    if isinstance(dividend, float) or isinstance(divisor, float):
        return dividend / divisor
    return abs(dividend) // abs(divisor) * (-1 if dividend * divisor < 0 else 1)


def _remainder(dividend: Json, divisor: Json) -> Json:
    return dividend - divisor * math.trunc(_divide(dividend, divisor))


def _power(base: Json, exponent: Json) -> Json:
    try:
        result = math.pow(base, exponent)  # fails at once where Python's integers would grow for hours
    except (OverflowError, ValueError):
        raise ValueError(f"{base} ** {exponent} is too large, or is no real number") from None
    if isinstance(base, float) or isinstance(exponent, float):
        return result
    if exponent < 0:
        raise ValueError("an Int cannot be raised to a negative power")
    return base**exponent


ARITHMETIC: dict[str, Callable[[Json, Json], Json]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _remainder,
    "**": _power,
}
ORDERINGS: dict[str, Callable[[Json, Json], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def as_number(value: Json, kind: Kind) -> Json:
    """Raises ValueError for anything else than an Int of 64 bits or a finite Float."""
    if kind is Kind.ANY and type(value) not in (int, float):
        raise mismatch(value, "a number")
    return as_float(value) if kind is Kind.FLOAT or type(value) is float else as_int(value)


def equal(one: Json, other: Json) -> bool:
    """Primitives of different kinds compare as text."""
    kinds = {type(one), type(other)}
    if kinds <= {str, bool, int, float} and kinds & {str, bool}:
        return as_text(one) == as_text(other)
    return bool(one == other)
