"""What `submit` makes of rows from Python, of [tasks.NAME] tables that match nothing, and of odd folders."""

import os

import pytest

import hpcwdl
from hpcwdl.errors import BadInput


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "w.wdl").write_text(
        "version 1.1\ntask align { input { String sample } command {} }\n"
        "workflow w { input { String sample } call align as first { input: sample } }"
    )

    def dry_run(**options):
        said = []
        rows = ({"sample": name} for name in "ab")
        hpcwdl.dry_run(tmp_path / "w.wdl", rows=rows, executor="local", notify=said.append, **options)
        return said

    return dry_run


def test_a_section_that_matches_no_task_is_named(dry_run, tmp_path):
    (tmp_path / "hpcwdl").mkdir()
    (tmp_path / "hpcwdl/site.toml").write_text(
        "[tasks.of_another_pipeline]\ncpu = 1\n[tasks.firts]\ncpu = 1\n"
    )
    tables = ("align", "first", '"w.first"', '"al*"', "sort")
    (tmp_path / "s.toml").write_text("".join(f"[tasks.{name}]\ncpu = 1\n" for name in tables))
    assert dry_run(site="s.toml") == [
        "[tasks.firts] matches no task or call of this run, so it has no effect; did you mean 'first'?",
        "[tasks.sort] matches no task or call of this run, so it has no effect; the tasks are align",
    ]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_folder_whose_name_is_not_utf8_is_named(dry_run, tmp_path, monkeypatch, elsewhere):
    (folder := tmp_path / os.fsdecode(b"M\xfcller")).mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(BadInput, match=r"M\\xfcller.* has a name that is not UTF-8"):
        dry_run(dir=tmp_path / "run" if elsewhere else None)
    assert os.listdir(folder) == []
