"""The records of an expression. The parser makes them, the checker gives them types, and nodes load them."""

import json
from collections.abc import Iterator, Sequence

from msgspec import Struct

from hpcwdl.wdl.language.types import ANY, Type

Position = tuple[int, int]  # line and column, each from 1
PRECEDENCE = {
    operator: level
    for level, operators in enumerate(["||", "&&", "== !=", "< <= > >=", "+ -", "* / %", "**"])
    for operator in operators.split()
}


class Expr(Struct, eq=False, kw_only=True):
    """An expression. Once it is checked, each of its values is a JSON value of its type."""

    at: Position
    type: Type = ANY

    def children(self) -> "Sequence[Expr]":
        return ()


class Constant(Expr):
    """A number, a Boolean, None or an enum's choice."""

    value: bool | int | float | str | None

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return f"{self.type.name}.{self.value}"
        return "None" if self.value is None else json.dumps(self.value)


class Placeholder(Expr):
    """~{...} in a string or a command."""

    operand: Expr
    options: dict[str, str]

    def children(self) -> Sequence[Expr]:
        return (self.operand,)

    def __str__(self) -> str:
        options = "".join(f'{name}="{value}" ' for name, value in self.options.items())
        return f"~{{{options}{self.operand}}}"


class Interpolation(Expr):
    """A string or a command: text, with its escapes decoded, and placeholders."""

    parts: list[str | Placeholder]
    is_command: bool = False

    def children(self) -> Sequence[Expr]:
        return [part for part in self.parts if not isinstance(part, str)]

    def __str__(self) -> str:
        return f'"{"".join(map(str, self.parts))}"'


class Name(Expr):
    """A declaration, a scatter's variable, or once it is checked a call's output, as `call.name`."""

    name: str

    def __str__(self) -> str:
        return as_written(self.name)


class Member(Expr):
    """owner.name"""

    owner: Expr
    name: str

    def children(self) -> Sequence[Expr]:
        return (self.owner,)

    def __str__(self) -> str:
        return f"{_within(self.owner)}.{self.name}"


class Subscript(Expr):
    """owner[index]"""

    owner: Expr
    index: Expr

    def children(self) -> Sequence[Expr]:
        return self.owner, self.index

    def __str__(self) -> str:
        return f"{_within(self.owner)}[{self.index}]"


class Apply(Expr):
    """A call of a function of the standard library."""

    function: str
    arguments: list[Expr]
    names: tuple[str, ...] = ()  # those in its arguments

    def children(self) -> Sequence[Expr]:
        return self.arguments

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


class Unary(Expr):
    """!, - or + before a value."""

    operator: str
    operand: Expr

    def children(self) -> Sequence[Expr]:
        return (self.operand,)

    def __str__(self) -> str:
        return self.operator + _within(self.operand)


class Binary(Expr):
    """An operator between two values."""

    operator: str
    left: Expr
    right: Expr

    def children(self) -> Sequence[Expr]:
        return self.left, self.right

    def __str__(self) -> str:
        level = PRECEDENCE[self.operator]
        return f"{_within(self.left, level)} {self.operator} {_within(self.right, level + 1)}"


class IfElse(Expr):
    """if condition then chosen else otherwise"""

    condition: Expr
    chosen: Expr
    otherwise: Expr

    def children(self) -> Sequence[Expr]:
        return self.condition, self.chosen, self.otherwise

    def __str__(self) -> str:
        return f"if {self.condition} then {self.chosen} else {self.otherwise}"


class ArrayLiteral(Expr):
    """[a, b]"""

    items: list[Expr]

    def children(self) -> Sequence[Expr]:
        return self.items

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


class PairLiteral(Expr):
    """(left, right)"""

    left: Expr
    right: Expr

    def children(self) -> Sequence[Expr]:
        return self.left, self.right

    def __str__(self) -> str:
        return f"({self.left}, {self.right})"


class MapLiteral(Expr):
    """{key: value}"""

    entries: list[tuple[Expr, Expr]]

    def children(self) -> Sequence[Expr]:
        return [part for entry in self.entries for part in entry]

    def __str__(self) -> str:
        return f"{{{', '.join(f'{key}: {value}' for key, value in self.entries)}}}"


class ObjectLiteral(Expr):
    """object {name: value}, or with a struct's name in front, a value of that struct."""

    members: list[tuple[str, Expr]]
    struct: str = ""

    def children(self) -> Sequence[Expr]:
        return [value for _, value in self.members]

    def __str__(self) -> str:
        return f"{self.struct or 'object'} {{{', '.join(f'{n}: {value}' for n, value in self.members)}}}"


class Conversion(Expr):
    """What the checker puts around a value that must take another type."""

    operand: Expr

    def children(self) -> Sequence[Expr]:
        return (self.operand,)

    def __str__(self) -> str:
        return str(self.operand)


def _within(expr: Expr, level: int = len(PRECEDENCE)) -> str:
    """In parentheses, if it binds less tightly than what it is part of."""
    expr = unconverted(expr)
    is_loose = isinstance(expr, IfElse) or (isinstance(expr, Binary) and PRECEDENCE[expr.operator] < level)
    return f"({expr})" if is_loose else str(expr)


def as_written(name: str) -> str:
    """Without the mark, such as `2:`, that tells a name in one branch of an if from that in another."""
    return name.rpartition(":")[2]


def unconverted(expr: Expr) -> Expr:
    while isinstance(expr, Conversion):
        expr = expr.operand
    return expr


def plain_text(expr: Expr) -> str | None:
    """The text of a string that has no placeholders."""
    expr = unconverted(expr)
    if isinstance(expr, Interpolation) and not expr.children():
        return "".join(map(str, expr.parts))
    return None


def descendants(expr: Expr) -> Iterator[Expr]:
    """An expression and all beneath it."""
    pending = [expr]
    while pending:
        yield (node := pending.pop())
        pending += node.children()


def names_in(expr: Expr) -> dict[str, Type]:
    return {node.name: node.type for node in descendants(expr) if isinstance(node, Name)}
