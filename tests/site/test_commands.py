"""site init, check and show, through the installed command."""

import getpass
import os
import re
import subprocess
from pathlib import Path

import pytest
import tomli
from support.cluster import SlurmCluster
from support.needs import require


def test_init_prints_a_file_that_check_accepts_with_every_example_on(hpcwdl, slurm, write):
    text = hpcwdl("site", "init").stdout
    partitions = tomli.loads(text)["partitions"]
    assert list(partitions) == ["short", "smt", "whole", "gpu", "scavenge"]
    assert partitions["scavenge"] == {"preemptible": True}
    assert "4 a100 GPUs" in text
    assert "no faults" in hpcwdl("site", "check", write(text)).stdout
    uncommented = re.sub(r'(?m)^# (?=[\w"-]+ = )', "", text)
    assert tomli.loads(uncommented)["limits"]["clamp"] is True
    assert "no faults" in hpcwdl("site", "check", write(uncommented)).stdout


def test_check_names_every_fault_with_its_line(hpcwdl, slurm, write):
    write("{% if %}", "jinja/array.sbatch.j2")
    text = (
        'templates = "jinja"\n'
        'node.setup = "if true"\n'
        "[partitions.shrot]\n"
        "[partitions.short]\n"
        'default_time = "2h"\n'
        "[partitions.smt]\n"
        'sbatch_options = ["--no-such-option"]\n'
        "[partitions.whole]\n"
        'constraint = "arm"\n'
    )
    said = hpcwdl("site", "check", write(text), check=2).stderr
    assert "array.sbatch.j2, line 1: Expected an expression" in said
    assert re.search("line 2: node.setup: .*syntax error", said)
    assert re.search("line 3: partitions.shrot: there is no partition .* did you mean 'short'", said)
    assert "line 5: partitions.short.default_time: 2h is more than partition short offers (30m)" in said
    assert re.search("line 6: partitions.smt: Slurm refuses .*no-such-option", said)
    assert re.search("line 8: partitions.whole: .*no node with the features arm", said)
    assert slurm.jobs() == []


def test_a_node_that_is_down_is_no_fault_of_the_file(hpcwdl, slurm, write):
    slurm.run("scontrol", "update", "NodeName=g1", "State=DOWN", "Reason=test")
    assert "no faults" in hpcwdl("site", "check", write("[partitions.short]\n[partitions.gpu]")).stdout


@pytest.fixture(scope="module")
def _accounted():
    with SlurmCluster(accounting=True) as cluster:
        cluster.add_user(MaxSubmitJobs=1, MaxWall=120)
        yield cluster


@pytest.fixture
def cluster(_accounted, hpcwdl):
    """With accounting, a quota of one job, and a limit of two hours."""
    hpcwdl.on(_accounted)
    yield _accounted
    _accounted.run("scontrol", "update", "PartitionName=gpu", "AllowAccounts=ALL")
    _accounted.clear()


