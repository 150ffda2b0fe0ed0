import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from support.reruns import files_of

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


CHAIN = """version 1.1
task index { command <<< RAN index; echo index > i >>> output { File i = "i" } }
task trim { input { String s } command <<< RAN trim ~{s}; echo ~{s} > t.fq >>> output { File t = "t.fq" } }
task align {
  input { File t  File i  Int disk }
  command <<< RAN align $(cat ~{t}); cat ~{t} ~{i} > a.bam >>>
  runtime { disks: "local-disk ~{disk + ceil(size(i))} HDD" }
  output { File bam = "a.bam" }
}
task merge { input { Array[File] bams } command <<< RAN merge; cat ~{sep(" ", bams)} >>>
  output { Array[String] all = read_lines(stdout()) } }
workflow w {
  input { Array[String] names }
  call index
  scatter (s in names) {
    call trim { input: s }
    call align { input: t = trim.t, i = index.i, disk = ceil(size(trim.t)) }
  }
  call merge { input: bams = align.bam }
  output { Array[File] bams = align.bam  Array[String] all = merge.all }
}"""


def test_after_clean_a_new_sample_runs_with_what_it_needs_and_what_gathers_it(runs, slurm):
    runs.put("w.wdl", CHAIN)
    runs.submit("a", "w.wdl", "names=A;B")
    runs.hpcwdl("clean", "a")
    outputs = runs.submit("b", "w.wdl", "names=C;A;B", "--reuse", "a")
    assert runs.ran == ["align C", "index", "merge", "trim C"]
    assert outputs["all"] == ["C", "index", "A", "index", "B", "index"]
    assert runs.log("b").splitlines() == [
        "w.trim[0] runs again: no earlier shard of w.trim had the same input s",
        "w.index runs again: its output i is gone, and is needed by w.align[0]",
        "w.align[0] runs again: no earlier shard of w.align had the same input t",
        "w.merge runs again: changed: input bams",
    ]
    calls = json.loads(runs.hpcwdl("status", "b", "--json").stdout)["calls"]
    assert {call["name"]: (call["succeeded"], call["total"]) for call in calls}["w.index"] == (1, 1)
    runs.submit("c", "w.wdl", "names=C;A;B", "--reuse", "b")
    assert runs.ran == []


def test_a_cleaned_file_that_comes_out_differently_takes_its_followers_with_it(runs):
    runs.put("w.wdl", CHAIN.replace("echo index", "echo $RANDOM$RANDOM"))
    runs.submit("a", "w.wdl", "names=A")
    runs.hpcwdl("clean", "a")
    _, first, _, second = runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")["all"]
    assert first == second


@pytest.mark.parametrize("output", ["File t = trim.t[0]", "String t = read_string(trim.t[0])"])
def test_a_cleaned_file_is_made_again_for_the_workflow(runs, output):
    runs.put("w.wdl", CHAIN)
    runs.submit("a", "w.wdl", "names=A;B")
    runs.hpcwdl("clean", "a")
    runs.edit("w.wdl", "output { Array[File] bams", f"output {{ {output}  Array[File] bams")
    assert (
        "1 would be ready" in runs.hpcwdl("submit", "w.wdl", "names=A;B", "--reuse", "a", "--dry-run").stderr
    )
    made = runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")["t"]
    assert (runs.ran, made if output.startswith("String") else Path(made).read_text().strip()) == (
        ["trim A"],
        "A",
    )


LISTS = """version 1.1
task first { command <<< RAN first; echo one > f >>> output { File f = "f" } }
task lister {
  input { File f }
  command <<< RAN lister; echo two > own; echo "# lister ~{f}" > metrics; HOW >>>
  output { File list = "list"  File metrics = "metrics"  File own_file = "own"  String where = f }
}
task reader { input { File list } command <<< RAN reader; set -e; READ; true >>>
  output { Array[String] said = read_lines(stdout()) } }
workflow w {
  call first
  call lister { input: f = first.f }
  call reader { input: list = lister.list }
  output { Array[String] said = reader.said  File metrics = lister.metrics  String where = lister.where }
}"""


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize(
    ("how", "read", "ran"),
    [
        ("ls ~{f} $PWD/own > list", "cat $(cat ~{list})", ["reader"]),
        ("echo cat ~{f} $PWD/own > list", "sh ~{list}", ["reader"]),
        ("cp ~{write_lines([f])} list; echo $PWD/own >> list", "xargs cat < ~{list}", ["reader"]),
        ("ls ~{f} $PWD/own | gzip > list", "zcat < ~{list} | xargs cat", ["lister", "reader"]),
    ],
)
def test_an_output_that_lists_files_works_without_the_old_run(runs, how, read, ran, cleaned):
    runs.put("w.wdl", LISTS.replace("HOW", how).replace("READ", read))
    runs.submit("a", "w.wdl")
    before = files_of(runs.folder / "a")
    runs.submit("b", "w.wdl", "--reuse", "a")
    assert (runs.ran, files_of(runs.folder / "a")) == ([], before)
    assert Path(runs.outputs["where"]).is_relative_to(runs.folder / "b")
    shutil.rmtree(runs.folder / "a")
    if cleaned:
        runs.hpcwdl("clean", "b")
    runs.edit("w.wdl", "; true", "; :")
    assert runs.submit("c", "w.wdl", "--reuse", "b")["said"] == ["one", "two"]
    assert cleaned or runs.ran == ran


