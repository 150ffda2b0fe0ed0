"""Giving each expression its type, and the conversions that its value needs."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec.structs import replace

from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import types as t
from hpcwdl.wdl.language.coercer import Coercer
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.operators import ORDERINGS
from hpcwdl.wdl.language.scopes import Missing
from hpcwdl.wdl.language.signatures import OUTPUTS_ONLY, SIGNATURES, Signature, SignatureMatch
from hpcwdl.wdl.language.syntax import MAX_NESTING, TOO_DEEP
from hpcwdl.wdl.language.types import ANY, Kind, Type
from hpcwdl.wdl.language.versions import Dialect

_CONSTANT_TYPES = {bool: t.BOOLEAN, int: t.INT, float: t.FLOAT, type(None): t.NONE}
_INT_RANGE = range(-(1 << 63), 1 << 63)


class Scope(Protocol):
    """The names that an expression can see."""

    reads_outputs: bool  # it is in a task's output section

    def find(self, name: str) -> tuple[str, Type] | None:
        """What the program calls a declaration or `call.output`, and its type as seen from here."""

    def why_missing(self, name: str, member: str) -> Missing:
        """A message, the unknown word and those that may be meant. None if an earlier error explains it."""


class ExpressionChecker:
    """Checks the expressions of one document. One with an error gets the type Any, which fits anywhere."""

    _scope: Scope

    def __init__(self, dialect: Dialect, errors: Diagnostics, types: dict[str, Type]) -> None:
        """`types` has the document's structs and enums."""
        self._dialect, self._lenient, self._errors, self._types = dialect, dialect.lenient, errors, types
        self.coercer = Coercer(dialect, errors)
        self.if_run: Diagnostics | None = None  # while a task is checked
        self._depth = 0
        self._in_placeholder = False

    def check(self, expr: e.Expr, scope: Scope) -> e.Expr:
        self._scope = scope
        return self._check(expr)

    def _check(self, expr: e.Expr) -> e.Expr:
        if self._depth >= MAX_NESTING:
            return self._fail(expr, TOO_DEEP)
        self._depth += 1
        checked: e.Expr = getattr(self, _METHODS[type(expr)])(expr)
        self._depth -= 1
        return checked

    def _fail(self, expr: e.Expr, message: str = "") -> e.Expr:
        if message:
            self._errors.add(expr.at, message)
        return e.Constant(None, at=expr.at)

    def _fail_if_run(self, expr: e.Expr, message: str) -> e.Expr:
        """Cromwell finds these only by running a task, so libraries have them in tasks that nobody calls."""
        (self.if_run if self._lenient and self.if_run is not None else self._errors).add(expr.at, message)
        return self._fail(expr)

    def require(self, feature: str, at: e.Position) -> None:
        if not self._dialect.has(feature):
            self._errors.add(at, self._dialect.lacks(feature))

    def _constant(self, expr: e.Constant) -> e.Expr:
        if expr.value is None and self._scope.find("None"):
            return self._name(e.Name("None", at=expr.at))
        expr.type = _CONSTANT_TYPES[type(expr.value)]
        if (type(expr.value) is int and expr.value not in _INT_RANGE) or expr.value in (math.inf, -math.inf):
            return self._fail(expr, f"{str(expr.value)[:30]} is too large for an Int or a Float")
        return expr

    # Strings.

    def _interpolation(self, expr: e.Interpolation) -> e.Expr:
        for part in (part for part in expr.parts if isinstance(part, e.Placeholder)):
            self._check(part)
            operand = part.operand
            if operand.type.kind is not Kind.ARRAY or "sep" in part.options:
                continue
            if self._lenient and not expr.is_command:  # Cromwell writes it as ["a", "b"]
                part.operand = e.Conversion(operand, at=operand.at)
            elif not (self._lenient and operand.type.optional):
                self._fail_if_run(operand, f'{operand} is an array; put sep=" " in front to join its items')
        expr.type = t.STRING
        return expr

    def _placeholder(self, expr: e.Placeholder) -> e.Expr:
        outer, self._in_placeholder = self._in_placeholder, True
        operand = self._check(expr.operand)
        self._in_placeholder = outer
        expr.operand, expr.type = self.coercer.as_is(operand), t.STRING
        given, options = operand.type, expr.options
        if given.kind is not Kind.ANY and not self._lenient:
            if "sep" in options and given.kind is not Kind.ARRAY:
                self._fail(operand, f"sep= takes an array, not {given}")
            if options.keys() & {"true", "false"} and given.kind is not Kind.BOOLEAN:
                self._fail(operand, f"true= and false= take a Boolean, not {given}")
        return expr

    # Names and what they hold.

    def _name(self, expr: e.Name, member: str = "") -> e.Expr:
        if found := self._scope.find(expr.name):
            expr.name, expr.type = found
            return expr
        if missing := self._scope.why_missing(expr.name, member):
            self._errors.add_unknown(expr.at, *missing)
        return self._fail(expr)

    def _member(self, expr: e.Member) -> e.Expr:
        if (qualified := self._qualified(expr)) is not None:
            return qualified
        if isinstance(expr.owner, e.Name):
            expr.owner = self._name(expr.owner, expr.name)
        else:
            expr.owner = self._check(expr.owner)
        owner = expr.owner.type
        is_read = isinstance(expr.owner, (e.Apply, e.Subscript))  # read_object gives a Map of strings
        if owner.kind is Kind.OBJECT:
            expr.type = owner.known.get(expr.name, t.NONE if owner.null_safe else ANY)
        elif owner.kind is Kind.ANY:
            expr.type = ANY.with_optional(owner.optional)
        elif owner.kind is Kind.MAP and (self._lenient or is_read):
            expr.type = owner.item
        elif expr.name not in owner.members:
            self._errors.add_unknown(expr.at, f"{owner} has no member {expr.name}", expr.name, owner.members)
            return self._fail(expr)
        elif owner.optional and not self._lenient:
            return self._fail(expr.owner, f"{expr.owner} may be None; take it out with select_first")
        else:
            expr.type = owner.members[expr.name]
        return expr

    def _qualified(self, expr: e.Member) -> e.Expr | None:
        """Where the dots are part of a name: that of a call's output or of an enum's choice."""
        names, owner = [expr.name], expr.owner
        while isinstance(owner, e.Member) and len(names) < MAX_NESTING:
            names.append(owner.name)
            owner = owner.owner
        if not isinstance(owner, e.Name):
            return None
        if found := self._scope.find(".".join([owner.name, *reversed(names)])):
            return e.Name(found[0], at=owner.at, type=found[1])
        enum = self._types.get(owner.name)
        if not enum or enum.kind is not Kind.ENUM or names[1:] or self._scope.find(owner.name):
            return None
        if expr.name not in enum.choices:
            message = f"{owner.name} has no choice {expr.name}"
            self._errors.add_unknown(expr.at, message, expr.name, enum.choices)
        return e.Constant(expr.name, at=owner.at, type=enum)

    def _subscript(self, expr: e.Subscript) -> e.Expr:
        expr.owner, index = self._check(expr.owner), self._check(expr.index)
        owner, name = expr.owner.type, e.plain_text(index)
        if owner.kind is Kind.STRUCT and self._lenient and name in owner.members:
            return e.Member(expr.owner, name, at=expr.at, type=owner.members[name])
        if owner.kind is Kind.ANY:
            expr.index, expr.type = index, ANY.with_optional(owner.optional)
        elif owner.kind in (Kind.ARRAY, *t.MAPPINGS):
            key = t.INT if owner.kind is Kind.ARRAY else owner.key
            is_text = key.kind in t.TEXTS and t.coerces(index.type, key, self._lenient)
            expr.index = self.coercer.as_is(index) if is_text else self.coercer.coerce(index, key)
            expr.type = t.NONE if owner.null_safe else owner.item
        else:
            return self._fail(expr.owner, f"{expr.owner} is {owner}, and only an array or a Map takes [ ]")
        return expr

    # Functions.

    def _apply(self, expr: e.Apply) -> e.Expr:
        name, arguments = expr.function, list(map(self._check, expr.arguments))
        if name not in SIGNATURES:
            self._errors.add_unknown(expr.at, f"there is no function {name}", name, SIGNATURES)
            return self._fail(expr)
        self.require(f"{name}()", expr.at)
        if name in OUTPUTS_ONLY and not self._scope.reads_outputs:
            return self._fail_if_run(expr, f"{name}() is only for a task's output section")
        if name == "read_tsv" and len(arguments) == 2 and getattr(arguments[1], "value", None) is not True:
            if getattr(arguments.pop(), "value", None) is not False:
                return self._fail(expr, "without a list of names, read_tsv takes a plain true or false")
        elif name == "select_first" and len(arguments) == 2 and arguments[0].type.kind is Kind.ARRAY:
            item = self._common([arguments[0].type.item, arguments[1].type], expr, else_text=True)
            arguments[0] = self.coercer.coerce(arguments[0], t.array_of(item.with_optional()))
        if not (found := self._signature(expr, [argument.type for argument in arguments])):
            return self._fail(expr)
        signature, match = found
        for number, (argument, parameter) in enumerate(zip(arguments, signature.parameters, strict=True)):
            takes_any = (
                name in ("length", "size", "contains_key", "join_paths") and argument.type.kind is Kind.ANY
            )
            if takes_any and not (name == "length" and argument.type.name):
                continue
            arguments[number] = self.coercer.convert(argument, match.taken(parameter))
        expr.arguments, expr.type = arguments, match.result(signature.result)
        if name in ("min", "max") and any(argument.type.kind is Kind.ANY for argument in arguments):
            expr.type = ANY
        expr.names = tuple(e.names_in(expr))
        return expr

    def _signature(self, expr: e.Apply, given: list[Type]) -> tuple[Signature, SignatureMatch] | None:
        signatures = [each for each in SIGNATURES[expr.function] if self._lenient or not each.only_lenient]
        too_new = []
        for signature in (each for each in signatures if len(each.parameters) == len(given)):
            match = SignatureMatch(expr.function, self._lenient)
            if all(map(match.takes, signature.parameters, given)):
                if self._dialect.has(signature.feature):
                    return signature, match
                too_new.append(signature.feature)
        forms = " or ".join(str(each) for each in signatures if self._dialect.has(each.feature))
        refusal = f"{expr.function}() cannot take ({', '.join(map(str, given))}); it takes {forms}"
        self._fail(expr, self._dialect.lacks(too_new[0]) if too_new else refusal)
        return None

    # Operators.

    def _unary(self, expr: e.Unary) -> e.Expr:
        operand = self._check(expr.operand)
        expr.type = t.BOOLEAN if expr.operator == "!" else _number_type([operand.type])
        expr.operand = self.coercer.coerce(operand, expr.type)
        return expr

    def _binary(self, expr: e.Binary) -> e.Expr:
        self.require(expr.operator, expr.at)
        expr.left, expr.right = self._check(expr.left), self._check(expr.right)
        sides = expr.left.type, expr.right.type
        if expr.operator in ("&&", "||"):
            expr.left, expr.right = (self.coercer.coerce(side, t.BOOLEAN) for side in expr.children())
            result: Type | None = t.BOOLEAN
        elif expr.operator in ("==", "!="):
            result = self._equality(expr)
        elif expr.operator in ORDERINGS:
            result = t.BOOLEAN if self._are_ordered(*sides) else None
        elif result := self._arithmetic(expr.operator, *sides):
            expr.left, expr.right = map(self.coercer.as_is, expr.children())
            if result.kind is Kind.STRING and not result.optional:
                expr.left, expr.right = map(_empty_for_none, expr.children())
        if result is None:
            advice = "; use select_first on what may be None" * any(side.optional for side in sides)
            return self._fail(expr, f"{expr.operator} cannot take {sides[0]} and {sides[1]}{advice}")
        expr.type = result
        return expr

    def _equality(self, expr: e.Binary) -> Type | None:
        one, other = expr.left.type, expr.right.type
        kinds = {one.kind, other.kind}
        if Kind.ANY in kinds or kinds <= {Kind.STRING, Kind.BOOLEAN, *t.NUMBERS}:
            return t.BOOLEAN
        common = t.common_type([one, other], lenient=False)
        if common and not kinds.issubset(t.PRIMITIVES):
            expr.left, expr.right = (self.coercer.convert(side, common) for side in expr.children())
        return common and t.BOOLEAN

    def _are_ordered(self, one: Type, other: Type) -> bool:
        kinds = {one.kind, other.kind} - {Kind.ANY}
        if (one.optional or other.optional) and not self._lenient and Kind.ANY not in (one.kind, other.kind):
            return False
        return kinds.issubset(t.NUMBERS) or kinds in ({Kind.STRING}, {Kind.BOOLEAN})

    def _arithmetic(self, operator: str, one: Type, other: Type) -> Type | None:
        sides = one, other
        may_be_none = one.optional or other.optional
        # Cromwell makes a sum with None into None, and so does a placeholder.
        passes_none = operator == "+" and (self._lenient or self._in_placeholder)
        if operator == "+" and Kind.STRING in (one.kind, other.kind):
            are_texts = all(t.coerces(side, t.STRING.with_optional(), self._lenient) for side in sides)
            # Documents written for miniwdl add to a String? anywhere, and count on None being empty.
            added = other if one.kind is Kind.STRING else one
            allowed = passes_none or not added.optional
            return t.STRING.with_optional(may_be_none and passes_none) if are_texts and allowed else None
        result = _number_type(sides)
        if result is not ANY and not all(t.coerces(side, result, self._lenient) for side in sides):
            return None
        return result.with_optional(may_be_none and passes_none)

    def _if_else(self, expr: e.IfElse) -> e.Expr:
        condition = self._check(expr.condition)
        expr.condition = self.coercer.coerce(condition, t.BOOLEAN.with_optional(self._lenient))
        branches = self._check(expr.chosen), self._check(expr.otherwise)
        expr.type, (expr.chosen, expr.otherwise) = self._unified(branches, expr, else_text=False)
        return expr

    # Literals.

    def _common(self, types: Sequence[Type], expr: e.Expr, else_text: bool) -> Type:
        if any(each.kind is Kind.ANY and not each.optional for each in types):
            return t.ONE_OR_MANY if t.ONE_OR_MANY in types else ANY
        if not (common := t.common_type(types, self._lenient, else_text)):
            self._fail(
                expr, f"{' and '.join(list(dict.fromkeys(map(str, types)))[:4])} have no type in common"
            )
        return common or ANY

    def _unified(self, parts: Sequence[e.Expr], expr: e.Expr, else_text: bool) -> tuple[Type, list[e.Expr]]:
        common = self._common([part.type for part in parts], expr, else_text)
        return common, [self.coercer.convert(part, common) for part in parts]

    def _array(self, expr: e.ArrayLiteral) -> e.Expr:
        item, expr.items = self._unified(list(map(self._check, expr.items)), expr, else_text=True)
        expr.type = t.array_of(item, nonempty=bool(expr.items))
        return expr

    def _pair(self, expr: e.PairLiteral) -> e.Expr:
        expr.left, expr.right = self._check(expr.left), self._check(expr.right)
        expr.type = t.pair_of(expr.left.type, expr.right.type)
        return expr

    def _map(self, expr: e.MapLiteral) -> e.Expr:
        keys, values = ([self._check(entry[side]) for entry in expr.entries] for side in (0, 1))
        names = [name for key in keys if (name := e.plain_text(key)) is not None]
        common = t.common_type([value.type for value in values], lenient=False, else_text=True)
        if values and len(set(names)) == len(keys) and (not common or common.kind is Kind.ANY):
            # With values that differ in type it can still fill a struct or an Object.
            return _object_of(list(zip(names, values, strict=True)), expr.at)
        key, keys = self._unified(keys, expr, else_text=False)
        item, values = self._unified(values, expr, else_text=True)
        expr.entries, expr.type = list(zip(keys, values, strict=True)), t.map_of(key, item)
        return expr

    def _object(self, expr: e.ObjectLiteral) -> e.Expr:
        members: dict[str, e.Expr] = {}
        for name, value in expr.members:
            if name in members:
                self._fail(value, f"the member {name} is given twice")
            members[name] = self._check(value)
        literal = _object_of(list(members.items()), expr.at)
        if not expr.struct:
            return literal
        self.require("a struct literal", expr.at)
        struct = self._types.get(expr.struct)
        if not struct or struct.kind is not Kind.STRUCT:
            self._errors.add_unknown(expr.at, f"there is no struct {expr.struct}", expr.struct, self._types)
            return self._fail(expr)
        for name in members.keys() - struct.members.keys():
            self._errors.add_unknown(members[name].at, f"{struct} has no member {name}", name, struct.members)
        return self.coercer.coerce(replace(literal, struct=expr.struct), struct)


_METHODS = {
    e.Constant: "_constant",
    e.Interpolation: "_interpolation",
    e.Placeholder: "_placeholder",
    e.Name: "_name",
    e.Member: "_member",
    e.Subscript: "_subscript",
    e.Apply: "_apply",
    e.Unary: "_unary",
    e.Binary: "_binary",
    e.IfElse: "_if_else",
    e.ArrayLiteral: "_array",
    e.PairLiteral: "_pair",
    e.MapLiteral: "_map",
    e.ObjectLiteral: "_object",
}


def _object_of(members: list[tuple[str, e.Expr]], at: e.Position) -> e.ObjectLiteral:
    return e.ObjectLiteral(members, at=at, type=t.object_of({name: value.type for name, value in members}))


def _empty_for_none(expr: e.Expr) -> e.Expr:
    return e.Placeholder(expr, {}, at=expr.at, type=t.STRING) if expr.type.optional else expr


def _number_type(types: Iterable[Type]) -> Type:
    kinds = {each.kind for each in types}
    return ANY if Kind.ANY in kinds else t.FLOAT if Kind.FLOAT in kinds else t.INT
