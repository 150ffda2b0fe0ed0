"""`resubmit` ends with what a fresh run would give."""

import gzip
import json
import os
import shlex
import shutil
import subprocess

import pytest
from support.batches import job, lab  # noqa: F401
from support.cluster import until

WORKFLOW = """version 1.1
task count { input { File ref  String c  Int disk } command <<< RAN count ~{c}; grep -c ~{c} ~{ref} > n >>>
  runtime { disks: "local-disk ~{disk} HDD" } output { File n = "n" } }
task show { input { File n } command <<< RAN show; cat ~{n} >>> output { Int shown = read_int(stdout()) } }
task last { input { Array[File] ns  Array[Int] shown } command <<< RAN last; FIXED; cat ~{sep(" ", ns)} >>>
  output { Array[String] all = read_lines(stdout()) } }
workflow w {
  input { File ref  File names }
  Int disk = ceil(size(ref))
  scatter (c in read_lines(names)) { call count { input: ref, c, disk }  call show { input: n = count.n } }
  call last { input: ns = count.n, shown = show.shown }
  output { Array[Int] shown = show.shown  Array[String] all = last.all }
}"""
ARGUMENTS = ("w.wdl", "ref=in/ref", "names=in/names")
EVERYTHING = ["count a", "count b", "last", "show", "show"]


@pytest.fixture
def failed(runs):
    runs.put("w.wdl", WORKFLOW)
    runs.put("in/ref", "a\nb\nx\n"), runs.put("in/names", "a\nb\n")
    runs.submit("run", *ARGUMENTS, check=1)
    runs.fix()
    return runs


def test_shards_that_a_shortened_scatter_has_lost_are_not_counted(failed, hpcwdl):
    def counts():
        calls = json.loads(hpcwdl("status", "run", "--json").stdout)["calls"]
        return {call["name"]: (call["succeeded"], call["total"]) for call in calls}

    failed.put("in/names", "a\n")
    assert failed.resubmit("run") == {"shown": [1], "all": ["1"]}
    assert counts() == {"w.count": (1, 1), "w.show": (1, 1), "w.last": (1, 1)}
    failed.put("in/names", "a\nb\n")
    assert failed.resubmit("run") == {"shown": [1, 1], "all": ["1", "1"]}
    assert counts() == {"w.count": (2, 2), "w.show": (2, 2), "w.last": (1, 1)}


def test_shards_that_read_a_repaired_input_run_again_with_their_followers(slurm, failed):
    failed.put("in/ref", "a\nb\nb\n")
    assert failed.resubmit("run") == {"shown": [1, 2], "all": ["1", "2"]}
    assert failed.ran == EVERYTHING
    assert f"2 finished shards run again: {failed.folder}/in/ref has changed" in failed.said
    assert "2 finished shards run again: an input comes from a shard that runs again" in failed.said
    status = json.loads(failed.hpcwdl("status", "run", "--json").stdout)
    assert [(call["succeeded"], call["total"]) for call in status["calls"]] == [(2, 2), (2, 2), (1, 1)]


def test_an_option_keeps_them(failed):
    failed.put("in/ref", "a\nb\nb\nlonger\n")
    assert (failed.resubmit("run", "--keep-finished")["shown"], failed.ran) == ([1, 1], ["last"])
    assert (failed.resubmit("run")["shown"], failed.ran) == ([1, 2], EVERYTHING)


def test_inputs_that_were_archived_are_no_change(failed):
    (failed.folder / "in").rename(failed.folder / "archive")
    assert (failed.resubmit("run")["all"], failed.ran) == (["1", "1"], ["last"])
    shutil.copytree(failed.folder / "archive", failed.folder / "in")
    failed.resubmit("run")
    assert (failed.ran, "nothing to run again" in failed.said) == ([], True)


def test_a_purged_intermediate_is_made_again_only_where_it_is_needed(failed):
    (failed.folder / "run/calls/w.count/1/work/n").unlink()
    assert (failed.resubmit("run")["all"], failed.ran) == (["1", "1"], ["count b", "last"])
    failed.hpcwdl("clean", "run")
    failed.resubmit("run")
    assert failed.ran == []


def test_an_intermediate_that_was_edited_is_made_again(failed):
    (failed.folder / "run/calls/w.count/0/work/n").write_text("9\n")
    assert (failed.resubmit("run")["all"], failed.ran) == (["1", "1"], ["count a", "last", "show"])


def test_a_run_that_succeeded_follows_a_list_that_it_reads(failed):
    failed.resubmit("run")
    failed.put("in/names", "a\nx\nb\n")
    assert failed.resubmit("run")["shown"] == [1, 1, 1]
    assert "count a" not in failed.ran


def test_a_changed_url_is_fetched_again_and_one_out_of_reach_stays(runs, web):
    runs.put("w.wdl", WORKFLOW), runs.put("names", "a\nb\n")
    runs.submit("run", "w.wdl", f"ref={web.put('ref', 'a b')}", "names=names", check=1)
    runs.resubmit("run", check=1)
    assert runs.ran == ["last"]
    web.put("ref", "a b\nb")
    runs.resubmit("run", check=1)
    assert (runs.ran, "/ref has changed, and was fetched again" in runs.said) == (EVERYTHING, True)
    (web.folder / "ref").unlink()
    runs.fix()
    assert (runs.resubmit("run")["shown"], runs.ran) == ([1, 2], ["last"])


