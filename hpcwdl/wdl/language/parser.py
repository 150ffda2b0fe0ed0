"""Text to miniwdl's type-checked syntax tree, with the `wdl` object, hints, Object and Cromwell's leniencies."""

import os
import re
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

import lark
from WDL import Error, Expr, StdLib, Tree, Type, _grammar, _parser

from hpcwdl.errors import BadInput
from hpcwdl.model import Json
from hpcwdl.wdl.language import expressions, types
from hpcwdl.wdl.language.functions import Library
from hpcwdl.wdl.reflection import task_type, wdl_type

HINT = "hints."  # marks the hints among a task's runtime attributes, where miniwdl checks their types
OUTPUT = "output:"  # marks an output that has the name of another declaration
LENIENT = ("draft-2", "1.0")  # written for Cromwell, which lets optional values go anywhere
_VERSION = re.compile(r"(?:\s|#[^\n]*\n)*version[ \t]+([^\s#]+)")
_GRAMMAR_CHANGES = {
    '| "!" expr_core -> negate': '| "!" expr_core -> negate | "-" expr_core -> minus | "+" expr_core -> plus',
    '_EITHER_DELIM expr "}"': '_EITHER_DELIM placeholder "}"',
    '"${" expr "}"': '"${" placeholder "}"',
    '(","? meta_kv)*] "}"': '(","? meta_kv)*] ","? "}"',
    '("," meta_value)*] "]"': '("," meta_value)*] ","? "]"',
    '(","? runtime_kv)*] "}"': '(","? runtime_kv)*] ","? "}"',
    '("," io_hint_kv)*]': '(","? io_hint_kv)*]',
    '| "Map" | "Pair"': '| "Map" | "Pair" | "Object"',
    'ENV.2: "env"': r"ENV.2: /env\b/",
    "COMMAND2_CHAR: /[^~>]/": r"COMMAND2_CHAR: /\\\\/ | /\\>>>/ | /[^~>]/",
}
_OUTPUTS_ONLY = ("stdout", "stderr", "glob")
_OF_PRIMITIVES = ("prefix", "suffix", "quote", "squote", "sep", "write_lines")


def where(pos: Error.SourcePosition) -> str:
    return f"{pos.uri}:{pos.line}"


def parse(text: str, name: str) -> Tree.Document:
    """One document, without its imports. Raises BadInput."""
    declared = match[1] if (match := _VERSION.match(text)) else None
    version = declared or "draft-2"
    if version not in _grammar.versions:
        raise BadInput(f"{name}: WDL version {version} is not supported; use draft-2, 1.0, 1.1 or 1.2")
    try:
        tree = _lark(version).parse(text + "\n")
        if not tree.children:
            raise BadInput(f"{name} is empty")
        keywords = _grammar.keywords[version] - {"left", "right"}
        transformer = _Transformer(text, keywords, [], version, declared, uri=name, abspath=name)
        document: Tree.Document = transformer.transform(tree)
    except lark.UnexpectedInput as error:
        raise BadInput(_syntax_error(error, text, name, declared)) from None
    except lark.exceptions.VisitError as error:
        if isinstance(error.orig_exc, RecursionError):
            raise error.orig_exc from None
        raise BadInput(f"{name}:{error.obj.meta.line}: {error.orig_exc}") from None  # type: ignore[union-attr]
    return document


def typecheck(document: Tree.Document) -> None:
    """Check a document whose imports are checked. Raises BadInput."""
    try:
        _typecheck(document)
    except Error.MultipleValidationErrors as errors:
        raise BadInput("\n".join(f"{where(error.pos)}: {error}" for error in errors.exceptions)) from None
    except (Error.ValidationError, Error.EvalError) as error:
        raise BadInput(f"{where(error.pos)}: {error}") from None


def _typecheck(document: Tree.Document) -> None:
    document.typecheck(check_quant=document.effective_wdl_version not in LENIENT)
    for task in document.tasks:
        task.postinputs = [d for d in task.postinputs if not isinstance(d.expr, expressions.Provided)]
    if workflow := document.workflow:
        workflow.complete_calls = True  # the inputs file may give what its calls leave out
        if workflow.outputs is None:
            workflow.outputs = [_call_output(workflow, output.name) for output in workflow.effective_outputs]


def _call_output(workflow: Tree.Workflow, name: str) -> Tree.Decl:
    assert workflow._type_env is not None
    reference = Expr.Ident(workflow.pos, name).infer_type(workflow._type_env, _library("1.0"))
    return Tree.Decl(workflow.pos, reference.type, name, reference)


