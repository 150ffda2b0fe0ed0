"""What a fingerprint notices, and what it does not."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.reruns import ONE_TIME
from support.wdl_driver import Bench, open_plan

from hpcwdl.cache import index
from hpcwdl.cache.fingerprints import Fingerprinter
from hpcwdl.cache.run_paths import RunPaths
from hpcwdl.model import Image
from hpcwdl.store import stamps
from hpcwdl.store.companions import Companions
from hpcwdl.store.folder import RunFolder, shard_name
from hpcwdl.store.info import RunInfo

INFO = RunInfo(2, "", "token", "", "wdl", "", "", 0, "", 0, "local", False, {}, True, False, None, None, None)
TASK = """
struct S { Int n }
task t {
  meta { author: "me" }
  input { File data  Int n = 1  Int gb = 2  S? s }
  Int disk = ceil(size(data)) + gb
  String word = "a" + n
  command <<< cat ~{data}; echo ~{word} ~{sep(" ", [1, 2])} ~{defined(s)} >>>
  runtime { memory: "~{gb}G"  cpu: 1  time: "1h"  disks: "local-disk ~{disk} HDD" }
  output { File out = stdout() }
}"""


@pytest.fixture
def differences(tmp_path, monkeypatch):
    """The names in a fingerprint that differ after an edit of the task or its inputs."""
    monkeypatch.chdir(tmp_path)
    bench = Bench(tmp_path)
    bench.write("data", "x")

    def take(text, inputs):
        run = bench.prepare(text, "1.2", inputs={"data": "data", **inputs})
        (shard,) = open_plan(run).take(1)
        fingerprinter = Fingerprinter(run, INFO)
        found = fingerprinter.take(shard, fingerprinter.describe(shard), (), shard.request)
        return found.parts | found.resources

    def differences(old="", new="", base=TASK, **inputs):
        assert old in base
        before, after = take(base, {}), take(base.replace(old, new), inputs)
        return {name for name in before | after if before.get(name) != after.get(name)}

    return differences


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  command", "  # a note\n\n  command"),
        ('"a" + n', '( "a"+n )'),
        ("File data  Int n = 1", "Int n = 1\nFile data"),
        ('"me"', '"you"'),
        ("gb = 2", "gb = 3"),
        ("~{gb}G", "~{gb + 1}G"),
        ("cpu: 1", "cpu: 2"),
        ('memory: "~{gb}G"  cpu: 1  time: "1h"  disks: "local-disk ~{disk} HDD"', "cpu: 1"),
        ("1h", "2h"),
        ("+ gb", "+ 2 * gb"),
        ("task t", "task renamed"),
        ("<<< cat", "<<<\n    cat"),
    ],
)
def test_an_edit_that_cannot_change_the_result_does_not_count(differences, old, new):
    assert differences(old, new) == set()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("cat ", "tac ", "task text"),
        ('"a" + n', '"b" + n', "task text"),
        ('"a" + n', 'n + "a"', "task text"),
        ("[1, 2]", "[2, 1]", "task text"),
        ("[1, 2]", "[1.0, 2]", "task text"),
        ("stdout()", "stderr()", "task text"),
        ("{ Int n }", "{ Int? n }", "task text"),
        ("n = 1", "n = 2", "input n"),
        ("cpu: 1", "cpu: 1  returnCodes: [0, 1]", "return codes"),
        ("cpu: 1", 'cpu: 1  modules: "bwa/2"', "modules"),
        ("cpu: 1", "cpu: 1  gpu: true", "gpus"),
    ],
)
def test_an_edit_that_can_change_it_counts(differences, old, new, name):
    assert differences(old, new) == {name}


@pytest.mark.parametrize(
    ("use", "seen"),
    [
        ("~{wdl.runtime.memory}", {"memory"}),
        ("~{task.memory}", {"memory"}),
        ("$HPCWDL_MEMORY", {"memory"}),
        ("~{wdl.runtime.cpu}", set()),
        ("~{gb}", {"input gb"}),
        ("~{write_json(wdl.runtime)}", {"memory", "disks"}),
    ],
)
def test_a_request_counts_where_the_command_sees_it(differences, use, seen):
    assert differences(base=TASK.replace("echo", f"echo {use}"), gb=3) == seen


def test_a_value_for_an_unused_input_counts(differences):
    assert differences(base=TASK.replace("S? s", "S? s  Int? again"), again=2) == {"input again"}


def test_meta_counts_where_the_command_sees_it(differences):
    assert differences('"me"', '"you"', TASK.replace("echo", "echo ~{task.meta.author}")) == {"task text"}


@pytest.mark.parametrize(
    ("name", "companions"),
    [
        ("ref.fa", "ref.1.bt2 ref.dict ref.fa.fai ref.fa.gz"),
        ("ref.fa.gz", "ref.1.bt2 ref.dict ref.fa ref.fa.fai"),
        ("run7.s1.fq", "run7.s1.fq.md5"),
        ("chunk.1", ""),
    ],
)
def test_companions(tmp_path, name, companions):
    names = "ref.fa ref.fa.gz ref.fa.fai ref.dict ref.1.bt2 ref2.fa run7.s1.fq run7.s1.fq.md5 run7.s2.fq"
    for each in [*names.split(), "chunk.1", "chunk.2"]:
        (tmp_path / each).touch()
    os.makedirs(RunFolder(f"{tmp_path}/ref.run").ledger)
    assert list(map(os.path.basename, Companions().of(str(tmp_path / name)))) == companions.split()


@pytest.mark.parametrize("sampled", [1000, 0])
@pytest.mark.parametrize(
    "change",
    [
        "mv top/a/x top/b/x2",
        "mv top/a/x top/t; mv top/b/y top/a/x; mv top/t top/b/y",
        "mkdir top/empty",
        "ln -sfn ../other2 top/linked",
        "ln -sfn elsewhere top/dangling",
        "echo 12 > other/z",
    ],
)
def test_any_change_under_a_folder_shows(tmp_path, monkeypatch, change, sampled):
    def shell(script):
        subprocess.run(
            f"{script}; find . -type f | xargs touch -d @{ONE_TIME}", shell=True, cwd=tmp_path, check=True
        )

    monkeypatch.setattr(stamps, "FILES_SAMPLED", sampled)
    shell("mkdir -p top/a top/b other other2; echo 1 > top/a/x; echo 2 > top/b/y")
    shell("echo 3 > other/z; echo 4 > other2/z")
    shell("ln -s ../other top/linked; ln -s nowhere top/dangling; ln -s .. top/a/up; ln -s / top/root")
    before = stamps.stamp(f"{tmp_path}/top")
    os.makedirs(RunFolder(f"{tmp_path}/top/run").ledger)
    assert stamps.stamp(f"{tmp_path}/top") == before
    shell(change)
    assert stamps.stamp(f"{tmp_path}/top") != before


@given(st.text(min_size=1), st.lists(st.integers(0, 3_000_000), max_size=3), st.integers(0, 12))
def test_a_path_leads_back_to_its_shards_folder(call, index, serial):
    name, run_paths = shard_name(call, tuple(index), serial), RunPaths(RunFolder("/é/run"), INFO)
    for rest in ("", "/stdout", "/work/7/8.try2/x", "/inputs/0/x"):
        assert run_paths.shard_of(f"/é/run/calls/{name}{rest}") == name
    assert (
        run_paths.portable(f"-I /é/run/calls/{name}/work/x /é/run2")
        == f"-I <made by token/{name}>/work/x /é/run2"
    )


def test_the_index_keeps_its_newest_pointers_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(index, "BUCKET_BYTES", 1000)
    for number in range(200):
        index.add(f"run{number}", ["aa-shared", f"aa{number}"], complete=False)
    assert (tmp_path / ".local/state/hpcwdl/index/aa").stat().st_size <= 1000
    assert list(index.IndexReader().runs_with("aa-shared"))[:2] == ["run199", "run198"]
    assert list(index.IndexReader().runs_with("aa0")) == []


def cat(kind, what):
    return f"""version 1.2
