"""Another user's view of a run, and the reuse of one that was moved."""

import csv
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
from support.command import SCRIPTS
from support.needs import require
from support.recorded_run import EXIT_1, RecordedRun

from hpcwdl.api.run import Run, open_run
from hpcwdl.model import Shard
from hpcwdl.privacy import guarding
from hpcwdl.report.sharing import SharedRecords, begin_sharing
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.files import write_record
from hpcwdl.store.info import read_info, save_environment
from hpcwdl.store.queue import Tries
from hpcwdl.store.reader import RunReader
from hpcwdl.store.transaction import Transaction
from hpcwdl.store.values import ValueStore, load_value

WORKFLOW = """version 1.1
workflow w {
  input { String sample  String api_token  File links  String password = "SECRET-in-text" }
  call make { input: sample }
  call ask { input: header = "Bearer " + api_token, link = read_lines(links)[0], made = make.out }
  call tell { input: sample, made = ask.out, list = write_lines([make.out]) }
  output { File first = make.out  File last = tell.out }
}
task make {
  input { String sample }
  command <<< echo ~{sample} > made.txt >>>
  output { File out = "made.txt" }
}
task ask {
  input { String header  String link  File made }
  command <<< echo '~{header} ~{link}' >&2; ln -s ~{made} asked.txt >>>
  output { File out = "asked.txt" }
}
task tell {
  input { String sample  File made  File list }
  command <<<
    [ ~{sample} != LOUD ] || { echo "denied $LAB_TOKEN" >&2; exit 1; }
    [ ~{sample} != BAD ] || { echo "plain words" >&2; exit 1; }
    cat ~{made} $(cat ~{list}) > told.txt
  >>>
  output { File out = "told.txt" }
}"""
SITE = """notify = ["true", "https://example.org/hook/SECRET-of-site"]
[[custom_errors]]\nerror_type = "Denied"\npattern = "denied .*"\n"""
OWNER = 65534


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def submission(tmp_path):
    (tmp_path / "w.wdl").write_text(WORKFLOW)
    (tmp_path / "links.txt").write_text("https://example.org/a?Signature=SECRET-in-link\n")
    (tmp_path / "site.toml").write_text(SITE)

    def words(*samples):
        (tmp_path / "rows.csv").write_text("\n".join(["sample", *samples]))
        given = ("api_token=SECRET-as-input", "links=links.txt", "--site", "site.toml")
        return ("submit", "w.wdl", "--rows", "rows.csv", *given, "--wait")

    return words


def hand_to_another_user(run):
    """We stay root, who can start this Python, but `colleague` has no more rights than any user."""
    if os.getuid():
        pytest.skip("only root can give a run to another user")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"user": OWNER}))
    subprocess.run(["chown", "-hR", f"{OWNER}:{OWNER}", run], check=True)


@pytest.fixture
def colleague(hpcwdl):
    def call(*words, check=0, program=SCRIPTS / "hpcwdl"):
        rights = "-dac_override,-dac_read_search,-fowner"
        argv = [
            require("setpriv", "to play another user"),
            f"--bounding-set={rights}",
            f"--inh-caps={rights}",
        ]
        done = subprocess.run(
            [*argv, program, *words], cwd=hpcwdl.cwd, env=hpcwdl.env, capture_output=True, text=True
        )
        assert done.returncode == check, done.stderr
        return done.stdout + done.stderr

    return call


