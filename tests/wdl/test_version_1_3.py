"""What WDL 1.3 adds. tests/engine/test_requests_by_attempt.py has the retries."""

import os
import zipfile
from pathlib import Path

import pytest

from hpcwdl.frontend import Submission
from hpcwdl.wdl.call_graph import call_graph
from hpcwdl.wdl.frontend import template

ENUMS = """
    enum Lane { First = 1, Second = 2.5 }
    enum Kind { Fastq, Bam, }
    enum Contigs[Array[String]] { Main = ["chr1", "chr2"], Other = [] }
    struct Unit { Kind kind  Lane? lane }
"""
ECHO = """
    task echo {
      input { String word }
      command <<< echo ~{word} >>>
      output { String said = read_string(stdout()) }
    }
"""


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("Kind v = Kind.Bam", "Bam"),
        ("Array[Float] v = [value(Lane.First), value(Lane.Second)]", [1.0, 2.5]),
        ('String v = "~{Lane.First} ~{value(Kind.Fastq)}"', "First Fastq"),
        ("Int v = length(value(Contigs.Main))", 2),
        ("Array[Boolean] v = [Kind.Bam == Kind.Bam, Kind.Bam == Kind.Fastq]", [True, False]),
        ('Unit v = Unit { kind: "Fastq" }', {"kind": "Fastq", "lane": None}),
        ("Int v = {Kind.Bam: 1, Kind.Fastq: 2}[Kind.Fastq]", 2),
        ('Array[String] v = split("a_b__c", "(_)")', ["a", "b", "", "c"]),
        ('Array[String] v = split("a 1b", "[[:space:][:digit:]]+")', ["a", "b"]),
        ('Array[String] v = split("", ",")', [""]),
        (r"String v = <<< ${1} ~{2} \${3} \~{4} >>>", "1 2 ${3} ~{4}"),
    ],
)
def test_values(wdl, declaration, expected):
    assert wdl.outputs(f"{ENUMS} workflow w {{ output {{ {declaration} }} }}", "1.3") == {"v": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workflow w { Kind k = Kind.Bma }", "Kind has no choice Bma; did you mean 'Bam'?"),
        ("workflow w { Kind k = Lane.First }", "expected Kind, not Lane"),
        ("workflow w { Boolean b = Kind.Bam == Lane.First }", "== cannot take Kind and Lane"),
        ("workflow w { Boolean b = Kind.Bam < Kind.Fastq }", "< cannot take Kind and Kind"),
        ("workflow w { Int n = value(1) }", "value() cannot take (Int); it takes (an enum)"),
        ('enum Mixed { A = 1, B = "b" } workflow w {}', "all of one type"),
        ("enum Some { A = 1, B } workflow w {}", "all of one type"),
        ("enum Sum { A = 1 + 1 } workflow w {}", "must be written out"),
        ("enum Twice { A, A } workflow w {}", "has a choice A already"),
        ('workflow w { if (true) { Int a = 1 } else { String a = "" } }', "declare a as Int and String"),
        ("workflow w { if (true) { Int a = 1 } else { Int b = a } }", "a is not declared"),
        ("workflow w { if (true) { Int a = 1 } else if (false) { Int a = 2 } Int b = a }", "not Int?"),
        ("workflow w { Int a = 0 if (true) { Int a = 1 } else { Int a = 2 } }", "a is declared twice"),
        ("task t { command {} requirements { cpu: task.cpu } }", "may not use `task.cpu` (cpu)"),
        ("task t { Int m = task.memory command {} hints { a: m } }", "`task.memory` (a through m)"),
    ],
)
def test_wrong_documents_are_refused(wdl, text, message):
    assert message in wdl.refusal(ENUMS + text, "1.3")


@pytest.mark.parametrize(
    "text",
    [
        "enum A { B }",
        "workflow w { if (true) {} else {} }",
        'workflow w { Array[String] a = split("a", "b") }',
        "task t { command {} requirements { cpu: task.attempt + 1 } }",
    ],
)
def test_an_older_document_is_told_which_version_it_needs(wdl, text):
    assert "needs WDL 1.3, but this document is 1.2" in wdl.refusal(text, "1.2")


