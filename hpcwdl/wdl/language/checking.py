"""Type checking: miniwdl's, with nodes that change what it accepts.

A checked expression turns into a class that can be loaded without this module, and so without the parser.
"""

from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from graphlib import TopologicalSorter
from typing import Any, TypeVar

from WDL import Error, Expr, StdLib, Tree, Type

from hpcwdl.errors import BadInput
from hpcwdl.wdl.language.expressions import Application, ArrayLiteral, Provided
from hpcwdl.wdl.language.functions import Library
from hpcwdl.wdl.language.operators import UNTYPED
from hpcwdl.wdl.language.provided import task_type
from hpcwdl.wdl.language.types import members_of, struct_of
from hpcwdl.wdl.language.versions import LENIENT

__all__ = ["Tree"]

K = TypeVar("K", bound=Hashable)
_OUTPUTS_ONLY = ("stdout", "stderr", "glob")
_OF_PRIMITIVES = ("prefix", "suffix", "quote", "squote", "sep", "write_lines")
# What these take a value for whose type is known only once it is there, like an Object's member.
_ASSUMED: dict[str, Type.Base] = {
    **dict.fromkeys(("_land", "_lor"), Type.Boolean()),
    "length": Type.Array(Type.Any()),
    "size": Type.File(),
}
_library = cache(Library)


def where(pos: Error.SourcePosition) -> str:
    return f"{pos.uri}:{pos.line}"


def in_order(needs: Mapping[K, Iterable[K]]) -> list[K]:
    """The keys as they are, unless one then comes before another that it needs."""
    position = {key: number for number, key in enumerate(needs)}
    if all(position[need] < position[key] for key in needs for need in needs[key]):
        return list(needs)
    return list(TopologicalSorter(needs).static_order())


def typecheck(document: Tree.Document) -> None:
    """Check a document whose imports are checked. Raises BadInput."""
    try:
        _typecheck(document)
    except Error.MultipleValidationErrors as errors:
        raise BadInput("\n".join(f"{where(error.pos)}: {error}" for error in errors.exceptions)) from None
    except (Error.ValidationError, Error.EvalError) as error:
        raise BadInput(f"{where(error.pos)}: {error}") from None


def _typecheck(document: Tree.Document) -> None:
    workflow, lenient = document.workflow, document.effective_wdl_version in LENIENT
    name = workflow.name if workflow else ""
    if lenient:
        _hide_shadowed_structs(document)
        if workflow:
            workflow.name = "(workflow)"  # so that a task or a call may have its name
    document.typecheck(check_quant=not lenient)
    for task in document.tasks:
        task.postinputs = [each for each in task.postinputs if not isinstance(each.expr, Provided)]
    if workflow:
        workflow.name = name
        workflow.complete_calls = True  # the inputs file may give what its calls leave out
        if workflow.outputs is None:
            as_written = sorted(workflow.effective_outputs, key=lambda output: output.info.pos.line)
            workflow.outputs = [_call_output(workflow, output.name) for output in as_written]


def _hide_shadowed_structs(document: Tree.Document) -> None:
    """In Cromwell a document's own struct wins over an imported one of the same name."""
    for entry in document.imports:
        assert entry.doc
        aliased = {name for name, _ in entry.aliases}
        for struct in entry.doc.struct_typedefs:
            if struct.name in document.struct_typedefs and struct.name not in aliased:
                entry.aliases.append((struct.name, f"{struct.name} of {entry.doc.pos.uri} in {id(entry)}"))


def _call_output(workflow: Tree.Workflow, name: str) -> Tree.Decl:
    assert workflow._type_env is not None
    reference = Expr.Ident(workflow.pos, name).infer_type(workflow._type_env, _library("1.0"))
    return Tree.Decl(workflow.pos, reference.type, name, reference)


def _become(expr: Expr.Base, plain: type[Expr.Base], type_env: Any) -> Type.Base:
    expr.__class__ = plain
    return expr._infer_type(type_env)


def _assume(expr: Expr.Base, wdl_type: Type.Base) -> None:
    if isinstance(expr.type, Type.Any) and not isinstance(expr, Expr.Null):
        expr._type = wdl_type.copy(optional=expr.type.optional)