def test_a_checksum_of_a_rewritten_list_is_taken_again(runs):
    runs.put("w.wdl", LISTS.replace("HOW", "ls ~{f} > list").replace("READ", "md5sum < ~{list}"))
    runs.submit("a", "w.wdl")
    (said,) = runs.submit("b", "w.wdl", "--reuse", "a")["said"]
    assert (
        said.split()[0]
        == hashlib.md5((runs.folder / "b/calls/w.lister/0/work/list").read_bytes()).hexdigest()
    )


def test_a_file_that_the_workflow_writes_counts_by_what_it_names(runs):
    runs.put(
        "w.wdl",
        """version 1.1
task first { command <<< RAN first; echo one > f >>> output { File f = "f" } }
task reader { input { File list } command <<< RAN reader; xargs cat < ~{list} >>>
  output { Array[String] said = read_lines(stdout()) } }
workflow w { input { File own } call first  call reader { input: list = write_lines([first.f, own]) }
  output { Array[String] said = reader.said } }""",
    )
    runs.put("own", "two\n")
    runs.submit("a", "w.wdl", "own=own")
    runs.submit("b", "w.wdl", "own=own", "--reuse", "a")
    assert runs.ran == []
    runs.put("own", "TWO\n")
    assert runs.submit("c", "w.wdl", "own=own", "--reuse", "b") == {"said": ["one", "TWO"]}
    assert runs.ran == ["reader"]


REPLICATES = """version 1.1
task t { command <<< RAN t; echo $RANDOM$RANDOM$$ >>> output { String s = read_string(stdout()) } }
workflow w { input { Int n } scatter (i in range(n)) { call t } output { Array[String] s = t.s } }"""


def test_replicates_never_collapse_however_many_runs_have_a_copy(runs):
    runs.put("w.wdl", REPLICATES)
    first = runs.submit("a", "w.wdl", "n=2")["s"]
    runs.submit("b", "w.wdl", "n=2", "--reuse", "a")
    more = runs.submit("c", "w.wdl", "n=4", "--reuse", "a", "--reuse", "b", "--reuse", "all")["s"]
    assert (more[:2], len(set(more)), runs.ran) == (first, 4, ["t", "t"])


def test_several_runs_serve_and_none_does_unasked(runs):
    runs.put("w.wdl", CHAIN.replace("call index", "").replace("i = index.i", "i = trim.t"))
    for name in "ABC":
        runs.submit(name, "w.wdl", f"names={name}")
    runs.submit("two", "w.wdl", "names=A;B", "--reuse", "A", "--reuse", "B")
    assert runs.ran == ["merge"]
    shutil.rmtree(runs.folder / "C")
    shutil.rmtree(runs.folder / "B")
    runs.submit("every", "w.wdl", "names=B;C;A", "--reuse", "all")
    assert runs.ran == ["align C", "merge", "trim C"]
    runs.submit("fresh", "w.wdl", "names=A")
    assert runs.ran == ["align A", "merge", "trim A"]


def test_reuse_all_opens_no_run_that_has_nothing_to_give(runs):
    runs.put("w.wdl", CHAIN.replace("call index", "").replace("i = index.i", "i = trim.t"))
    runs.submit("A", "w.wdl", "names=A")
    runs.submit("B", "w.wdl", "names=B")
    (runs.folder / "B/run.json").unlink()
    os.mkfifo(runs.folder / "B/run.json")  # whoever opens it never returns
    runs.submit("again", "w.wdl", "names=A", "--reuse", "all", timeout=30)
    assert runs.ran == []


def test_a_call_runs_again_with_the_one_that_it_runs_after(runs):
    runs.put(
        "w.wdl",
        """version 1.1
task load { command <<< RAN load; true >>> }
task query { command <<< RAN query >>> }
workflow w { call load  call query after load }""",
    )
    runs.submit("a", "w.wdl")
    runs.submit("b", "w.wdl", "--reuse", "a")
    assert runs.ran == []
    runs.edit("w.wdl", "true", ":")
    runs.submit("c", "w.wdl", "--reuse", "b")
    assert runs.ran == ["load", "query"]


def test_a_command_cannot_change_the_old_run_through_a_reused_file(runs):
    runs.put("w.wdl", CHAIN)
    runs.submit("a", "w.wdl", "names=A")
    before = files_of(runs.folder / "a")
    runs.edit("w.wdl", "cat ~{t} ~{i}", 'python3 -c \'open("~{t}", "a").write("x")\'; cat ~{t} ~{i}')
    runs.submit("b", "w.wdl", "names=A", "--reuse", "a", check=False)
    assert "align A" in runs.ran
    assert files_of(runs.folder / "a") == before


