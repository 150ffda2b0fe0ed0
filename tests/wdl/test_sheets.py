"""Tables for arrays of structs, rows from Python, calls that run once for all rows, and templates."""

import math
from pathlib import Path

import pytest
from support.wdl_driver import open_plan

from hpcwdl.frontend import Submission
from hpcwdl.wdl import frontend

COHORT = """
struct Reads { File first  File? second }
struct Sample { String id  Int? depth  Reads reads }
workflow w { input { Array[Sample] samples } output { Array[Sample] all = samples } }
"""
PIPELINE = """
task t { input { String text } command {} output { String out = text + "!" } }
workflow w {
  input { String sample  String genome  Boolean wanted = true }
  call t as fetch { input: text = genome }
  if (wanted) { scatter (part in ["a", "b"]) { call t as index { input: text = fetch.out + part } } }
  call t as align { input: text = sample + sep("", select_first([index.out, []])) }
  output { String aligned = align.out }
}
"""


def test_a_table_fills_an_array_of_structs(wdl):
    reads = wdl.write("data/a.fq", "")
    wdl.write("data/s.csv", "ID,depth,reads.first,notes\n007,3,a.fq,#N/A\nb,,a.fq,\n")
    files = {"first": str(reads), "second": None}
    expected = [{"id": "007", "depth": 3, "reads": files}, {"id": "b", "depth": None, "reads": files}]
    assert wdl.outputs(COHORT, assignments={"samples": "data/s.csv"}) == {"all": expected}
    assert wdl.notices == [
        "%s: ignoring the columns that match no member of Sample: notes" % (wdl.folder / "data/s.csv")
    ]
    assert str(wdl.folder / "data/s.csv") in wdl.prepared.imported
    inputs = wdl.write("data/inputs.json", '{"w.samples": "s.csv"}')
    assert wdl.outputs(COHORT, inputs=inputs) == {"all": expected}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,depth,reads\na,deep,first=s.csv\n", "s.csv, line 2, column depth: 'deep' is not a whole number"),
        ("id,reads.first\na,\n", "s.csv, line 2, column reads.first: a value is required"),
        ("depth,reads.second\n1,s.csv\n", "has no column for id, reads.first, which Sample needs"),
        ("id,reads.first,dept\na,s.csv,1\n", "'dept' looks like a misspelling of 'depth'"),
        ("id,reads.first\n", "s.csv has no rows"),
    ],
)
def test_a_table_s_faults_are_named(wdl, table, message):
    wdl.write("s.csv", table)
    assert message in wdl.refusal(COHORT, assignments={"samples": "s.csv"})


def test_rows_may_be_dicts(wdl):
    text = 'workflow w { input { File f  Int n = 5 } output { String s = "~{basename(f)} ~{n}" } }'
    rows = [{"f": wdl.write("a.txt", ""), "n": 1}, {"f": "a.txt", "n": math.nan}]
    assert wdl.outputs(text, rows=rows) == {"s": ["a.txt 1", "a.txt 5"]}
    assert "rows, item 1, column f: a value is required" in wdl.refusal(text, rows=[rows[0], {"n": 2}])
    assert wdl.refusal(text, rows=[], inputs={"f": "a.txt"}) == "rows has no rows"


def test_a_call_runs_once_for_all_rows_only_when_asked(wdl):
    wdl.write("rows.csv", "sample,genome,wanted\nA,hg,no\nB,hg,yes\nC,hg,yes\n")
    each = wdl.run(PIPELINE, rows=Path("rows.csv"))
    assert len(each.attempts) == 10
    [advice] = wdl.notices
    assert "in all 3 rows" in advice
    assert "--once fetch --once index runs" in advice
    once = wdl.run(PIPELINE, rows=Path("rows.csv"), once=("fetch", "w.index"))
    assert once.outputs == each.outputs == {"w.aligned": ["A!", "Bhg!a!hg!b!!", "Chg!a!hg!b!!"]}
    shards = {key: (attempt.shard.index, attempt.shard.label) for key, attempt in once.attempts.items()}
    assert shards == {
        "w.fetch": ((), ""),
        "w.index[0]": ((0,), ""),
        "w.index[1]": ((1,), ""),
        **{f"w[{row}].align": ((row,), label) for row, label in enumerate("ABC")},
    }
    assert wdl.prepared.totals == {"w.fetch": 1, "w.align": 3}
    assert wdl.notices == [advice]


def test_a_row_that_comes_late_gets_the_result_of_the_one_shard(wdl):
    rows = [{"sample": name, "genome": "hg", "wanted": False} for name in "AB"]
    plan = open_plan(wdl.prepare(PIPELINE, rows=rows, once=("fetch",)))
    assert [shard.key for shard in plan.take(1)] == ["w.fetch"]
    plan.succeeded("w.fetch", {"out": "x"})
    assert [shard.key for shard in plan.take(9)] == ["w[0].align", "w[1].align"]


@pytest.mark.parametrize(
    ("once", "genomes", "message"),
    [
        (
            ["fetch"],
            "hg,mm",
            "fetch differ among the rows: they depend on the column genome, which changes at",
        ),
        (["index"], "hg,hg", "it needs fetch, which runs for each row; if it need not, add --once fetch"),
        (["indx"], "hg,hg", "w has no call indx; did you mean 'index'?"),
    ],
)
def test_once_is_refused_where_the_rows_could_differ(wdl, once, genomes, message):
    rows = [{"sample": "A", "genome": genome} for genome in genomes.split(",")]
    assert message in wdl.refusal(PIPELINE, rows=rows, once=tuple(once))


def test_once_tells_maps_apart_by_their_order(wdl):
    text = """workflow w { input { Map[String, Int] m } call t { input: m = m } }
    task t { input { Map[String, Int] m } command {} }"""
    rows = [{"m": {"a": 1, "b": 2}}, {"m": {"b": 2, "a": 1}}]
    assert "the column m, which changes" in wdl.refusal(text, rows=rows, once=("t",))


def test_a_template_s_optional_inputs_keep_their_defaults_until_they_are_filled_in(wdl):
    text = "workflow w { input { String s  Int n = 2 + 3  File? f } output { Int out = n } }"
    wdl.prepare(text, inputs={"s": ""})
    template = frontend.template(Submission([Path("main.wdl")]), optional=True)
    assert template == {
        "w.s": "String",
        "# w.n": "Int (optional, default 2 + 3)",
        "# w.f": "File? (optional)",
    }
    assert wdl.outputs(text, inputs=template) == {"out": 5}
