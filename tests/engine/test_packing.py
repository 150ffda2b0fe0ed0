"""Shards that share an allocation, on real Slurm."""

import json
import re
import time

import pytest
from support.trial import numbers

SEES = "echo ~{wdl.runtime.cpu} $SLURM_CPUS_ON_NODE ~{wdl.runtime.memory / 1048576}"
STEPS = """version 1.1
workflow w {
  call step as large { input: cpu = 8, minutes = 5, before = "" }
  scatter (i in range(2)) {
    call step as small { input: cpu = 2, minutes = 1, before = large.job, pause = PAUSE }
  }
  call step as long { input: cpu = 1, minutes = 11, before = small.job[0] + small.job[1] }
  output { Array[String] said = flatten([[large.job], small.job, [long.job]]) }
}
task step {
  input { Int cpu  Int minutes  String before  Int pause = 0 }
  command <<< sleep ~{pause}; echo $SLURM_ARRAY_JOB_ID ~{wdl.runtime.cpu} >>>
  runtime { cpu: cpu  memory: "~{cpu * 500} MiB"  time_minutes: minutes }
  output { String job = read_string(stdout()) }
}
"""


def test_a_whole_node_is_shared_out_and_a_lone_shard_sees_all_of_it(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(4, f"until_released; {SEES}", 'partition: "whole" memory: "1 GiB"'))
    trial.await_starts(4)
    trial.release()
    trial.await_end()
    assert trial.said() == ["4 4 32000"] * 4
    assert re.findall(r"--(?:array|mem)=(\S+)", *trial.scripts()) == ["0-0", "128000M"]
    trial.run = trial.folder / "lone"
    hpcwdl(*trial.write(1, SEES, 'partition: "whole" memory: "1 GiB"'), "--wait")
    assert trial.said() == ["16 16 1024"]


def test_each_shard_on_a_whole_node_has_gpus_of_its_own(hpcwdl, make_cluster, trial):
    hpcwdl.on(make_cluster("PartitionName=wholegpu Nodes=g1 MaxTime=60 OverSubscribe=EXCLUSIVE"))
    command = "until_released; echo ~{wdl.runtime.gpu} $CUDA_VISIBLE_DEVICES"
    waiting = hpcwdl.popen(*trial.write(4, command, 'partition: "wholegpu" gpuCount: 1'), "--wait")
    trial.await_starts(4)
    trial.release()
    assert waiting.wait(60) == 0
    assert sorted(trial.said()) == ["1 0", "1 1", "1 2", "1 3"]


def test_max_parallel_counts_shards_on_a_whole_node(hpcwdl, slurm, trial):
    hpcwdl(*trial.write(7, "sleep 0.5; echo ~{i}", 'partition: "whole"'), "--max-parallel", 3, "--wait")
    assert (trial.said(), trial.most_at_once()) == (numbers(7), 3)


def test_short_steps_follow_in_a_large_allocation_and_a_long_one_does_not(hpcwdl, slurm, trial):
    trial.document.write_text(STEPS.replace("PAUSE", "0"))
    hpcwdl("submit", trial.document, "--dir", trial.run)
    trial.await_end()
    (large, _), *small, (long, long_cpus) = map(str.split, trial.said())
    assert small == [[large, "2"]] * 2
    assert (long != large, long_cpus) == (True, "1")
    assert " element[" in (trial.run / "engine.log").read_text()


@pytest.mark.slow
def test_a_memory_kill_on_a_whole_node_fails_only_its_own_shard(hpcwdl, slurm, trial):
    hog = "python3 -c 'import time; x = bytearray(b\"x\") * (700 << 20); time.sleep(5)'"
    command = (
        f"if [ ~{{i}} = 1 ]; then {hog}; else [ -e $trace.~{{i}} ] || {{ touch $trace.~{{i}}; sleep 9; }}; fi"
    )
    runtime, site = 'partition: "whole" memory: "256 MiB"', '[limits]\nmax_memory = "600M"\n'
    hpcwdl(*trial.write(2, command, runtime, site=site), "--wait", check=1)
    assert trial.causes() == {"w.t[1]": "OutOfMemory"}
    assert trial.errors()["tasks"]["w.t[1]"]["attempt"] == 0


def test_a_few_shards_of_different_sizes_share_one_whole_node(hpcwdl, slurm, trial):
    runtime = 'partition: "whole" cpu: 1 + i memory: "~{1 + 2 * i} GiB"'
    waiting = hpcwdl.popen(*trial.write(4, "until_released; echo ~{i}", runtime), "--wait")
    trial.await_starts(4)
    trial.release()
    assert waiting.wait(60) == 0
    assert len({trial.element(i)[0] for i in range(4)}) == 1


@pytest.mark.slow
def test_time_in_suspension_does_not_count_against_a_shard(hpcwdl, slurm, trial):
    waiting = hpcwdl.popen(
        *trial.write(1, "until_released; sleep 1; echo 0", "time_minutes: 1", chained=True), "--wait"
    )
    trial.await_starts(1)
    slurm.run("scontrol", "suspend", trial.element(0)[0])
    time.sleep(95)
    trial.release()
    slurm.run("scontrol", "resume", trial.element(0)[0])
    assert waiting.wait(60) == 0


def test_computed_requests_share_few_arrays(hpcwdl, slurm, trial):
    runtime = 'memory: "~{1000 + 7 * i} MiB" time_minutes: 10 + i / 15'
    shown = hpcwdl(*trial.write(300, runtime=runtime), "--dry-run").stdout
    assert sum(int(last) + 1 for last in re.findall(r"--array=0-(\d+)", shown)) == 300
    assert shown.count("--array=") <= 8
    assert max(map(int, re.findall(r"--mem=(\d+)M", shown))) == 1000 + 7 * 299


@pytest.mark.slow
def test_a_shard_keeps_its_own_time_limit_in_a_longer_job(hpcwdl, slurm, trial):
    trial.document.write_text(STEPS.replace("PAUSE", "200 * i"))
    done = hpcwdl("submit", trial.document, "--dir", trial.run, "--wait", check=1, timeout=180)
    [(key, entry)] = json.loads(done.stdout)["tasks"].items()
    assert (key, entry["reason"]) == ("w.small[1]", "ran past its time limit of 1m; resubmit with --time 2m")