def test_a_colleague_sees_and_reuses_all_but_the_secrets(hpcwdl, colleague, submission, tmp_path):
    hpcwdl(*submission("S1", "BAD", "LOUD"), "--dir", "run", env={"LAB_TOKEN": "SECRET-of-env"}, check=1)
    run = tmp_path / "run"
    for cached in (run / "state/cache").glob("wdl-*"):
        cached.write_bytes(pickle.dumps(Trap(tmp_path / "unpickled")))
    hand_to_another_user(run)
    before = {path: path.lstat().st_mtime_ns for path in run.rglob("*")}

    assert colleague("-rls", "SECRET", "run", program="grep", check=2) == ""
    seen = [colleague("status", "run"), colleague("errors", "run", "--json"), colleague("logs", "run", "BAD")]
    assert "2 failed (BAD, LOUD)" in seen[0] and '"label": "BAD"' in seen[1] and "plain words" in seen[2]
    assert "only the run's owner" in colleague("logs", "run", "ask[S1]", check=1)
    assert "another user's" in colleague("debug", "run", check=2)
    seen += [colleague("report", "run", "-o", "-"), hpcwdl("report", "run", "-o", "-").stdout]
    assert all('<section id="workflow">' in page and "echo S1 &gt; made.txt" in page for page in seen[-2:])
    assert "api_token=***" in seen[-1]
    assert "BAD, LOUD" in colleague("outputs", "run", "--partial", "--to", "out", "--by-label")
    assert (tmp_path / "out/S1/told.txt").read_text() == "S1\nS1\n"
    assert sorted(os.listdir(tmp_path / "out/BAD")) == ["made.txt"]
    assert not any("SECRET" in text for text in seen)

    colleague(*submission("S1"), "--reuse", "run", "--dir", "mine")
    rows = list(csv.DictReader(hpcwdl("trace", "mine").stdout.splitlines(), delimiter="\t"))
    assert [row["reused_from"] for row in rows] == [
        f"{run}/calls/w.{call}/0" for call in ("make", "ask", "tell")
    ]
    assert (tmp_path / "mine/calls/w.make/0/work/made.txt").stat().st_uid == os.getuid()
    assert {path: path.lstat().st_mtime_ns for path in run.rglob("*")} == before
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.slow
def test_a_batchs_variables_stay_with_their_owner(hpcwdl, colleague, tmp_path):
    executor = {
        "command": ["sh", "-c", "test $SAMPLE = S1 && echo made # {% WORD %}"],
        "stdout": "/out/a.txt",
    }
    template = {
        "executors": [executor],
        "outputs": [{"path": "/out/a.txt", "url": f"{tmp_path}/{{% SAMPLE %}}.txt"}],
    }
    rows = [{"SAMPLE": name, "WORD": f"SECRET-of-{name}"} for name in ("S1", "S2")]
    (tmp_path / "b.json").write_text(json.dumps({"template": template, "vars": rows}))
    hpcwdl("submit", "b.json", "MORE=SECRET-of-all", "--dir", "run", "--wait", check=1)
    page = hpcwdl("report", "run", "-o", "-").stdout
    assert "test $SAMPLE = S1" in page and "SECRET" not in page
    hand_to_another_user(tmp_path / "run")
    assert colleague("-rls", "SECRET", "run", program="grep", check=2) == ""
    (entry,) = json.loads(colleague("errors", "run", "--json"))["tasks"].values()
    assert entry["inputs"] == {"SAMPLE": "S2", "WORD": "***"}
    colleague("outputs", "run", "--partial", "--to", "out", "--by-label")
    assert (tmp_path / "out/S1/S1.txt").read_text() == "made\n"


def test_an_archived_run_is_reused_even_in_its_former_place(hpcwdl, submission, tmp_path):
    hpcwdl(*submission("S1", "S2"), "--dir", "run")
    shutil.copytree(tmp_path / "run", tmp_path / "archive", symlinks=True, copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "archive/calls/w.make/1/work/made.txt").write_text("XX\n")
    outputs = json.loads(hpcwdl(*submission("S2", "S1"), "--dir", "run", "--reuse", "archive").stdout)
    outcomes = {(row["label"], row["outcome"]) for row in json.loads(hpcwdl("trace", "run", "--json").stdout)}
    assert outcomes == {("S1", "reused"), ("S2", "succeeded")}
    shutil.rmtree(tmp_path / "archive")
    assert [Path(path).read_text() for path in outputs["w.last"]] == ["S2\nS2\n", "S1\nS1\n"]
    assert (tmp_path / "run/calls/w.ask/1/work/asked.txt").read_text() == "S1\n"