task t {{ input {{ {kind} x }} command <<< RAN t; cat {what} >>>
  output {{ String s = read_string(stdout()) }} }}"""


def test_a_companion_counts_and_an_unrelated_neighbour_does_not(runs):
    runs.put("w.wdl", cat("File", "~{x}.fai"))
    runs.put("in/ref.fa", "ref"), runs.put("in/ref.fa.fai", "one")
    runs.submit("a", "w.wdl", "x=in/ref.fa")
    runs.put("in/other.fa", "")
    assert (runs.submit("b", "w.wdl", "x=in/ref.fa", "--reuse", "a"), runs.ran) == ({"s": "one"}, [])
    runs.put("in/ref.fa.fai", "two")
    assert runs.submit("c", "w.wdl", "x=in/ref.fa", "--reuse", "b") == {"s": "two"}
    assert runs.log("c") == "t runs again: changed: input x\n"


def test_what_was_submitted_is_no_companion_of_an_input(runs):
    runs.put("qc.wdl", cat("File", "~{x}")), runs.put("qc.sh", "one"), runs.put("qc.csv", "x\nqc.sh\n")
    runs.submit("a", "qc.wdl", "--rows", "qc.csv")
    runs.edit("qc.wdl", "task t", "# a note\ntask t"), runs.put("qc.csv", "x\nqc.sh\nqc.sh\n")
    runs.submit("b", "qc.wdl", "--rows", "qc.csv", "--reuse", "a")
    assert runs.ran == ["t"]


@pytest.mark.parametrize("etag", [False, True])
@pytest.mark.parametrize("kind", ["wdl", "tes"])
def test_a_url_counts_by_its_content_whatever_its_signature(runs, web, kind, etag):
    def submit(run, content, *options):
        url = web.put("ref", content)
        os.utime(web.folder / "ref", (ONE_TIME, ONE_TIME))
        web.headers = {"ETag": f'"{content}"'} if etag else {}
        runs.submit(run, f"w.{kind}", f"x={url}?X-Amz-Signature={run}", *options)
        return runs.ran, next((runs.folder / run / "calls").glob("*/0/stdout")).read_text()

    runs.put("w.wdl", cat("File", "~{x}"))
    runs.put(
        "w.tes",
        '{"inputs": [{"url": "{% x %}", "path": "/in/x"}],'
        ' "executors": [{"command": ["sh", "-c", "RAN t; cat /in/x"]}]}',
    )
    submit("a", "one")
    fetched = len(web.requests)
    assert submit("b", "one", "--reuse", "a") == ([], "one")
    assert len(web.requests) == fetched + (kind == "wdl" or not etag)
    assert submit("c", "two", "--reuse", "b") == (["t"], "two")


def test_a_task_on_s3_is_reused_while_its_input_and_its_output_are_unchanged(runs, s3):
    def submit(run, *options):
        runs.submit(run, "t.json", *options, env=s3.env)
        return runs.ran, s3.get("out")

    runs.put(
        "t.json",
        f"""{{"inputs": [{{"url": "{s3.put("set/in", b"one")[:-3]}", "path": "/in", "type": "DIRECTORY"}}],
        "executors": [{{"command": ["sh", "-c", "RAN t; cat /in/in > /out/x"]}}],
        "outputs": [{{"path": "/out/x", "url": "{s3.url}/out"}}]}}""",
    )
    submit("a")
    assert submit("b", "--reuse", "a") == ([], b"one")
    assert not list(runs.folder.glob("b/downloads/*/set"))
    s3.put("out", b"bad")
    assert submit("c", "--reuse", "b") == (["t"], b"one")
    s3.put("set/in", b"two")
    assert submit("d", "--reuse", "c") == (["t"], b"two")


def test_a_sandbox_image_counts_by_its_files_in_a_dry_run_too(runs, sif, slurm):
    shutil.copytree(sif.with_suffix(".root"), runs.folder / "box", symlinks=True)
    runs.put("box/opt/word", "one")
    runs.put(
        "w.wdl",
        cat("Int", "/opt/word")
        .replace("RAN t;", "")
        .replace("output", 'runtime { container: "./box" } output'),
    )
    runs.submit("a", "w.wdl", "x=1")
    assert "--array" not in runs.hpcwdl("submit", "w.wdl", "x=1", "--reuse", "a", "--dry-run").stdout
    runs.put("box/opt/word", "two")
    dry = runs.hpcwdl("submit", "w.wdl", "x=1", "--reuse", "a", "--dry-run")
    assert ("--array" in dry.stdout, "t runs again: changed: image" in dry.stderr) == (True, True)
    assert runs.submit("b", "w.wdl", "x=1", "--reuse", "a") == {"s": "two"}
    assert "has changed" in (runs.resubmit("a") == {"s": "two"} and runs.said)


def test_a_folder_that_every_shard_takes_is_looked_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench, looks = Bench(tmp_path), []
    bench.write("d/file", "x")
    text = """workflow w { input { Directory d } scatter (i in range(5)) { call t { input: d, i } } }
        task t { input { Directory d  Int i } command {} }"""
    run = bench.prepare(text, "1.2", inputs={"d": "d"})
    monkeypatch.setattr(stamps, "_stamp_folder", lambda *_: looks.append(1) or stamps.Stamp(0, "", ""))
    for shard in open_plan(run).take(9):
        element = Fingerprinter(run, replace(INFO, folder=run.path))
        assert element.take(shard, element.describe(shard), (), shard.request).files
    assert looks == [1]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("file:///home/li@shanghai.example/tools.sif", True),
        ("https://example.org/tools@shared.sif", True),
        ("docker://tools@sha256:" + "ab" * 32, False),
    ],
)
def test_an_image_counts_by_its_file_unless_it_is_named_by_a_digest(tmp_path, name, changes):
    def marks(content):
        (tmp_path / "tools.sif").write_text(content)
        fingerprinter = Fingerprinter(RunFolder(str(tmp_path), read_only=True), INFO)
        return list(fingerprinter.image_marks([Image(name, str(tmp_path / "tools.sif"))]))

    assert (marks("old") != marks("rebuilt")) == changes
