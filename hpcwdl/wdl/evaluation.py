"""Computing the value of a formula."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json
from hpcwdl.store import outages
from hpcwdl.store.seen import NotFetched
from hpcwdl.store.values import FEW_ITEMS, ByIdentity
from hpcwdl.wdl.coercion import Convert, converter, floats_as_text
from hpcwdl.wdl.language import Error, Expr, Type, Value
from hpcwdl.wdl.language.functions import Files, Library
from hpcwdl.wdl.language.types import fits, members_of
from hpcwdl.wdl.language.values import Wrapped, key_text, unwrap, wrap
from hpcwdl.wdl.program import Declaration, Formula

_CONTAINERS = (Type.Array, Type.Map, Type.Pair, Type.StructInstance)


class Place(Files, Protocol):
    """The files around an evaluation."""

    formula: Formula  # the one being evaluated

    def declared(self, path: str, wdl_type: Type.Base) -> str | None:
        """The value of a File or Directory that is declared with this text."""


class _Environment:
    """As much of miniwdl's Bindings as expressions use."""

    def __init__(self, formula: Formula, values: Mapping[str, Json]) -> None:
        self.types = formula.needs
        self.values = values

    def __getitem__(self, name: str) -> object:
        return wrap(self.values[name], self.types[name])


class Evaluator:
    """Computes the values of formulas and declarations, with the files of one place."""

    def __init__(self, place: Place, remembers: bool = False) -> None:
        """With `remembers`, a long array is converted once for all the values that hold it."""
        self.place = place
        self._converted: ByIdentity[Json] | None = ByIdentity() if remembers else None
        self._libraries: dict[str, Library] = {}
        self._converters: dict[tuple[int, str], tuple[Type.Base, Convert]] = {}

    def evaluate(
        self, formula: Formula, values: Mapping[str, Json], what: str, check_paths: bool = False
    ) -> Json:
        """Raises ShardError, whose message names the file, the line and `what`.

        Paths in a value that is merely passed on are taken as they are, unless `check_paths` is set.
        """
        if formula.copies and not check_paths:
            return values[formula.copies]
        if (library := self._libraries.get(formula.version)) is None:
            library = self._libraries[formula.version] = Library(formula.version)
        library.files = self.place
        self.place.formula = formula
        try:
            result = formula.expr.eval(_Environment(formula, values), library)  # type: ignore[arg-type]
            return (
                self._convert(unwrap(result), formula.type)
                if check_paths
                else self._plain(result, formula.type)
            )
        except (Error.RuntimeError, ValueError, ShardError) as error:
            raise _explained(error, formula, what) from None

    def _plain(self, value: Value.Base, wdl_type: Type.Base) -> Json:
        """Converts only what must be, so that a large array is not copied for each struct that holds it."""
        if type(value) in (Value.String, Value.Int, Value.File):
            return self._convert(value.value, wdl_type)
        if isinstance(value, Wrapped) and fits(value.type, wdl_type):
            return value.plain
        if isinstance(value, (Value.Pair, Value.Struct)) and (members := members_of(wdl_type)):
            parts = (
                dict(zip(("left", "right"), value.value, strict=True))
                if isinstance(value, Value.Pair)
                else value.value
            )
            if parts.keys() == members.keys():
                return {name: self._plain(parts[name], member) for name, member in members.items()}
        if isinstance(wdl_type, Type.Array) and type(value) is Value.Array and _holds_containers(wdl_type):
            if value.value or not wdl_type.nonempty:
                return [self._plain(item, wdl_type.item_type) for item in value.value]
        elif isinstance(wdl_type, Type.Map) and type(value) is Value.Map and _holds_containers(wdl_type):
            key_type, item_type = wdl_type.item_type
            return {key_text(self._plain(k, key_type)): self._plain(v, item_type) for k, v in value.value}
        plain = unwrap(value)
        if self._converted and isinstance(value, Wrapped) and len(plain) > FEW_ITEMS:
            variant = id(wdl_type), self.place.formula
            return self._converted.get(plain, variant, lambda: self._convert(plain, wdl_type))
        return self._convert(plain, wdl_type)

    def _convert(self, value: Json, wdl_type: Type.Base) -> Json:
        version = self.place.formula.version
        if (key := (id(wdl_type), version)) not in self._converters:
            convert = converter(
                wdl_type,
                lambda path, path_type: self.place.declared(path, path_type),
                floats_as_text(version),
            )
            self._converters[key] = wdl_type, convert  # keeping the type keeps its id its own
        return self._converters[key][1](value)

    def declare(self, declarations: Iterable[Declaration], values: dict[str, Json]) -> None:
        """Add to `values` the declarations that it lacks."""
        for declaration in declarations:
            if (name := declaration.name) not in values:
                values[name] = declaration.formula and self.evaluate(declaration.formula, values, name)


def _holds_containers(wdl_type: Type.Base) -> bool:
    return any(isinstance(part, _CONTAINERS) for part in wdl_type.parameters)


def _explained(error: Exception, formula: Formula, what: str) -> ShardError:
    pos = getattr(error, "pos", None)
    where = f"{pos.uri}:{pos.line}" if pos else formula.where
    cause: BaseException = error
    while cause.__cause__ and not isinstance(cause, ShardError):  # miniwdl wraps whatever a function raises
        cause = cause.__cause__
    outages.reraise_outage(cause)  # it says nothing of the formula, which is to be evaluated again
    if isinstance(cause, NotFetched):
        return cause
    if isinstance(cause, ShardError):
        return ShardError(cause.error_type, f"{where}: {what}: {cause}")
    if isinstance(cause, OSError) and cause.filename:
        message = f"cannot read {cause.filename}: {cause.strerror}"
    elif isinstance(cause, Error.NullValue) and str(cause) == "Null value":
        message = f"{cause.node} has no value"
    else:
        message = str(cause) or "a value that it needs is not defined"
        node = getattr(error, "node", None)
        if isinstance(node, Expr.Apply) and node.function_name.startswith("read_"):
            message = f"{node}: {message}"
    return ShardError(ErrorType.EVALUATION, f"{where}: {what}: {message[:500]}")
