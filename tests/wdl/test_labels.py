"""The labels of rows and scatter items, and the outputs that can be told before a run has ended."""

from pathlib import Path

import pytest
from support.wdl_driver import open_plan

from hpcwdl.readers.cells import Cell
from hpcwdl.readers.labels import RowLabels, item_labels

TASK = """
struct Sample { String sampleId  String group }
task t {
  input { String text = "" }
  command {}
  output { String out = text }
}
"""


def labels_of(run):
    return {shard.key: shard.label for shard in open_plan(run).take(100)}


def advance(run, but=()):
    """A plan after all has succeeded that can, except for the given keys."""
    plan = open_plan(run)
    while shards := plan.take(100):
        for shard in shards:
            if shard.key not in but:
                plan.succeeded(shard.key, {"out": shard.key})
        plan = open_plan(run, plan.save())
    return plan


@pytest.mark.parametrize(
    ("items", "labels"),
    [
        (["a", "b"], ["a", "b"]),
        (["a", "a"], []),
        (["a", ""], []),
        ([1, 2], []),
        (["/d/S1.fq.gz", "/d/S2.5.bam"], ["S1", "S2.5"]),
        (["https://me:secret@host/S1.bam?sig=x/y", "s3://b/S2/"], ["S1", "S2"]),
        (["jdbc:mysql://me:secret@host/db"], ["jdbc:mysql://host/db"]),
        ([{"name": "a", "sample": "x"}, {"name": "b", "sample": "x"}], ["a", "b"]),
        ([{"id": 1, "Sample ID": "p"}, {"id": 2, "Sample ID": "q"}], ["p", "q"]),
        ([{"id": 1}, {"id": 2}], ["1", "2"]),
        ([{"left": 0, "right": {"id": "a"}}, {"left": 1, "right": {"id": "b"}}], ["a", "b"]),
        ([["a", "x"], ["b", "x"]], ["a", "b"]),
        ([{"id": "a"}, None], []),
    ],
)
def test_an_item_is_a_name_or_has_one(items, labels):
    assert item_labels(items) == labels


def test_rows_take_the_first_unique_column_and_pass_it_to_what_is_within(wdl):
    wdl.write("rows.csv", "id,sample,name,x\n1,A,007,p\n2,A,008,q\n")
    text = f'workflow w {{ input {{ String x }} scatter (c in ["chr1"]) {{ call t }} }}{TASK}'
    assert labels_of(wdl.prepare(text, rows=Path("rows.csv"))) == {"w[0].t[0]": "007", "w[1].t[0]": "008"}
    assert list(labels_of(wdl.prepare(text, rows=Path("rows.csv"), label="x")).values()) == ["p", "q"]
    refusal = wdl.refusal(text, rows=Path("rows.csv"), label="sample")
    assert "rows.csv, line 3, column sample: 'A' is also the label of rows.csv, line 2" in refusal
    assert "no column nme; did you mean 'name'?" in wdl.refusal(text, rows=Path("rows.csv"), label="nme")
    wdl.write("rows.csv", "sample,x\nA,p\nA,q\n")
    assert set(labels_of(wdl.prepare(text, rows=Path("rows.csv"))).values()) == {""}


@pytest.mark.parametrize("second", ["A", '"', "#N/A"])
def test_a_sample_column_that_cannot_label_is_named(second):
    labels, said = RowLabels(None), []
    rows = [(2, {"sample": Cell("A"), "id": "1"}), (3, {"sample": Cell(second), "id": "2"})]
    list(labels.watch(rows, "line {}".format))
    assert labels.labels(said.append) == ["1", "2"]
    assert said[0].startswith("line 3, column sample:") and "labelled by id" in said[0]


def test_a_secret_is_no_label_and_a_file_written_with_it_is_private(wdl):
    text = """workflow w {
      input { Array[String] words }
      scatter (word in words) { call t { input: text = write_lines([word]) } }
    }"""
    run = wdl.prepare(text + TASK, inputs={"words": ["plain", "Bearer hidden-word"]})
    Path(run.state).mkdir(exist_ok=True)
    Path(run.secrets).write_text('["hidden-word"]')
    assert set(labels_of(run).values()) == {""}
    private = {path.read_text(): not path.stat().st_mode & 0o077 for path in Path(run.written).iterdir()}
    assert private == {"plain\n": False, "Bearer hidden-word\n": True}


