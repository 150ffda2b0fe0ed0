import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import typer

from hpcwdl import __version__
from hpcwdl.cli.main import app, main
from hpcwdl.cli.options import split_words
from hpcwdl.errors import BadInput

REFERENCE = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()


def commands(group=None, prefix="hpcwdl"):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


COMMANDS = dict(commands())


@pytest.mark.parametrize("name", COMMANDS)
def test_reference_has_exactly_the_commands_options_and_help_has_an_example(name):
    section = re.search(rf"^#+ `{name}\b.*?(?=^#+ `|^## |\Z)", REFERENCE, re.MULTILINE | re.DOTALL)[0]
    first_cells = "".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts if option[0] == "-"}
    assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", first_cells)) == options - {"--verbose"}
    assert f"  {name}" in COMMANDS[name].help.partition("Example")[2]


def test_reference_names_no_other_command():
    assert set(re.findall(r"^#+ `(hpcwdl(?: [a-z]+)+)", REFERENCE, re.MULTILINE)) == set(COMMANDS)


def imported(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines() if "|" in line}


def test_help_and_version_import_nothing_heavy(hpcwdl):
    for arguments in (["--help"], ["submit", "--help"], ["--version"]):
        result = hpcwdl(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1})
        assert "typer" in imported(result)
        assert not imported(result) & {"rich", "WDL", "jinja2", "msgspec", "pydantic", "hpcwdl.engine"}
    assert result.stdout == f"hpcwdl {__version__}\n"


def test_waiting_in_a_pipe_does_without_rich(hpcwdl, one_task):
    result = hpcwdl("submit", one_task("true"), "--wait", env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "hpcwdl.cli.progress" in imported(result)
    assert "rich" not in imported(result)


def test_runs_as_a_module():
    assert __version__ in subprocess.check_output([sys.executable, "-m", "hpcwdl", "--version"], text=True)


def test_files_and_assignments_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k=21.wdl").touch()
    words = ["x=a=b", "k=21.wdl", "empty=", "path=/data/a.fq", "missing/n=1.json", "other.json"]
    assert split_words(words) == (
        ["k=21.wdl", "missing/n=1.json", "other.json"],
        {"x": "a=b", "empty": "", "path": "/data/a.fq"},
    )
    with pytest.raises(BadInput, match="x is given twice"):
        split_words(["a.wdl", "x=1", "x=2"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("submit x=1", "name the file to run"),
        ("submit missing.wdl", "missing.wdl"),
        ("submit a.wdl --executor cloud", "--executor"),
        ("submit a.wdl --mem=8G", "under [tasks.NAME]"),
        ("submit a.wdl -c 4", "submit has no -c"),
        ("status nowhere", "neither a run's folder nor its id"),
        ("resubmit", "you have no run of your own"),
        ("list --since yesterday", "neither a span"),
        ("outputs run --by-label", "goes with --to"),
        ("resubmit --all --memory 8G", "--all takes no run"),
        ("logs run --follow --attempt 0", "cannot go with --attempt"),
        ("check a.wdl b.wdl --template", "takes one file"),
    ],
)
def test_bad_input_exits_2_with_a_message(hpcwdl, arguments, message):
    result = hpcwdl(*arguments.split(), check=2)
    assert message in result.stderr
    assert (result.stdout, "Traceback" in result.stderr) == ("", False)


@pytest.mark.parametrize("given", ["s.csv", "-i s.csv"])
def test_a_table_in_the_wrong_place_is_pointed_to_rows(hpcwdl, one_task, tmp_path, given):
    (tmp_path / "s.csv").write_text("n\n1\n2\n")
    refused = hpcwdl("submit", one_task("true", "input { Int n }"), *given.split(), check=2)
    assert "give a table with --rows" in refused.stderr


def test_a_folder_that_holds_a_run_is_pointed_to_resubmit_and_reuse(hpcwdl, one_task):
    hpcwdl("submit", one_task("true"), "--dir", "run", "--wait")
    assert "`hpcwdl resubmit`" in hpcwdl("submit", "t.wdl", "--dir", "run", check=2).stderr
    assert "resubmit" not in hpcwdl("submit", "t.wdl", "--dir", "run/calls", check=2).stderr


def test_check_goes_through_every_file(hpcwdl, one_task, tmp_path):
    (tmp_path / "bad.wdl").write_text("version 1.0\ntask {")
    result = hpcwdl("check", "bad.wdl", one_task("true", "input { Int n }"), check=2)
    assert "bad.wdl" in result.stderr
    assert result.stdout.startswith("t.wdl: ")
    assert '"t.n"' in hpcwdl("check", "--template", "t.wdl").stdout


def test_a_bug_gives_one_line_and_a_file(monkeypatch, capsys, tmp_path):
    def explode(**_):
        raise ValueError("at https://me:pw@example.org/a?sig=1\nmore")

    monkeypatch.setattr("hpcwdl.api.run.list_runs", explode)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        main(["list"])
    (details,) = tmp_path.iterdir()
    assert stop.value.code == 1
    assert capsys.readouterr().err == (
        "error: unexpected ValueError: at https://example.org/a "
        f"(details for a bug report are in {details})\n"
    )
    assert "in explode" in details.read_text()
    assert "me:pw" not in details.read_text()


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_named(hpcwdl):
    reader, writer = os.pipe()
    os.close(reader)
    assert hpcwdl("list", "--json", stdout=writer, check=1).stderr == ""
    os.close(writer)
    with open("/dev/full", "w") as full:
        assert hpcwdl("list", "--json", stdout=full, check=1).stderr == "error: No space left on device\n"


def test_cron_is_silent_with_nothing_to_do(hpcwdl):
    result = hpcwdl("resubmit", "--all")
    assert result.stdout + result.stderr == ""


def test_completion_offers_commands_and_run_ids(hpcwdl, one_task):
    def complete(*words):
        line = {"COMP_WORDS": " ".join(["hpcwdl", *words]), "COMP_CWORD": len(words)}
        return hpcwdl(env={"_HPCWDL_COMPLETE": "complete_bash", **line}).stdout.split()

    hpcwdl("submit", one_task("true"), "--wait")
    assert complete("re") == ["resubmit", "report"]
    assert complete("logs", "t-") == os.listdir(hpcwdl.cwd / "hpcwdl-runs")
    assert complete("logs", "other") == []


def test_the_references_examples_run(hpcwdl, one_task, tmp_path):
    os.rename(tmp_path / one_task("sleep 1", 'runtime { memory: "1 GiB" }'), tmp_path / "pipeline.wdl")
    (tmp_path / "inputs.json").write_text("{}")
    hpcwdl("submit", "pipeline.wdl", "--dir", "RUN", "--wait")
    script = re.search(r"(?s)```sh\n(hpcwdl report .*?)```", REFERENCE)[1]
    said = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=hpcwdl.env, text=True)
    second = said.splitlines()[-1]
    hpcwdl("wait", second)
    (call,) = json.loads(hpcwdl("report", second, "--json").stdout)["calls"]
    assert call["memoryRequested"]["most"] == 256 << 20


@pytest.mark.parametrize(
    "words", ["submit a -i b --inputs=c", "submit a --rows b --rows c", "site show --site b --site c"]
)
def test_a_second_file_does_not_silently_replace_the_first(hpcwdl, words):
    assert "is given twice" in hpcwdl(*words.split(), check=2).stderr