def test_files_go_to_their_samples_after_the_list_and_the_folder_were_used_again(hpcwdl, colleague, tmp_path):
    (tmp_path / "w.wdl").write_text(
        """version 1.1
        task t { input { String s } command <<< echo ~{s} > a.vcf >>> output { File vcf = "a.vcf" } }
        workflow w {
          input { File list }
          scatter (s in read_lines(list)) { call t { input: s } }
          output { Array[File] vcf = t.vcf  File all = write_lines(t.vcf) }
        }"""
    )
    (tmp_path / "list").write_text("A\nB\n")
    hpcwdl("submit", "w.wdl", "list=list", "--dir", "run", "--wait")
    (tmp_path / "list").write_text("C\nD\n")
    shutil.copytree(tmp_path / "run", tmp_path / "week1", symlinks=True)
    (tmp_path / "run/calls/w.t/0/work/a.vcf").write_text("C\n")
    week1, out = open_run(tmp_path / "week1"), tmp_path / "out"
    assert week1.collect(out, by_label=True).files == 3
    assert [(out / f"{name}/a.vcf").read_text() for name in "AB"] == ["A\n", "B\n"]
    assert Path(week1.collect(tmp_path / "plain").outputs["w.vcf"][0]).read_text() == "A\n"
    hand_to_another_user(tmp_path / "week1")
    assert "has changed since" in colleague("outputs", "week1", "--to", "theirs", "--by-label", check=1)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_attempt_is_closed_until_its_logs_have_been_searched(tmp_path, is_killed):
    recorded = RecordedRun(tmp_path / "run")
    run, shard = recorded.folder, Shard("w.t", "w.t", "t", "wdl", "0")
    write_record(run.secrets, ["SECRET-printed"])
    save_environment(run, {})
    os.makedirs((folder := run.shard("w.t/0")).path)

    def is_open(*paths):
        return [bool(os.stat(path).st_mode & 0o077) for path in paths]

    with guarding(run, folder, shard):
        Path(folder.stdout).write_text("SECRET-printed")
        Path(folder.stderr).write_text("plain")
        assert is_open(folder.path) == [False]
        if is_killed:
            transaction = Transaction(RunReader(run))
            transaction.decide(ledger.Failed(shard, EXIT_1, Tries(), "w.t/0"))
            transaction.commit()
            begin_sharing(run)
            SharedRecords(run, read_info(run)).update(1)
            assert is_open(folder.path, folder.stdout) == [True, False]
    assert is_open(folder.path, folder.stdout, folder.stderr) == [True, False, True]


def test_large_values_are_shared_without_their_secrets_where_no_link_can_be_made(tmp_path, monkeypatch):
    recorded = RecordedRun(tmp_path / "run")
    run, transaction = recorded.folder, Transaction(RunReader(recorded.folder))
    links = [f"https://example.org/{number}?sig=SECRET" for number in range(200)]
    given = {"job": {"links": links, "names": ["a" * 3000], "ssh_key": "SECRET" * 1000}, "n": 1}
    inputs = {name: ValueStore(run).store(value) if name == "job" else value for name, value in given.items()}
    shard = Shard("w.t", "w.t", "t", "wdl", "0", inputs=inputs)
    transaction.decide(ledger.Failed(shard, EXIT_1, Tries()))
    transaction.commit()

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    begin_sharing(run)
    SharedRecords(run, read_info(run)).update(1)
    assert not any(b"SECRET" in path.read_bytes() for path in Path(run.shared).rglob("*") if path.is_file())
    shown = RunReader(run.as_shared()).state.failed["w.t"].shard.inputs["job"]
    plain = [link.partition("?")[0] for link in links]
    assert load_value(run.as_shared(), shown) == {"links": plain, "names": ["a" * 3000], "ssh_key": "***"}


@pytest.mark.slow
def test_signed_urls_of_a_sheet_stay_private_and_looking_fetches_nothing(hpcwdl, colleague, web, tmp_path):
    url = web.put("reads.fq", "ACGT\n")
    (tmp_path / "rows.csv").write_text(f"sample,reads\nS1,{url}?key=SECRET-1\nS2,{url}?Signature=SECRET-2\n")
    (tmp_path / "t.wdl").write_text(
        "version 1.1\ntask t { input { String sample  File reads } command <<< cat ~{reads} > copy.fq >>>"
        ' output { File out = "copy.fq" } runtime { memory: "~{ceil(size(reads)) + 256} MiB" } }'
    )
    hpcwdl("submit", "t.wdl", "--rows", "rows.csv", "--dir", "run", "--wait")
    hand_to_another_user(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/downloads")
    asked = len(web.sent)
    assert colleague("-rls", "SECRET", "run", program="grep", check=2) == ""
    colleague("outputs", "run", "--to", "out", "--by-label")
    assert [(tmp_path / f"out/{name}/copy.fq").read_text() for name in ("S1", "S2")] == ["ACGT\n"] * 2
    assert len(web.sent) == asked and not (tmp_path / "run/downloads").exists()


def test_another_users_templates_are_not_rendered_whomever_the_run_names(tmp_path):
    if os.getuid():
        pytest.skip("only root can give a run to another user")
    run = RecordedRun(tmp_path / "run").end("succeeded")
    (tmp_path / "report.html.j2").write_text("of the site")
    write_record(run.folder.settings, Site(templates=str(tmp_path)))
    assert Path(run.report(tmp_path / "own.html")).read_text() == "of the site"
    os.chown(run.folder.info, 4321, 4321)
    assert "<h2>Timeline</h2>" in Path(Run(run.folder).report(tmp_path / "theirs.html")).read_text()
