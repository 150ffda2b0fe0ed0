import json
import shutil
from pathlib import Path

import pytest

PIPELINE = """version 1.0
workflow w {
  input { Array[File] texts  String trace }
  scatter (text in texts) {
    call upper { input: text = text, trace = trace }
    call count { input: text = upper.out, trace = trace }
  }
  output { Array[File] uppers = upper.out  Array[File] links = count.link  Array[Int] counts = count.n }
}
task upper {
  input { File text  String trace }
  command <<< echo upper >> ~{trace}; tr a-z A-Z < ~{text} > out >>>
  output { File out = "out" }
}
task count {
  input { File text  String trace }
  command <<< echo count >> ~{trace}; ln -s ~{text} link; wc -c < ~{text} >>>
  output { Int n = read_int(stdout())  File link = "link" }
}
"""


@pytest.fixture
def run(hpcwdl, tmp_path):
    (tmp_path / "w.wdl").write_text(PIPELINE)
    (tmp_path / "a").write_text("one two")
    (tmp_path / "b").write_text("three")

    def run(name, *options, texts=("a", "b")):
        """The outputs, and the tasks that really ran."""
        (trace := tmp_path / "trace").write_text("")
        done = hpcwdl(
            "submit",
            "w.wdl",
            f"texts={json.dumps(texts)}",
            f"trace={trace}",
            "--dir",
            name,
            *options,
            "--wait",
        )
        return json.loads(done.stdout), sorted(trace.read_text().split())

    run("old")
    return run


def test_an_edited_task_alone_runs_again(run, tmp_path):
    (tmp_path / "w.wdl").write_text(PIPELINE.replace("wc -c", "wc -w"))
    outputs, ran = run("new", "--reuse", "old")
    assert (outputs["w.counts"], ran) == ([2, 1], ["count", "count"])
    assert "w.count[0] runs again: changed: task text" in (tmp_path / "new/reuse.log").read_text()


def test_the_new_run_stands_without_the_old_and_can_be_reused_in_turn(run, tmp_path):
    outputs, ran = run("new", "--reuse", "old", texts=("b", "a"))
    shutil.rmtree(tmp_path / "old")
    assert ran == []
    for name in ("w.uppers", "w.links"):
        assert [Path(path).read_text() for path in outputs[name]] == ["THREE", "ONE TWO"]
    assert run("newer", "--reuse", "new")[1] == []


def test_changed_inputs_and_damaged_outputs_are_not_reused(run, tmp_path):
    (tmp_path / "a").write_text("four")
    (tmp_path / "old/calls/w.upper/1/work/out").write_text("tampered")
    outputs, ran = run("new", "--reuse", "old")
    assert (outputs["w.counts"], ran) == ([4, 5], ["count", "count", "upper", "upper"])
    log = (tmp_path / "new/reuse.log").read_text()
    assert "w.upper[0] runs again: changed: input text" in log
    assert "w.upper[1] runs again: its outputs were changed or removed" in log


def test_a_dropped_row_gives_no_sample_the_result_of_another(hpcwdl, tmp_path):
    (tmp_path / "w.wdl").write_text("""version 1.1
task make { input { String s } command <<< echo ~{s} > f; touch -d 2026-01-05 f >>> output { File f = "f" } }
task read { input { File f } command <<< cat ~{f} >>> output { String s = read_string(stdout()) } }
workflow w { input { String s } call make { input: s } call read { input: f = make.f }
  output { String said = read.s } }
""")
    (tmp_path / "all.csv").write_text("s\nA\nB\nC\n")
    (tmp_path / "fewer.csv").write_text("s\nB\nC\n")
    hpcwdl("submit", "w.wdl", "--rows", "all.csv", "--dir", "old", "--wait")
    done = hpcwdl("submit", "w.wdl", "--rows", "fewer.csv", "--reuse", "old", "--wait")
    assert json.loads(done.stdout) == {"w.said": ["B", "C"]}
