"""Random expressions must have the values that miniwdl gives them.

Left out is where hpcwdl follows the specification or Cromwell and miniwdl does not: division of negative
integers, unary minus, and == without parentheses beside <.
"""

import json
import random

import pytest
import WDL

from hpcwdl.errors import ShardError
from hpcwdl.wdl.evaluation import Evaluator
from hpcwdl.wdl.loading import Loader
from hpcwdl.wdl.sources import Source

# For each type, the forms that give it. A name in <> is an expression of that type.
FORMS = {
    "Int": [
        *(
            "<Int> + <Int> * <Int>",
            "(<Int> - <Int> - <Int>)",
            "(length(<Ints>) / 2)",
            "(length(<Texts>) % 3)",
        ),
        *("floor(<Float>)", "ceil(<Float>)", "round(<Float>)", "min(<Int>, <Int>)", "<Ints>[1]", "(2 ** 3)"),
        *("select_first([<Maybe>, <Int>])", "select_first([<Maybe>], <Int>)", '<Table>["a"]', "<Pair>.left"),
        *("length(<String>)", "length(<Table>)"),
    ],
    "Float": [
        "<Float> * <Int>",
        "(<Int> + <Float>)",
        "(<Float> / 4)",
        "max(<Int>, <Float>)",
        "[<Int>, <Float>][0]",
    ],
    "Boolean": [
        *(
            "(<Int> < <Float>)",
            "(<String> >= <String>)",
            "(<Int> == <Int>)",
            "(<Ints> != <Ints>)",
            "!(<Boolean>)",
        ),
        *("<Boolean> || <Boolean> && <Boolean>", "defined(<Maybe>)", "(<Maybe> == <Maybe>)"),
        *("contains(<Ints>, <Int>)", "contains_key(<Table>, <String>)", 'matches(<String>, "^a|[0-9]$")'),
    ],
    "String": [
        *("(<String> + <String>)", "(<String> + <Int>)", "(<Float> + <String>)", '"~{<Int>}:~{<Float>}"'),
        *(
            '"~{<Boolean>}~{<Maybe>}"',
            "\"~{'-n ' + (<Maybe>)}\"",
            "\"~{default='d' <Maybe>}\"",
            "<Pair>.right",
        ),
        *("\"~{sep=',' <Ints>}\"", "\"~{true='y' false='n' <Boolean>}\"", "sep(<String>, <Texts>)"),
        *('sub(<String>, "[ab]+|[[:digit:]]", "_")', 'basename("d/x" + <String>, ".bam")'),
        *('select_first([find(<String>, "[0-9]+"), "none"])', '"~{if <Boolean> then <Int> else <Float>}"'),
    ],
    "Maybe": ["(if <Boolean> then <Int> else None)", "[<Int>, None][1]"],
    "Ints": [
        *("[<Int>, <Int>]", "range(length(<Texts>))", "flatten([<Ints>, <Ints>])", "values(<Table>)"),
        *("select_all([<Maybe>, <Int>])", "unzip(cross(<Ints>, <Texts>)).left", "flatten(chunk(<Ints>, 2))"),
        *("flatten(transpose([<Ints>, <Ints>]))", "flatten(values(collect_by_key(zip(<Texts>, <Ints>))))"),
    ],
    "Texts": [
        *("[<String>, <String>]", "[<String>, <Int>, <Float>]", "prefix(<String>, <Ints>)", "keys(<Table>)"),
        *("suffix(<String>, <Texts>)", "quote(<Texts>)", "squote(<Ints>)"),
    ],
    "Table": ['{"a": <Int>, <String>: <Int>}', "as_map(zip(<Texts>, <Ints>))", "as_map(as_pairs(<Table>))"],
    "Pair": ["(<Int>, <String>)", "zip(<Ints>, <Texts>)[0]"],
}
LEAVES = {
    "Int": ["0", "1", "2", "7", "-3"],
    "Float": ["0.5", "2.0", "-1.25", "1e3"],
    "Boolean": ["true", "false"],
    "String": ['"a"', "'b 1'", '""', '"x.bam"', r'"\t\"é"'],
    "Maybe": ["[1, None][1]", "[1, None][0]"],
    "Ints": ["[1, 2]", "[3, 3, 0]"],
    "Texts": ['["a", "b"]', '["c"]'],
    "Table": ['{"a": 1, "b": 2}'],
    "Pair": ['(1, "p")'],
}
DECLARED = {"Maybe": "Int?", "Ints": "Array[Int]", "Texts": "Array[String]", "Table": "Map[String, Int]"}
DECLARED["Pair"] = "Pair[Int, String]"
FAILS = "fails"


def expression(kind, rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(LEAVES[kind])
    form = rng.choice([*FORMS[kind], f"(if <Boolean> then <{kind}> else <{kind}>)"])
    for name in FORMS:
        while f"<{name}>" in form:
            form = form.replace(f"<{name}>", expression(name, rng, depth - 1), 1)
    return form


def theirs(declaration):
    try:
        return declaration.expr.eval(WDL.Env.Bindings(), WDL.StdLib.Base("1.2")).coerce(declaration.type).json
    except WDL.Error.RuntimeError:
        return FAILS


def ours(declaration, evaluator):
    try:
        return evaluator.evaluate(declaration.formula, {}, "")
    except ShardError:
        return FAILS


class NoFiles:
    pass


@pytest.mark.parametrize("seed", range(4))
def test_values_agree(seed):
    rng = random.Random(seed)
    kinds = [rng.choice(list(FORMS)) for _ in range(150)]
    lines = [f"{DECLARED.get(kind, kind)} v{n} = {expression(kind, rng, 3)}" for n, kind in enumerate(kinds)]
    text = "\n".join(["version 1.2", "workflow w {", *lines, "}"])
    document = WDL.parse_document(text)
    document.typecheck()
    body, evaluator = Loader().reload([Source("w.wdl", "")], [text]).workflow.body, Evaluator(NoFiles())
    expected = [json.dumps(theirs(declaration)) for declaration in document.workflow.body]
    found = [json.dumps(ours(declaration, evaluator)) for declaration in body]
    assert [each for each in zip(lines, expected, found, strict=True) if each[1] != each[2]] == []
    assert expected.count(json.dumps(FAILS)) < len(lines) / 2