def test_reused_shards_keep_their_measurements(runs):
    def figures(run):
        runs.hpcwdl("report", run, "-o", "figures.json")
        return json.loads((runs.folder / "figures.json").read_text())

    runs.put("w.wdl", REPLICATES.replace("RAN t", "sleep 0.5"))
    runs.submit("a", "w.wdl", "n=2")
    runs.submit("b", "w.wdl", "n=2", "--reuse", "a")
    runs.submit("c", "w.wdl", "n=2", "--reuse", "b")
    (old,), (new,) = figures("a")["calls"], figures("c")["calls"]
    assert old["memoryUsed"]["most"] > 0
    assert [new[name] for name in ("memoryUsed", "timeUsed")] == [old["memoryUsed"], old["timeUsed"]]
    assert (new["coreHoursHeld"], new["attempts"], figures("c")["suggested"]) == (
        0,
        0,
        figures("a")["suggested"],
    )


def test_the_log_gives_each_shard_its_own_reason(runs):
    runs.put(
        "w.wdl",
        """version 1.1
task t { input { String s  File ref } command <<< [ ~{s} != C ] || FIXED >>> }
task v { meta { volatile: true } command {} }
workflow w { input { Array[String] names  File ref }
  scatter (s in names) { call t { input: s, ref } } call v }""",
    )
    runs.put("ref", "one")
    runs.submit("a", "w.wdl", "names=A;B;C", "ref=ref", check=1)
    runs.fix()
    runs.submit("b", "w.wdl", "names=A;B;C", "ref=ref", "--reuse", "a")
    assert sorted(runs.log("b").splitlines()) == [
        "w.t[2] runs again: the earlier run did not finish it",
        "w.v runs again: its task is volatile",
    ]
    runs.put("ref", "two")
    runs.submit("c", "w.wdl", "names=B;C", "ref=ref", "--reuse", "b")
    assert runs.log("c").count("runs again: changed: input ref\n") == 2


def test_a_run_with_a_damaged_ledger_serves_up_to_the_damage(runs):
    runs.put("w.wdl", REPLICATES)
    first = runs.submit("a", "w.wdl", "n=2")
    max((runs.folder / "a/state/ledger").iterdir(), key=lambda path: int(path.stem)).write_text("{")
    assert runs.submit("b", "w.wdl", "n=2", "--reuse", "a") == first


def test_a_shared_step_comes_from_the_run_that_has_most_of_what_follows(runs):
    runs.put("w.wdl", CHAIN)
    for run, names in (("wanted", "A;B"), ("larger", "C;D;E"), ("trial", "A")):
        runs.submit(run, "w.wdl", f"names={names}")
    runs.submit("again", "w.wdl", "names=A;B", "--reuse", "all")
    assert runs.ran == []


def test_the_log_has_one_true_reason_for_a_new_row_and_for_an_edited_output(runs):
    runs.put("w.wdl", CHAIN.replace("RAN trim ~{s};", "[ ~{s} != B ] || FIXED;"))
    runs.submit("a", "w.wdl", "names=A;B", check=1)
    runs.fix()
    runs.submit("b", "w.wdl", "names=A;C;B", "--reuse", "a")
    assert "w.trim[1] runs again: no finished shard of w.trim had the same input s" in runs.log("b")
    assert "w.trim[2] runs again: the earlier run did not finish it" in runs.log("b")
    (runs.folder / "b/calls/w.align/0/work/a.bam").write_text("edited")
    runs.resubmit("b")
    said = [line for line in runs.log("b").splitlines() if line.startswith("w.align[0]")]
    assert said == ["w.align[0] runs again: the output a.bam was changed"]


def test_what_a_wdl_1_3_task_reads_of_its_surroundings_counts(hpcwdl, tmp_path):
    text = """version 1.3
task note { String s = if true then read_string("note") else read_string("absent")
  command {} output { String o = s } }
task tries { command {} requirements { max_retries: 1 } output { String o = "~{task.max_retries}" } }
workflow w { call note  call tries  output { String said = note.o + tries.o } }"""
    (tmp_path / "w.wdl").write_text(text)
    (tmp_path / "note").write_text("old")
    submit = "submit", "w.wdl", "--executor", "local", "--wait"
    hpcwdl(*submit, "--dir", "old")
    assert "w.note: 1/1 done, 1 reused" in hpcwdl(*submit, "--reuse", "old").stderr
    (tmp_path / "w.wdl").write_text(text.replace("max_retries: 1", "max_retries: 2"))
    (tmp_path / "note").write_text("newer")
    assert json.loads(hpcwdl(*submit, "--reuse", "old").stdout) == {"w.said": "newer2"}