def _syntax_error(error: lark.UnexpectedInput, text: str, name: str, declared: str | None) -> str:
    lines = text.split("\n")
    if getattr(getattr(error, "token", None), "type", "") == "$END":
        return f"{name}:{len(lines)}: syntax error: the document ends too soon; is a }} or >>> missing?"
    found = lines[error.line - 1][error.column - 1 :].strip()[:40]
    advice = "" if declared else " (with no `version` line it is read as draft-2)"
    return f"{name}:{error.line}:{error.column}: syntax error at {found!r}{advice}"


@cache
def _lark(version: str) -> lark.Lark:
    grammar = _grammar.versions[version]
    for old, new in _GRAMMAR_CHANGES.items():
        grammar = grammar.replace(old, new)
    options: dict[str, Any] = {"parser": "lalr", "maybe_placeholders": False, "propagate_positions": True}
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hpcwdl")
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if os.access(folder, os.W_OK):
        options["cache"] = f"{folder}/grammar-{blake2b(grammar.encode(), digest_size=6).hexdigest()}"
    return lark.Lark(grammar, start="document", **options)


@cache
def _library(version: str) -> Library:
    return Library(version)


class _Apply(Expr.Apply):
    """Checked against our library, whichever one miniwdl passes."""

    version: str

    def _infer_type(self, type_env: Any) -> Type.Base:
        in_outputs = isinstance(self._stdlib, StdLib.TaskOutputs)
        if self.function_name in _OUTPUTS_ONLY and not in_outputs:
            raise Error.ValidationError(self, f"{self.function_name}() is only for a task's output section")
        if self.function_name in _OF_PRIMITIVES and self.arguments:
            array = self.arguments[-1].type
            if isinstance(array, Type.Array) and isinstance(array.item_type, Type.Array):
                raise Error.ValidationError(self, f"{self.function_name}() cannot take {array}; flatten it")
        self._stdlib = _library(self.version)
        self.__class__ = Expr.Apply  # type: ignore[assignment]  # so that evaluating it needs no parser
        return self._infer_type(type_env)


def _json(value: Any) -> Json:
    return Expr._meta_value_to_json(value)


def _finish_parts(parts: list[Any], decode: Any) -> list[Any]:
    return ['"', *(decode(part) if isinstance(part, str) else part for part in parts), '"']


def _trim_lines(parts: list[Any]) -> list[Any]:
    """Drop the blank start and end of a command or multi-line string, and its common indentation."""
    if parts and isinstance(parts[0], str):
        parts[0] = re.sub(r"\A[ \t]*\n?", "", parts[0])
    if parts and isinstance(parts[-1], str):
        parts[-1] = parts[-1].rstrip(" \t").removesuffix("\n")
    return Expr.String._dedent(parts)


def _join_continued(text: str) -> str:
    return re.sub(r"(\\\\)|\\\n[ \t]*", lambda match: match[1] or "", text)


def _nest(entries: list[tuple[list[str], Expr.Base]], pos: Error.SourcePosition) -> Expr.Struct:
    """Hints whose names have dots, as objects within objects."""
    members = []
    for name in dict.fromkeys(path[0] for path, _ in entries):
        own = [(path[1:], value) for path, value in entries if path[0] == name]
        deeper = [entry for entry in own if entry[0]]
        for path, value in own:
            if not path and deeper and isinstance(value, Expr.Struct):
                deeper += [([key], member) for key, member in value.members.items()]
        members.append((name, _nest(deeper, pos) if deeper else own[-1][1]))
    return Expr.Struct(pos, members)


