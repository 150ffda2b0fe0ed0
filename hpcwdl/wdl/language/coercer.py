"""Making a checked expression give a value of the type that is wanted of it."""

from collections.abc import Callable

from msgspec.structs import replace

from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.types import ANY, MAPPINGS, Kind, Type, coerces, fits
from hpcwdl.wdl.language.versions import Dialect

_Part = Callable[[e.Expr, Type], e.Expr]


class Coercer:
    """Converts each part of a literal by itself, and each branch of an if.

    So a large array is not copied for each struct that holds it, an error points at the part that is wrong,
    and `{"n": 1, "name": "a"}` fills a struct without its 1 becoming a string on the way.
    """

    def __init__(self, dialect: Dialect, errors: Diagnostics) -> None:
        self._dialect, self._errors = dialect, errors

    def coerce(self, expr: e.Expr, target: Type) -> e.Expr:
        """It is an error if the document's version does not allow that conversion."""
        if rebuilt := self._by_parts(expr, target, self.coerce):
            return rebuilt
        if not (coerces(expr.type, target, self._dialect.lenient) or _reads_booleans(expr, target)):
            advice = ""
            if coerces(expr.type.with_optional(False), target, self._dialect.lenient):
                advice = "; use select_first, or declare it with ?"
            elif str(expr.type) == str(target):
                advice = "; an import has another type of that name, so give both the same members"
            self._errors.add(expr.at, f"expected {target}, not {expr.type}{advice}")
        return _converted(expr, target)

    def convert(self, expr: e.Expr, target: Type) -> e.Expr:
        """For a conversion that is known to be allowed."""
        return self._by_parts(expr, target, self.convert) or _converted(expr, target)

    def as_is(self, expr: e.Expr) -> e.Expr:
        """For where any type will do: the branches of an if, and a map's values, keep their own types."""
        return self.convert(expr, ANY)

    def _by_parts(self, expr: e.Expr, target: Type, part: _Part) -> e.Expr | None:
        kind = target.kind
        result = expr.type if kind is Kind.ANY else target.with_optional(False)
        if expr.type is target:
            return expr
        if isinstance(expr, e.IfElse):
            chosen, otherwise = (part(e.unconverted(each), target) for each in (expr.chosen, expr.otherwise))
            optional = target.optional and (chosen.type.optional or otherwise.type.optional)
            result = result if kind is Kind.ANY else result.with_optional(optional)
            return replace(expr, chosen=chosen, otherwise=otherwise, type=result)
        if isinstance(expr, e.ArrayLiteral) and kind in (Kind.ARRAY, Kind.ANY):
            if target.nonempty and not expr.items:
                return None
            item = target.item if kind is Kind.ARRAY else ANY
            return replace(expr, items=[part(each, item) for each in expr.items], type=_like(expr, result))
        if isinstance(expr, e.PairLiteral) and kind in (Kind.PAIR, Kind.ANY):
            left, right = map(part, (expr.left, expr.right), target.parameters or (ANY, ANY))
            return replace(expr, left=left, right=right, type=_like(expr, result))
        if isinstance(expr, e.MapLiteral) and kind in (*MAPPINGS, Kind.ANY):
            key, item = target.parameters or (ANY, ANY)
            entries = [(part(name, key), part(e.unconverted(value), item)) for name, value in expr.entries]
            return replace(expr, entries=entries, type=_like(expr, result))
        if (members := _members(expr)) is None:
            return None
        if kind is Kind.STRUCT:
            return self._struct(expr, members, result, part)
        if kind is Kind.ANY or (kind in MAPPINGS and target.key.kind is Kind.STRING):
            item = ANY if kind is Kind.ANY else target.item
            converted = [(name, part(value, item)) for name, value in members.items()]
            return e.ObjectLiteral(converted, at=expr.at, type=result)
        return None

    def _struct(self, expr: e.Expr, given: dict[str, e.Expr], struct: Type, part: _Part) -> e.Expr:
        if missing := [name for name, each in struct.members.items() if not (name in given or each.optional)]:
            self._errors.add(expr.at, f"{struct} needs a value for {', '.join(missing)}")
        members = [
            (name, part(given[name], member) if name in given else e.Constant(None, at=expr.at, type=member))
            for name, member in struct.members.items()
        ]
        return e.ObjectLiteral(members, struct.name, at=expr.at, type=struct)


def _like(literal: e.Expr, wanted: Type) -> Type:
    """The literal's own type where that tells more, as Array[Int] does than Array[Any]."""
    return literal.type if fits(literal.type, wanted) else wanted


def _members(expr: e.Expr) -> dict[str, e.Expr] | None:
    """Of an object literal, or of a map literal whose keys are all plain strings."""
    if isinstance(expr, e.ObjectLiteral) and expr.type.kind is Kind.OBJECT:
        return dict(expr.members)
    if not isinstance(expr, e.MapLiteral):
        return None
    members = {name: e.unconverted(value) for key, value in expr.entries if (name := e.plain_text(key))}
    return members if len(members) == len(expr.entries) else None


def _converted(expr: e.Expr, target: Type) -> e.Expr:
    if fits(expr.type, target):
        return expr
    # Only a String that becomes a File? can turn out to be None.
    keeps_value = not (expr.type.optional or expr.type.kind is Kind.ANY or target.holds_paths)
    return e.Conversion(expr, at=expr.at, type=target.with_optional(False) if keeps_value else target)


def _reads_booleans(expr: e.Expr, target: Type) -> bool:
    """The specification lets the lines of a file become any primitives."""
    wants_booleans = target.kind is Kind.ARRAY and target.item.kind is Kind.BOOLEAN
    return wants_booleans and isinstance(expr, e.Apply) and expr.function == "read_lines"