def _comparable(one: Type.Base, other: Type.Base) -> bool:
    """Beyond what miniwdl compares: any two primitives, and arrays of Ints with arrays of Floats."""
    if isinstance(one, Type.Array) and isinstance(other, Type.Array):
        return {type(one.item_type), type(other.item_type)} == {Type.Int, Type.Float}
    return all(isinstance(side, (Type.String, Type.Boolean, Type.Int, Type.Float)) for side in (one, other))


class Apply(Expr.Apply):
    """A call of a function, checked against our library whichever one miniwdl passes."""

    version: str

    def _infer_type(self, type_env: Any) -> Type.Base:
        name = self.function_name
        if name in _OUTPUTS_ONLY and not isinstance(self._stdlib, StdLib.TaskOutputs):
            raise Error.ValidationError(self, f"{name}() is only for a task's output section")
        if name in _OF_PRIMITIVES and self.arguments:
            array = self.arguments[-1].type
            if isinstance(array, Type.Array) and isinstance(array.item_type, Type.Array):
                raise Error.ValidationError(self, f"{name}() cannot take {array}; flatten it")
        if name in _ASSUMED:
            for argument in self.arguments[: 1 if name == "size" else 2]:
                _assume(argument, _ASSUMED[name])
        if known := self._type_beyond_miniwdl():
            self.__class__ = Application  # type: ignore[assignment]
            return known
        kinds = {type(argument.type) for argument in self.arguments}
        if name in UNTYPED and Type.Any in kinds and not (Type.String in kinds and name.endswith("_add")):
            self.function_name = f"_untyped{name}"
        self._stdlib = _library(self.version)
        try:
            return _become(self, Application, type_env)
        except (AssertionError, IndexError):  # miniwdl does not count the arguments of min and max
            raise Error.ValidationError(self, f"{name}() cannot take these arguments") from None

    def _type_beyond_miniwdl(self) -> Type.Base | None:
        types = [argument.type for argument in self.arguments]
        if self.function_name in ("_eqeq", "_neq") and _comparable(*types):
            return Type.Boolean()
        if self.function_name == "_at" and isinstance(types[0], Type.Any):
            return types[0]
        if (
            self.function_name == "_at"
            and isinstance(types[0], Type.StructInstance)
            and self.version in LENIENT
        ):
            return members_of(types[0]).get(getattr(self.arguments[1].literal, "value", ""))
        return None


class IfThenElse(Expr.IfThenElse):
    """An if-then-else whose condition may have a type that is not yet known."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        _assume(self.condition, Type.Boolean())
        return _become(self, Expr.IfThenElse, type_env)


class Array(Expr.Array):
    """An array literal, which may not hold both strings and arrays."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        found = _become(self, ArrayLiteral, type_env)
        of_strings = isinstance(found, Type.Array) and isinstance(found.item_type, Type.String)
        if of_strings and any(isinstance(item.type, Type.Array) for item in self.items):
            raise Error.ValidationError(self, "an array cannot hold both strings and arrays")
        return found


class Map(Expr.Map):
    """A map literal. One whose values differ in type can still fill a struct or an Object."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        try:
            return _become(self, Expr.Map, type_env)
        except Error.IndeterminateType:
            names = [key.literal for key, _ in self.items if isinstance(key, Expr.String)]
            if len(names) < len(self.items) or not all(names):
                raise
            members = {name.value: value for name, (_, value) in zip(names, self.items, strict=True) if name}
            vars(self).update(members=members, struct_type_name=None, items=[])
            return _become(self, Expr.Struct, type_env)


class Struct(Expr.Struct):
    """A struct literal, whose type also coerces to an Object or a Map."""

    def _infer_type(self, type_env: Any) -> Type.Base:
        found = _become(self, Expr.Struct, type_env)
        return (
            struct_of(found.type_name, members_of(found)) if isinstance(found, Type.StructInstance) else found
        )


class Namesake(Tree.Decl):
    """An output with the name of another declaration. The name goes on meaning that other one."""

    def add_to_type_env(self, struct_types: Any, type_env: Any, collision_ok: bool = False) -> Any:
        super().add_to_type_env(struct_types, type_env, collision_ok=True)
        return type_env


class Task(Tree.Task):
    """A task whose `task` object has the members that hpcwdl provides."""

    def task_runtime_info_struct_type(self, *, output_section: bool = False) -> Type.StructInstance:
        return task_type(self.meta, self.parameter_meta, finished=output_section)
