import json
import re

from msgspec.structs import replace
from support.cluster import until
from support.terminal import Terminal

from hpcwdl.cli.progress import PlainProgress
from hpcwdl.report.status import CallStatus, Status

HOSTILE = r"[bold]x[/red] \x1b]0;title\x07\x1b[2J"


def test_a_failed_run_ends_with_cause_stderr_and_next_command(hpcwdl, failed, tmp_path):
    assert failed.stdout == (tmp_path / "run/error.json").read_text()
    assert "  wf.align: 3/5 done, 2 failed, 3 retried\n" in failed.stderr
    assert "  wf.merge: 0/1 done, 1 not run\n" in failed.stderr
    assert failed.stderr.endswith(
        f""": 2 of 5 shards of wf.align failed

wf.align[3-4] (2 shards)
  CommandFailed: exited with code 42
  stderr of wf.align[3] ends:
    | {HOSTILE}
    | s3.fq is truncated (as submitted)

Next:
  Read its logs:      hpcwdl logs run 'wf.align[3]'
  Open a shell:       hpcwdl debug run 'wf.align[3]' --shell
  Get what finished:  hpcwdl outputs run --partial
  Run again:          hpcwdl resubmit run
"""
    )
    assert failed.stderr.endswith(hpcwdl("errors", "run").stdout)
    assert hpcwdl("errors", "run", "--json").stdout == hpcwdl("wait", "run", check=1).stdout == failed.stdout
    assert hpcwdl("outputs", "run", check=1).stdout == ""
    assert re.search(r"^wf-\S+ +failed +3/\d +2 .* run$", hpcwdl("list").stdout, re.MULTILINE)

    (tmp_path / "cure").touch()
    done = hpcwdl("resubmit", "run", "--wait")
    assert json.loads(done.stdout)["wf.numbers"] == [0, 1, 2, 3, 4]
    assert re.search(r"Run \S+ succeeded in \w+\n$", done.stderr)
    (listed,) = json.loads(hpcwdl("list", "--json").stdout)
    assert json.loads(hpcwdl("status", listed["id"], "--json").stdout)["state"] == "succeeded"
    assert hpcwdl("outputs", listed["id"]).stdout == done.stdout
    assert hpcwdl("errors", "run").stdout == "nothing has failed\n"


def test_a_terminal_gets_bars_but_none_of_the_tasks_control_codes(hpcwdl, samples):
    status, screen = Terminal(hpcwdl, *samples, "--wait").finish()
    assert status == 1
    assert "\x1b[2K" in screen
    assert re.search(r"wf\.align .*3/5.*2 failed", screen)
    assert HOSTILE in screen and "errorType" not in screen
    assert "\x1b]" not in screen
    assert "\x1b[2J" not in screen
    assert "\x1b[" in Terminal(hpcwdl, "status", "run").finish()[1]
    for command in ("status", "wait", "logs"):
        assert "\x1b" not in Terminal(hpcwdl, command, "run", env={"NO_COLOR": 1}).finish()[1]


def test_pending_reasons_show_and_ctrl_c_leaves_the_run_going(hpcwdl, slurm, one_task):
    slurm.run("sbatch", "--partition=whole", "--output=/dev/null", "--wrap=sleep 300")
    until(lambda: slurm.jobs("%T") == ["RUNNING"], "the node to be taken")
    folder = hpcwdl("submit", one_task("true"), "--partition", "smt").stdout.rstrip("\n")
    line = "  t: 0/1 done, 1 waiting (the nodes are busy (Resources))\n"
    until(lambda: line in hpcwdl("status", folder).stdout, "the reason")
    assert "has not started yet" in hpcwdl("logs", folder, check=1).stderr
    assert "still going" in hpcwdl("clean", folder, check=1).stderr
    assert "queued for" in hpcwdl("report", folder, "-o", "-").stdout

    terminal = Terminal(hpcwdl, "wait", folder)
    terminal.expect("1 waiting")
    terminal.type("\x03")
    status, screen = terminal.finish()
    assert (status, "the run goes on" in screen, "Traceback" in screen) == (130, True, False)
    assert json.loads(hpcwdl("status", folder, "--json").stdout)["state"] == "running"
    assert "was cancelled" in hpcwdl("cancel", folder).stderr


def test_a_day_of_waiting_in_a_pipe_takes_few_lines(capsys):
    call = CallStatus("wf.a", 86400, 0, 1, 0, 0, 0, 0, 0, None, [])
    status = Status("id", "wf", "/run", "running", "slurm", 0, None, 0, [call], None, [], 7210, False)
    clock = [0]
    progress = PlainProgress(lambda: clock[0])
    for clock[0] in range(0, 86400, 2):
        call.succeeded = min(clock[0], 43200)
        progress.watch(status)
    progress.watch(replace(status, state="succeeded", calls=[replace(call, running=0, succeeded=86400)]))
    lines = capsys.readouterr().err.splitlines()
    assert 50 < len(lines) < 160
    assert lines[0].endswith(", about 2h left")
    assert sum("43,200/86,400" in line for line in lines) == 1
    assert lines[-1] == "  wf.a: 86,400/86,400 done"


def test_submit_fails_for_a_run_that_has_failed_already(hpcwdl, tmp_path):
    (tmp_path / "w.wdl").write_text("version 1.1\nworkflow w { output { Int n = [1][2] } }")
    done = hpcwdl("submit", "w.wdl", "--dir", "run", check=1)
    assert done.stdout == f"{tmp_path}/run\n" and " failed after " in done.stderr
