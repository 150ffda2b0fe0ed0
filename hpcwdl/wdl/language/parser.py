"""From a document's text to its records, by the grammar in wdl.lark."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, UnexpectedToken

from hpcwdl.model import Json
from hpcwdl.readers.pasted import paste_advice
from hpcwdl.wdl.language import expressions as e
from hpcwdl.wdl.language import strings, syntax
from hpcwdl.wdl.language.lexer import ENDS_TOO_SOON, Lexer
from hpcwdl.wdl.language.syntax import Malformed
from hpcwdl.wdl.language.versions import DIALECTS, VERSIONS

_VERSION = re.compile(r"(?:\s|#[^\n]*\n)*version(?:\s|#[^\n]*\n)+([^\s#]+)")
_CONSTANTS = {"TRUE": True, "FALSE": False, "NONE": None, "NULL": None}
_LONGEST_NUMBER = 400  # characters
_EXPECTED = {"NAME": "a name", "PLAIN_STRING": "a string", "_THEN": "then", "_ELSE": "else", "_IN": "in"}
_MOST_EXPECTED = 3


def parse(text: str) -> syntax.DocumentNode:
    """One document, without its imports. Raises Malformed."""
    declared = _VERSION.match(text)
    dialect = DIALECTS.get(declared[1] if declared else "draft-2")
    grammar, marks = _grammar()
    parser = grammar.parse_interactive("")
    lexer = Lexer(text, dialect or DIALECTS["draft-2"], marks, parser.choices)
    if dialect is None:
        assert declared
        known = f"{', '.join(VERSIONS[:-1])} or {VERSIONS[-1]}"
        message = f"WDL version {declared[1][:40]} is not supported; use {known}"
        raise Malformed(lexer.position(declared.start(1)), message)
    try:
        for token in lexer.tokens(declared.end() if declared else 0):
            parser.feed_token(token)
        elements: list[Any] = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise Malformed(lexer.position(len(text.rstrip())), ENDS_TOO_SOON) from None
        message = _syntax_error(text[error.token.start_pos :][:40], error.expected, marks, bool(declared))
        raise Malformed(_at(error.token), message) from None
    if not (elements or declared):
        raise Malformed((1, 1), "the document is empty")
    return syntax.DocumentNode(
        dialect,
        [each for each in elements if isinstance(each, syntax.ImportNode)],
        [each for each in elements if isinstance(each, (syntax.StructNode, syntax.EnumNode))],
        [each for each in elements if isinstance(each, syntax.TaskNode)],
        [each for each in elements if isinstance(each, syntax.WorkflowNode)],
    )


def _syntax_error(rest: str, expected: Collection[str], marks: dict[str, str], has_version: bool) -> str:
    words = _EXPECTED | {name: f"`{mark}`" for mark, name in marks.items()}
    advice = "" if has_version else " (with no `version` line it is read as draft-2)"
    if "QUOTE" in expected:
        advice += "; expected a value"
    elif len(expected) <= _MOST_EXPECTED and all(name in words for name in expected):
        advice += f"; expected {' or '.join(sorted(words[name] for name in expected))}"
    found = rest.partition("\n")[0].strip()
    return f"syntax error at {found!r}{paste_advice(rest[:3]) or advice}"


@cache
def _grammar() -> tuple[Lark, dict[str, str]]:
    """The parser, and its name for each mark. Building its tables takes longer than most documents do."""
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hpcwdl")
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    grammar = Lark(
        Path(__file__).with_name("wdl.lark").read_text(),
        start="document",
        parser="lalr",
        lexer="basic",
        transformer=_TreeBuilder(),
        cache=os.access(folder, os.W_OK) and f"{folder}/grammar",
    )
    return grammar, {terminal.pattern.value: terminal.name for terminal in grammar.terminals}


def _at(token: Token) -> e.Position:
    return token.line or 0, token.column or 0


def _decoded(decode: Callable[[Any], Any], text: Any, token: Token) -> Any:
    try:
        return decode(text)
    except ValueError as error:
        raise Malformed(_at(token), str(error)) from None


def _number(text: str) -> int | float:
    if len(text) > _LONGEST_NUMBER:
        raise ValueError(f"{text[:30]}... is too large for an Int")
    if text[:2].lower() == "0x":
        return int(text, 16)
    return int(text) if text.isdigit() else float(text)


def _interpolation(items: list[Any], finish: Callable[[list[str]], list[str]]) -> e.Interpolation:
    opener, *parts = items
    parts[::2] = _decoded(finish, [text.value for text in parts[::2]], opener)
    return e.Interpolation([part for part in parts if part != ""], at=_at(opener))


class _Part(NamedTuple):
    """A section of a task, a workflow or a struct."""

    keyword: Token
    content: Any


def _sections(items: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """The sections by their keywords, and what stands between them."""
    found: dict[str, Any] = {}
    for keyword, content in (item for item in items if isinstance(item, _Part)):
        name = "runtime" if keyword == "requirements" else keyword.value
        if name == "output":  # Cromwell joins those of draft-2
            content = found.pop(name, []) + content
        if name in found:
            raise Malformed(_at(keyword), f"this is a second {name} section; join the two")
        found[name] = content
    return found, [item for item in items if not isinstance(item, _Part)]


def _nested(attributes: list[syntax.NamedValue], at: e.Position) -> e.ObjectLiteral:
    """Hints whose names have dots, as objects within objects."""
    groups: dict[str, list[syntax.NamedValue]] = {}
    for attribute in attributes:
        name, _, rest = attribute.name.partition(".")
        groups.setdefault(name, []).append(syntax.NamedValue(attribute.at, rest, attribute.value))
    members: list[tuple[str, e.Expr]] = []
    for name, group in groups.items():
        deeper = [each for each in group if each.name]
        for whole in (each.value for each in group if deeper and not each.name):
            if isinstance(whole, e.ObjectLiteral):
                deeper += [syntax.NamedValue(whole.at, *member) for member in whole.members]
        value = _nested(deeper, at) if deeper else group[-1].value
        assert value
        members.append((name, value))
    return e.ObjectLiteral(members, at=at)


class _TreeBuilder:
    """Makes the record of each rule of the grammar from what that rule matched."""

    document = body = meta_array = list
    map_entry = tuple

    def import_(self, items: list[Any]) -> syntax.ImportNode:
        keyword, text, namespace, *aliases = items
        uri = _decoded(strings.unescape, text.value, text)
        default = uri.partition("?")[0].rpartition("/")[2].partition(".")[0]
        return syntax.ImportNode(_at(keyword), uri, namespace.value if namespace else default, aliases)

    def alias(self, items: list[Token]) -> tuple[str, str]:
        return items[0].value, items[1].value

    def struct(self, items: list[Any]) -> syntax.StructNode:
        return syntax.StructNode(_at(items[0]), items[0].value, _sections(items[1:])[1])

    def enum(self, items: list[Any]) -> syntax.EnumNode:
        return syntax.EnumNode(_at(items[0]), items[0].value, items[1], items[2:])

    def choice(self, items: list[Any]) -> syntax.NamedValue:
        return syntax.NamedValue(_at(items[0]), items[0].value, items[1])

    call_input = choice

    def task(self, items: list[Any]) -> syntax.TaskNode:
        name, (sections, declarations) = items[0], _sections(items[1:])
        if "command" not in sections:
            raise Malformed(_at(name), f"task {name} has no command section")
        for output in sections.get("output", ()):
            if isinstance(output, syntax.OutputReference):
                raise Malformed(output.at, "a task's output needs a type, a name and a value")
        hints = _nested(sections.get("hints", []), _at(name)).members
        return syntax.TaskNode(
            _at(name),
            name.value,
            inputs=sections.get("input"),
            declarations=declarations,
            command=sections["command"],
            outputs=sections.get("output", []),
            runtime=sections.get("runtime", []),
            hints=[syntax.NamedValue(value.at, key, value) for key, value in hints],
            meta=sections.get("meta", {}),
            parameter_meta=sections.get("parameter_meta", {}),
        )

    def workflow(self, items: list[Any]) -> syntax.WorkflowNode:
        name, (sections, body) = items[0], _sections(items[1:])
        inputs, outputs = sections.get("input"), sections.get("output")
        hints, meta = sections.get("hints", []), sections.get("meta", {})
        return syntax.WorkflowNode(_at(name), name.value, inputs, body, outputs, hints, meta)

    def scatter(self, items: list[Any]) -> syntax.ScatterNode:
        return syntax.ScatterNode(_at(items[1]), items[1].value, items[2], items[3])

    def conditional(self, items: list[Any]) -> syntax.IfNode:
        keyword, condition, body, otherwise = items
        otherwise = [otherwise] if isinstance(otherwise, syntax.IfNode) else otherwise
        return syntax.IfNode(_at(keyword), condition, body, otherwise)

    def call(self, items: list[Any]) -> syntax.CallNode:
        callee, alias, *after = items
        block: list[Any] = after.pop() if after and isinstance(after[-1], list) else [None]
        word, *inputs = block
        names, name = [part.value for part in callee], (alias or callee[-1]).value
        return syntax.CallNode(
            _at(callee[0]), names, name, [call.value for call in after], inputs, bool(word)
        )

    call_inputs = list

    def dotted_name(self, items: list[Token]) -> list[Token]:
        if len(items) > syntax.MAX_NESTING:
            raise Malformed(_at(items[0]), syntax.TOO_DEEP)
        return items

    def section(self, items: list[Any]) -> _Part:
        return _Part(items[0], items[1:])

    def output_reference(self, items: list[Token]) -> syntax.OutputReference:
        return syntax.OutputReference(_at(items[0]), items[0].value)

    def attribute(self, items: list[Any]) -> syntax.NamedValue:
        return syntax.NamedValue(_at(items[0][0]), ".".join(part.value for part in items[0]), items[1])

    def hint_object(self, items: list[Any]) -> e.ObjectLiteral:
        return _nested(items[1:], _at(items[0]))

    def command(self, items: list[Any]) -> _Part:
        command = _interpolation(items, strings.command_texts)
        command.is_command = True
        return _Part(items[0], command)

    def meta_section(self, items: list[Any]) -> _Part:
        return _Part(*items)

    def meta_object(self, items: list[Any]) -> dict[str, Json]:
        return {name.value: value for name, value in zip(items[::2], items[1::2], strict=True)}

    def scalar(self, items: list[Token]) -> Json:
        token = items[-1]
        if token.type in _CONSTANTS:
            return _CONSTANTS[token.type]
        value = _decoded(_number if token.type == "NUMBER" else strings.unescape, token.value, token)
        return -value if items[0] == "-" and items[1:] else value

    def task_declaration(self, items: list[Any]) -> syntax.DeclarationNode:
        declaration: syntax.DeclarationNode = items[1]
        declaration.is_env = items[0] is not None
        return declaration

    def declaration(self, items: list[Any]) -> syntax.DeclarationNode:
        return syntax.DeclarationNode(_at(items[1]), items[1].value, items[0], items[2])

    def type(self, items: list[Any]) -> syntax.TypeNode:
        name, parameters = items[0], [item for item in items if isinstance(item, syntax.TypeNode)]
        return syntax.TypeNode(_at(name), name.value, parameters, "+" in items, "?" in items)

    def operation(self, items: list[Any]) -> e.Expr:
        """Of two operators that bind equally, the left one comes first."""
        operands: list[e.Expr] = [items[0]]
        operators: list[Token] = []

        def apply_those_from(level: int) -> None:
            while operators and e.PRECEDENCE[operators[-1]] >= level:
                right, operator = operands.pop(), operators.pop()
                operands[-1] = e.Binary(operator.value, operands[-1], right, at=_at(operator))

        for operator, operand in zip(items[1::2], items[2::2], strict=True):
            apply_those_from(e.PRECEDENCE[operator])
            operators.append(operator)
            operands.append(operand)
        apply_those_from(0)
        return operands[0]

    def unary(self, items: list[Any]) -> e.Expr:
        operator, operand = items
        if operator == "-" and isinstance(operand, e.Constant) and type(operand.value) in (int, float):
            return e.Constant(-operand.value, at=_at(operator))  # type: ignore[operator]
        return e.Unary(operator.value, operand, at=_at(operator))

    def if_else(self, items: list[Any]) -> e.Expr:
        return e.IfElse(*items[1:], at=_at(items[0]))

    def name(self, items: list[Token]) -> e.Expr:
        return e.Name(items[0].value, at=_at(items[0]))

    def constant(self, items: list[Token]) -> e.Expr:
        return e.Constant(self.scalar(items), at=_at(items[0]))

    def string(self, items: list[Any]) -> e.Expr:
        return _interpolation(items, lambda texts: list(map(strings.unescape, texts)))

    def multi_line_string(self, items: list[Any]) -> e.Expr:
        return _interpolation(items, strings.multi_line_texts)

    def member(self, items: list[Any]) -> e.Expr:
        return e.Member(items[0], items[1].value, at=_at(items[1]))

    def subscript(self, items: list[Any]) -> e.Expr:
        return e.Subscript(*items, at=items[0].at)

    def apply(self, items: list[Any]) -> e.Expr:
        return e.Apply(items[0].value, items[1:], at=_at(items[0]))

    def pair(self, items: list[Any]) -> e.Expr:
        return e.PairLiteral(*items, at=items[0].at)

    def array(self, items: list[Any]) -> e.Expr:
        return e.ArrayLiteral(items[1:], at=_at(items[0]))

    def map(self, items: list[Any]) -> e.Expr:
        return e.MapLiteral(items[1:], at=_at(items[0]))

    def object(self, items: list[Any]) -> e.Expr:
        return e.ObjectLiteral(items[1:], "" if items[0] == "object" else items[0].value, at=_at(items[0]))

    def object_member(self, items: list[Any]) -> tuple[str, e.Expr]:
        return _decoded(strings.unescape, items[0].value, items[0]), items[1]

    def placeholder(self, items: list[Any]) -> e.Placeholder:
        opener, *given, operand = items
        options = {
            name.value: value if isinstance(value, str) else str(e.Constant(value, at=_at(name)))
            for name, value in zip(given[::2], given[1::2], strict=True)
        }
        return e.Placeholder(operand, options, at=_at(opener))