def test_a_full_quota_is_no_fault_of_the_file(hpcwdl, cluster):
    cluster.run("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    done = hpcwdl("site", "check")
    assert "no faults" in done.stdout
    assert "runs need `wait` or cron" in done.stderr


def test_a_task_with_no_time_starts_where_the_user_s_limit_is_above_the_partition_s(hpcwdl, cluster, write):
    task = write("version 1.1\ntask t { command <<< >>> output { Int n = 1 } }", "t.wdl")
    assert '"t.n": 1' in hpcwdl("submit", task, "--wait").stdout


def test_accounts_and_qos_are_checked(hpcwdl, cluster, write):
    hpcwdl("site", "check", write('defaults = {account = "lab", qos = "normal"}'))
    said = hpcwdl(
        "site", "check", write('partitions.gpu.account = "x"\npartitions.smt.qos = "y"'), check=2
    ).stderr
    assert re.search("account x: .*Invalid account", said)
    assert re.search("QOS y: .*Invalid qos", said)

    cluster.run("sacctmgr", "-i", "add", "account", "rich")
    cluster.run("sacctmgr", "-i", "add", "user", getpass.getuser(), "account=rich")
    cluster.run("scontrol", "update", "PartitionName=gpu", "AllowAccounts=rich")
    assert "and needs --account rich" in hpcwdl("site", "show", "--gpus", "1").stdout
    assert "Goes to gpu" in hpcwdl("site", "show", "--gpus", "1", "--account", "rich").stdout
    assert '# [partitions.gpu]\n# account = "rich"' in hpcwdl("site", "init").stdout


def test_probes_pass_under_a_quota_of_one_job_and_leave_nothing(hpcwdl, cluster, write, tmp_path):
    require("apptainer", "the probe starts a container")
    folder = tmp_path / "runs é 100% #1"
    folder.mkdir()
    site = write('containers.options = ["--userns"]\n[partitions.short]\n[partitions.gpu]')
    said = hpcwdl("site", "check", site, "--probe", "--dir", folder).stdout
    assert re.findall(r"(?m)^(\w+):$", said) == ["short", "gpu"]
    assert re.findall(r"(?m)^  (\S+)", said) == ["ok"] * 12
    assert list(folder.iterdir()) == []


def test_probes_find_what_is_broken_on_the_nodes(hpcwdl, slurm, write):
    refuser = write("#!/bin/sh\necho not from here; exit 1", "bin/sbatch")
    refuser.chmod(0o755)
    write(
        '{% extends "hpcwdl/probe.sbatch.j2" %}{% block before %}\n'
        '[ "$SLURM_JOB_PARTITION" != smt ] || { echo "no such mount"; exit 1; }\n'
        f"PATH={refuser.parent}:$PATH\n{{% endblock %}}",
        "jinja/probe.sbatch.j2",
    )
    text = """
        templates = "jinja"
        limits.filesystem_delay = 0
        containers.runtime = "/no/apptainer"
        partitions = {short = {setup = "echo broken >&2; exit 3"}, smt = {}}
    """
    done = hpcwdl("site", "check", write(text), "--probe", check=2)
    assert re.search(r"FAILED +sbatch works .*\(not from here\)", done.stdout)
    assert re.search(r"FAILED +a task starts.*broken", done.stdout)
    assert re.search(r"FAILED +a container starts.*/no/apptainer", done.stdout)
    assert "set enabled = false under [helper]" in done.stderr
    assert "partition smt: the job ended early: no such mount" in done.stderr


def test_a_probe_that_leaves_no_log_means_the_folder_is_not_shared(hpcwdl, slurm, write):
    write(
        '{% extends "hpcwdl/probe.sbatch.j2" %}{% block before %}rm 0.log\n{% endblock %}',
        "jinja/probe.sbatch.j2",
    )
    site = write('templates = "jinja"\nlimits.filesystem_delay = 0\n[partitions.short]')
    assert "the run folder is not shared" in hpcwdl("site", "check", site, "--probe", check=2).stderr


def test_a_probe_that_never_starts_is_cancelled(hpcwdl, slurm, write):
    slurm.run("scontrol", "update", "NodeName=g1", "State=DOWN", "Reason=test")
    done = hpcwdl("site", "check", write("[partitions.gpu]"), "--probe", "--timeout", "1s", check=1)
    assert "no answer from gpu" in done.stderr
    assert slurm.jobs() == []


def test_show_explains_a_request(hpcwdl, slurm):
    lines = hpcwdl("site", "show", "--memory", "100G", "--time", "1h").stdout.splitlines()
    assert lines[0] == "Goes to smt, with 1 CPU, 100 GiB and 1h."
    assert lines[1].startswith("short (the cluster's default): offers at most 16 CPUs")
    assert hpcwdl("site", "show", "--gpus", "9").stdout.startswith("Refused: no partition can hold")


def test_show_hides_secrets(hpcwdl, write):
    site = write('buckets.a = "s3://key:secret@a/b"\nnotify = ["curl", "https://me:secret@example.org/"]')
    said = hpcwdl("site", "show", "--site", site).stdout
    assert "buckets.a" in said
    assert "secret@" not in said


def test_without_slurm(hpcwdl, write):
    assert "no cluster was asked" in hpcwdl("site", "check", write("[partitions.any]")).stdout
    assert hpcwdl("site", "show", "--cpu", "1").stdout.startswith("Goes to local")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init"], "sbatch is not on PATH"),
        (["check", "--probe"], "--probe needs Slurm"),
        (["check", "gone.toml"], "gone.toml: cannot be read"),
        (["show", "--memory", "lots"], "--memory: 'lots' is not a size"),
    ],
)
def test_bad_input(hpcwdl, arguments, message):
    assert message in hpcwdl("site", *arguments, check=2).stderr


def test_the_manuals_commands_run(hpcwdl, slurm, write, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/site.md").read_text()
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", manual))
    if os.geteuid() == 0:
        write('containers.options = ["--userns"]', "shared.toml")
        hpcwdl.env["HPCWDL_SITE"] = str(tmp_path / "shared.toml")
    said = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=hpcwdl.env, text=True)
    assert said.count("ok         the run folder is shared") == 5
    assert "Goes to smt, with 8 CPUs" in said
