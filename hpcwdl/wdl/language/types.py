"""WDL's types, and the rules for converting one to another."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.model import Json


class Kind(Enum):
    """The sorts of type."""

    BOOLEAN = "Boolean"
    INT = "Int"
    FLOAT = "Float"
    STRING = "String"
    FILE = "File"
    DIRECTORY = "Directory"
    ENUM = "enum"
    ARRAY = "Array"
    MAP = "Map"
    PAIR = "Pair"
    STRUCT = "struct"
    OBJECT = "Object"
    ANY = "Any"  # known only from its value, like what read_json gives


PATHS = (Kind.FILE, Kind.DIRECTORY)
TEXTS = (Kind.STRING, *PATHS, Kind.ENUM)  # those that are strings in JSON
NUMBERS = (Kind.INT, Kind.FLOAT)
PRIMITIVES = (*TEXTS, *NUMBERS, Kind.BOOLEAN)
MAPPINGS = (Kind.MAP, Kind.OBJECT)


class Type(Struct, frozen=True, eq=False):
    """A WDL type."""

    kind: Kind
    optional: bool = False
    # An array's item, the key and value of a Map or an Object, or the members of a pair or a struct.
    parameters: tuple["Type", ...] = ()
    members: dict[str, "Type"] = {}  # of a pair or a struct
    holds_paths: bool = False
    name: str = ""  # of a struct or an enum
    nonempty: bool = False
    choices: dict[str, Json] = {}  # of an enum, with their values
    # The members of an Object that can be told beforehand. For an enum, "value" is the type of its values.
    known: dict[str, "Type"] = {}
    null_safe: bool = False  # an Object whose missing members read as None

    @property
    def key(self) -> "Type":
        return self.parameters[0]

    @property
    def item(self) -> "Type":
        """Of an array, or the values of a Map."""
        return self.parameters[-1]

    def with_optional(self, optional: bool = True) -> "Type":
        return self if optional == self.optional else replace(self, optional=optional)

    def __str__(self) -> str:
        if self.kind is Kind.ANY:
            return "None" if self.optional else "Any"
        text = self.name or self.kind.value
        if self.kind in (Kind.ARRAY, Kind.MAP, Kind.PAIR):
            text += f"[{','.join(map(str, self.parameters))}]"
        return text + "+" * self.nonempty + "?" * self.optional


BOOLEAN, INT, FLOAT, STRING = (Type(kind) for kind in (Kind.BOOLEAN, *NUMBERS, Kind.STRING))
FILE, DIRECTORY = (Type(kind, holds_paths=True) for kind in PATHS)
ANY = Type(Kind.ANY)
NONE = Type(Kind.ANY, optional=True)
OBJECT = Type(Kind.OBJECT, parameters=(STRING, ANY))
ONE_OR_MANY = Type(Kind.ANY, name="one or many")  # as of select_first([file, []])


def array_of(item: Type, nonempty: bool = False) -> Type:
    return Type(Kind.ARRAY, parameters=(item,), holds_paths=item.holds_paths, nonempty=nonempty)


def map_of(key: Type, item: Type) -> Type:
    return Type(Kind.MAP, parameters=(key, item), holds_paths=key.holds_paths or item.holds_paths)


def pair_of(left: Type, right: Type) -> Type:
    return replace(struct_of("", {"left": left, "right": right}), kind=Kind.PAIR)


def struct_of(name: str, members: dict[str, Type]) -> Type:
    holds_paths = any(member.holds_paths for member in members.values())
    return Type(Kind.STRUCT, False, tuple(members.values()), members, holds_paths, name)


def object_of(known: dict[str, Type], null_safe: bool = False) -> Type:
    return replace(OBJECT, known=known, null_safe=null_safe)


def pairs_of(mapping: Type) -> Type:
    return array_of(pair_of(mapping.key, mapping.item))


def fits(source: Type, target: Type) -> bool:
    """Whether every value of one type is, unchanged, a value of the other."""
    if source is target or target.kind is Kind.ANY:
        return True
    if source.kind is not target.kind or source.optional > target.optional:
        return False
    if target.nonempty > source.nonempty or source.choices != target.choices:
        return False
    if source.parameters is target.parameters:
        return True
    return list(source.members) == list(target.members) and all(
        map(fits, source.parameters, target.parameters)
    )


def coerces(source: Type, target: Type, lenient: bool) -> bool:
    """Whether a document may give a value of one type where the other is wanted."""
    if target.kind is Kind.ANY:
        return True
    if source.optional and not (target.optional or lenient):
        return False
    if source.kind is Kind.ANY:
        return True
    if source.kind in PRIMITIVES and target.kind in PRIMITIVES:
        return _primitive_coerces(source, target, lenient)
    if source.kind is Kind.ARRAY and target.kind is Kind.STRING:
        # Some pipelines put an array in a message. Declaring a String with one fails once there is a value.
        return coerces(source.item, STRING, lenient)
    if target.kind is Kind.STRUCT:
        return _struct_coerces(source, target, lenient)
    if target.kind in MAPPINGS and source.kind is Kind.STRUCT:
        members = (coerces(member, target.item, lenient) for member in source.parameters)
        return coerces(STRING, target.key, lenient) and all(members)
    if source.kind is target.kind or (source.kind in MAPPINGS and target.kind in MAPPINGS):
        return all(coerces(*both, lenient) for both in zip(source.parameters, target.parameters, strict=True))
    if lenient and target.kind is Kind.ARRAY:
        if is_read_as_pairs(source, target):
            return coerces(pairs_of(source), target, lenient)
        return coerces(source, target.item, lenient)
    return False


def is_read_as_pairs(source: Type, target: Type) -> bool:
    """Cromwell takes a Map for an array of pairs."""
    wants_pairs = target.kind is Kind.ARRAY and target.item.kind in (Kind.PAIR, Kind.ANY)
    return wants_pairs and source.kind in MAPPINGS


def _primitive_coerces(source: Type, target: Type, lenient: bool) -> bool:
    if source.kind is target.kind:
        return source.choices == target.choices
    if source.kind is Kind.STRING:
        return lenient or target.kind is not Kind.BOOLEAN
    return target.kind is Kind.STRING or (source.kind is Kind.INT and target.kind is Kind.FLOAT)


def _struct_coerces(source: Type, target: Type, lenient: bool) -> bool:
    if source.kind in MAPPINGS:
        return source.key.kind in (Kind.STRING, Kind.ANY)
    if source.kind is not Kind.STRUCT:
        return False
    if source.members is target.members:
        return True
    absent = target.members.keys() - source.members.keys()
    return all(lenient and target.members[name].optional for name in absent) and all(
        name in target.members and coerces(member, target.members[name], lenient)
        for name, member in source.members.items()
    )


def common_type(types: Sequence[Type], lenient: bool, else_text: bool = False) -> Type | None:
    """The type that all of these convert to, if there is one. Unknown types defer to known ones.

    With `else_text`, primitives that have nothing else in common become strings.
    """
    known = [each for each in dict.fromkeys(types) if each.kind is not Kind.ANY]
    found = _common(known, lenient, else_text) if known[1:] else known[0] if known else ANY
    if found is None and lenient:
        found = ANY
    if found is None or (known and found.kind is Kind.ANY):
        return found
    return found.with_optional(any(each.optional for each in types))


def _common(types: list[Type], lenient: bool, else_text: bool) -> Type | None:
    kinds, first = {each.kind for each in types}, types[0]
    if kinds.issubset(PRIMITIVES):
        if len(kinds) == 1:
            return first if all(each.choices == first.choices for each in types) else None
        if kinds.issubset(NUMBERS):
            return FLOAT
        return STRING if else_text or lenient or Kind.STRING in kinds else None
    if kinds in ({Kind.ARRAY}, {Kind.MAP}, {Kind.PAIR}):
        columns = zip(*(each.parameters for each in types), strict=True)
        parts = [part for column in columns if (part := common_type(column, lenient, else_text))]
        if len(parts) < len(first.parameters):
            return None
        if first.kind is Kind.ARRAY:
            return array_of(parts[0], all(each.nonempty for each in types))
        return (map_of if first.kind is Kind.MAP else pair_of)(*parts)
    if Kind.ARRAY in kinds and lenient:
        return ONE_OR_MANY
    structs = {id(each.members): each for each in types if each.kind is Kind.STRUCT}
    for candidate in (*structs.values(), OBJECT):
        if all(coerces(each, candidate.with_optional(), lenient) for each in types):
            return candidate
    return None


def describe(wdl_type: Type) -> str:
    """A type with its structs and enums spelt out, so that equal text means equal types."""
    if wdl_type.kind is Kind.STRUCT:
        members = ", ".join(f"{name}: {describe(member)}" for name, member in wdl_type.members.items())
        return f"{{{members}}}{'?' * wdl_type.optional}"
    if wdl_type.kind is Kind.ENUM:
        return f"{wdl_type.choices!r}{'?' * wdl_type.optional}"
    return " ".join([str(wdl_type), *map(describe, wdl_type.parameters)])


def paths_in(value: Json, wdl_type: Type) -> list[str]:
    """The files and folders in a value."""
    if value is None or not wdl_type.holds_paths:
        return []
    if wdl_type.kind in PATHS:
        return [value]
    if wdl_type.kind is Kind.ARRAY:
        if wdl_type.item.kind in PATHS:
            return [path for path in value if path is not None]
        parts = [(item, wdl_type.item) for item in value]
    elif wdl_type.kind is Kind.MAP:
        key = wdl_type.key if wdl_type.key.kind in PATHS else STRING
        parts = [part for entry in value.items() for part in zip(entry, (key, wdl_type.item), strict=True)]
    else:
        parts = [(value[name], member) for name, member in wdl_type.members.items()]
    return [path for part in parts for path in paths_in(*part)]


def type_at(wdl_type: Type, place: Json) -> Type:
    """The type of what a value holds under a key or at a position."""
    return wdl_type.item if wdl_type.kind in (Kind.ARRAY, Kind.MAP) else wdl_type.members.get(place, ANY)
