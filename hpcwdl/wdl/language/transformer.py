# mypy: allow-untyped-calls
"""Building miniwdl's syntax tree, with the `wdl` object, hints, Object and what Cromwell lets pass."""

import re
from typing import Any

import lark
from WDL import Error, Expr, Tree, Type, _parser

from hpcwdl.model import Json
from hpcwdl.wdl.language import checking, expressions, types
from hpcwdl.wdl.language.provided import task_type, wdl_type
from hpcwdl.wdl.language.versions import BEFORE_1_2, LENIENT

HINT = "hints."  # marks the hints among a task's runtime attributes, where miniwdl checks their types
_LONGEST_INT = 30  # characters


def _json(value: Any) -> Json:
    return Expr._meta_value_to_json(value)


def _finish_parts(parts: list[Any], decode: Any) -> list[Any]:
    return ['"', *(decode(str(part)) if isinstance(part, str) else part for part in parts), '"']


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


class Transformer(_parser._DocTransformer):
    """Turns a parse tree into miniwdl's syntax tree, with our nodes where its own are too strict."""

    def _call_userfunc(self, tree: Any, new_children: Any = None) -> Any:
        """A method `build_RULE` takes the place of miniwdl's for that rule."""
        try:
            if build := getattr(self, f"build_{tree.data}", None):
                return build(tree.meta, new_children)
        except (Error.SyntaxError, Error.ValidationError, ValueError) as error:
            raise lark.exceptions.VisitError(tree.data, tree, error) from None
        node = super()._call_userfunc(tree, new_children)
        if type(node) is Expr.Apply:
            return self._apply(node.pos, str(node.function_name), node.arguments)
        if type(node) is Expr.Struct:
            node.__class__ = checking.Struct
        if isinstance(node, Tree.Decl):
            node.decor["mentions"] = {str(name.children[0]) for name in tree.find_data("left_name")}
            node.expr = node.expr and self._loosened(node.expr, node.type)
        return node

    def _loosened(self, expr: Expr.Base, declared: Type.Base) -> Expr.Base:
        """With the coercions that miniwdl lacks."""
        item = declared.item_type if isinstance(declared, Type.Array) else None
        if isinstance(item, Type.Pair):
            return self._as_items(expr)
        are_lines = isinstance(item, Type.Boolean) and getattr(expr, "function_name", "") == "read_lines"
        if are_lines or (isinstance(declared, Type.Boolean) and self._version in LENIENT):
            return self._apply(expr.pos, "_truths", [expr])
        return expr

    def _as_items(self, expr: Expr.Base) -> Expr.Base:
        """Cromwell takes a Map for an array of pairs."""
        wrap = self._version in LENIENT and not isinstance(expr, Expr.Array)
        return self._apply(expr.pos, "_items", [expr]) if wrap else expr

    def _apply(self, pos: Error.SourcePosition, function: str, arguments: list[Expr.Base]) -> Expr.Base:
        if function == "_add" and self._version in LENIENT:
            function = "_interpolation_add"  # Cromwell makes "-x " + None into None anywhere
        node = checking.Apply(pos, function, arguments)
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

    def build_ifthenelse(self, meta: Any, items: list[Any]) -> Expr.Base:
        return checking.IfThenElse(self._sp(meta), *items)

    def build_array(self, meta: Any, items: list[Any]) -> Expr.Base:
        return checking.Array(self._sp(meta), items)

    def build_map(self, meta: Any, items: list[Any]) -> Expr.Base:
        return checking.Map(self._sp(meta), items)

    def build_meta_object(self, meta: Any, items: list[Any]) -> Any:
        return dict(items) if self._version in LENIENT else self.meta_object(meta, items)

    def build_call_inputs(self, meta: Any, items: list[Any]) -> Any:
        return dict(items) if self._version in LENIENT else self.call_inputs(meta, items)

    def build_call_try(self, meta: Any, items: list[Any]) -> None:
        raise ValueError("`call?` is an extension of miniwdl's that hpcwdl does not have")

    build_call_try_as = build_call_try

    def build_scatter(self, meta: Any, items: list[Any]) -> Any:
        variable, over, *body = items
        return self.scatter(
            meta, [variable, self._apply(over.pos, "_scattered", [self._as_items(over)]), *body]
        )

    def build_conditional(self, meta: Any, items: list[Any]) -> Any:
        return self.conditional(meta, [self._loosened(items[0], Type.Boolean()), *items[1:]])

    def build_int(self, meta: Any, items: list[Any]) -> Expr.Base:
        if len(items[0]) > _LONGEST_INT:
            raise ValueError(f"{items[0][:_LONGEST_INT]}... is too large for an Int")
        return Expr.Int(self._sp(meta), int(items[0], 16 if "x" in items[0].lower() else 10))

    def build_object_kv(self, meta: Any, items: list[Any]) -> tuple[str, Expr.Base]:
        return str(items[0]), items[1]

    def build_string_literal(self, meta: Any, items: list[Any]) -> str:
        return expressions.unescape(items[0][1:-1])

    def build_string(self, meta: Any, items: list[Any]) -> Expr.Base:
        return expressions.Text(self._sp(meta), _finish_parts(items[1:-1], expressions.unescape))

    def build_multistring(self, meta: Any, items: list[Any]) -> Expr.Base:
        if self._version in BEFORE_1_2:
            raise ValueError("multi-line strings need WDL 1.2")
        parts = _trim_lines([_join_continued(p) if isinstance(p, str) else p for p in items[1:]])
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
        self._allow_namesakes(task.outputs, taken)
        literals = {
            name.removeprefix(HINT): _json(expr) for name, expr in task.runtime.items() if _simple(expr)
        }
        provided = {"wdl": wdl_type(literals, task.meta, task.parameter_meta)}
        if self._version not in BEFORE_1_2:
            provided["task"] = task_type(task.meta, task.parameter_meta, finished=False)
            task.__class__ = checking.Task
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
        if workflow.outputs:
            self._allow_namesakes(workflow.outputs, _names([*(workflow.inputs or []), *workflow.body]))
            workflow.outputs = _after_what_they_mention(workflow.outputs)
        return workflow

    def _allow_namesakes(self, outputs: list[Tree.Decl], taken: set[str]) -> None:
        for output in outputs:
            if output.name in taken and self._version in LENIENT:
                output.__class__ = checking.Namesake
                output.workflow_node_id = f"namesake-{output.name}"


def _after_what_they_mention(outputs: list[Tree.Decl]) -> list[Tree.Decl]:
    """WDL allows any order, but miniwdl knows a workflow's outputs only from their own line on."""
    own = {output.name: output for output in outputs if not isinstance(output, checking.Namesake)}
    needs = {id(output): [id(own[n]) for n in output.decor["mentions"] if n in own] for output in outputs}
    by_id = {id(output): output for output in outputs}
    try:
        return [by_id[key] for key in checking.in_order(needs)]
    except ValueError:  # a cycle, which the type checker reports
        return outputs


def _hints_among(sections: list[Any]) -> dict[str, Expr.Base]:
    found = [
        section["hints"].members for section in sections if isinstance(section, dict) and "hints" in section
    ]
    return found[0] if found else {}


def _simple(expr: Expr.Base) -> bool:
    return isinstance(expr, (Expr.Boolean, Expr.Int, Expr.Float, Expr.String))


def _names(nodes: list[Any]) -> set[str]:
    return {name for node in nodes for name in (_names(node.body) if hasattr(node, "body") else [node.name])}
