"""Which names an expression can see, and with which types."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hpcwdl.wdl.language.types import Type

Missing = tuple[str, str, Iterable[str]] | None


class TaskScope:
    """The names within a task."""

    def __init__(self, names: dict[str, Type], reads_outputs: bool = False) -> None:
        self._names, self.reads_outputs = names, reads_outputs

    def find(self, name: str) -> tuple[str, Type] | None:
        return (name, self._names[name]) if name in self._names else None

    def why_missing(self, name: str, member: str) -> Missing:
        return f"{name} is not declared", name, self._names


class Binding(NamedTuple):
    """What a name in a workflow stands for."""

    names: tuple[str, ...]  # in the program. Only a call has several: one for each branch of an if
    type: Type | None  # None for a call, which is no value
    is_sound: bool = True  # else it is a call of something unknown, and may have any outputs


class WorkflowScope:
    """The names of a workflow's body or of a section in it. Those of inner sections are among them."""

    reads_outputs = False

    def __init__(self, outer: "WorkflowScope | None" = None) -> None:
        self.outer = outer
        self.own: dict[str, Binding] = {}
        self.variables: dict[str, Binding] = {}  # of a scatter, which are not seen outside it
        self.hidden: dict[str, Binding] = {}  # those of the other branch of its if

    def _outwards(self) -> Iterator["WorkflowScope"]:
        scope: WorkflowScope | None = self
        while scope:
            yield scope
            scope = scope.outer

    def binding(self, name: str) -> Binding | None:
        for scope in self._outwards():
            if found := scope.variables.get(name) or scope.own.get(name):
                return found
            if name in scope.hidden:
                break
        return None

    def find(self, name: str) -> tuple[str, Type] | None:
        found = self.binding(name)
        return (found.names[0], found.type) if found and found.type else None

    def names(self) -> Iterator[str]:
        return (name for scope in self._outwards() for name in (*scope.variables, *scope.own))

    def why_missing(self, name: str, member: str) -> Missing:
        if not (call := self.binding(name)):
            return f"{name} is not declared", name, (each for each in self.names() if each != name)
        if not call.is_sound:
            return None
        outputs = [each.partition(".")[2] for each in self.names() if each.startswith(f"{name}.")]
        if member:
            return f"the call {name} has no output {member}", member, outputs
        return f"{name} is a call; name one of its outputs, like {name}.{next(iter(outputs), 'NAME')}", "", ()