def test_an_edit_is_named_with_the_command_that_runs_it(failed):
    failed.edit("w.wdl", 'cat ~{sep(" ", ns)}', "echo edited")
    assert failed.resubmit("run")["all"] == ["1", "1"]
    assert "w.wdl has been edited, but resubmit runs the old copy" in failed.said
    (command,) = [line for line in failed.said.splitlines() if "--reuse" in line]
    assert failed.submit("new", *shlex.split(command)[2:])["all"] == ["edited"]
    assert failed.ran == ["last"]


def test_a_shard_that_was_running_during_the_repair_runs_again(runs, slurm):
    runs.put(
        "w.wdl",
        f"""version 1.1
task t {{ input {{ File ref }}
  command <<< cat ~{{ref}}; RAN t; until [ -e {runs.folder}/go ]; do sleep 0.1; done >>>
  output {{ String s = read_string(stdout()) }} }}""",
    )
    runs.put("ref", "old")
    runs.hpcwdl("submit", "w.wdl", "ref=ref", "--dir", "run")
    until((runs.folder / "trace").exists, "it to start")
    runs.put("ref", "new")
    runs.hpcwdl("resubmit", "run")
    (runs.folder / "go").touch()
    assert json.loads(runs.hpcwdl("wait", "run").stdout) == {"t.s": "new"}


def test_a_job_runs_again_with_the_job_that_made_its_input(lab):  # noqa: F811
    def copying(name, source, target, *, first="true", **options):
        script = f"echo {name} >> {lab.folder}/ran; {first} && cp in out"
        files = {
            "input_files": {"file:///data1/shell/in": source},
            "output_target": {"file:///data1/shell/out": target},
        }
        return job(script, top={"jobid": name}, **files, **options)

    lab.put("buckets/my-data/raw", "old")
    jobs = [
        copying("a", "s3://my-data/raw", "middle"),
        copying("b", "s3://my-results/middle", "end", dependency={"exec_arn": ["a"]}),
        copying(
            "c",
            "s3://my-results/end",
            "last",
            first=f"test -e {lab.folder}/fixed",
            dependency={"exec_arn": ["b"]},
        ),
    ]
    lab.fail(jobs)
    lab.put("buckets/my-data/raw", "new"), lab.put("fixed", ""), lab.put("ran", "")
    lab.command("resubmit", lab.run, "--wait")
    assert (lab.read("buckets/my-results/last"), lab.read("ran").split()) == ("new", ["a", "b", "c"])
    lab.succeed(jobs, "--reuse", lab.run)
    assert lab.read("ran").split() == ["a", "b", "c"]


def test_no_run_succeeds_while_it_lists_an_output_that_is_gone(runs):
    runs.put(
        "w.wdl",
        f"""version 1.1
task make {{ command <<< RAN make; echo x > f >>> output {{ File f = "f" }} }}
task tidy {{ command <<< rm {runs.folder}/run/calls/w.make/0/work/f >>> }}
workflow w {{ call make  call tidy after make  output {{ File f = make.f }} }}""",
    )
    assert "work/f is gone; resubmit makes it again" in runs.submit("run", "w.wdl", check=1)["reason"]
    assert (os.path.getsize(runs.resubmit("run")["f"]), runs.ran) == (2, ["make"])


def test_gathering_never_takes_another_runs_file_for_its_own(runs):
    runs.put(
        "w.wdl",
        "version 1.1\ntask t { input { String s } command <<< echo ~{s} > f; touch -d @1 f >>>"
        ' output { File f = "f" } }',
    )
    for name in "AB":
        runs.submit(name, "w.wdl", f"s={name}")
    for _ in range(2):
        runs.hpcwdl("outputs", "A", "--to", "results")
    assert "is not this run's output" in runs.hpcwdl("outputs", "B", "--to", "results", check=2).stderr


def test_gathering_refuses_a_delivered_file_that_another_run_has_replaced(runs):
    for name in "AB":
        runs.put("t.json", tes_task(f"echo {name} > /out/o", outputs=[{"path": "/out/o", "url": "dest/o"}]))
        runs.submit(name, "t.json")
    runs.hpcwdl("outputs", "B", "--to", "of-b")
    assert "has changed since this run" in runs.hpcwdl("outputs", "A", "--to", "of-a", check=False).stderr
    assert not (runs.folder / "of-a").exists()


def tes_task(script, **fields):
    return json.dumps({"executors": [{"command": ["sh", "-c", script]}], **fields})


