import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from support.cluster import until
from support.trial import Trial, numbers

NO_HELPER = "[helper]\nenabled = false\n"
SAMPLES = """version 1.0
workflow w {
  input { File names }
  scatter (name in read_lines(names)) { call t { input: name = name } }
  output { Array[String] said = t.said }
}
task t {
  input { String name }
  command <<< [ ~{name} != bad ] && echo ~{name} >>>
  output { String said = read_string(stdout()) }
}
"""


def test_only_the_chosen_failures_run_again(hpcwdl, trial):
    hpcwdl(*trial.write(5, "[ ~{i} = 0 -o -e $trace.go ] || exit 1; echo ~{i}"), "--wait", check=1)
    trial.release()
    assert "1-4" in hpcwdl("resubmit", trial.run, "--only", "0", check=2).stderr
    hpcwdl("resubmit", trial.run, "--only", "1,3-4", "--wait", check=1)
    assert trial.causes() == {"w.t[2]": "CommandFailed"}
    hpcwdl("resubmit", trial.run, "--wait")
    assert trial.said() == numbers(5)
    assert trial.starts() == {0: 1, 1: 2, 2: 2, 3: 2, 4: 2}


def test_results_do_not_stay_with_indexes_that_a_repair_shifted(hpcwdl, tmp_path):
    (tmp_path / "w.wdl").write_text(SAMPLES)
    (tmp_path / "names").write_text("a\nbad\nb\nc\n")
    hpcwdl("submit", "w.wdl", "names=names", "--dir", "run", "--wait", check=1)
    (tmp_path / "names").write_text("a\nb\nc\n")
    assert json.loads(hpcwdl("resubmit", "run", "--wait").stdout) == {"w.said": ["a", "b", "c"]}


def test_a_failure_can_be_resubmitted_while_others_still_run(hpcwdl, slurm, trial):
    command = "[ ~{i}$HPCWDL_ATTEMPT != 00 ] || exit 1; [ ~{i} = 0 ] || until_released; echo ~{i}"
    waiting = hpcwdl.popen(*trial.write(2, command), "--wait")
    until(lambda: trial.starts() and json.loads(hpcwdl("errors", trial.run, "--json").stdout)["tasks"], "it")
    hpcwdl("resubmit", trial.run)
    until(lambda: ["end", "0"] in trial.events(), "the second attempt")
    trial.release()
    assert waiting.wait(60) == 0
    assert trial.starts() == {0: 2, 1: 1}


def test_an_impossible_resubmission_changes_nothing(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(1, "exit 1"), "--wait", check=1)
    assert "9 TiB" in hpcwdl("resubmit", trial.run, "--memory", "9T", check=2).stderr
    assert trial.state() == "failed"


def cron(hpcwdl):
    program = Path(sys.executable).with_name("hpcwdl")
    bare = {"HOME": hpcwdl.env["HOME"], "PATH": "/nowhere"}
    return subprocess.run(
        [program, "resubmit", "--all"], env=bare, capture_output=True, text=True, timeout=100
    )


def test_cron_moves_runs_on_with_their_first_environment(hpcwdl, slurm, tmp_path):
    broken, deleted, trial = (Trial(hpcwdl, tmp_path, name) for name in ("broken", "deleted", "good"))
    site = f'notify = ["sh", "-c", "echo $HPCWDL_STATE >> {tmp_path}/told"]\n{NO_HELPER}'
    command = "[ $HPCWDL_ATTEMPT = 1 ] || exit 1; echo $TOKEN"
    hpcwdl(*trial.write(2, command, "maxRetries: 1", chained=True, site=site), env={"TOKEN": "s3cret"})
    for other in (broken, deleted):
        hpcwdl(*other.write(1, site=NO_HELPER))
    secret = trial.run / "state/environment.json"
    assert secret.stat().st_mode & 0o777 == 0o600
    assert not [script for script in trial.scripts() if "s3cret" in script]
    until(lambda: not slurm.jobs(), "the first attempts")
    shutil.rmtree(deleted.run)
    (broken.run / "run.json").write_text("{")

    complaint = cron(hpcwdl)
    assert (complaint.returncode, complaint.stderr.count("\n")) == (1, 1)
    assert "run.json is damaged" in complaint.stderr
    shutil.rmtree(broken.run)
    passes = []
    until(lambda: passes.append(cron(hpcwdl)) or (trial.run / "outputs.json").exists(), "cron to finish it")
    passes.append(cron(hpcwdl))
    assert {(done.returncode, done.stdout, done.stderr) for done in passes} == {(0, "", "")}
    assert trial.said() == ["s3cret!"] * 2
    assert not secret.exists()
    assert (tmp_path / "told").read_text() == "succeeded\n"


def test_cron_cancels_the_helper_job_of_a_wait_that_died_while_tidying_up(hpcwdl, slurm, trial):
    # The notify command runs just before the run's jobs are cancelled.
    hpcwdl(*trial.write(1, site='notify = ["sh", "-c", "kill -9 $PPID"]\n'), "--wait", check=-signal.SIGKILL)
    assert [name for name in slurm.jobs("%j") if name.startswith("helper")]
    assert cron(hpcwdl).stderr == ""
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_a_paused_holder_does_no_harm_when_it_wakes(hpcwdl, slurm, trial):
    waiting = hpcwdl.popen(
        *trial.write(3, "until_released; echo ~{i}", chained=True, site=NO_HELPER), "--wait"
    )
    trial.await_starts(3)
    waiting.send_signal(signal.SIGSTOP)
    try:
        trial.release()
        hpcwdl("wait", trial.run)
    finally:
        waiting.send_signal(signal.SIGCONT)
    assert waiting.wait(30) == 0
    assert trial.said() == numbers(3, "!")
    assert sorted(os.listdir(trial.run / "calls/w.after")) == numbers(3)


def test_the_shipped_crontab_entries_name_the_command():
    folder = Path(__file__).parents[2] / "site-config"
    for name in ("crontab", "scrontab"):
        (entry,) = [line for line in (folder / name).read_text().splitlines() if line.startswith("*")]
        assert entry.split()[5].endswith("/hpcwdl")
        assert entry.split()[6:] == ["resubmit", "--all"]


def test_a_retry_is_queued_once_by_an_engine_that_has_to_replay_the_plan(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "[ $HPCWDL_ATTEMPT = 1 ] || exit 1; echo ~{i}", "maxRetries: 1", site=NO_HELPER))
    until(lambda: not slurm.jobs(), "the first attempts")
    shutil.rmtree(trial.run / "state/cache")
    hpcwdl("wait", trial.run)
    assert trial.said() == numbers(3)
    assert set(trial.starts().values()) == {2}


def test_failures_that_were_left_do_not_stop_a_fail_fast_run_again(hpcwdl, trial):
    command = "[ -e $trace.go ] || exit 1; echo ~{i}"
    hpcwdl(*trial.write(3, command), "--fail-fast", "--max-parallel", "1", "--wait", check=1)
    trial.release()
    hpcwdl("resubmit", trial.run, "--only", "0", "--wait", check=1)
    assert "w.t[0]" not in trial.causes()
