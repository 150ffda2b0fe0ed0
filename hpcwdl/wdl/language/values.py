"""Between JSON, in which hpcwdl keeps every value, and the objects that miniwdl computes with.

Arrays and maps are wrapped, not copied, so `xs[i]` costs the same however long `xs` is.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from WDL import Type, Value

from hpcwdl.model import Json
from hpcwdl.wdl.language.versions import LENIENT

_ANY = Type.Any()
_STRING = Type.String()
_PRIMITIVES = frozenset((Value.String, Value.Int, Value.Float, Value.Boolean, Value.File))
_TEXTS = (Type.String, Type.File, Type.Directory)


class _Items(Sequence[Value.Base]):
    """The items of a JSON array, each made a miniwdl value when it is read."""

    def __init__(self, plain: Sequence[Json], item_type: Type.Base) -> None:
        self.plain = plain
        self.item_type = item_type

    def __len__(self) -> int:
        return len(self.plain)

    def __iter__(self) -> Iterator[Value.Base]:
        return (wrap(item, self.item_type) for item in self.plain)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [wrap(item, self.item_type) for item in self.plain[index]]
        return wrap(self.plain[index], self.item_type)


class _Entries:
    """The keys and values of a JSON object, each made a miniwdl value when it is read."""

    def __init__(self, plain: dict[str, Json], map_type: Type.Map) -> None:
        self.plain = plain
        self.key_type, self.value_type = map_type.item_type

    def __len__(self) -> int:
        return len(self.plain)

    def __iter__(self) -> Iterator[tuple[Value.Base, Value.Base]]:
        parsed = isinstance(self.key_type, (Type.Int, Type.Float, Type.Boolean))
        for key, value in self.plain.items():
            yield wrap(json.loads(key) if parsed else key, self.key_type), wrap(value, self.value_type)


class Wrapped(Value.Base):
    """An array or map that is a view of JSON."""

    plain: Json

    @property
    def children(self) -> tuple[()]:
        return ()  # else miniwdl visits every item at every mention of the value

    @property
    def json(self) -> Json:
        return self.plain


class WrappedArray(Wrapped, Value.Array):
    """A miniwdl array that is a view of a JSON array."""

    def __init__(self, plain: Sequence[Json], item_type: Type.Base) -> None:
        self.plain = plain
        super().__init__(item_type, _Items(plain, item_type))  # type: ignore[arg-type]

    def coerce(self, desired_type: Type.Base | None = None) -> Value.Base:
        """Strings and paths are alike in JSON, so they need no copy; a declaration locates the paths."""
        if isinstance(desired_type, Type.Array) and self.plain:
            own, wanted = self.type.item_type, desired_type.item_type
            if isinstance(own, _TEXTS) and isinstance(wanted, _TEXTS) and own.optional <= wanted.optional:
                return WrappedArray(self.plain, wanted) if isinstance(wanted, Type.String) else self
        return super().coerce(desired_type)


class WrappedMap(Wrapped, Value.Map):
    """A miniwdl map that is a view of a JSON object."""

    def __init__(self, plain: dict[str, Json], map_type: Type.Map) -> None:
        self.plain = plain
        super().__init__(map_type.item_type, _Entries(plain, map_type))  # type: ignore[arg-type]


def wrap(plain: Json, wdl_type: Type.Base = _ANY) -> Value.Base:
    if type(plain) is int and type(wdl_type) is Type.Int:
        return Value.Int(plain)
    if isinstance(plain, str):
        if isinstance(wdl_type, Type.File):
            return Value.File(plain)
        return Value.Directory(plain) if isinstance(wdl_type, Type.Directory) else Value.String(plain)
    if isinstance(plain, bool):
        return Value.Boolean(plain)
    if isinstance(plain, (int, float)):
        is_float = isinstance(plain, float) or isinstance(wdl_type, Type.Float)
        return Value.Float(float(plain)) if is_float else Value.Int(int(plain))
    if plain is None:
        return Value.Null()
    if isinstance(plain, dict):
        return _wrap_mapping(plain, wdl_type)
    return WrappedArray(plain, wdl_type.item_type if isinstance(wdl_type, Type.Array) else _ANY)


def _wrap_mapping(plain: dict[str, Json], wdl_type: Type.Base) -> Value.Base:
    if isinstance(wdl_type, Type.Pair):
        left, right = wdl_type.left_type, wdl_type.right_type
        return Value.Pair(left, right, (wrap(plain["left"], left), wrap(plain["right"], right)))
    if isinstance(wdl_type, Type.StructInstance):
        members = wdl_type.members or {}
        return Value.Struct(wdl_type, {name: wrap(plain.get(name), kind) for name, kind in members.items()})
    return WrappedMap(plain, wdl_type if isinstance(wdl_type, Type.Map) else Type.Map((_STRING, _ANY)))


def unwrap(value: Value.Base) -> Json:
    if type(value) in _PRIMITIVES:  # quicker than isinstance, as miniwdl's classes are abstract
        return value.value
    if isinstance(value, Wrapped):
        return value.plain
    if isinstance(value, Value.Array):
        return [unwrap(item) for item in value.value]
    if isinstance(value, Value.Map):
        return {key_text(key.value): unwrap(item) for key, item in value.value}
    if isinstance(value, Value.Pair):
        return {"left": unwrap(value.value[0]), "right": unwrap(value.value[1])}
    if isinstance(value, Value.Struct):
        return {name: unwrap(value.value[name]) for name in getattr(value.type, "members", value.value)}
    return value.value


def key_text(key: Json) -> str:
    """A map's key as JSON needs it."""
    return str(key) if type(key) is int or isinstance(key, str) else json.dumps(key)


def coerce(value: Value.Base, wdl_type: Type.Base, version: str) -> Value.Base:
    """miniwdl's coercion, which by itself would give a Float six decimals in every version."""
    if isinstance(value, Value.Float) and isinstance(wdl_type, Type.String):
        return Value.String(as_text(value.value, version))
    if isinstance(value, Value.Array) and isinstance(wdl_type, Type.Array) and _has_floats(value.type):
        value = Value.Array(wdl_type.item_type, [coerce(v, wdl_type.item_type, version) for v in value.value])
    return value.coerce(wdl_type)


def _has_floats(wdl_type: Type.Base) -> bool:
    if isinstance(wdl_type, Type.Array):
        return _has_floats(wdl_type.item_type)
    return isinstance(wdl_type, Type.Float)


def as_text(plain: Json, version: str = "") -> str:
    """What a placeholder makes of a value. Only from WDL 1.1 on does a Float have six decimals."""
    if isinstance(plain, float) and version not in LENIENT:
        return f"{plain:.6f}"
    return "" if plain is None else key_text(plain)
