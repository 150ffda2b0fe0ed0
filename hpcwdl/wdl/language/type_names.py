"""A document's structs and enums, its own and those that it imports, and the types that it writes."""

import os
from typing import cast

from msgspec.structs import replace

from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language import types as t
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.evaluator import EvaluationError, ExpressionEvaluator
from hpcwdl.wdl.language.expression_checker import ExpressionChecker
from hpcwdl.wdl.language.library import Files
from hpcwdl.wdl.language.scopes import TaskScope
from hpcwdl.wdl.language.types import ANY, Kind, Type
from hpcwdl.wdl.language.versions import Dialect

MAX_MEMBERS = 20_000  # of a struct, with those of the structs in it
_SIMPLE = {str(each): each for each in (t.BOOLEAN, t.INT, t.FLOAT, t.STRING, t.FILE, t.DIRECTORY, t.OBJECT)}
_COMPOUND = {"Array": "Array[String]", "Map": "Map[String, Int]", "Pair": "Pair[File, File]"}
_LITERALS = (e.Constant, e.Interpolation, e.ArrayLiteral, e.PairLiteral, e.MapLiteral, e.ObjectLiteral)


class TypeNames:
    """Resolves the types of one document. `known` then has its structs and enums."""

    def __init__(self, dialect: Dialect, errors: Diagnostics, folder: str) -> None:
        self._dialect, self._errors, self._folder = dialect, errors, folder
        self.known: dict[str, Type] = {}
        self.is_complete = True  # else an import has failed, which may have had any name
        self._waiting: dict[str, syntax.StructNode | syntax.EnumNode] = {}
        self._begun: list[str] = []

    def add_import(self, node: syntax.ImportNode, theirs: dict[str, Type]) -> None:
        aliases = dict(node.aliases)
        for name in aliases.keys() - theirs.keys():
            self._errors.add_unknown(node.at, f"{node.uri} has no struct {name}", name, theirs)
        for name, wdl_type in theirs.items():
            alias = aliases.get(name, name)
            self._add(alias, wdl_type if alias == name else replace(wdl_type, name=alias), node.at)

    def add_own(self, nodes: list[syntax.StructNode | syntax.EnumNode]) -> None:
        for node in nodes:
            if node.name in self._waiting or node.name in _COMPOUND:
                self._errors.add(node.at, f"there is a type named {node.name} already")
            self._waiting[node.name] = node
        while self._waiting:
            self._define(next(iter(self._waiting.values())))

    def _add(self, name: str, wdl_type: Type, at: e.Position) -> None:
        """In Cromwell the last import wins, and a document's own struct wins over them all."""
        earlier = self.known.get(name)
        if earlier and not self._dialect.lenient and not _are_alike(earlier, wdl_type):
            self._errors.add(at, f"an import has another type named {name}; import it with `alias {name} as`")
        if not earlier or not _are_alike(earlier, wdl_type) or name in self._waiting:
            self.known[name] = wdl_type

    def _define(self, node: syntax.StructNode | syntax.EnumNode) -> None:
        if node.name in self._begun or len(self._begun) >= syntax.MAX_SECTIONS:
            cause = "holds itself" if node.name in self._begun else "is within too many other structs"
            self._errors.add(node.at, f"{node.name} {cause}")
            self.known[node.name] = ANY
            return
        self._begun.append(node.name)
        defined = self._struct(node) if isinstance(node, syntax.StructNode) else self._enum(node)
        self._begun.pop()
        self._add(node.name, defined, node.at)
        del self._waiting[node.name]

    def _struct(self, node: syntax.StructNode) -> Type:
        members: dict[str, Type] = {}
        for member in node.members:
            if member.name in members:
                self._errors.add(member.at, f"{node.name} has a member {member.name} already")
            if member.value:
                self._errors.add(member.value.at, "a struct's member cannot have a default")
            members[member.name] = self.resolve(member.type)
        pending = list(members.values())
        for each in pending:  # which grows meanwhile
            pending += each.parameters
            if len(pending) > MAX_MEMBERS:
                self._errors.add(node.at, f"a struct may hold at most {MAX_MEMBERS:,} members in all")
                return ANY
        return t.struct_of(node.name, members)

    def _enum(self, node: syntax.EnumNode) -> Type:
        checker, before = ExpressionChecker(self._dialect, self._errors, self.known), len(self._errors)
        values: dict[str, e.Expr] = {}
        for choice in node.choices:
            value = choice.value or e.Interpolation([choice.name], at=choice.at)
            if choice.name in values:
                self._errors.add(choice.at, f"{node.name} has a choice {choice.name} already")
            for part in e.descendants(value):
                if not isinstance(part, _LITERALS):
                    self._errors.add(part.at, "an enum's value must be written out, and not computed")
                    return ANY
                if isinstance(part, e.ObjectLiteral) and part.struct in self._waiting:
                    self._define(self._waiting[part.struct])
            values[choice.name] = checker.check(value, TaskScope({}))
        types = [value.type for value in values.values()]
        common = self.resolve(node.type) if node.type else t.common_type(types, lenient=False)
        mixes_text = common and common.kind is Kind.STRING and any(each.kind not in t.TEXTS for each in types)
        if not common or mixes_text:
            self._errors.add(node.at, f"{node.name} needs choices whose values are all of one type")
            return ANY
        values = {name: checker.coercer.coerce(value, common) for name, value in values.items()}
        if len(self._errors) > before:
            return ANY
        try:
            evaluate, files = ExpressionEvaluator().evaluate, cast(Files, _BesideDocument(self._folder))
            choices = {name: evaluate(v, {}, self._dialect, files) for name, v in values.items()}
        except EvaluationError as error:
            self._errors.add(error.expr.at, str(error))
            return ANY
        return Type(Kind.ENUM, name=node.name, choices=choices, known={"value": common})

    def resolve(self, node: syntax.TypeNode) -> Type:
        if node.nonempty and node.name != "Array":
            self._errors.add(node.at, "only an Array can have +")
        found = self._unqualified(node)
        return found if found is ANY else found.with_optional(node.optional)

    def _unqualified(self, node: syntax.TypeNode) -> Type:
        name, parameters = node.name, list(map(self.resolve, node.parameters))
        if name in _COMPOUND and len(parameters) != (1 if name == "Array" else 2):
            self._errors.add(node.at, f"write {name} with its types, like {_COMPOUND[name]}")
        elif name == "Array":
            return t.array_of(parameters[0], node.nonempty)
        elif name in _COMPOUND:
            return (t.map_of if name == "Map" else t.pair_of)(*parameters)
        elif parameters:
            self._errors.add(node.at, f"{name} takes no types in [ ]")
        elif name in _SIMPLE and self._dialect.has(name):
            return _SIMPLE[name]
        elif name in self._waiting or name in self.known:
            if name in self._waiting:
                self._define(self._waiting[name])
            return self.known[name]
        elif name in _SIMPLE:
            self._errors.add(node.at, self._dialect.lacks(name))
        elif self.is_complete:
            known = [*_SIMPLE, *_COMPOUND, *self.known, *self._waiting]
            self._errors.add_unknown(node.at, f"there is no type {name}", name, known)
        return ANY


def _are_alike(one: Type, other: Type) -> bool:
    if one.members and one.members.keys() == other.members.keys():
        same = one.members is other.members
        return same or all(t.describe(one.members[n]) == t.describe(other.members[n]) for n in one.members)
    return t.describe(one) == t.describe(other)


class _BesideDocument:
    """All that the literals of an enum need of their place."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def declared(self, path: str, wdl_type: Type) -> str:
        return path if "://" in path else os.path.normpath(os.path.join(self._folder, path))
