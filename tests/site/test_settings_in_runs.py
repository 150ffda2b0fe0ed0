"""Each setting, from the site file to what Slurm grants and the task sees."""

import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from support.cluster import until

from hpcwdl.units import GIB, MIB

TASK = """version 1.1
task look {
    input { String script = "true" }
    command <<< ~{script} >>>
    output {
        String said = read_string(stdout())
        Int cpu = wdl.runtime.cpu
        Int memory = wdl.runtime.memory
    }
    runtime { RUNTIME }
}
"""
JOB = 'scontrol -d show job "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"'


@pytest.fixture
def submit(hpcwdl, slurm, write):
    def submit(site, *arguments, runtime="", **options):
        task = write(TASK.replace("RUNTIME", runtime), "look.wdl")
        return hpcwdl("submit", task, "--site", write(site), *arguments, **options)

    return submit


@pytest.fixture
def run(submit):
    def run(site, script, *arguments, **options):
        outputs = json.loads(submit(site, f"script={script}", "--wait", *arguments, **options).stdout)
        return {name.removeprefix("look."): value for name, value in outputs.items()}

    return run


def test_a_partition_s_settings_reach_slurm(run):
    site = """
        defaults = {account = "everyone", time = "1h"}
        slurm.sbatch_options = ["--comment=from the #site's file"]
        [partitions.smt]
        account = "mine"
        constraint = "avx512"
        default_cpu = 2
        default_memory = "1000M"
        memory_option = "mem-per-cpu"
    """
    seen = run(site, JOB)
    for field in (
        "Partition=smt",
        "Account=mine",
        "Features=avx512",
        "MinMemoryCPU=500M",
        "Comment=from the #site's file",
    ):
        assert field in seen["said"]
    assert re.search(r"TimeLimit=01:\d\d:00", seen["said"])
    assert (seen["cpu"], seen["memory"]) == (2, 1000 * MIB)


@pytest.mark.parametrize("option", ["gres", "gpus", "gpus-per-node"])
def test_gpus_are_granted_however_they_are_asked_for(run, option):
    site = f'slurm.gpu_option = "{option}"\ngpu_types.nvidia-tesla-t4 = "a100"'
    said = run(site, JOB, runtime='gpuCount: 2 gpuType: "nvidia-tesla-t4"')["said"]
    assert "GRES=gpu:a100:2" in said


