"""Expressions and documents, in each version of WDL."""

import os
import shutil
import subprocess
import sys

import pytest
from support.wdl_driver import drive

from hpcwdl.wdl.places import PlanPlace

STRUCTS = "struct Point { Int x  Float? y }\nstruct Line { String name  Point end }\n"


@pytest.mark.parametrize(
    ("version", "declaration", "expected"),
    [
        ("1.1", "Int v = -(1 + 2) * +2", -6),
        (
            "1.1",
            "Array[Int] v = [-7 / 2, -7 % 2, 7 / -2, 9007199254740993 % 2, 9007199254740993 % 1]",
            [-3, -1, -3, 1, 0],
        ),
        ("1.1", "Float v = 7.5 % 2", 1.5),
        ("1.1", r'String v = "\~{x} \${y} \x41\101\u00e9 \.bam$"', "~{x} ${y} AAé \\.bam$"),
        ("1.1", 'String v = "~{1.5} ~{true} [~{select_first([nothing])}]"', "1.500000 true []"),
        ("1.1", 'Map[Int, String] v = {1: "a"}', {"1": "a"}),
        ("1.1", 'Boolean v = {"a": 1, "b": 2} == {"b": 2, "a": 1}', False),
        ("1.1", "Float v = thing.half + thing.inner.n", 2.5),
        ("1.1", "Boolean v = thing.inner.n > 1", True),
        ("1.1", 'String v = thing.word + "!"', "hi!"),
        ("1.1", "Object v = Point { x: 1 }", {"x": 1, "y": None}),
        ("1.1", "Point v = read_json(write_json(object { x: 3, y: 4 }))", {"x": 3, "y": 4.0}),
        ("1.1", "Array[Object] v = read_objects(write_objects([object { a: 1 }]))", [{"a": "1"}]),
        ("1.1", 'Float v = size([write_lines(["abc"]), None], "K")', 0.004),
        ("1.2", "Map[String, Float?] v = Point { x: 1, y: 2 }", {"x": 1.0, "y": 2.0}),
        ("1.2", 'Boolean v = contains_key(thing, ["inner", "n"])', True),
        ("1.2", "String v = <<<\n  a \\\n  b\n    c\n  >>>", "a b\n  c"),
        ("1.0", 'String? v = "--flag " + nothing', None),
        ("1.0", "String v = \"~{sep='-' [1, 2]} ~{true='yes' 1 > 2}.\"", "1-2 ."),
        ("1.0", 'String v = sub("a.bam", "(.*)\\\\.bam", "$1.bai")', "a.bai"),
        ("1.0", 'Array[Pair[Int, String]] v = {1: "a"}', [{"left": 1, "right": "a"}]),
        ("1.0", 'Line v = {"name": "l", "end": object { x: 1 }}', {"name": "l", "end": {"x": 1, "y": None}}),
        ("1.0", 'Int v = point["x"]', 5),
        ("1.0", "Int? v = None", None),
        ("1.0", "String v = \"~{0.05} ~{0.0000001} ~{sep=',' [1.5]} \" + 2.0", "0.05 1e-07 1.5 2.0"),
        ("1.0", 'Array[String] v = prefix("-", [0.5 + 1])', ["-1.5"]),
        ("1.0", "String v = 0.25", "0.25"),
        ("1.0", 'String v = select_first([31.7, ""])', "31.7"),
        ("1.0", 'Array[String] v = [31.7, "x"]', ["31.7", "x"]),
        ("1.0", "Array[String] v = flatten([[31.7], [100.0]])", ["31.7", "100.0"]),
        ("1.0", 'Array[String] v = flatten([[31.7], ["x"]])', ["31.7", "x"]),
        ("1.0", 'Map[String, String] v = {"a": 31.7, "b": "x"}', {"a": "31.7", "b": "x"}),
        ("1.1", 'Array[String] v = [select_first([31.7, ""])]', ["31.700000"]),
        ("1.1", "String v = \"~{sep(',', [1.5])} \" + 2.0", "1.500000 2.000000"),
        ("1.1", 'Int v = length(thing.list) + thing.list[1] + thing["inner"]["n"]', 8),
        ("1.1", "Int v = if thing.yes then (if thing.yes && thing.yes then 1 else 2) else 3", 1),
        ("1.0", "Array[Int] v = [0x1F, 010]", [31, 10]),
        ("1.0", 'Boolean v = "true"', True),
        ("1.0", 'Map[String, Int] v = {"a" + "b": 1}', {"ab": 1}),
        ("1.0", 'String v = "~{default=false nothing} ~{default=-1 nothing}"', "false -1"),
        ("1.0", "String v = \"[~{sep=' ' prefix('-I ', no_list)}]\"", "[]"),
        ("1.0", r'String v = sub("a.b", "\\.", "\\_$0\\$1$2")', "a_.$1$2b"),
        ("1.0", r'String v = sub("ab", "(a)", "\\1\\1")', "aab"),
        ("1.0", 'String v = read_string(write_lines(["  7 ", ""]))', "7"),
        ("1.1", 'String v = read_string(write_lines(["  7 ", ""]))', "  7 "),
        ("1.0", 'Array[String] v = read_lines(write_lines([" a", "", "b", ""]))', [" a", "", "b"]),
        ("1.0", 'Array[String] v = read_lines(write_lines([""]))', []),
        ("1.1", 'Array[String] v = read_lines(write_lines([""]))', [""]),
        ("1.0", r'Map[String, Int] v = read_map(write_lines(["a\t1", ""]))', {"a": 1}),
        ("1.1", 'Array[Boolean] v = read_lines(write_lines(["true", "False"]))', [True, False]),
        ("1.1", "String v = read_object(write_object(object { a: 1 })).a", "1"),
        ("1.1", "Boolean v = 1 < 2 == 2 < 3", True),
        ("1.1", 'Array[Boolean] v = [true == "true", 1 == true, 1 != "1"]', [True, False, False]),
        ("1.1", "Boolean v = [1, 2] == [1.0, 2.0]", True),
        ("1.1", 'Array[String] v = [basename("a/b/"), basename("a/b.txt", ".txt")]', ["b", "b"]),
        ("1.1", 'Pair[Int, String] v = cross([1, 2], ["a", "b"])[1]', {"left": 1, "right": "b"}),
        ("1.0", 'Array[Pair[Int, String]] v = flatten([{1: "a"}, {}])', [{"left": 1, "right": "a"}]),
        ("1.0", "Array[String] v = read_lines(write_tsv([object { a: 1, b: 0.5 }]))", ["a\tb", "1\t0.5"]),
        ("1.0", 'Array[String] v = read_lines(write_map({"a": 0.5}))', ["a\t0.5"]),
        ("1.0", r'Array[Array[Int]] v = read_tsv(write_lines(["1\t2", ""]))', [[1, 2]]),
        ("1.0", 'Array[String] v = read_lines(write_lines("abc"))', ["abc"]),
        (
            "1.0",
            'Float v = size(select_first([write_lines(["a"]), []])) + size(select_first([nothing, []]))',
            2,
        ),
        ("1.0", 'Int v = length(select_first(["abc", []])) + length({"a": 1})', 2),
        ("1.0", 'Map[Map[String, Int], Int] v = {{"a": 1}: 2}', {'{"a": 1}': 2}),
        ("1.0", 'String v = "~{if true then 1 else 2.5} ~{no_list}."', "1 ."),
        ("1.1", 'String v = read_string(write_json({"a": 1, "b": "x"}))', '{"a": 1, "b": "x"}'),
        (
            "1.1",
            'Line v = select_first([{"name": 1, "end": {"x": 2}}])',
            {"name": "1", "end": {"x": 2, "y": None}},
        ),
        ("1.0", 'Map[String, Int] v = {"a": 1, "a": 2}', {"a": 2}),
        ("1.0", r'Map[String, Int] v = read_map(write_lines(["a\t1", "a\t2"]))', {"a": 2}),
        ("1.0", "String v = \"~{['a', 'b']}\"", '["a", "b"]'),
        ("1.2", "String v = <<<a ~{1}>>>", "a 1"),
        ("1.1", """Array[String] v = [nothing + ".bam", "~{nothing + '.bam'}"]""", [".bam", ""]),
        ("1.0", 'Array[String] v = [sub("a_b_c", "^.*?_", ""), sub("aaa", "^a{1,3}?", "")]', ["b_c", "aa"]),
        ("1.2", 'String? v = find("<a><b>", "<.+?>")', "<a>"),
        ("1.1", r'Array[String] v = [sub("ab*", "a|ab[*?]", ""), sub("ab*", "a|ab\\*?", "")]', ["", ""]),
        ("1.0", "Array[Int] v = range(length([]) - 1)", []),
        ("1.2", "Array[Float] v = [3 ** 2, 4.0 ** -1]", [9.0, 0.25]),
    ],
)
def test_values(wdl, version, declaration, expected):
    text = f"""workflow w {{
      String? nothing
      Array[String]? no_list
      Point point = object {{ x: 5 }}
      Object thing = object {{
        word: "hi", half: 0.5, yes: true, list: [3, 4], inner: object {{ n: 2 }} }}
      output {{ {declaration} }}\n}}"""
    assert wdl.outputs(STRUCTS + text, version) == {"v": expected}


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ("Int v = [1, 2][2]", "index 2 is out of bounds: [1, 2] has length 2"),
        ("Int v = 1 / 0", "division by zero"),
        ("Array[Int] v = range(-1)", "not -1"),
        ('Int v = read_int(write_lines(["x"]))', 'expected Int, not "x"'),
        ('String v = read_string("absent.txt")', "cannot read absent.txt: No such file or directory"),
        ("Int v = length(range(100000000))", "range takes a length from 0 to 10,000,000"),
        ("Int v = 9223372036854775807 + 1", "64 bits"),
        ("Int v = read_json(write_json(object { a: 1 })).b", "has no member b"),
        ("Int v = 9 ** 9999999999", "is too large"),
        ("Int v = length(cross(range(10000), range(10000)))", "at most 10,000,000 pairs"),
        ('Float v = size("main.wdl", "lots")', "not 'lots'"),
        ("String v = \"~{sep=',' read_json(write_json(1))}\"", "the option sep= cannot take 1"),
    ],
)
def test_a_failed_expression_names_its_file_line_and_cause(wdl, declaration, cause):
    outcome = wdl.run(f"workflow w {{\n{declaration}\n}}", "1.2")
    assert outcome.outputs is None
    (fault,) = outcome.faults
    assert fault.startswith("main.wdl:3: v: ")
    assert cause in fault


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workflow w {\nInt x = = 1 }", "main.wdl:3:9: syntax error at '= 1 }'"),
        ("task t { command <<< echo", "syntax error"),
        ("workflow w {", "the document ends too soon"),
        (
            "workflow w {\nInt x = y\nInt z = [1] }",
            "main.wdl:3:9: y is not declared\n    Int x = y\n            ^\nmain.wdl:4:9: expected Int, not",
        ),
        ("workflow w { File f = stdout() }", "only for a task's output section"),
        ("workflow w { Int x = min(1) }", "min() cannot take (Int); it takes (Int, Int) or (Float, Float)"),
        ('workflow w { String s = "\\U99999999" }', "main.wdl:2:25: \\U99999999 is not a character"),
        ("workflow w { input { Int? x } Int y = x }", "expected Int, not Int?; use select_first"),
        ('import "absent.wdl"\nworkflow w {}', "main.wdl:2:1: cannot import"),
        ('import "a\\x00.wdl" as a\nworkflow w {}', "is not a path"),
        ('import "main.wdl"\nworkflow w {}', "main.wdl imports itself"),
        ("workflow w { Int x = 1" + " + 1" * 600 + " }", "at most 500 levels"),
        ("workflow w { Int x = " + "-" * 20000 + "y }", "at most 500 levels"),
        ("task t { command {} meta { a: " + "[" * 3000 + "]" * 3000 + "} }", "at most 500 levels"),
        ("workflow w {" + "if (true) {" * 101 + "}" * 102, "at most 100 levels of sections"),
        ("workflow w { Int x = " + "9" * 5000 + " }", "is too large for an Int"),
        ('task t { command {}\nruntime { memory: "4 gigs" } }', "main.wdl:3: runtime attribute memory"),
        ("task a { command {} }\ntask b { command {} }", "choose one with --task: a, b"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_documents_are_refused(wdl, text, message):
    assert message in wdl.refusal(text)


def test_a_scatter_over_an_empty_literal(wdl):
    text = "workflow w { scatter (x in []) { Int n = 1 } output { Array[Int] ns = n } }"
    assert wdl.outputs(text) == {"ns": []}


@pytest.mark.parametrize("version", ["1.0", "1.2"])
def test_a_scatter_over_an_untyped_value(wdl, version):
    text = """
        workflow w {
          input { Object given }
          scatter (row in given.rows) { scatter (x in row.xs) { Int n = x + 1  Int same = x } }
          output { Array[Array[Int]] ns = n }
        }"""
    inputs = {"given": {"rows": [{"xs": [1, 2]}, {"xs": []}]}}
    assert wdl.outputs(text, version, inputs=inputs) == {"ns": [[2, 3], []]}
    assert "is not an array" in wdl.run(text, version, inputs={"given": {"rows": 1}}).faults[0]


def test_a_function_of_what_a_scatter_does_not_change_is_called_once(wdl, monkeypatch):
    read = []
    monkeypatch.setattr(PlanPlace, "readable", lambda _, path: read.append(path) or path)
    text = """
        workflow w {
          scatter (file in [write_lines(["a", "b", "c"]), write_lines(["x", "y", "z"])]) {
            scatter (i in range(3)) { String line = read_lines(file)[i] }
          }
          output { Array[Array[String]] lines = line }
        }"""
    assert wdl.outputs(text) == {"lines": [["a", "b", "c"], ["x", "y", "z"]]}
    assert len(read) == 2


def test_a_task_finds_files_beside_its_document(wdl):
    wdl.write("data/n.txt", "7")
    text = """
        task t {
          Map[File, Int] table = {"data/n.txt": read_int("data/n.txt")}
          command {}
          output { Int n = table["data/n.txt"] }
        }"""
    assert wdl.outputs(text, "1.2") == {"n": 7}


def test_an_unknown_version_is_refused(wdl):
    assert "version 2.0 is not supported" in wdl.refusal("workflow w {}", "2.0")


def test_what_cromwell_lets_pass(wdl):
    wdl.write(
        "library.wdl",
        """\
        version 1.0
        struct Options { String other }
        workflow same {
          input { Int n }
          call same { input: n = n, n = n + 1 }
        }
        task same {
          input { Int n  Int step }
          meta { a: 1  a: null, }
          command {}
          output { Int n = n + step }
        }
        """,
    )
    text = """
        import "library.wdl"
        struct Options { Int n }
        workflow w {
          input { Int? maybe = 1  Map[String, Int] table = {"a": 1, "b": 2} }
          Options options = object { n: maybe }
          call library.same { input: n = options.n }
          scatter (entry in table) { String joined = entry.left + entry.right }
          Boolean? wanted = true
          if (wanted) { Int first = table.a }
          output { Int twice = total * 2  Int total = same.same.n  Array[String] joined = joined }
        }"""
    outputs = wdl.outputs(text, "1.0", inputs={"w.same.same.step": 10})
    assert outputs == {"total": 12, "twice": 24, "joined": ["a1", "b2"]}


@pytest.mark.parametrize("version", ["draft-2", "1.0"])
def test_none_and_object_are_names_in_cromwell(wdl, version):
    text = """
        workflow w {
          String? None  Int object = 2
          output { String? text = None  Object thing = object { n: object } }
        }"""
    assert wdl.outputs(text, version) == {"text": None, "thing": {"n": 2}}
    assert wdl.outputs(text, version, inputs={"None": "a"})["text"] == "a"
    assert "None is a word of WDL's own" in wdl.refusal(text, "1.1")


def test_an_unset_condition_does_not_empty_its_placeholder(wdl):
    text = "workflow w { Boolean? fast  output { String v = \"~{if fast then '-f' else '-s'}\" } }"
    assert wdl.outputs(text, "1.0", inputs={"fast": False}) == {"v": "-s"}
    assert wdl.run(text, "1.0").faults == ["main.wdl:2: v: the condition fast has no value"]


def test_an_import_may_have_any_name_in_cromwell(wdl):
    wdl.write("runtime.wdl", "version 1.0\nstruct Env { String docker }")
    wdl.write("my-tasks.wdl", "version 1.0\nstruct Env { String command }")
    text = """
        import "runtime.wdl"
        import "my-tasks.wdl"
        workflow w { Env e = object { command: "x" }  output { String command = e.command } }"""
    assert wdl.outputs(text, "1.0") == {"command": "x"}


@pytest.mark.parametrize(("version", "expected"), [("draft-2", {"t.n": 1}), ("1.0", {})])
def test_an_empty_output_section(wdl, version, expected):
    text = "task t { command {} output { Int n = 1 } } workflow w { call t  output {} }"
    assert wdl.outputs(text, version) == expected


def test_output_sections_are_joined(wdl):
    text = """
        task t { command {} output { Int a = 1 } output { Int b = 2 } }
        workflow w { call t  output { t.a } output { t.b } }"""
    assert wdl.outputs(text, "draft-2") == {"t.a": 1, "t.b": 2}


@pytest.mark.parametrize(
    ("flaw", "message"),
    [("command { ~{[1]} }", "is an array"), ("File f = stdout() command {}", "only for a task's output")],
)
def test_what_cromwell_finds_only_by_running_a_task_matters_only_if_it_is_called(wdl, flaw, message):
    tasks = f"task bad {{ {flaw} }} task good {{ command {{}} }}"
    assert wdl.outputs(tasks + "workflow w { call good }", "1.0") == {}
    assert message in wdl.refusal(tasks + "workflow w { call bad }", "1.0")
    assert message in wdl.refusal(tasks, "1.0", task="bad")
    assert message in wdl.refusal(tasks + "workflow w { call good }", "1.1")


def test_draft_2(wdl):
    text = """
        task t {
          Int n  String word = "x"
          command { echo ${word}${n} }
          output { String said = read_string(stdout()) }
        }
        workflow w { Array[Int] ns  scatter (n in ns) { call t { input: n = n } } output { t.* } }"""
    assert wdl.outputs(text, "draft-2", inputs={"w.ns": [1, 2], "w.t.word": "y"}) == {"t.said": ["y1", "y2"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_document_saved_on_windows(wdl, encoding):
    text = "version 1.0\ntask t {\ncommand <<<\n  echo é \\\n  ok\n>>>\n"
    text += "output { String s = read_string(stdout()) }\n}\n"
    wdl.write("library.wdl", text.replace("\n", "\r\n").encode(encoding))
    assert wdl.outputs('import "library.wdl"\nworkflow w { call library.t }') == {"t.s": "é ok"}


def test_a_run_needs_neither_the_originals_nor_its_cache(wdl, web):
    web.put("lib/outer.wdl", 'version 1.0\nimport "inner.wdl"\nworkflow outer { call inner.t }')
    web.put("lib/inner.wdl", "version 1.0\ntask t { command {}\noutput { Int n = [1][1] } }")
    run = wdl.prepare(f'import "{web.url}/lib/outer.wdl?key=1"\nworkflow w {{ call outer.outer }}')
    for folder in (web.folder / "lib", run.cache):
        shutil.rmtree(folder)
    os.unlink("main.wdl")
    assert drive(run).failures["w.outer.t"].reason.startswith(f"{web.url}/lib/inner.wdl:3: output n: index 1")


def test_an_element_loads_a_task_without_the_parser(wdl):
    run = wdl.prepare('task t { Array[Int] a = [1, -2]  command <<< ~{sep(" ", a)} ~{wdl.runtime.cpu} >>> }')
    script = f"""
import sys, hpcwdl.wdl.runner, hpcwdl.wdl.stored, hpcwdl.store.folder
assert hpcwdl.wdl.stored.load_task(hpcwdl.store.folder.RunFolder({run.path!r}), "wdl:0:t").name == "t"
print(sorted({{"lark", "asyncio", "WDL", "yaml", "fsspec", "regex"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-I", "-c", script], text=True) == "[]\n"


def test_a_call_without_the_word_input_is_a_syntax_error_in_1_1(wdl):
    wdl.write(
        "old.wdl", "version 1.1\ntask t { input { Int n } command {} }\nworkflow w { call t { n = 1 } }"
    )
    assert "old.wdl:3:23: a call without `input:` needs WDL 1.2" in wdl.refusal(
        'import "old.wdl"\nworkflow v {}'
    )