def test_a_scatter_takes_the_chosen_member(wdl):
    text = (
        f"workflow w {{ input {{ Array[Sample] all }} scatter (i in range(length(all))) {{ call t }} }}{TASK}"
    )
    inputs = {"all": [{"sampleId": "a", "group": "x"}, {"sampleId": "b", "group": "y"}]}
    assert list(labels_of(wdl.prepare(text, inputs=inputs)).values()) == ["a", "b"]
    assert list(labels_of(wdl.prepare(text, inputs=inputs, label="group")).values()) == ["x", "y"]
    assert "--label: no scatter of w has" in wdl.refusal(text, inputs=inputs, label="patient")


def test_a_later_scatter_keeps_the_labels_of_what_it_goes_along(wdl):
    run = wdl.prepare(f"""workflow w {{
        scatter (s in ["a", "b"]) {{ call t }}
        scatter (made in t.out) {{ call t as u }}
        output {{ Array[String] last = u.out }} }}{TASK}""")
    plan = advance(run, but=["w.u[0]"])
    assert list(plan.finished_outputs()) == [("b", "w.last", "w.u[1]")]
    assert plan.labels() == {"a": False, "b": True}


def test_gathered_outputs_are_told_item_by_item(wdl):
    run = wdl.prepare(f"""workflow w {{
        call t as first
        scatter (s in ["a", "b", "c"]) {{
          call t
          if (s != "a") {{ call t as maybe }}
          scatter (i in range(2)) {{ call t as part }}
        }}
        Array[String] kept = select_all(maybe.out)
        call t as joint {{ input: text = t.out[0] }}
        output {{
          String whole = first.out  Array[String] direct = t.out  Array[String] some = kept
          Array[String] parts = flatten(part.out)  String last = joint.out
          Array[String] both = flatten([t.out, kept])
        }} }}{TASK}""")
    plan = advance(run, but=["w.t[1]", "w.part[1][0]"])
    assert list(plan.finished_outputs()) == [
        ("", "w.whole", "w.first"),
        ("a", "w.direct", "w.t[0]"),
        ("c", "w.direct", "w.t[2]"),
        ("b", "w.some", "w.maybe[1]"),
        ("c", "w.some", "w.maybe[2]"),
        ("a", "w.parts", ["w.part[0][0]", "w.part[0][1]"]),
        ("c", "w.parts", ["w.part[2][0]", "w.part[2][1]"]),
        ("a", "w.both", ["w.t[0]"]),
        ("c", "w.both", ["w.t[2]", "w.maybe[2]"]),
    ]
    partial = plan.partial_outputs()
    assert (partial["w.direct"], partial["w.last"]) == (["w.t[0]", None, "w.t[2]"], None)
    assert plan.labels() == {"a": True, "b": False, "c": True}
    assert {label: outputs["w.direct"] for label, _, outputs in plan.newly_finished()} == {
        "a": "w.t[0]",
        "c": "w.t[2]",
    }
    plan = open_plan(run, plan.save())
    for key in ("w.t[1]", "w.part[1][0]"):
        plan.succeeded(key, {"out": key})
    plan.succeeded(plan.take(9)[0].key, {"out": "joint"})
    assert plan.take(9) == []
    assert [(label, len(outputs)) for label, _, outputs in plan.newly_finished()] == [("b", 4)]
    assert plan.partial_outputs() == plan.outputs()
    assert ("b", "w.direct", "w.t[1]") in plan.finished_outputs()


@pytest.mark.parametrize(
    ("column", "told"), [("sample", [("B", "t.out", "t[1]")]), ("text", [("", "t.out", [None, "t[1]"])])]
)
def test_each_finished_row_has_its_outputs(wdl, column, told):
    wdl.write("rows.csv", f"{column}\nA\nB\n")
    plan = advance(wdl.prepare(TASK, rows=Path("rows.csv")), but=["t[0]"])
    assert list(plan.finished_outputs()) == told
    assert plan.partial_outputs() == {"t.out": [None, "t[1]"]}
