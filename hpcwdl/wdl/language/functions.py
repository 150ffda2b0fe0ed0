# mypy: allow-untyped-calls
"""WDL's standard library: miniwdl's, connected to files and completed."""

import io
import json
import operator
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from WDL import Error, Expr, StdLib, Type, Value

from hpcwdl.model import Json
from hpcwdl.units import parse_size
from hpcwdl.wdl.language import operators
from hpcwdl.wdl.language.types import PATHS, Object, holds_paths, paths_in
from hpcwdl.wdl.language.values import WrappedArray, WrappedMap, as_text, coerce, key_text, unwrap, wrap
from hpcwdl.wdl.language.versions import LENIENT

MAX_ITEMS = 10_000_000
Call = Callable[[Expr.Apply, list[Value.Base]], Value.Base]


class Files(Protocol):
    """Where expressions find and put files."""

    def locate(self, path: str) -> str:
        """What a relative path refers to."""

    def beside_document(self, path: str) -> str: ...

    def readable(self, path: str) -> str:
        """The path to open for a path or URL."""

    def text(self, path: str) -> str: ...

    def size(self, path: str) -> int:
        """Of a file, or of all in a folder."""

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


class Library(StdLib.TaskOutputs):
    """The functions of one WDL version. Set `files` before evaluating."""

    files: Files

    def __init__(self, version: str) -> None:
        super().__init__(version, write_dir="unused")
        self._stock = vars(self) | {"_rem": self._sub}  # typed like subtraction: WDL has % for floats too
        self._minus, self._plus = operators.Sign(-1), operators.Sign(1)
        self._items, self._scattered, self._truths = (
            operators.Items(),
            operators.Scattered(),
            operators.Truths(),
        )
        for name, call in self._amendments().items():
            if name in self._stock:
                setattr(self, name, _Amended(self._stock[name], call))
        for name, (operate, result) in operators.UNTYPED.items():
            setattr(self, f"_untyped{name}", operators.Untyped(operate, result))
        for name, parameter in (("write_object", Object()), ("write_objects", Type.Array(Object()))):
            typing = StdLib.StaticFunction(name, [parameter], Type.File(), NotImplementedError)
            setattr(self, name, _Amended(typing, self._write_objects))

    def _amendments(self) -> dict[str, Call]:
        return {
            "_at": self._look_up,
            **dict.fromkeys(("_interpolation_add", "prefix", "sep"), self._of_texts),
            "contains_key": self._has_key,
            "_eqeq": lambda _, sides: Value.Boolean(self._equal(*sides)),
            "_neq": lambda _, sides: Value.Boolean(not self._equal(*sides)),
            "_add": partial(self._whole_numbers, operator.add),
            "_mul": partial(self._whole_numbers, operator.mul),
            "_div": _arithmetic(operators.divide),
            "_rem": _arithmetic(operators.remainder),
            "_pow": _arithmetic(operators.power),
            "basename": _basename,
            "cross": _cross,
            "range": _range,
            "select_first": self._select_first,
            "sub": self._substitute,
            "size": self._size,
            "read_json": lambda _, file: wrap(json.loads(self._text(file[0]))),
            "read_string": self._read_string,
            "write_json": self._write_json,
            "write_lines": lambda _, lines: self._write_rows([line] for line in unwrap(lines[0])),
            "stdout": lambda *_: Value.File(self.files.stream("stdout")),
            "stderr": lambda *_: Value.File(self.files.stream("stderr")),
            "glob": lambda _, pattern: WrappedArray(self.files.glob(pattern[0].value), Type.File()),
        }

    def _as_stock(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        result: Value.Base = self._stock[expr.function_name]._call_eager(expr, arguments)
        return result

    def _whole_numbers(
        self, operate: Callable[[int, int], int], expr: Expr.Apply, sides: list[Value.Base]
    ) -> Value.Base:
        """miniwdl would work out the expression's type anew each time."""
        if type(sides[0]) is type(sides[1]) is Value.Int and type(expr.type) is Type.Int:
            return Value.Int(operate(sides[0].value, sides[1].value))
        return self._as_stock(expr, sides)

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
            raise ValueError("no file is given")
        text = self.files.text(file.value)
        # In Cromwell, empty lines at the end are no lines: `echo "" > list` gives an empty array.
        return text.rstrip("\r\n") if self.wdl_version in LENIENT else text

    def _read_string(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.String:
        text = self._text(arguments[0])
        return Value.String(text.strip(" \t\r\n") if self.wdl_version in LENIENT else text.rstrip("\r\n"))

    def _write_rows(self, rows: Iterable[Iterable[Json]]) -> Value.File:
        text = "".join(["\t".join([as_text(cell, self.wdl_version) for cell in row]) + "\n" for row in rows])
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
        if isinstance(wdl_type, PATHS) or not holds_paths(wdl_type):
            wdl_type = Type.Array(Type.File()) if isinstance(subject, list) else Type.File()
        total = sum(map(self.files.size, paths_in(subject, wdl_type)))
        unit = arguments[1].value if arguments[1:] else "B"
        try:
            return Value.Float(total / parse_size(f"1 {unit}", letter_base=1000))
        except ValueError:
            raise ValueError(f"size takes a unit like GB or GiB, not {unit!r}") from None

    # Values.

    def _key(self, mapping: WrappedMap, key: Value.Base) -> str:
        key_type = mapping.type.item_type[0]
        if isinstance(key_type, PATHS) and key.value not in mapping.plain:
            beside = self.files.beside_document(key.value)
            return beside if beside in mapping.plain else self.files.locate(key.value)
        return key_text(key.coerce(key_type).value if key.value is not None else None)

    def _look_up(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        owner, key = arguments
        if isinstance(owner, Value.Null) and expr.type.optional:
            return owner
        if isinstance(owner, WrappedMap):
            text = self._key(owner, key)
            if text not in owner.plain and not getattr(expr.arguments[0].type, "null_safe", False):
                raise LookupError(f"{expr.arguments[0]} has no key {text!r}")
            return wrap(owner.plain.get(text), owner.type.item_type[1])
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
        if type(one) is type(other) is str and any(isinstance(side.type, PATHS) for side in (left, right)):
            one, other = self.files.locate(one), self.files.locate(other)
        # Maps are equal only with their keys in the same order.
        return operators.equal(one, other) and (not isinstance(left, Value.Map) or list(one) == list(other))

    def _of_texts(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        """For what may take numbers for text, which miniwdl would give six decimals in every version."""
        if not isinstance(expr.type, (Type.Int, Type.Float)):
            arguments = [wrap(self._floats_as_text(unwrap(argument))) for argument in arguments]
        return self._as_stock(expr, arguments)

    def _floats_as_text(self, plain: Json) -> Json:
        if isinstance(plain, list):
            return list(map(self._floats_as_text, plain))
        return as_text(plain, self.wdl_version) if isinstance(plain, float) else plain

    def _select_first(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        for candidate in (*(arguments[0].value or ()), *arguments[1:]):
            if not isinstance(candidate, Value.Null):
                return coerce(candidate, expr.type, self.wdl_version)
        error = Error.NullValue(expr)
        error.args = (f"{expr} found no value that is defined",)
        raise error

    def _substitute(self, expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
        text, pattern, replacement = arguments
        if self.wdl_version in LENIENT:
            replacement = Value.String(_from_java(as_text(replacement.value), "(" in str(pattern.value)))
        return self._as_stock(expr, [text, pattern, replacement])


def _arithmetic(operate: Callable[[Json, Json], Json]) -> Call:
    return lambda expr, sides: wrap(operate(*(side.coerce(expr.type).value for side in sides)))


def _from_java(replacement: str, has_groups: bool) -> str:
    """Cromwell's `sub` names a group as $1, and takes a mark after a backslash as it is."""

    def translate(match: re.Match[str]) -> str:
        if match[1]:
            return f"\\g<{match[1]}>" if has_groups or match[1] == "0" else match[0]
        return match[0] if match[2] == "\\" else match[2]

    return re.sub(r"\$(\d)|\\([\W_])", translate, replacement)


def _basename(expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
    path, *suffix = (as_text(argument.value) for argument in arguments)
    return Value.String(os.path.basename(path.rstrip("/")).removesuffix("".join(suffix)))


def _cross(expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
    lefts, rights = map(unwrap, arguments)
    if (length := len(lefts) * len(rights)) > MAX_ITEMS:
        raise ValueError(f"cross makes at most {MAX_ITEMS:,} pairs, not {length:,}")
    return wrap([{"left": left, "right": right} for left in lefts for right in rights], expr.type)


def _range(expr: Expr.Apply, arguments: list[Value.Base]) -> Value.Base:
    length = arguments[0].coerce(Type.Int()).value
    if not 0 <= length <= MAX_ITEMS:
        raise ValueError(f"range takes a length from 0 to {MAX_ITEMS:,}, not {length:,}")
    return WrappedArray(list(range(length)), Type.Int())


def _has_other_keys(wdl_type: Type.Base) -> bool:
    if isinstance(wdl_type, Type.Map) and isinstance(
        wdl_type.item_type[0], (Type.Int, Type.Float, Type.Boolean)
    ):
        return True
    return any(map(_has_other_keys, wdl_type.parameters))
