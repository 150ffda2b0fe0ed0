"""--options: Cromwell's workflow options."""

import json
import time

import pytest
from support.wdl_driver import open_plan

import hpcwdl as api
from hpcwdl.model import Request
from hpcwdl.units import GIB
from hpcwdl.wdl.options import read_options

DEFAULTS = {
    "docker": "default",
    "memory": "3 GiB",
    "cpu": 2,
    "time_minutes": 9,
    "maxRetries": 4,
    "gpuCount": 2,
}
OUTPUTS = """version 1.0
workflow w {
  input { String word = "hello" }
  call t as one { input: name = "top.txt", word = word }
  scatter (sample in ["a", "b"]) { call t { input: name = "qc/~{sample}.txt", word = word } }
  output { File top = one.out  Array[File] each = t.out }
}
task t {
  input { String name  String word }
  command <<< mkdir qc; echo ~{word} > ~{name} >>>
  output { File out = name }
}"""
BRANCHES = """version 1.0
workflow w {
  input { String at }
  call t as slow { input: script = "touch ~{at}/began; until [ -e ~{at}/go ]; do sleep 0.1; done" }
  call t as bad { input: script = "until [ -e ~{at}/began ]; do sleep 0.1; done; test -e ~{at}/mended" }
  call t as next { input: script = "touch ~{at}/next" + slow.nothing }
}
task t { input { String script } command <<< ~{script} >>> output { String nothing = "" } }"""


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_defaults_yield_to_the_task_in_any_spelling(wdl):
    text = """workflow w { call silent  call own }
    task silent { command {} }
    task own {
      command {}
      runtime { container: "own"  memory_mb: 1024  cpus: 1  walltime: "2:00:00"  max_retries: 0  gpu: true }
    }"""
    shards = {each.name: each for each in open_plan(wdl.prepare(text, default_attributes=DEFAULTS)).take(9)}
    assert {name: (each.request, each.images, each.max_retries) for name, each in shards.items()} == {
        "silent": (Request(cpu=2, memory=3 * GIB, time=540, gpus=2), (("default",),), 4),
        "own": (Request(cpu=1, memory=GIB, time=7200, gpus=1), (("own",),), 0),
    }