@pytest.mark.parametrize(
    ("change", "ran"),
    [
        ("rm in/s.bam.bai", ["t"]),
        ("rm d/y", ["t"]),
        ("gzip in/s.bam", []),
        ("gzip in/s.bam in/s.vcf", []),
        ("rm in/s.vcf", []),
        ("rm d/x d/y", []),
    ],
)
def test_a_removal_is_a_change_unless_an_input_was_archived(runs, change, ran):
    runs.put("w.wdl", "version 1.2\ntask t { input { File a  File b  Directory d } command <<< RAN t >>> }")
    for name in ("in/s.bam", "in/s.bam.bai", "in/s.vcf", "d/x", "d/y"):
        runs.put(name, name)
    runs.submit("run", "w.wdl", "a=in/s.bam", "b=in/s.vcf", "d=d")
    subprocess.run(change, shell=True, cwd=runs.folder, check=True)
    runs.resubmit("run")
    assert runs.ran == ran


@pytest.mark.parametrize("remote", [False, True])
def test_a_wildcard_input_counts_by_its_matches(runs, web, remote):
    def add(sample):
        runs.put(f"{web.folder}/in/{sample}_1", sample)
        rows.append(f"{folder}/in/{sample}_*\tdest/{sample}")
        runs.put("rows.tsv", "\n".join(rows))

    folder, rows = web.put("x", "").removesuffix("/x") if remote else web.folder, ["--input IN\t--output OUT"]
    runs.put("t.json", tes_task("RAN t $(cat $IN); cat $IN > $OUT"))
    add("a"), add("b")
    runs.submit("one", "t.json", "--rows", "rows.tsv")
    add("c")
    runs.submit("two", "t.json", "--rows", "rows.tsv", "--reuse", "one")
    assert runs.ran == ["t c"]
    (web.folder / "in/a_1").unlink()
    runs.put(f"{web.folder}/in/b_2", "2")
    runs.resubmit("two")
    assert (runs.ran, (runs.folder / "dest/a").read_text()) == (["t b2"], "a")


def test_what_a_batch_delivers_into_its_input_folder_is_no_change(runs):
    inputs = [{"path": "/in", "url": "in", "type": "DIRECTORY"}]
    outputs = [{"path": "/out/o", "url": "in/results/{% TASK_INDEX %}"}]
    runs.put("t.json", tes_task("RAN t; cat /in/a > /out/o", inputs=inputs, outputs=outputs))
    runs.put("in/a", "one")
    runs.submit("run", "t.json", "--repeat", 2)
    runs.resubmit("run")
    assert runs.ran == []
    runs.put("in/a", "two")
    runs.resubmit("run")
    assert runs.ran == ["t", "t"]


@pytest.fixture
def staged_job(lab):  # noqa: F811
    lab.put("buckets/my-data/x.gz", gzip.compress(b"AAA"))
    lab.put(
        "wf/m.wdl",
        f"""version 1.0
task t {{ input {{ File f }} command <<< test -e {lab.folder}/fixed && cat ~{{f}} > o >>>
  output {{ File o = "o" }} }}
workflow m {{ input {{ File f }} call t {{ input: f = f }} output {{ File o = t.o }} }}""",
    )
    arguments = {
        "language": "wdl",
        "wdl_directory_local": "wf",
        "wdl_main_filename": "m.wdl",
        "output_S3_bucket": "my-results",
        "input_files": {"m.f": {"bucket_name": "my-data", "object_key": "x.gz", "unzip": "gz"}},
        "output_target": {"m.o": "o"},
    }
    return lab.put("job.json", {"args": arguments, "config": {"log_bucket": "my-logs"}})


def test_a_staged_input_that_was_purged_is_staged_again(lab, staged_job):  # noqa: F811
    lab.fail(staged_job)
    (staged,) = lab.run.glob("downloads/job-0/**/x")
    staged.unlink(), lab.put("fixed", "")
    lab.command("resubmit", lab.run, "--wait")
    assert lab.read("buckets/my-results/o") == "AAA"


def test_a_dry_run_looks_past_the_staging_of_a_job(lab, staged_job):  # noqa: F811
    lab.put("fixed", "")
    lab.succeed(staged_job, run="old")
    assert "1 would be reused" in lab.start(staged_job, "--reuse", "old", "--dry-run").stderr
    lab.put("buckets/my-data/x.gz", gzip.compress(b"BBB"))
    assert "0 would be reused" in lab.start(staged_job, "--reuse", "old", "--dry-run").stderr
    assert len(list(lab.folder.glob("old/downloads/job-0/**/x"))) == 1


@pytest.mark.parametrize("recorded", [False, True])
def test_a_url_that_format_1_fetched_is_fetched_again_if_the_documents_have_it(runs, web, recorded):
    runs.put("w.wdl", "version 1.1\ntask t { input { File f } command <<< cat ~{f} >>> }")
    url = web.put("in", "broken")
    runs.put("rows.csv", f"f\n{url}\n")
    runs.submit("run", "w.wdl", *(["--rows", "rows.csv"] if recorded else [f"f={url}"]))
    shutil.rmtree(runs.folder / "run/downloads/.sources")
    runs.put("run/documents/wdl/urls.json", "{}")
    runs.edit("run/run.json", '"format": 2', '"format": 1')
    web.put("in", "repaired")
    runs.resubmit("run")
    (copy,) = runs.folder.glob("run/downloads/*/in")
    assert (copy.read_text(), "did not record the URL of in" in runs.said) == (
        ("repaired", False) if recorded else ("broken", True)
    )
