"""The default run, short ids and the filters of `list`."""

import os
import time

import pytest
from msgspec.structs import replace
from support.recorded_run import RecordedRun

import hpcwdl as package
from hpcwdl.cli.main import main
from hpcwdl.store import registry
from hpcwdl.store.files import write_record

IDS = {
    "align-20260101-090000-1a2b": "failed",
    "align-20260102-090000-77ff": "succeeded",
    "qc-20260103-090000-c0de": "failed",
}


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for day, (run_id, outcome) in enumerate(IDS.items()):
        run = (
            RecordedRun(tmp_path / f"run{day}")
            .add("wf.a", [0], labels=True, stderr=f"day {day}\n")
            .end(outcome)
        )
        created = time.time() - (3 - day) * 86400
        write_record(run.folder.info, replace(run.info, id=run_id, created=created))
        registry.register(run_id, run.folder)
        os.utime(f"{registry.state_folder()}/runs/{run_id}", (created, created), follow_symlinks=False)


@pytest.fixture
def said(capsys, monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)

    def call(*words, status=0):
        with pytest.raises(SystemExit) as stop:
            main(words)
        assert stop.value.code == status
        return capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("name", "folder"), [(None, "run2"), ("1a2b", "run0"), ("qc", "run2"), ("align-20260102", "run1")]
)
def test_a_run_is_found_by_default_or_by_a_short_id(name, folder):
    assert os.path.basename(package.open_run(name).path) == folder


@pytest.mark.parametrize(("name", "message"), [("align", "fits 2 runs"), ("", "neither"), ("2b", "neither")])
def test_a_doubtful_name_takes_no_run(name, message):
    with pytest.raises(package.BadInput, match=message):
        package.open_run(name)


def test_one_word_is_a_run_or_else_a_key_in_the_newest(said):
    assert said("logs", "77ff", "--stderr").out == "day 1\n"
    assert said("logs", "S01", "--stderr") == ("day 2\n", "Taking your newest run, qc-20260103-090000-c0de\n")
    assert "neither a run's folder" in said("logs", "rnu2", status=2).err


@pytest.mark.parametrize(
    ("words", "ends"),
    [
        ("--state failed", ["c0de", "1a2b"]),
        ("--state failed --name ALIGN", ["1a2b"]),
        ("--since 60h", ["c0de", "77ff"]),
        ("--since 2001-01-01 --state succeeded --state failed -n 2", ["c0de", "77ff"]),
        ("--state running", []),
    ],
)
def test_list_filters(said, words, ends):
    assert [line.split()[0][-4:] for line in said("list", *words.split()).out.splitlines()[1:]] == ends