def test_a_default_does_not_stand_in_for_what_is_known_only_later(wdl):
    text = """workflow w { call first  call t { input: n = first.n } }
    task first { command {} runtime { docker: "a" } output { Int n = 1 } }
    task t { input { Int n } command {} runtime { container: "b:~{n}"  memory_mb: n } }"""
    wdl.prepare(text, default_attributes=DEFAULTS)
    assert [each.names for each in wdl.prepared.transfers] == [("a",)]
    assert wdl.prepared.foreseen[1].request.memory is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"workflow_failure_mode": "Stop"},
            "workflow_failure_mode: expected ContinueWhilePossible or NoNewCalls",
        ),
        ({"default_runtime_attributes": {"memory": "lots"}}, "default_runtime_attributes: memory: 'lots'"),
        ({"default_runtime_attributes": ["docker"]}, "default_runtime_attributes: expected attributes"),
        ({"use_relative_output_paths": "maybe"}, "use_relative_output_paths"),
        ({"final_workflow_outputs_dir": "gs://far/out"}, "final_workflow_outputs_dir takes a folder"),
        ({"final_workflow_outputs_dir": "w.wdl/out"}, "final_workflow_outputs_dir: cannot write"),
    ],
)
def test_bad_options_submit_nothing(wdl, tmp_path, monkeypatch, options, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(api.BadInput, match=words):
        api.submit(wdl.write("w.wdl", OUTPUTS), options=options, executor="local", dir="run")
    assert not (tmp_path / "run").exists()


def test_the_rest_is_listed_by_name():
    given = {
        "read_from_cache": True,
        "final_workflow_output_dir": "x",
        "default_runtime_attributes": {"zones": "y"},
    }
    assert read_options(given).notice() == (
        "options: these options have no effect here: read_from_cache, "
        "final_workflow_output_dir (did you mean final_workflow_outputs_dir?), "
        "default_runtime_attributes.zones"
    )


def test_secrets_from_python_are_not_stored(wdl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"refresh_token": "s3cr3t", "default_runtime_attributes": {"login": "s3cr3t", "cpu": 1}}
    api.submit(
        wdl.write("w.wdl", OUTPUTS),
        options=options,
        executor="local",
        wait=True,
        dir=(run := tmp_path / "run"),
    )
    assert "outputs.json" in files_in(run)
    assert not [name for name in files_in(run) if b"s3cr3t" in (run / name).read_bytes()]


def test_outputs_are_delivered_unattended_and_never_overwritten_unasked(hpcwdl, slurm, wdl, tmp_path):
    wdl.write("w.wdl", OUTPUTS)
    options = {
        "final_workflow_outputs_dir": "out",
        "use_relative_output_paths": "true",
        "docker_key": "s3cr3t",
    }
    wdl.write("options.json", json.dumps(options))
    given, run, out = ("submit", "w.wdl", "--options", "options.json"), tmp_path / "run", tmp_path / "out"
    said = hpcwdl(*given, "--dir", "run").stderr
    assert "options.json: these options have no effect here: docker_key\n" in said and "s3cr3t" not in said
    until((run / "outputs.json").exists)
    assert files_in(out) == ["manifest.tsv", "qc/a.txt", "qc/b.txt", "top.txt"]
    hpcwdl("wait", "run")
    assert not [name for name in files_in(run) if b"s3cr3t" in (run / name).read_bytes()]

    again = (*given, "word=changed", "--executor", "local", "--wait")
    assert "differ" in hpcwdl(*again, "--dir", "second", check=1).stdout
    assert (out / "top.txt").read_text() == "hello\n"
    hpcwdl(*again, "--reuse", "second", "--overwrite")
    assert (out / "top.txt").read_text() == "changed\n"


def test_without_relative_paths_each_run_and_call_has_a_folder(hpcwdl, wdl, tmp_path):
    wdl.write("w.wdl", OUTPUTS)
    wdl.write("options.json", '{"final_workflow_outputs_dir": "out"}')
    hpcwdl("submit", "w.wdl", "--options", "options.json", "--wait")
    (run,) = (tmp_path / "hpcwdl-runs").iterdir()
    assert files_in(tmp_path / "out/w" / run.name) == [
        "call-one/execution/top.txt",
        "call-t/shard-0/execution/qc/a.txt",
        "call-t/shard-1/execution/qc/b.txt",
        "manifest.tsv",
    ]


def test_no_new_calls_lets_running_ones_finish_and_resubmit_goes_on(hpcwdl, slurm, wdl, tmp_path):
    wdl.write("w.wdl", BRANCHES)
    wdl.write("options.json", '{"workflow_failure_mode": "NoNewCalls"}')
    hpcwdl("submit", "w.wdl", f"at={tmp_path}", "--options", "options.json", "--dir", "run")
    until((tmp_path / "run/calls/w.bad/0/error.json").exists)
    (tmp_path / "go").touch()
    error = json.loads(hpcwdl("wait", "run", check=1).stdout)
    assert list(error["tasks"]) == ["w.bad"] and "NoNewCalls" in error["reason"]
    assert not (tmp_path / "next").exists()
    (tmp_path / "mended").touch()
    hpcwdl("resubmit", "run", "--wait")
    assert (tmp_path / "next").exists() and not (tmp_path / "run/calls/w.slow/0.try2").exists()


def test_no_new_calls_starts_none_of_the_waiting_shards(hpcwdl, slurm, wdl, tmp_path):
    wdl.write("t.wdl", "version 1.0\ntask t { input { Int n } command <<< test ~{n} != 0 >>> }")
    wdl.write("rows.csv", "n\n1\n0\n" + "1\n" * 20)
    wdl.write("options.json", '{"workflow_failure_mode": "NoNewCalls"}')
    given = ("--rows", "rows.csv", "--options", "options.json", "--max-parallel", 1, "--dir", "run", "--wait")
    hpcwdl("submit", "t.wdl", *given, check=1)
    assert sorted(path.parent.name for path in tmp_path.glob("run/calls/t/*/command")) == ["0", "1"]
    assert len(json.loads((tmp_path / "run/error.json").read_text())["tasks"]) == 21


def test_a_failure_with_a_retry_left_stops_nothing(hpcwdl, wdl):
    command = "test ~{n} != 0 -o $HPCWDL_ATTEMPT = 1"
    wdl.write("t.wdl", f"version 1.0\ntask t {{ input {{ Int n }} command <<< {command} >>> }}")
    wdl.write("rows.csv", "n\n0\n1\n2\n")
    options = {"workflow_failure_mode": "NoNewCalls", "default_runtime_attributes": {"maxRetries": 1}}
    wdl.write("options.json", json.dumps(options))
    hpcwdl("submit", "t.wdl", "--rows", "rows.csv", "--options", "options.json", "--wait")
