"""Making a JSON value into a value of a WDL type."""

import json
import math
from collections.abc import Callable

from hpcwdl.model import Json
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.language.types import PATHS, members_of
from hpcwdl.wdl.language.values import as_text, key_text

Convert = Callable[[Json], Json]
Locate = Callable[[str, Type.Base], str | None]  # a File's or Directory's text -> its value
Read = Callable[[Type.Base], Convert | None]  # a step before a conversion, as for values that people typed
_INT_LIMIT = 1 << 63


def converter(wdl_type: Type.Base, locate: Locate, read: Read | None = None) -> Convert:
    """A function that converts to the type or raises ValueError. Make it once for many values."""
    convert = _present(wdl_type, locate, read)
    first = read(wdl_type) if read else None
    optional = wdl_type.optional or isinstance(wdl_type, Type.Any)

    def conform(value: Json) -> Json:
        if first:
            value = first(value)
        if value is not None:
            return convert(value)
        if not optional:
            raise ValueError(f"expected {wdl_type}, but there is no value")
        return None

    return conform


def floats_as_text(version: str) -> Read:
    """The step that writes a Float, where a String is wanted, as this version of WDL does."""

    def write(value: Json) -> Json:
        return as_text(value, version) if isinstance(value, float) else value

    return lambda wdl_type: write if isinstance(wdl_type, Type.String) else None


def mismatch(value: Json, expected: object) -> ValueError:
    shown = json.dumps(value, ensure_ascii=False, default=str)
    return ValueError(f"expected {expected}, not {shown if len(shown) <= 60 else shown[:57] + '...'}")


def utf8(text: str) -> str:
    """The text, unless it holds bytes that JSON cannot, as a file's name may."""
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise ValueError(f"{text!a} is not UTF-8")
    return text


def _present(wdl_type: Type.Base, locate: Locate, read: Read | None) -> Convert:
    if isinstance(wdl_type, PATHS):
        return lambda value: locate(_path(value, wdl_type), wdl_type)
    if isinstance(wdl_type, Type.Array):
        return _array(wdl_type, converter(wdl_type.item_type, locate, read))
    if isinstance(wdl_type, Type.Map):
        return _map(wdl_type, *(converter(part, locate, read) for part in wdl_type.item_type))
    if isinstance(wdl_type, (Type.Pair, Type.StructInstance)):
        members = {name: converter(member, locate, read) for name, member in members_of(wdl_type).items()}
        return _record(wdl_type, members)
    return _PRIMITIVES.get(type(wdl_type), lambda value: value)


def _path(value: Json, wdl_type: Type.Base) -> str:
    if not isinstance(value, str):
        raise mismatch(value, wdl_type)
    return value


def _float(value: Json, expected: str = "Float") -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise mismatch(value, expected)


def _int(value: Json) -> int:
    if type(value) is not int:
        if not _float(value, "Int").is_integer():
            raise mismatch(value, "Int")
        value = int(value if str(value).strip().lstrip("+-").isdigit() else float(value))
    if not -_INT_LIMIT <= value < _INT_LIMIT:
        raise mismatch(value, "an Int of at most 64 bits")
    return int(value)


def _boolean(value: Json) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise mismatch(value, "Boolean")
    return text == "true"


def _string(value: Json) -> str:
    if isinstance(value, (list, dict)):
        raise mismatch(value, "String")
    return as_text(value)


_PRIMITIVES: dict[type, Convert] = {
    Type.Int: _int,
    Type.Float: _float,
    Type.Boolean: _boolean,
    Type.String: _string,
}


def _within(place: str, convert: Convert, value: Json) -> Json:
    try:
        return convert(value)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _array(wdl_type: Type.Array, item: Convert) -> Convert:
    def convert(value: Json) -> Json:
        items = value if isinstance(value, list) else [value]  # Cromwell takes one item for an array
        if wdl_type.nonempty and not items:
            raise ValueError(f"{wdl_type} may not be empty")
        converted: list[Json] = []
        try:
            for each in items:
                converted.append(item(each))
        except ValueError as error:
            raise ValueError(f"item {len(converted)}: {error}") from None
        return converted

    return convert


def _map(wdl_type: Type.Map, key: Convert, item: Convert) -> Convert:
    def convert(value: Json) -> Json:
        if not isinstance(value, dict):
            raise mismatch(value, wdl_type)
        return {key_text(_within("key", key, k)): _within(f"key {k}", item, v) for k, v in value.items()}

    return convert


def _record(wdl_type: Type.Base, members: dict[str, Convert]) -> Convert:
    def convert(value: Json) -> Json:
        if not isinstance(value, dict):
            raise mismatch(value, wdl_type)
        return {name: _within(f"member {name}", member, value.get(name)) for name, member in members.items()}

    return convert