def test_an_enum_is_given_by_the_name_of_its_choice(wdl):
    wdl.write("kinds.wdl", f"version 1.3\n{ENUMS}")
    text = """
        import "kinds.wdl" alias Lane as Row
        task t { input { Row row } command <<< echo ~{row} ~{value(row)} >>>
          output { String said = read_string(stdout()) } }"""
    rows = wdl.write("rows.csv", "row\nSecond\nFirst\n")
    assert wdl.outputs(text, "1.3", rows=rows) == {"said": ["Second 2.500000", "First 1.000000"]}
    refusal = wdl.refusal(text, "1.3", inputs={"row": "second"})
    assert "expected one of Row (First, Second), not \"second\"; did you mean 'Second'?" in refusal


def test_an_enums_file_lies_beside_its_own_document(wdl):
    wdl.write("library/small.txt", "7")
    wdl.write("library/sizes.wdl", 'version 1.3\nenum Size[File] { Small = "small.txt" }')
    text = """import "library/sizes.wdl"
        task t { command <<< cat ~{value(Size.Small)} >>> output { Int n = read_int(stdout()) } }"""
    assert wdl.outputs(text, "1.3") == {"n": 7}


def test_each_item_takes_one_branch(wdl):
    text = """
        task shout { input { String word } command {} output { String said = word + "!"  Int n = 1 } }
        workflow w {
          scatter (i in range(4)) {
            if (i == 0) {
              Float size = 1
              String own = "zero"
              call echo { word = own }
            } else if (i % 2 == 1) {
              Int size = 2
              String own = "odd"
              call shout as echo { word = own }
            } else {
              Int size = 3
              scatter (j in [i]) { Int inner = j }
              call echo { word = "even" }
            }
            call echo as last after echo { word = echo.said }
          }
          output {
            Array[Float] sizes = size  Array[String?] owns = own  Array[String] said = last.said
            Array[Int?] ns = echo.n  Array[Array[Int]?] inners = inner
          }
        }"""
    outcome = wdl.run(ECHO + text, "1.3")
    assert outcome.outputs == {
        "w.sizes": [1.0, 2.0, 3.0, 2.0],
        "w.owns": ["zero", "odd", None, "odd"],
        "w.said": ["zero", "odd!", "even", "odd!"],
        "w.ns": [None, 1, None, 1],
        "w.inners": [None, None, [2], None],
    }
    assert [outcome.attempts[f"w.echo[{i}]"].shard.name for i in range(4)] == ["echo", "shout"] * 2


def test_the_count_of_a_call_that_both_branches_have(wdl):
    text = """
        workflow w {
          input { Boolean first }
          if (first) { scatter (word in ["a", "b"]) { call echo { word } } }
          else { scatter (word in ["c"]) { call echo { word } } }
        }"""
    for first, said in ((True, ["a", "b"]), (False, ["c"])):
        assert wdl.outputs(ECHO + text, "1.3", inputs={"first": first}) == {"echo.said": said}
        assert wdl.prepared.totals == {"w.echo": len(said)}


def test_a_relative_path_starts_at_the_document(wdl):
    wdl.write("note.txt", "where submit ran")
    wdl.write("library/note.txt", "beside the document")
    os.symlink("note.txt", "library/link.txt")
    text = """\
        version 1.3
        task t {
          input { File given = "note.txt"  File? absent = "absent.txt" }
          File computed = read_string(write_lines(["note.txt"]))
          File? gone = read_string(write_lines(["absent.txt"]))
          Map[File, Int] counts = {"note.txt": 7}
          command <<< cat ~{given} ~{computed} >note.txt >>>
          output {
            String both = read_string("note.txt")  Boolean any = defined(absent) || defined(gone)
            Int count = counts["note.txt"]
          }
        }
        workflow inner {
          File note = "note.txt"  File link = "link.txt"  File? absent = "absent.txt"
          call t
          output { Boolean same = note == link  Boolean any = defined(absent) || t.any
            String texts = read_string(note) + t.both  Int count = t.count }
        }"""
    wdl.write("library/inner.wdl", text)
    assert wdl.outputs('import "library/inner.wdl" workflow w { call inner.inner }', "1.3") == {
        "inner.same": True,
        "inner.any": False,
        "inner.texts": "beside the document" * 3,
        "inner.count": 7,
    }


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ('File f = "absent.txt"', "absent.txt does not exist"),
        ('File f = "."', "is a folder, not a File"),
        ('Directory f = "main.wdl"', "is a file, not a Directory"),
    ],
)
def test_a_declared_file_must_be_there(wdl, declaration, cause):
    assert cause in wdl.run(f"workflow w {{ {declaration} }}", "1.3").faults[0]
    assert cause in wdl.run(f"task t {{ {declaration} command {{}} }}", "1.3").failures["t"].reason


