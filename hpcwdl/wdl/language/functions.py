# mypy: allow-untyped-calls
"""WDL's standard library: miniwdl's, connected to files and completed."""

import io
import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from WDL import Error, Expr, StdLib, Type, Value

from hpcwdl.model import Json
from hpcwdl.units import parse_size
from hpcwdl.wdl.language.types import PATHS, Object, holds_paths, paths_in
from hpcwdl.wdl.language.values import WrappedArray, WrappedMap, as_text, key_text, unwrap, wrap
from hpcwdl.wdl.language.versions import LENIENT

MAX_RANGE = 10_000_000
Call = Callable[[Expr.Apply, list[Value.Base]], Value.Base]


class Files(Protocol):
    """Where expressions find and put files."""

    def locate(self, path: str) -> str:
        """What a relative path refers to."""

    def readable(self, path: str) -> str:
        """The path to open for a path or URL."""

    def write(self, content: bytes, suffix: str) -> str: ...

    def stream(self, name: str) -> str:
        """The command's stdout or stderr."""

    def glob(self, pattern: str) -> list[str]: ...


class _Amended(StdLib.EagerFunction):
    """A function with miniwdl's typing and our evaluation."""

    def __init__(self, original: StdLib.Function, call: Call) -> None:
        self.original = original
        self.call = call

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        return self.original.infer_type(expr)

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        return self.call(expr, arguments)


class _Sign(StdLib.EagerFunction):
    def __init__(self, factor: int) -> None:
        self.factor = factor

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        return expr.arguments[0].typecheck(Type.Float()).type

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        return wrap(self.factor * arguments[0].value)


class _Untyped(StdLib.EagerFunction):
    """An operator with an operand whose type is known only from its value, like an Object's member."""

    def __init__(self, operate: Callable[[Json, Json], Json], result: Type.Base) -> None:
        self.operate = operate
        self.result = result

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        return self.result

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        for argument, value in zip(expr.arguments, arguments, strict=True):
            if isinstance(value, Value.Null):
                raise Error.NullValue(argument)
        return wrap(self.operate(*map(unwrap, arguments)))