class _Transformer(_parser._DocTransformer):
    def _call_userfunc(self, tree: Any, new_children: Any = None) -> Any:
        """A method `build_RULE` takes the place of miniwdl's for that rule."""
        try:
            if build := getattr(self, f"build_{tree.data}", None):
                return build(tree.meta, new_children)
        except Error.ValidationError as error:
            raise lark.exceptions.VisitError(tree.data, tree, error) from None
        node = super()._call_userfunc(tree, new_children)
        if type(node) is Expr.Apply:
            return self._apply(node.pos, str(node.function_name), node.arguments)
        return node

    def _apply(self, pos: Error.SourcePosition, function: str, arguments: list[Expr.Base]) -> _Apply:
        if function == "_add" and self._version in LENIENT:
            function = "_interpolation_add"  # Cromwell makes "-x " + None into None anywhere
        node = _Apply(pos, function, arguments)
        node.version = str(self._version)
        return node

    def build_minus(self, meta: Any, items: list[Any]) -> Expr.Base:
        return self._apply(self._sp(meta), "_minus", items)

    def build_plus(self, meta: Any, items: list[Any]) -> Expr.Base:
        return self._apply(self._sp(meta), "_plus", items)

    def build_left_name(self, meta: Any, items: list[Any]) -> Expr.Base:
        pos = self._sp(meta)
        if items[0] == "None":
            return Expr.Null(pos)
        return expressions.Get(pos, Expr._LeftName(pos, str(items[0])), None)

    def build_get_name(self, meta: Any, items: list[Any]) -> Expr.Base:
        return expressions.Get(self._sp(meta), items[0], str(items[1]))

    def build_object_kv(self, meta: Any, items: list[Any]) -> tuple[str, Expr.Base]:
        return str(items[0]), items[1]

    def build_string_literal(self, meta: Any, items: list[Any]) -> str:
        return expressions.unescape(items[0][1:-1])

    def build_string(self, meta: Any, items: list[Any]) -> Expr.Base:
        parts = [str(item) if isinstance(item, str) else item for item in items[1:-1]]
        if items[0] == "<<<":
            if self._version in (*LENIENT, "1.1"):
                raise Error.ValidationError(self._sp(meta), "multi-line strings need WDL 1.2")
            parts = _trim_lines([_join_continued(p) if isinstance(p, str) else p for p in parts])
        return expressions.Text(self._sp(meta), _finish_parts(parts, expressions.unescape))

    def build_command(self, meta: Any, items: list[Any]) -> dict[str, Expr.Base]:
        parts = _trim_lines([str(item) if isinstance(item, str) else item for item in items])
        finished = _finish_parts([*parts, "\n"], lambda part: part.replace("\\>>>", ">>>"))
        return {"command": expressions.Text(self._sp(meta), finished)}

    def build_placeholder(self, meta: Any, items: list[Any]) -> Expr.Base:
        options = {name: str(value) for name, value in items[:-1]}
        return expressions.Placeholder(self._sp(meta), options, items[-1])

    def build_type(self, meta: Any, items: list[Any]) -> Type.Base:
        built: Type.Base = self.type(meta, items)
        if not isinstance(built, Type.StructInstance):
            return built
        if built.type_name == "Object":
            return types.Object(built.optional)
        return types.Struct(built.type_name, built.optional)

    def build_hint_kv(self, meta: Any, items: list[Any]) -> tuple[list[str], Expr.Base]:
        return [str(name) for name in items[:-1]], items[-1]

    def build_hints_object(self, meta: Any, items: list[Any]) -> Expr.Base:
        return _nest(items, self._sp(meta))

    build_io_hint_kv = build_hint_kv
    build_io_hint = build_hints_object

    def build_task(self, meta: Any, items: list[Any]) -> Tree.Task:
        task: Tree.Task = self.task(meta, items)
        for name, hint in _hints_among(items).items():
            task.runtime[HINT + name] = hint
        task.meta, task.parameter_meta = _json(task.meta), _json(task.parameter_meta)
        if task.inputs is None and self._version not in LENIENT:
            task.inputs = []
        taken = {declaration.name for declaration in (task.inputs or []) + task.postinputs}
        self._rename_outputs(task.outputs, taken)
        literals = {
            name.removeprefix(HINT): _json(expr) for name, expr in task.runtime.items() if _simple(expr)
        }
        provided = {"wdl": wdl_type(literals, task.meta, task.parameter_meta)}
        if self._version not in (*LENIENT, "1.1"):
            provided["task"] = task_type(task.meta, task.parameter_meta, finished=False)
            task.task_runtime_info_struct_type = lambda output_section=False: task_type(  # type: ignore[method-assign]
                task.meta, task.parameter_meta, finished=output_section
            )
        taken.update(output.name for output in task.outputs)
        for name in provided.keys() - taken:
            task.postinputs.append(Tree.Decl(task.pos, provided[name], name, expressions.Provided(task.pos)))
        return task

    def build_workflow(self, meta: Any, items: list[Any]) -> Tree.Workflow:
        workflow: Tree.Workflow = self.workflow(meta, items)
        hints = {name: _json(hint) for name, hint in _hints_among(items).items() if _simple(hint)}
        workflow.meta = {**_json(workflow.meta), **hints}
        if workflow.inputs is None and self._version not in LENIENT:
            workflow.inputs = []
        self._rename_outputs(workflow.outputs or [], _names([*(workflow.inputs or []), *workflow.body]))
        return workflow

    def _rename_outputs(self, outputs: list[Tree.Decl], taken: set[str]) -> None:
        for output in outputs:
            if output.name in taken and self._version in LENIENT:
                output.name = OUTPUT + output.name
                output.workflow_node_id = f"output-{output.name}"


def _hints_among(sections: list[Any]) -> dict[str, Expr.Base]:
    found = [
        section["hints"].members for section in sections if isinstance(section, dict) and "hints" in section
    ]
    return found[0] if found else {}


def _simple(expr: Expr.Base) -> bool:
    return isinstance(expr, (Expr.Boolean, Expr.Int, Expr.Float, Expr.String))


def _names(nodes: list[Any]) -> set[str]:
    return {name for node in nodes for name in (_names(node.body) if hasattr(node, "body") else [node.name])}
