import json
import re

import psutil
import pytest
from support.cluster import until
from support.trial import numbers

ROWS_TASK = """version 1.0
task t {
  input { Int cpus  File? given }
  command <<<
    echo ~{wdl.runtime.cpu} $HPCWDL_CPU ${CUDA_VISIBLE_DEVICES:-none}
    given=$(cat <<'END'
    ~{given}
    END
    )
    [ -z "$given" ] || cat "$given"
  >>>
  runtime { cpu: cpus  memory: "100 MB" }
  output { String said = read_string(stdout()) }
}
"""


def test_quick_shards_share_elements_and_leave_no_job(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(300), "--wait")
    assert trial.said() == numbers(300)
    assert set(trial.starts().values()) == {1}
    assert len(list(trial.run.glob("jobs/*/*.journal"))) < 150
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_long_shards_run_side_by_side_each_in_its_own_element(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(12, "until_released; echo ~{i}"))
    trial.await_starts(12)
    assert [trial.element(i)[0].split("_")[1] for i in range(12)] == numbers(12)
    trial.release()
    trial.await_end()
    assert trial.said() == numbers(12)
    assert len(trial.scripts()) == 1


def test_rows_with_different_requests_go_to_different_arrays(hpcwdl, slurm, tmp_path):
    (tmp_path / "t.wdl").write_text(ROWS_TASK)
    (tmp_path / "rows.csv").write_text("cpus\n1\n2\n1\n")
    stray = {"SBATCH_ARRAY_INX": "0-7", "SBATCH_MEM_PER_NODE": "9G", "SQUEUE_USERS": "nobody"}
    stray |= {"CUDA_VISIBLE_DEVICES": "3", "SLURM_CPUS_ON_NODE": "9", "SLURM_RESTART_COUNT": "2"}
    done = hpcwdl("submit", "t.wdl", "--rows", "rows.csv", "--dir", "run", "--wait", env=stray)
    assert json.loads(done.stdout) == {"t.said": ["1 1 none", "2 2 none", "1 1 none"]}
    scripts = "".join(path.read_text() for path in tmp_path.glob("run/jobs/*/script.sbatch"))
    assert sorted(re.findall(r"--array=(\S+)", scripts)) == ["0-0", "0-1"]
    assert scripts.count("--mem=256M") == 2


def test_any_legal_path_works(hpcwdl, slurm, tmp_path):
    (tmp_path / "t.wdl").write_text(ROWS_TASK)
    given = tmp_path / 'in "é", #1 %j.txt'
    given.write_text("x")
    run = tmp_path / "a 'b' \"c\" %j #d, é$HOME\\e"
    hpcwdl("submit", "t.wdl", "cpus=1", f"given={given}", "--dir", run)
    until((run / "outputs.json").exists, "the run to end")
    assert json.loads((run / "outputs.json").read_text()) == {"t.said": "1 1 none\nx"}


def test_a_dry_run_splits_at_the_array_limit_and_leaves_nothing(hpcwdl, make_cluster, trial):
    cluster = make_cluster("MaxArraySize=8\nSchedulerParameters=max_array_tasks=5")
    hpcwdl.on(cluster)
    shown = hpcwdl(*trial.write(12), "--dry-run").stdout
    assert re.findall(r"#SBATCH --array=(\S+)", shown) == ["0-4", "0-4", "0-1"]
    assert not trial.run.exists()
    assert not cluster.jobs(states="all")


def test_max_parallel_holds_across_pieces(hpcwdl, make_cluster, trial):
    hpcwdl.on(make_cluster("MaxArraySize=4"))
    no_packing = "[node]\npack_window = 0\n"
    hpcwdl(*trial.write(10, "sleep 1; echo ~{i}", site=no_packing), "--max-parallel", "3", "--wait")
    assert trial.said() == numbers(10)
    assert trial.most_at_once() == 3


def test_a_later_call_does_not_wait_for_the_whole_scatter(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(3, "[ ~{i} = 0 ] || until_released; echo ~{i}", chained=True))
    until((trial.run / "calls/w.after/0/stdout").exists, "the later call's first shard")
    trial.release()
    trial.await_end()
    assert trial.said() == numbers(3, "!")
    until(lambda: not slurm.jobs(), "the jobs to go", 20)


def test_submit_leaves_no_process_and_no_helper_sits_idle(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(2, "until_released; echo ~{i}", chained=True))
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [argv for argv in commands if {str(trial.run), "hpcwdl.engine.background"} <= set(argv)]
    trial.await_starts(2)
    asleep = ["BeginTime", "Dependency"]  # one is in reserve
    until(
        lambda: sorted(job.split()[1] for job in slurm.jobs("%j %r") if "helper" in job) == asleep,
        "the helper to go",
    )
    trial.release()
    trial.await_end()
    assert trial.said() == numbers(2, "!")


def test_a_run_outlives_a_killed_wait(hpcwdl, slurm, trial):
    waiting = hpcwdl.popen(*trial.write(3, "until_released; echo ~{i}", chained=True), "--wait")
    trial.await_starts(3)
    waiting.kill()  # and left as a zombie
    trial.release()
    trial.await_end(100)
    assert trial.said() == numbers(3, "!")
    assert set(trial.starts().values()) == {1}


def test_without_helper_jobs_wait_moves_the_run_on(hpcwdl, slurm, trial):
    done = hpcwdl(*trial.write(2, chained=True, site="[helper]\nenabled = false\n"))
    assert "hpcwdl wait" in done.stderr
    assert not [
        path for path in trial.run.glob("jobs/*/script.sbatch") if "engine.helper" in path.read_text()
    ]
    hpcwdl("wait", trial.run)
    assert trial.said() == numbers(2, "!")


@pytest.mark.parametrize("later", [False, True])
def test_a_request_that_fits_nowhere_is_refused_before_submission(hpcwdl, slurm, trial, later):
    arguments = trial.write(2, runtime="cpu: 1" if later else "cpu: 500", chained=True)
    trial.document.write_text(trial.document.read_text().replace('memory: "300 MiB"', "cpu: 500" * later))
    done = hpcwdl(*arguments, check=2)
    assert "500" in done.stderr
    assert not trial.run.exists()
    assert not slurm.jobs()


def test_a_local_run_goes_on_in_the_background(hpcwdl, trial):
    assert "local" in hpcwdl(*trial.write(5, chained=True)).stderr
    trial.await_end()
    assert trial.said() == numbers(5, "!")


def test_the_error_json_shows_no_credentials(hpcwdl, tmp_path):
    (tmp_path / "t.wdl").write_text("version 1.0\ntask t { input { String url } command { exit 1 } }")
    done = hpcwdl("submit", "t.wdl", "url=https://me:s3cret@127.0.0.1/x?sig=s3cret", "--wait", check=1)
    assert json.loads(done.stdout)["tasks"]["t"]["inputs"] == {"url": "https://127.0.0.1/x"}
