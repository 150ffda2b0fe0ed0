"""Making a JSON value, as which hpcwdl keeps every WDL value, into a value of a type or into text."""

import json
import math
from collections.abc import Callable

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Json
from hpcwdl.wdl.language.types import (
    ANY,
    MAPPINGS,
    PATHS,
    PRIMITIVES,
    TEXTS,
    Kind,
    Type,
    fits,
    is_read_as_pairs,
    pairs_of,
)

Convert = Callable[[Json], Json]
Locate = Callable[[str, Type], str | None]  # a File's or Directory's text -> its value
Read = Callable[[Type], Convert | None]  # a step before a conversion, as for values that people typed
_INT_LIMIT = 1 << 63


class NoValue(ValueError):
    """None is where a value is needed. Within a placeholder, that makes the placeholder empty."""


def converter(wdl_type: Type, locate: Locate, read: Read | None = None, source: Type = ANY) -> Convert:
    """A function that converts to the type or raises ValueError. Make it once for many values.

    Where the values' own type is given as `source`, the parts that need no conversion are not copied.
    """
    convert = _present(wdl_type, locate, read, source.with_optional(False))
    first = read(wdl_type) if read else None
    optional = wdl_type.optional or wdl_type.kind is Kind.ANY

    def conform(value: Json) -> Json:
        if first:
            value = first(value)
        if value is not None:
            return convert(value)
        if not optional:
            raise NoValue(f"expected {wdl_type}, but there is no value")
        return None

    return conform


def as_text(value: Json, short_floats: bool = False) -> str:
    """What a placeholder makes of a value."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and not short_floats:
        return f"{value:.6f}"
    return "" if value is None else key_text(value)


def key_text(key: Json) -> str:
    """A map's key as JSON needs it."""
    return str(key) if type(key) is int or isinstance(key, str) else json.dumps(key)


def keys_of(mapping: dict[str, Json], map_type: Type) -> list[Json]:
    are_texts = map_type.kind is not Kind.MAP or map_type.key.kind in (*TEXTS, Kind.ANY)
    return list(mapping if are_texts else map(json.loads, mapping))


def as_pairs(mapping: dict[str, Json], map_type: Type) -> list[Json]:
    entries = zip(keys_of(mapping, map_type), mapping.values(), strict=True)
    return [{"left": key, "right": value} for key, value in entries]


def short_floats(wdl_type: Type) -> Convert | None:
    """The step that gives a Float, where a String is wanted, only the digits that it needs."""
    if wdl_type.kind is not Kind.STRING:
        return None
    return lambda value: as_text(value, short_floats=True) if isinstance(value, float) else value


def mismatch(value: Json, expected: object) -> ValueError:
    shown = json.dumps(value, ensure_ascii=False, default=str)
    return ValueError(f"expected {expected}, not {shown if len(shown) <= 60 else shown[:57] + '...'}")


def utf8(text: str) -> str:
    """The text, unless it holds bytes that JSON cannot, as a file's name may."""
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise ValueError(f"{text!a} is not UTF-8")
    return text


def as_float(value: Json, expected: str = "Float") -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise mismatch(value, expected)


def as_int(value: Json) -> int:
    if type(value) is not int:
        if not as_float(value, "Int").is_integer():
            raise mismatch(value, "Int")
        value = int(value if str(value).strip().lstrip("+-").isdigit() else float(value))
    if not -_INT_LIMIT <= value < _INT_LIMIT:
        raise mismatch(value, "an Int of at most 64 bits")
    return int(value)


def as_boolean(value: Json) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise mismatch(value, "Boolean")
    return text == "true"


def _string(value: Json) -> str:
    if isinstance(value, (list, dict)):
        raise mismatch(value, "String")
    return as_text(value)


def _unchanged(value: Json) -> Json:
    return value


_PRIMITIVES: dict[Kind, Convert] = {
    Kind.INT: as_int,
    Kind.FLOAT: as_float,
    Kind.BOOLEAN: as_boolean,
    Kind.STRING: _string,
}


def _present(wdl_type: Type, locate: Locate, read: Read | None, source: Type) -> Convert:
    def part(target: Type, given: Type = ANY) -> Convert:
        return converter(target, locate, read, given)

    kind = wdl_type.kind
    if fits(source, wdl_type):
        return _unchanged
    if kind in PATHS:
        return lambda value: locate(_path(value, wdl_type), wdl_type)
    if kind is Kind.ENUM:
        return lambda value: _choice(value, wdl_type)
    if is_read_as_pairs(source, wdl_type):
        convert = part(wdl_type, pairs_of(source))
        return lambda value: convert(as_pairs(value, source))
    if kind is Kind.ARRAY:
        item = source.item if source.kind is Kind.ARRAY else source
        return _array(wdl_type, None if fits(item, wdl_type.item) else part(wdl_type.item, item))
    if kind in MAPPINGS:
        key, item = source.parameters if source.kind is Kind.MAP else (ANY, ANY)
        keys = part(wdl_type.key, key if key.kind in TEXTS else ANY)  # other keys are text here
        return _map(wdl_type, keys, part(wdl_type.item, item))
    if kind in (Kind.PAIR, Kind.STRUCT):
        members = wdl_type.members.items()
        return _record(wdl_type, {name: part(each, source.members.get(name, ANY)) for name, each in members})
    return _PRIMITIVES[kind]


def _path(value: Json, wdl_type: Type) -> str:
    if not isinstance(value, str):
        raise mismatch(value, wdl_type)
    return value


def _choice(value: Json, enum: Type) -> str:
    if not (isinstance(value, str) and value in enum.choices):
        near = did_you_mean(str(value), list(enum.choices))
        raise ValueError(f"{mismatch(value, f'one of {enum.name} ({_listed(enum)})')}{near}")
    return value


def _listed(enum: Type) -> str:
    return ", ".join(list(enum.choices)[:20])


def _within(place: str, convert: Convert, value: Json) -> Json:
    try:
        return convert(value)
    except ValueError as error:
        raise _placed(place, error) from None


def _placed(place: str, error: ValueError) -> ValueError:
    return (NoValue if isinstance(error, NoValue) else ValueError)(f"{place}: {error}")


def _array(wdl_type: Type, item: Convert | None) -> Convert:
    def convert(value: Json) -> Json:
        items = value if isinstance(value, list) else [value]  # Cromwell takes one item for an array
        if wdl_type.nonempty and not items:
            raise ValueError(f"{wdl_type} may not be empty")
        if item is None:
            return items
        converted: list[Json] = []
        try:
            for each in items:
                converted.append(item(each))
        except ValueError as error:
            raise _placed(f"item {len(converted)}", error) from None
        return converted

    return convert


def _map(wdl_type: Type, key: Convert, item: Convert) -> Convert:
    read_key = _unchanged if wdl_type.key.kind in (*PRIMITIVES, Kind.ANY) else json.loads

    def convert(value: Json) -> Json:
        if not isinstance(value, dict):
            raise mismatch(value, wdl_type)
        return {
            key_text(_within("key", key, read_key(text))): _within(f"key {text}", item, each)
            for text, each in value.items()
        }

    return convert


def _record(wdl_type: Type, members: dict[str, Convert]) -> Convert:
    def convert(value: Json) -> Json:
        if not isinstance(value, dict):
            raise mismatch(value, wdl_type)
        return {name: _within(f"member {name}", member, value.get(name)) for name, member in members.items()}

    return convert