class _Items(StdLib.EagerFunction):
    """A Map as an array of pairs; anything else as it is."""

    def infer_type(self, expr: Expr.Apply) -> Type.Base:
        given = expr.arguments[0].type
        return Type.Array(Type.Pair(*given.item_type)) if isinstance(given, Type.Map) else given

    def _call_eager(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        if not isinstance(given := arguments[0], Value.Map):
            return given
        return wrap([{"left": unwrap(key), "right": unwrap(value)} for key, value in given.value], expr.type)


class Library(StdLib.TaskOutputs):
    """The functions of one WDL version. Set `files` before evaluating."""

    files: Files

    def __init__(self, version: str) -> None:
        super().__init__(version, write_dir="unused")
        self._stock = vars(self) | {"_rem": self._sub}  # typed like subtraction: WDL has % for floats too
        self._minus, self._plus, self._items = _Sign(-1), _Sign(1), _Items()
        for name, call in self._amendments().items():
            if name in self._stock:
                setattr(self, name, _Amended(self._stock[name], call))
        for name, (operate, result) in UNTYPED.items():
            setattr(self, f"_untyped{name}", _Untyped(operate, result))
        for name, parameter in (("write_object", Object()), ("write_objects", Type.Array(Object()))):
            typing = StdLib.StaticFunction(name, [parameter], Type.File(), NotImplementedError)
            setattr(self, name, _Amended(typing, self._write_objects))

    def _amendments(self) -> dict[str, Call]:
        return {
            "_at": self._look_up,
            "contains_key": self._has_key,
            "_eqeq": lambda _, sides: Value.Boolean(self._equal(*sides)),
            "_neq": lambda _, sides: Value.Boolean(not self._equal(*sides)),
            "_div": lambda expr, sides: wrap(_divide(*(side.coerce(expr.type).value for side in sides))),
            "_rem": lambda expr, sides: wrap(_remainder(*(side.coerce(expr.type).value for side in sides))),
            "range": _range,
            "select_first": self._select_first,
            "sub": self._substitute,
            "size": self._size,
            "read_json": lambda _, file: wrap(json.loads(self._text(file[0]))),
            "read_string": lambda _, file: Value.String(self._text(file[0]).rstrip("\r\n")),
            "write_json": self._write_json,
            "write_lines": lambda _, lines: self._write_rows([line] for line in unwrap(lines[0])),
            "stdout": lambda *_: Value.File(self.files.stream("stdout")),
            "stderr": lambda *_: Value.File(self.files.stream("stderr")),
            "glob": lambda _, pattern: WrappedArray(self.files.glob(pattern[0].value), Type.File()),
        }

    def _as_stock(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        result: Value.Base = self._stock[expr.function_name]._call_eager(expr, arguments)
        return result

    # miniwdl's hooks.

    def _devirtualize_filename(self, filename: str) -> str:
        return self.files.readable(filename)

    def _resolve_source_relative_path(self, filename: str) -> str:
        return self.files.locate(filename)

    def _join_paths_default_directory(self) -> str:
        return self.files.locate(".")

    def _read(self, parse: Callable[[str], Value.Base]) -> Callable[[Value.File], Value.Base]:
        return lambda file: parse(self._text(file))

    def _write(self, serialize: Callable[[Value.Base, Any], None]) -> Callable[[Value.Base], Value.File]:
        def write(value: Value.Base) -> Value.File:
            serialize(value, content := io.BytesIO())
            return Value.File(self.files.write(content.getvalue(), ".tsv"))

        return write

    # Files.

    def _text(self, file: Value.Base) -> str:
        if isinstance(file, Value.Null):
            raise Error.NullValue(file.expr)  # type: ignore[arg-type]
        with open(self.files.readable(file.value), encoding="utf-8", errors="replace", newline="") as stream:
            return stream.read()

    def _write_rows(self, rows: Iterable[Iterable[Json]]) -> Value.File:
        text = "".join(["\t".join(map(as_text, row)) + "\n" for row in rows])
        return Value.File(self.files.write(text.encode(), ".txt"))

    def _write_objects(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.File:
        given = unwrap(arguments[0])
        objects = given if isinstance(given, list) else [given]
        names = list(objects[0]) if objects else []
        for members in objects:
            if members.keys() != set(names) or any(isinstance(v, (list, dict)) for v in members.values()):
                raise ValueError("objects must have the same members, of primitive types, to be written")
        return self._write_rows(
            [names] * bool(objects) + [[each[name] for name in names] for each in objects]
        )

    def _write_json(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.File:
        if self.wdl_version not in LENIENT and _has_other_keys(expr.arguments[0].type):
            raise ValueError("write_json cannot write a Map whose keys are not strings")
        return Value.File(self.files.write(json.dumps(unwrap(arguments[0])).encode(), ".json"))

    def _size(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Float:
        subject, wdl_type = unwrap(arguments[0]), expr.arguments[0].type
        if not holds_paths(wdl_type):
            wdl_type = Type.Array(Type.File()) if isinstance(subject, list) else Type.File()
        total = sum(_disk_size(self.files.readable(path)) for path in paths_in(subject, wdl_type))
        return Value.Float(
            total / (parse_size(f"1{arguments[1].value}", letter_base=1000) if arguments[1:] else 1)
        )

    # Values.

    def _key(self, mapping: WrappedMap, key: Value.Base) -> str:
        key_type = mapping.type.item_type[0]
        if isinstance(key_type, PATHS) and key.value not in mapping.plain:
            return self.files.locate(key.value)
        return key_text(key.coerce(key_type).value if key.value is not None else None)

    def _look_up(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        owner, key = arguments
        if isinstance(owner, WrappedMap):
            text = self._key(owner, key)
            if text not in owner.plain:
                raise LookupError(f"{expr.arguments[0]} has no key {text!r}")
            return wrap(owner.plain[text], owner.type.item_type[1])
        if isinstance(owner, Value.Array) and isinstance(key, Value.Int):
            if not 0 <= key.value < len(owner.value):
                length = len(owner.value)
                raise LookupError(f"index {key} is out of bounds: {expr.arguments[0]} has length {length}")
            item: Value.Base = owner.value[key.value]
            return item
        return self._as_stock(expr, arguments)

    def _has_key(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        owner, key = arguments
        if isinstance(owner, WrappedMap) and not isinstance(key, Value.Array):
            return Value.Boolean(self._key(owner, key) in owner.plain)
        return self._as_stock(expr, arguments)

    def _equal(self, left: Value.Base, right: Value.Base) -> bool:
        one, other = unwrap(left), unwrap(right)
        if (
            isinstance(one, str)
            and isinstance(other, str)
            and any(isinstance(v.type, PATHS) for v in (left, right))
        ):
            return self.files.locate(one) == self.files.locate(other)
        # Maps are equal only with their keys in the same order.
        return bool(one == other) and (not isinstance(left, Value.Map) or list(one) == list(other))

    def _select_first(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        for candidate in (*(arguments[0].value or ()), *arguments[1:]):
            if not isinstance(candidate, Value.Null):
                return candidate.coerce(expr.type)
        error = Error.NullValue(expr)
        error.args = (f"{expr} found no value that is defined",)
        raise error

    def _substitute(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        text, pattern, replacement = arguments
        if self.wdl_version in LENIENT and "(" in str(pattern.value):
            # Cromwell names groups as Java does.
            replacement = Value.String(re.sub(r"(?<!\\)\$(\d)", r"\\g<\1>", as_text(replacement.value)))
        return self._as_stock(expr, [text, pattern, replacement])


def _divide(dividend: Json, divisor: Json) -> Json:
    """Integers round toward zero, as in the other engines; Python's round down."""
    if not divisor:
        raise ZeroDivisionError("division by zero")
    if isinstance(dividend, float) or isinstance(divisor, float):
        return dividend / divisor
    return abs(dividend) // abs(divisor) * (-1 if dividend * divisor < 0 else 1)


def _remainder(dividend: Json, divisor: Json) -> Json:
    return dividend - divisor * math.trunc(_divide(dividend, divisor))


UNTYPED: dict[str, tuple[Callable[[Json, Json], Json], Type.Base]] = {
    **dict.fromkeys(("_add", "_interpolation_add"), (operator.add, Type.Any())),
    "_sub": (operator.sub, Type.Any()),
    "_mul": (lambda left, right: (left + 0) * (right + 0), Type.Any()),  # Python would repeat a string
    "_div": (_divide, Type.Any()),
    "_lt": (operator.lt, Type.Boolean()),
    "_lte": (operator.le, Type.Boolean()),
    "_gt": (operator.gt, Type.Boolean()),
    "_gte": (operator.ge, Type.Boolean()),
}


def _range(expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
    length = arguments[0].coerce(Type.Int()).value
    if not 0 <= length <= MAX_RANGE:
        raise ValueError(f"range takes a length from 0 to {MAX_RANGE:,}, not {length:,}")
    return WrappedArray(list(range(length)), Type.Int())


def _has_other_keys(wdl_type: Type.Base) -> bool:
    if isinstance(wdl_type, Type.Map) and isinstance(
        wdl_type.item_type[0], (Type.Int, Type.Float, Type.Boolean)
    ):
        return True
    return any(map(_has_other_keys, wdl_type.parameters))


def _disk_size(path: str) -> int:
    if not os.path.isdir(path):
        return os.path.getsize(path)
    return sum(os.path.getsize(f"{folder}/{name}") for folder, _, names in os.walk(path) for name in names)
