"""Inputs from files, the command line and tables."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wdl_driver import open_plan

from hpcwdl.errors import ErrorType
from hpcwdl.wdl.language.conversion import converter
from hpcwdl.wdl.language.types import BOOLEAN, FLOAT, INT, STRING, array_of, map_of, pair_of, struct_of

SAMPLE = "struct Sample { String name  Int? depth }\n"
CAT = """
task cat {
  input { File file  Int lanes = 1  String? note = "none" }
  command <<< cat "~{file}" >>>
  runtime { docker: "ubuntu"  memory: "1 GiB" }
  output { String text = read_string(stdout())  Int n = lanes  String? said = note }
}
"""


def echo(wdl_type):
    return f"{SAMPLE}workflow w {{ input {{ {wdl_type} x }} output {{ {wdl_type} y = x }} }}"


@pytest.mark.parametrize(
    ("wdl_type", "text", "expected"),
    [
        ("String", "007", "007"),
        ("String", "NO", "NO"),
        ("String", "", ""),
        ("Int", "007", 7),
        ("Float", "1e3", 1000.0),
        ("Boolean", "TRUE", True),
        ("File?", "", None),
        ("Array[String]", "007;1.50", ["007", "1.50"]),
        ("Array[Array[Int]]", "[[1], [2, 3]]", [[1], [2, 3]]),
        ("Map[Int, Boolean]", "1=yes;2=no", {"1": True, "2": False}),
        ("Pair[Int, String]", '{"Left": 1, "Right": "a"}', {"left": 1, "right": "a"}),
        ("Pair[Int, String]", "[1, 007]", {"left": 1, "right": "007"}),
        ("Sample", "name=007", {"name": "007", "depth": None}),
        ("Object", "{a: 1, b: 007}", {"a": 1, "b": "007"}),
    ],
)
def test_the_type_decides_how_text_is_read(wdl, wdl_type, text, expected):
    assert wdl.outputs(echo(wdl_type), assignments={"x": text}) == {"y": expected}


@pytest.mark.parametrize(
    ("wdl_type", "value", "message"),
    [
        ("Int", 1.5, "1.5 is not a whole number"),
        ("Int", True, "is not a whole number"),
        ("Int", None, "there is no value"),
        ("String", ["a"], 'expected text, not ["a"]'),
        ("Array[Int]", 1, "expected an array"),
        ("Array[Int]+", [], "may not be empty"),
        ("Array[Sample]", [{"name": "a"}, {"depth": 1}], "item 1: member name"),
        ("Sample", {"name": "a", "dpeth": 1}, "did you mean 'depth'?"),
        ("Directory", "main.wdl", "is not a folder"),
        ("File", "ftp://host/key", "ftp:// URLs cannot be fetched"),
        ("String", "caf\udce9", "is not UTF-8"),
        ("File", "file:///absent", "does not exist"),
    ],
)
def test_wrong_values_are_refused(wdl, wdl_type, value, message):
    assert message in wdl.refusal(echo(wdl_type), "1.2", inputs={"w.x": value})


def test_yaml_with_paths_beside_it_and_the_command_line_on_top(wdl):
    wdl.write("in/it's é.txt", "text")
    inputs = wdl.write("in/inputs.yaml", "cat.file: it's é.txt\nlanes: 2\nnote: NO\n'## a comment': x\n")
    assert wdl.outputs(CAT, inputs=inputs, assignments={"cat.lanes": "3"}) == {
        "text": "text",
        "n": 3,
        "said": "NO",
    }


def test_null_asks_for_the_default_unless_the_input_is_optional(wdl):
    outputs = wdl.outputs(CAT, inputs={"file": "main.wdl", "lanes": None, "note": None})
    assert (outputs["n"], outputs["said"]) == (1, None)


def test_every_fault_of_the_inputs_is_named_at_once(wdl):
    text = "workflow w { input { Int size  Int n } Int own = 1 call cat { input: lanes = n } }" + CAT
    inputs = {
        "w.sise": 1,
        "n": "x",
        "w.own": 2,
        "w.cat.lanes": 2,
        "cat.runtime.memory": "lots",
        "cut.runtime.cpu": 1,
    }
    assert wdl.refusal(text, inputs=inputs).splitlines() == [
        "w.sise is not an input of w; did you mean 'size'?",
        "n: 'x' is not a whole number",
        "w.own cannot be given: it is not in the input section of w",
        "w.cat.lanes cannot be given: the workflow sets it at main.wdl:2",
        "cat.runtime.memory: runtime attribute memory: 'lots' is not a size;"
        " write a number and a unit, like 512M, 8G or 1.5 GiB",
        "cut.runtime.cpu names no call of a task; did you mean 'cat'?",
        "the input w.size (Int) is missing; give size=VALUE, or add it to the inputs file",
        "the input w.cat.file (File) is missing; give cat.file=VALUE, or add it to the inputs file",
    ]


def test_a_workflow_can_forbid_nested_inputs(wdl):
    text = 'workflow w { meta { allowNestedInputs: false } call cat { input: file = "main.wdl" } }' + CAT
    assert "w does not allow nested inputs" in wdl.refusal(text, inputs={"w.cat.lanes": 2})


def test_overrides_replace_an_attribute_in_any_spelling(wdl):
    inputs = {
        "w.cat.file": "main.wdl",
        "w.cat.requirements.container": "alpine",
        "w.cat.runtime": {"memory_mb": 2, "cpu": 3},
        "w.cat.hints.short_task": True,
    }
    (shard,) = open_plan(wdl.prepare("workflow w { call cat }" + CAT, inputs=inputs)).take(9)
    assert (shard.images, shard.request.memory, shard.request.cpu) == ((("alpine",),), 2 << 20, 3)
    assert shard.hints["short_task"] is True


def test_rows_fall_back_on_common_inputs_and_then_on_defaults(wdl):
    wdl.write("sheet/a.txt", "A")
    rows = wdl.write(
        "sheet/rows.csv", "File,cat.lanes,Note,Operator,runtime.cpu\na.txt,2,007,x,4\na.txt,,,y,\n"
    )
    outcome = wdl.run(CAT, rows=rows, assignments={"lanes": "5"})
    assert outcome.outputs == {"cat.text": ["A", "A"], "cat.n": [2, 5], "cat.said": ["007", "none"]}
    assert {key: each.shard.request.cpu for key, each in outcome.attempts.items()} == {
        "cat[0]": 4,
        "cat[1]": None,
    }
    assert wdl.notices == [f"{rows}: ignoring the columns that match no input of cat: Operator"]


def test_every_bad_row_and_column_is_named_at_once(wdl):
    rows = wdl.write("rows.csv", "file,lanes,notes\nmain.wdl,two,\nabsent,1,\n,1,\nmain.wdl,1,\n")
    misspelt, *lines = wdl.refusal(CAT, rows=rows).splitlines()
    assert "notes" in misspelt
    assert [line.split(": ")[0] for line in lines] == [
        f"{rows}, line 2, column lanes",
        f"{rows}, line 3, column file",
        f"{rows}, line 4, column file",
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("lanes\n1\n", "add a column file"),
        ("file\n", "no rows"),
        ("file,cat.file\nmain.wdl,main.wdl\n", "file"),
    ],
)
def test_unusable_tables(wdl, table, message):
    assert message in wdl.refusal(CAT, rows=wdl.write("rows.csv", table))


def test_urls_are_fetched_once_wherever_they_turn_up(wdl, web):
    for name in "abcd":
        web.put(f"{name}.txt", name)
    text = f"""
        workflow w {{
          input {{ File given }}
          scatter (file in [given, "{web.url}/b.txt", "{web.url}/b.txt"]) {{ call cat {{ input: file }} }}
          call defaulted
          output {{
            Array[String] texts = flatten([cat.text, [defaulted.text]])
            File passed = "{web.url}/d.txt"
          }}
        }}
        task defaulted {{
          input {{ File file = "{web.url}/c.txt" }}
          command <<< cat ~{{file}} >>>
          output {{ String text = read_string(stdout()) }}
        }}"""
    outputs = wdl.outputs(text + CAT, inputs={"given": f"{web.url}/a.txt"})
    assert outputs["texts"] == ["a", "b", "b", "c"]
    assert (wdl.folder / outputs["passed"]).read_text() == "d"
    assert sorted(web.requests) == ["/a.txt", "/b.txt", "/c.txt", "/d.txt"]


def test_a_url_that_fails_is_its_shards_problem_and_a_malformed_one_bad_input(wdl, web):
    url = f"{web.url}/absent.txt?signature=secret"
    message = wdl.refusal(CAT, inputs={"file": url.replace("127.0.0.1:", "127.0.0.1:x")})
    failure = wdl.run(CAT, rows=wdl.write("rows.jsonl", json.dumps({"file": url}))).failures["cat[0]"]
    assert failure.error_type == ErrorType.INPUT
    for text in (message, failure.reason):
        assert "absent.txt" in text
        assert "secret" not in text


def _compounds(inner):
    def build(parts):
        (one, ones), (other, others) = parts
        return st.sampled_from(
            [
                (array_of(one), st.lists(ones, max_size=3)),
                (one.with_optional(), st.none() | ones),
                (map_of(INT, one), st.dictionaries(st.integers(-9, 9).map(str), ones, max_size=3)),
                (pair_of(one, other), st.fixed_dictionaries({"left": ones, "right": others})),
                (struct_of("S", {"a": one, "b": other}), st.fixed_dictionaries({"a": ones, "b": others})),
            ]
        )

    return st.tuples(inner, inner).flatmap(build)


PRIMITIVES = [
    (INT, st.integers(-(2**63), 2**63 - 1)),
    (FLOAT, st.floats(allow_nan=False, allow_infinity=False)),
    (BOOLEAN, st.booleans()),
    (STRING, st.text(max_size=5)),
]


@given(st.recursive(st.sampled_from(PRIMITIVES), _compounds, max_leaves=4), st.data())
def test_a_value_passes_through_its_own_type_unchanged(kind, data):
    wdl_type, values = kind
    value = data.draw(values)
    again = converter(wdl_type, lambda path, _: path)(value)
    assert json.dumps(again, sort_keys=True) == json.dumps(value, sort_keys=True)


def test_a_broken_row_hides_no_other_fault(wdl):
    message = wdl.refusal(echo("Int"), rows=wdl.write("t.csv", "x,note\none,\n2,a,b\n"))
    assert "line 2, column x" in message
    assert "line 3: 'b' is under no name" in message


def test_a_struct_split_over_columns_is_not_dropped(wdl):
    message = wdl.refusal(echo("Sample?"), rows=wdl.write("t.csv", "x.name,x.depth\na,1\n"))
    assert "give x in one column, as name=...;depth=..." in message


@pytest.mark.parametrize("name", ["memmory", "Memory"])
def test_a_misspelt_override_is_refused(wdl, name):
    inputs = {f"runtime.{name}": "1G", "runtime.zones": "a", "runtime.disk": "1 GB"}
    message = wdl.refusal("task t { command {} }", inputs=inputs)
    assert message == f"runtime.{name} would have no effect; did you mean 'memory'?"


def test_rows_of_a_workflow_with_urls_and_nested_settings(hpcwdl, s3, web, tmp_path):
    for key in ("a b.txt", "ref.txt", "folder/one.txt"):
        s3.put(key, key.encode())
    web.put("c.txt", "c")
    bucket = f"s3://{s3.bucket}"
    (tmp_path / "w.wdl").write_text("""version 1.2
        workflow w {
          input { File reads  File ref  Directory extra }
          call cat { files = [reads, ref], extra }
          output { String text = cat.text  Float size = size(reads) }
        }
        task cat {
          input { Array[File] files  Directory extra  String mark = "" }
          command <<< cat ~{sep(" ", quote(files))} ~{extra}/*; echo ~{mark}~{wdl.hints.zones} >>>
          output { String text = read_string(stdout()) }
        }""")
    (tmp_path / "rows.csv").write_text(f"Reads,cat.mark\n{bucket}/a b.txt,!\n{web.url}/c.txt,\n")
    inputs = {"w.ref": f"{bucket}/ref.txt", "w.extra": f"{bucket}/folder", "w.cat.runtime.zones": "z"}
    (tmp_path / "in.json").write_text(json.dumps(inputs))
    done = hpcwdl("submit", "w.wdl", "-i", "in.json", "--rows", "rows.csv", "--wait", env=s3.env)
    assert json.loads(done.stdout) == {
        "w.text": ["a b.txtref.txtfolder/one.txt!z", "cref.txtfolder/one.txtz"],
        "w.size": [7, 1],
    }


def test_the_column_that_labels_the_rows_is_not_called_ignored(wdl):
    rows = wdl.write("rows.csv", "sample,id,file\nliver,1,main.wdl\n")
    wdl.prepare(CAT, rows=rows)
    assert wdl.notices == [f"{rows}: ignoring the columns that match no input of cat: id"]
