"""The records of a parsed document, before its names and types are checked."""

from msgspec import Struct

from hpcwdl.model import Json
from hpcwdl.wdl.language.expressions import Expr, Interpolation, Position
from hpcwdl.wdl.language.versions import Dialect

MAX_NESTING = 500  # of anything
MAX_SECTIONS = 100  # scatters and conditionals within each other
TOO_DEEP = f"a document may nest at most {MAX_NESTING} levels"


class Malformed(Exception):
    """The text cannot be read beyond this place."""

    def __init__(self, at: Position, message: str) -> None:
        super().__init__(message)
        self.at = at


class Node(Struct, eq=False):
    """A part of a document."""

    at: Position


class TypeNode(Node):
    """A type as it is written."""

    name: str
    parameters: "list[TypeNode]"
    nonempty: bool
    optional: bool


class DeclarationNode(Node):
    """Type name = value"""

    name: str
    type: TypeNode
    value: Expr | None
    is_env: bool = False


class NamedValue(Node):
    """A runtime attribute, a hint, a call's input or an enum's choice. The last two may lack a value."""

    name: str
    value: Expr | None


class OutputReference(Node):
    """`call.name` or `call.*` among the outputs of a draft-2 workflow."""

    name: str


class CallNode(Node):
    """call namespace.task as name after other { input: ... }"""

    callee: list[str]
    name: str
    after: list[str]
    inputs: list[NamedValue]
    says_input: bool  # it has the word `input:`


class ScatterNode(Node):
    """scatter (variable in items) { body }"""

    variable: str
    items: Expr
    body: "list[Statement]"


class IfNode(Node):
    """if (condition) { body } else { otherwise }. An `else if` is an IfNode alone in `otherwise`."""

    condition: Expr
    body: "list[Statement]"
    otherwise: "list[Statement] | None"


Statement = DeclarationNode | CallNode | ScatterNode | IfNode


class TaskNode(Node):
    """A task."""

    name: str
    inputs: list[DeclarationNode] | None  # None without an input section
    declarations: list[DeclarationNode]
    command: Interpolation
    outputs: list[DeclarationNode]
    runtime: list[NamedValue]  # or requirements
    hints: list[NamedValue]
    meta: dict[str, Json]
    parameter_meta: dict[str, Json]


class WorkflowNode(Node):
    """A workflow."""

    name: str
    inputs: list[DeclarationNode] | None
    body: list[Statement]
    outputs: list[DeclarationNode | OutputReference] | None
    hints: list[NamedValue]
    meta: dict[str, Json]


class StructNode(Node):
    """A struct's definition."""

    name: str
    members: list[DeclarationNode]


class EnumNode(Node):
    """An enum's definition."""

    name: str
    type: TypeNode | None  # of its values
    choices: list[NamedValue]


class ImportNode(Node):
    """import "uri" as namespace alias Theirs as Ours"""

    uri: str
    namespace: str
    aliases: list[tuple[str, str]]


class DocumentNode(Struct):
    """One file."""

    dialect: Dialect
    imports: list[ImportNode]
    types: list[StructNode | EnumNode]
    tasks: list[TaskNode]
    workflows: list[WorkflowNode]
