"""Expression nodes that follow the specification, or Cromwell, where miniwdl's are stricter."""

import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

from WDL import Error, Expr, Type, Value

from hpcwdl.wdl.language.types import Object, Untold
from hpcwdl.wdl.language.values import Wrapped, WrappedMap, as_text, coerce, unwrap, wrap

_ESCAPE = re.compile(r"\\([0-7]{3}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("\\\"'~$ntrbfav\n", [*"\\\"'~$\n\t\r\b\f\a\v", ""], strict=True))
_SURROGATES = range(0xD800, 0xE000)


def unescape(text: str) -> str:
    """Decode a string literal. An unknown escape stays as it is: patterns like "\\.bam$" are everywhere."""

    def decode(match: re.Match[str]) -> str:
        code = match[1]
        if len(code) == 1:
            return _ESCAPED.get(code, match[0])
        number = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
        if number > sys.maxunicode or number in _SURROGATES:
            raise ValueError(f"{match[0]} is not a character")
        return chr(number)

    return _ESCAPE.sub(decode, text)


class Text(Expr.String):
    """A string or command whose literal parts are final, between a first and a last part that are quotes."""

    def _eval(self, env: Any, stdlib: Any) -> Value.String:
        parts = self.parts[1:-1]
        return Value.String("".join([p if isinstance(p, str) else p.eval(env, stdlib).value for p in parts]))


class ArrayLiteral(Expr.Array):
    """An array written out, whose numbers among strings become text as the document's version has it."""

    def _eval(self, env: Any, stdlib: Any) -> Value.Array:
        assert isinstance(self.type, Type.Array)
        kind = self.type.item_type
        return Value.Array(
            kind, [coerce(item.eval(env, stdlib), kind, stdlib.wdl_version) for item in self.items]
        )


class Application(Expr.Apply):
    """A call of a function or an operator.

    A function remembers its latest result, so that `keys(table)[i]` in a scatter lists the keys once.
    """

    names: tuple[str, ...] | None = None  # those in a function's arguments
    _latest: tuple[list[object], Value.Base] | None = None

    def _eval(self, env: Any, stdlib: Any) -> Value.Base:
        if self.names is None:
            return self._apply(env, stdlib)
        given = [stdlib.files, *(env.values[name] for name in self.names)]
        if not (self._latest and all(map(operator.is_, given, self._latest[0]))):
            result = self._apply(env, stdlib)
            if isinstance(result, (Value.Array, Value.Map)) and not isinstance(result, Wrapped):
                result = wrap(unwrap(result), self.type)
            self._latest = given, result
        return self._latest[1]

    def _apply(self, env: Any, stdlib: Any) -> Value.Base:
        try:
            return super()._eval(env, stdlib)
        except Exception as error:
            if getattr(error, "node", self) is self:  # and not one of its arguments
                for argument in self.arguments:
                    if isinstance(argument.eval(env, stdlib), Value.Null):
                        raise Error.NullValue(argument) from None
            raise


class Placeholder(Expr.Placeholder):
    """A placeholder that allows `true=` alone, `sep=` for a single value, and a type not yet known."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        if "true" in self.options or "false" in self.options:
            self.options = {"true": "", "false": "", **self.options}
        if isinstance(self.expr.type, Type.Any) or ("sep" in self.options and not self._check_quant):
            return Type.String()
        return super()._infer_type(type_env)

    def _eval(self, env: Any, stdlib: Any) -> Value.String:
        try:
            value = unwrap(self.expr.eval(env, stdlib))
        except Error.NullValue:  # the specification makes an error that None caused an empty string
            value = None
        if value is None:
            return Value.String(self.options.get("default", ""))
        if isinstance(value, list) and "sep" in self.options:
            return Value.String(self.options["sep"].join(as_text(item, stdlib.wdl_version) for item in value))
        text = as_text(value, stdlib.wdl_version)
        if self._check_quant and (misfit := self._misfit_option(value)):
            raise ValueError(f"the option {misfit}= cannot take {text[:60]}")
        return Value.String(self.options.get(text, text) if isinstance(value, bool) else text)

    def _misfit_option(self, value: object) -> str | None:
        """For a value whose type could not be checked beforehand."""
        misfits = {
            "sep": True,
            "true": not isinstance(value, bool),
            "default": isinstance(value, (list, dict)),
        }
        return next((name for name in self.options if misfits.get(name)), None)


class Get(Expr.Get):
    """A member access that also reaches into an Object, and into what read_json gives."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        try:
            found = super()._infer_type(type_env)
            return Type.Any() if isinstance(found, Untold) else found
        except Error.NoSuchMember as error:
            if error.node is not self:
                raise
            owner, name = self.expr.type, str(self.member)
            if isinstance(owner, Object):
                return owner.known.get(name) or Type.Any(null=owner.null_safe)
            if isinstance(owner, Type.Any):
                return owner
            # miniwdl types what read_object gives as a Map, and Cromwell takes any Map for an Object.
            if isinstance(owner, Type.Map) and (isinstance(self.expr, Expr.Apply) or not self._check_quant):
                return owner.item_type[1]
            if name in getattr(owner, "members", ()):
                return owner.members[name]  # type: ignore[attr-defined,no-any-return]
            raise

    def _eval(self, env: Any, stdlib: Any) -> Value.Base:
        owner = self.expr.eval(env, stdlib)
        if not self.member:
            return owner
        if isinstance(owner, Value.Pair):
            return owner.value[self.member == "right"]
        if isinstance(owner, Value.Struct) and self.member in owner.value:
            return owner.value[self.member]
        members = owner.plain if isinstance(owner, WrappedMap) else unwrap(owner)
        if isinstance(members, dict) and self.member in members:
            return wrap(members[self.member], self.type)
        if self.type.optional:
            return Value.Null()
        if members is None:
            raise Error.NullValue(self.expr)
        raise Error.EvalError(self, f"{self.expr} has no member {self.member}")


class Provided(Expr.Null):
    """Stands for a value that hpcwdl provides on the node."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        return Type.Any()


def names_in(expr: Expr.Base) -> dict[str, Type.Base]:
    return {node.name: node.type for node in descendants(expr) if isinstance(node, Expr.Ident)}


def descendants(expr: Expr.Base) -> Iterator[Expr.Base]:
    """An expression and all beneath it."""
    pending: list[Any] = [expr]
    while pending:
        yield (node := pending.pop())
        pending.extend(node.children)
