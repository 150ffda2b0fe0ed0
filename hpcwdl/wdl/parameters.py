"""The inputs that a user may give a task or workflow, and the names that they go by."""

import re
from collections.abc import Collection

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Json
from hpcwdl.wdl.language.program import Declaration, Task, Workflow, calls_in
from hpcwdl.wdl.language.types import Kind, Type, describe

_OVERRIDE = re.compile(r"(|.+\.)(runtime|requirements|hints)(\.\w+|)")


class Parameters:
    """The inputs that a user may give one task or workflow, with those of its calls."""

    def __init__(self, target: Task | Workflow) -> None:
        self.target = target
        self.inputs: dict[str, Declaration] = {}  # a call's inputs as CALL.NAME
        self.ambiguous: set[str] = set()  # those that have another type in another branch's call of that name
        self._closed: dict[str, str] = {}  # names that exist but may not be given, and why
        self._calls: set[str] = set()  # of tasks, each followed by a dot
        self._add(target, "")

    def _add(self, callee: Task | Workflow, path: str, closed: Collection[str] = ()) -> None:
        for name, declaration in callee.inputs.items():
            if name not in closed:
                self._offer(path + name, declaration)
        for node in callee.declarations if isinstance(callee, Task) else callee.body:
            if isinstance(node, Declaration) and not node.is_input:
                self._closed[path + node.written_name] = f"it is not in the input section of {callee.name}"
        if isinstance(callee, Task):
            self._calls.add(path)
            return
        for call in calls_in(callee.body):
            reasons = {}
            for name, declaration in call.callee.inputs.items():
                if name in call.inputs:
                    reasons[name] = f"the workflow sets it at {call.inputs[name].where}"
                elif not callee.nested_inputs and not declaration.required:
                    reasons[name] = f"{callee.name} does not allow nested inputs"
            self._closed |= {f"{path}{call.written_name}.{name}": reason for name, reason in reasons.items()}
            self._add(call.callee, f"{path}{call.written_name}.", reasons)

    def _offer(self, name: str, declaration: Declaration) -> None:
        """Where several branches have a call of one name, a value serves each that leaves the input unset."""
        if other := self.inputs.get(name):
            if len({describe(each.type.with_optional(False)) for each in (other, declaration)}) > 1:
                self.ambiguous.add(name)
            declaration = max(other, declaration, key=lambda each: (each.required, each.type.optional))
        self.inputs[name] = declaration

    def resolve(self, key: str) -> str | None:
        """The name in `inputs`, or [CALL.]runtime[.NAME] or [CALL.]hints[.NAME], that a key stands for."""
        for name in (key.removeprefix(f"{self.target.name}."), key):
            if name in self.inputs:
                return name
            if (match := _OVERRIDE.fullmatch(name)) and match[1] in self._calls:
                return f"{match[1]}{'hints' if match[2] == 'hints' else 'runtime'}{match[3]}"
        return None

    def why_unknown(self, key: str) -> str:
        name = key.removeprefix(f"{self.target.name}.")
        if name in self._closed:
            return f"cannot be given: {self._closed[name]}"
        if match := _OVERRIDE.fullmatch(name):
            calls = [call.removesuffix(".") for call in self._calls]
            return f"names no call of a task{did_you_mean(match[1].removesuffix('.'), calls)}"
        near = did_you_mean(name, list(self.inputs)) or did_you_mean(
            name.rpartition(".")[2], list(self.inputs)
        )
        return f"is not an input of {self.target.name}{near}"

    def required(self) -> list[str]:
        return [name for name, declaration in self.inputs.items() if declaration.required]

    def template(self, optional: bool = False) -> dict[str, Json]:
        """The required inputs, each with its type in place of a value.

        The optional ones come as comments, so that one that is left alone keeps its default.
        """
        prefix = f"{self.target.name}."
        skeleton = {prefix + name: _skeleton(self.inputs[name].type) for name in self.required()}
        for name, declaration in self.inputs.items() if optional else ():
            if not declaration.required and name not in self.ambiguous:
                default = f", default {declaration.formula.expr}" if declaration.formula else ""
                shape = _skeleton(declaration.type)
                has_members = any(each.members for each in (declaration.type, *declaration.type.parameters))
                skeleton[f"# {prefix}{name}"] = (
                    shape
                    if has_members and not default
                    else f"{declaration.type} (optional{default}){_choices(declaration.type)}"
                )
        return skeleton


def _skeleton(wdl_type: Type) -> Json:
    if wdl_type.kind is Kind.ARRAY:
        return [_skeleton(wdl_type.item)]
    if wdl_type.kind is Kind.MAP:
        return {str(wdl_type.key): _skeleton(wdl_type.item)}
    members = {name: _skeleton(member) for name, member in wdl_type.members.items()}
    return members or f"{wdl_type}{_choices(wdl_type)}"


def _choices(wdl_type: Type) -> str:
    if wdl_type.kind is Kind.ARRAY:
        return _choices(wdl_type.item)
    return f": {' | '.join(wdl_type.choices)}" if wdl_type.kind is Kind.ENUM else ""
