"""The types that miniwdl lacks, and questions about types."""

from collections.abc import Iterable

from WDL import Type

from hpcwdl.model import Json

PATHS = (Type.File, Type.Directory)


class Object(Type.Map):
    """WDL's Object: any names, any values. `known` holds the members whose types can be told beforehand."""

    def __init__(
        self, optional: bool = False, known: dict[str, Type.Base] | None = None, null_safe: bool = False
    ) -> None:
        super().__init__((Type.String(), Type.Any()), optional)
        self.known = known or {}
        self.null_safe = null_safe  # a missing member reads as None

    def __str__(self) -> str:
        return "Object?" if self.optional else "Object"

    @property
    def parameters(self) -> Iterable[Type.Base]:
        return ()  # miniwdl will not unify types that have Any as a parameter


class Struct(Type.StructInstance):
    """A struct, which also coerces to an Object and to a Map that can hold its members."""

    def check(self, rhs: Type.Base, check_quant: bool = True) -> None:
        if isinstance(rhs, Type.Map):
            Type.Object(self.members or {}).check(rhs, check_quant)
            self._check_optional(rhs, check_quant)
        else:
            super().check(rhs, check_quant)


class Untold(Type.Base):
    """Stands for Any as the type of a scatter's variable, where miniwdl refuses that."""


def struct_of(name: str, members: dict[str, Type.Base]) -> Struct:
    struct = Struct(name)
    struct.members = members
    return struct


def type_of(value: Json) -> Type.Base:
    """The type of a value from a meta section."""
    if isinstance(value, dict):
        return Object(known={name: type_of(member) for name, member in value.items()}, null_safe=True)
    if isinstance(value, list):
        item = Type.unify([type_of(item) for item in value])
        return Type.Array(item if all(type(each) is type(value[0]) for each in value) else Type.Any())
    simple = {bool: Type.Boolean, int: Type.Int, float: Type.Float, str: Type.String}.get(type(value))
    return simple() if simple else Type.Any(null=True)


def holds_paths(wdl_type: Type.Base) -> bool:
    return isinstance(wdl_type, PATHS) or any(map(holds_paths, wdl_type.parameters))


def describe(wdl_type: Type.Base) -> str:
    """A type with its structs spelt out, so that equal text means equal types."""
    if isinstance(wdl_type, Type.StructInstance):
        members = ", ".join(
            f"{name}: {describe(member)}" for name, member in (wdl_type.members or {}).items()
        )
        return f"{{{members}}}{'?' * wdl_type.optional}"
    return " ".join([str(wdl_type), *map(describe, wdl_type.parameters)])


def fits(source: Type.Base, target: Type.Base) -> bool:
    """Whether every value of one type is, unchanged, a value of the other."""
    if type(source) is not type(target) or (source.optional and not target.optional):
        return False
    if (
        isinstance(source, Type.Array)
        and isinstance(target, Type.Array)
        and target.nonempty > source.nonempty
    ):
        return False
    if list(getattr(source, "members", ())) != list(getattr(target, "members", ())):
        return False
    return all(map(fits, source.parameters, target.parameters))


def paths_in(value: Json, wdl_type: Type.Base) -> list[str]:
    """The files and folders in a value."""
    if value is None or not holds_paths(wdl_type):
        return []
    if isinstance(wdl_type, Type.Array):
        if isinstance(wdl_type.item_type, PATHS):
            return [path for path in value if path is not None]
        parts = [(item, wdl_type.item_type) for item in value]
    elif isinstance(wdl_type, Type.Map):
        parts = [part for entry in value.items() for part in zip(entry, wdl_type.item_type, strict=True)]
    elif isinstance(wdl_type, PATHS):
        return [value]
    else:
        parts = [(value[name], member) for name, member in members_of(wdl_type).items()]
    return [path for part in parts for path in paths_in(*part)]


def type_at(wdl_type: Type.Base, place: Json) -> Type.Base:
    """The type of what a value holds under a key or at a position."""
    if isinstance(wdl_type, Type.Array):
        return wdl_type.item_type
    if isinstance(wdl_type, Type.Map):
        return wdl_type.item_type[1]
    return members_of(wdl_type).get(place) or Type.Any()


def members_of(wdl_type: Type.Base) -> dict[str, Type.Base]:
    """The members of a struct or a pair."""
    if isinstance(wdl_type, Type.Pair):
        return {"left": wdl_type.left_type, "right": wdl_type.right_type}
    return getattr(wdl_type, "members", {})
