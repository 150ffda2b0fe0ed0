"""Text to miniwdl's syntax tree, by its grammar with a few additions."""

import os
import re
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

import lark
from WDL import Tree, _grammar

from hpcwdl.errors import BadInput
from hpcwdl.readers.pasted import paste_advice
from hpcwdl.wdl.language.transformer import Transformer

_VERSION = re.compile(r"(?:\s|#[^\n]*\n)*version[ \t]+([^\s#]+)")
MAX_NESTING = 500  # of anything
MAX_SECTIONS = 100  # scatters and conditionals within each other
_GRAMMAR_CHANGES = {
    # Equality binds less tightly than < and >.
    'expr_infix2 "==" expr_infix3 -> eqeq\n            |': "",
    'expr_infix2 "!=" expr_infix3 -> neq\n            |': "",
    'expr_infix1 "&&" expr_infix2 -> land\n            | expr_infix2\n': (
        'expr_infix1 "&&" equality -> land | equality\n'
        '?equality: equality "==" expr_infix2 -> eqeq | equality "!=" expr_infix2 -> neq | expr_infix2\n'
    ),
    "| SIGNED_INT -> int": "| SIGNED_INT -> int | HEXADECIMAL -> int",
    "%import common.INT\n": "%import common.INT\nHEXADECIMAL.2: /0[xX][0-9a-fA-F]+/\n",
    "?map_key: expr_core": "?map_key: expr",
    "?placeholder_value: string_literal": (
        '?placeholder_value: "true" -> boolean_true | "false" -> boolean_false'
        " | SIGNED_INT -> int | SIGNED_FLOAT -> float | string_literal"
    ),
    "/>>>/ -> string": '">>>" -> multistring',  # as a pattern, it is missed straight after a placeholder
    '| "!" expr_core -> negate': '| "!" expr_core -> negate | "-" expr_core -> minus | "+" expr_core -> plus',
    '_EITHER_DELIM expr "}"': '_EITHER_DELIM placeholder "}"',
    '"${" expr "}"': '"${" placeholder "}"',
    '(","? meta_kv)*] "}"': '(","? meta_kv)*] ","? "}"',
    '("," meta_value)*] "]"': '("," meta_value)*] ","? "]"',
    '(","? runtime_kv)*] "}"': '(","? runtime_kv)*] ","? "}"',
    '("," io_hint_kv)*]': '(","? io_hint_kv)*]',
    '| "Map" | "Pair"': '| "Map" | "Pair" | "Object"',
    "?meta_value: literal": '?meta_value: "null" -> null | literal',
    "?document_element: import_doc | task | workflow\n": (  # draft-2
        "?document_element: import_doc | task | workflow\n"
        '%extend ?expr_core: "object" "{" [object_kv ("," object_kv)* ","?] "}" -> obj\n'
        'object_kv: CNAME ":" expr\n'
    ),
    "_CHAR: _DOUBLE_BACKSLASH |": r"_CHAR: _DOUBLE_BACKSLASH | /\\[~$]/ |",
    'ENV.2: "env"': r"ENV.2: /env\b/",
    "COMMAND2_CHAR: /[^~>]/": r"COMMAND2_CHAR: /\\\\/ | /\\>>>/ | /[^~>]/",
}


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
        _refuse_deep_nesting(tree, name)
        keywords = _grammar.keywords[version] - {"left", "right"}
        transformer = Transformer(text, keywords, [], version, declared, uri=name, abspath=name)
        document: Tree.Document = transformer.transform(tree)
    except lark.UnexpectedInput as error:
        raise BadInput(_syntax_error(error, text, name, declared)) from None
    except lark.exceptions.VisitError as error:
        raise BadInput(f"{name}:{error.obj.meta.line}: {error.orig_exc}") from None  # type: ignore[union-attr]
    return document


def _refuse_deep_nesting(tree: lark.ParseTree, name: str) -> None:
    pending = [(tree, 0, 0)]
    while pending:
        node, depth, sections = pending.pop()
        sections += node.data in ("scatter", "conditional")
        if depth > MAX_NESTING or sections > MAX_SECTIONS:
            limit = (
                f"{MAX_SECTIONS} levels of sections" if sections > MAX_SECTIONS else f"{MAX_NESTING} levels"
            )
            raise BadInput(f"{name}:{node.meta.line}: a document may nest at most {limit}")
        children = (child for child in node.children if isinstance(child, lark.Tree) and child.children)
        pending += ((child, depth + 1, sections) for child in children)


def _syntax_error(error: lark.UnexpectedInput, text: str, name: str, declared: str | None) -> str:
    lines = text.split("\n")
    if getattr(getattr(error, "token", None), "type", "") == "$END":
        return f"{name}:{len(lines)}: syntax error: the document ends too soon; is a }} or >>> missing?"
    found = lines[error.line - 1][error.column - 1 :].strip()[:40]
    advice = "" if declared else " (with no `version` line it is read as draft-2)"
    advice = paste_advice(lines[error.line - 1][error.column - 1 :][:3]) or advice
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