BRANCHES = """
    task a { input { Int n = 1  String s = "a" } command {} output { String said = "~{n}~{s}" } }
    task b { input { String n = "x"  String s = "b" } command {} output { String said = n + s } }
    workflow w {
      input { Boolean first  String? sample }
      call a as before
      if (first) { call a as go after before { s = "set" } } else { call b as go }
      output { String said = go.said }
    }"""


def test_one_shard_never_stands_for_the_calls_of_two_branches(wdl):
    mixed = wdl.write("mixed.csv", "first\ntrue\nfalse\n")
    refusal = wdl.refusal(BRANCHES, "1.3", rows=mixed, once=["before", "go"])
    assert refusal.count("the inputs of go differ among the rows: they depend on the column first") == 1
    assert wdl.outputs(BRANCHES, "1.3", rows=mixed) == {"said": ["1set", "xb"]}
    assert wdl.notices[-1].startswith("before gets the same inputs")
    alike = wdl.write("alike.csv", "first\nfalse\nfalse\n")
    wdl.prepare(BRANCHES, "1.3", rows=alike)
    assert "--once before --once go runs" in wdl.notices[-1]
    outcome = wdl.run(BRANCHES, "1.3", rows=alike, once=["before", "go"])
    assert (outcome.outputs, list(outcome.attempts)) == ({"w.said": ["xb", "xb"]}, ["w.before", "w.go"])


def test_a_nested_input_serves_each_branch_that_leaves_it_unset(wdl):
    for first, said in ((True, "1set"), (False, "xgiven")):
        assert wdl.outputs(BRANCHES, "1.3", inputs={"first": first, "go.s": "given"}) == {"said": said}
    refusal = wdl.refusal(BRANCHES, "1.3", inputs={"first": True, "go.n": "text"})
    assert "go.n cannot be given: its type differs among the branches" in refusal


def test_a_call_follows_what_any_of_its_branches_waits_for(wdl):
    run = wdl.prepare(BRANCHES, "1.3", inputs={"first": True})
    assert call_graph(run, 10) == {"w.before": [], "w.go": ["w.before"]}


def test_a_template_lists_the_choices_of_an_enum(wdl):
    text = "workflow w { input { Kind kind  Array[Lane] lanes = [] } }"
    file = wdl.write("main.wdl", f"version 1.3\n{ENUMS}{text}")
    assert template(Submission([file]), optional=True) == {
        "w.kind": "Kind: Fastq | Bam",
        "# w.lanes": "Array[Lane] (optional, default []): First | Second",
    }


def test_a_folder_is_not_given_for_a_file(wdl):
    text = "task t { input { File f } command {} }"
    assert "is a folder, not a File" in wdl.refusal(text, "1.3", inputs={"f": "."})
    assert wdl.outputs(text, "1.2", inputs={"f": "."}) == {}


def test_a_file_beside_a_zipped_document_is_not_taken_for_absent(wdl):
    text = 'version 1.3\ntask t { File? f = read_string(write_lines(["a.txt"])) command {} }'
    with zipfile.ZipFile("library.zip", "w") as archive:
        archive.writestr("inner.wdl", text + 'workflow inner { File? f = "a.txt" call t }')
        archive.writestr("a.txt", "")
    main = 'import "inner.wdl" workflow w { call inner.inner }'
    outcome = wdl.run(main, "1.3", imports=[Path("library.zip")])
    for reason in (outcome.faults[0], outcome.failures["w.inner.t"].reason):
        assert "a.txt cannot be looked for beside a document from a zip" in reason


def test_arrays_are_equal_if_they_name_the_same_files(wdl):
    os.symlink(wdl.write("a", ""), "link")
    text = """workflow w { File a = "a"  File link = "link"  File other = "main.wdl"  File? none = None
      output { Array[Boolean] same = [[a, none] == [link, none], [a] == [other], none == a] } }"""
    assert wdl.outputs(text, "1.3") == {"same": [True, False, False]}


def test_the_first_attempts_image_is_known_beforehand(wdl):
    wdl.prepare('task t { command {} requirements { container: "tool:~{task.attempt + 1}" } }', "1.3")
    assert [each.names for each in wdl.prepared.transfers] == [("tool:1",)]