def test_node_settings_and_templates_reach_the_task(run, write, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/site.md").read_text()
    write(re.search(r"(?s)```jinja\n(.*?)```", manual)[1], "jinja/array.sbatch.j2")
    site = """
        templates = "jinja"
        node = {setup = 'module() { export LOADED="$LOADED+${*: -1}"; }', modules = ["a"], scratch = "all"}
        partitions.short = {setup = "export WHERE=short", modules = ["b"], scratch = "fast"}
    """
    said = run(site, f'echo "$LOADED $WHERE $(umask) $TMPDIR"; {JOB}')["said"]
    assert said.startswith(f"+a+b short 0002 {tmp_path}/fast/")
    assert "Comment=wdl" in said


def test_too_large_a_request_is_refused_unless_clamped_or_overridden(submit, run, slurm):
    large = 'cpu: 64 memory: "1 GiB"'
    refusal = submit("", runtime=large, check=2).stderr
    assert re.search("64 CPUs.*short offers at most 16 CPUs", refusal)
    assert slurm.jobs() == []
    assert run("limits = {clamp = true, max_cpu = 6}", "true", runtime=large)["cpu"] == 6
    seen = run('tasks."lo*" = {cpu = 3, memory = "2G"}', "true", runtime=large)
    assert (seen["cpu"], seen["memory"]) == (3, 2 * GIB)


@pytest.mark.parametrize(
    ("site", "runtime", "arguments", "present", "absent"),
    [
        ("", "", [], "--partition=short", "--time"),
        ('slurm.memory_option = "none"', "", [], "--cpus-per-task=1", "--mem"),
        ('limits.min_memory = "1G"', 'memory: "1 MB"', [], "--mem=1024M", "--tmp"),
        ("", 'partition: "smt"', ["--partition", "whole", "--qos", "q"], "--qos=q", "--partition=smt"),
        (
            "partitions = {short = {}, scavenge.preemptible = true}",
            "preemptible: 1",
            [],
            "--partition=scavenge",
            "--qos",
        ),
        ("node.pack_window = 0", "", ["--time", "3h"], "--time=180", "--partition=short"),
    ],
)
def test_what_sbatch_is_asked(submit, site, runtime, arguments, present, absent):
    scripts = submit(site, "--dry-run", *arguments, runtime=runtime).stdout
    assert f"#SBATCH {present}\n" in scripts
    assert f"#SBATCH {absent}" not in scripts


def test_disks_count_only_where_the_site_asks_for_tmp(submit):
    disks = 'disks: "local-disk 100000 HDD"'
    assert "--tmp" not in submit("", "--dry-run", runtime=disks).stdout
    assert "TiB of disk" in submit("slurm.request_tmp = true", runtime=disks, check=2).stderr


def test_sbatch_variables_are_defaults(submit):
    env = {"SBATCH_PARTITION": "smt", "SBATCH_ACCOUNT": "mine"}
    assert "--partition=smt" in submit("", "--dry-run", env=env).stdout
    scripts = submit("", "--dry-run", runtime='partition: "whole"', env=env).stdout
    assert "--partition=whole" in scripts
    assert "--account=mine" in scripts


def test_helper_jobs_run_where_the_site_says(submit, slurm):
    submit('helper = {partition = "smt", memory = "300M", time = "7m"}', "script=sleep 60")
    assert "smt 300M 7:00" in slurm.jobs("%P %m %l")


def test_no_helper_job_where_nodes_may_not_submit(submit, slurm):
    submit("helper.enabled = false", "script=sleep 60")
    assert slurm.jobs("%P") == ["short"]


def test_the_notify_command_is_told_how_an_unattended_run_ended(submit, tmp_path):
    told = tmp_path / "told"
    script = f'echo "$HPCWDL_RUN $HPCWDL_RUN_ID $HPCWDL_STATE: $HPCWDL_REASON" >> {told}'
    folder = submit(f"notify = ['sh', '-c', '{script}']", "script=false").stdout.rstrip("\n")
    until(lambda: told.exists() and told.read_text(), "the notice")
    assert told.read_text() == f"{folder} {Path(folder).name} failed: look failed\n"


def test_floors_keep_queries_and_submissions_apart(submit, hpcwdl, write, tmp_path):
    for program in ("squeue", "sbatch"):
        real = shutil.which(program, path=hpcwdl.env["PATH"])
        noting = f'#!/bin/sh\n[ "$1" = --test-only ] || date +%s.%N >> {tmp_path}/{program}.times\n'
        noting += f'exec {real} "$@"\n'
        write(noting, f"bin/{program}").chmod(0o755)
    # With room for one job, each shard takes a query and a submission, and without floors about a second.
    site = """
        limits = {poll_interval = "4s", submit_interval = "5s", max_submitted_jobs = 1}
        node.pack_window = 0
    """
    rows = write("script\ntrue\ntrue\ntrue\n", "rows.csv")
    submit(site, "--rows", rows, "--wait", env={"PATH": f"{tmp_path}/bin:{hpcwdl.env['PATH']}"})
    for program, floor in (("squeue", 4), ("sbatch", 5)):
        times = [float(line) for line in (tmp_path / f"{program}.times").read_text().split()]
        assert len(times) >= 3
        assert min(later - earlier for earlier, later in pairwise(times)) > floor - 1


def test_a_partition_has_its_own_retry_budget_and_template(submit, write, tmp_path):
    write(
        '{% extends "hpcwdl/array.sbatch.j2" %}{% block before %}\n'
        '{% if placement.partition != "whole" %}echo {{ placement.partition }}'
        f" >> {tmp_path}/died; exit 1"
        "{% endif %}\n\n{% endblock %}",
        "jinja/array.sbatch.j2",
    )
    site = """
        templates = "jinja"
        retries.cluster = 0
        limits.filesystem_delay = "1s"
        partitions = {short = {}, smt.cluster_retries = 1}
    """
    for partition, status in (("short", 1), ("smt", 1), ("whole", 0)):
        submit(site, "--partition", partition, "--wait", check=status)
    assert (tmp_path / "died").read_text().split() == ["short", "smt", "smt"]
