"""Runs on real Slurm under settings that sites have. A cluster serves all the tests of its fixture."""

import grp
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from support.cluster import NODES, USER, SlurmCluster, until
from support.needs import require, require_for_other_users

WORKFLOW = """version 1.1
workflow w {
  input { Int cpus = 1  Int gpus = 0  String kind = ""  String image = ""  File? file }
  call t as a { input: cpus, gpus, kind, image, file }
  call t as b { input: cpus, gpus, kind, image, file, earlier = a.said }
  output { String said = b.said }
}
task t {
  input { Int cpus  Int gpus  String kind  String image  File? file  String earlier = "" }
  command <<< echo "$SLURM_CLUSTER_NAME $SLURM_JOB_PARTITION $SLURMD_NODENAME $HPCWDL_GPU" >>>
  runtime { cpu: cpus  memory: "300 MiB"  gpuCount: gpus  gpuType: kind  container: image }
  output { String said = read_string(stdout()) }
}
"""
PLUGIN = """function slurm_job_submit(job, partitions, uid)
  %s
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""
slow = pytest.mark.slow


class Runs:
    def __init__(self, hpcwdl, cluster):
        self.hpcwdl, self.cluster, self.count = hpcwdl.on(cluster), cluster, 0
        (hpcwdl.cwd / "w.wdl").write_text(WORKFLOW)

    def submit(self, *arguments, **options):
        self.count += 1
        self.folder = self.hpcwdl.cwd / f"run{self.count}"
        return self.hpcwdl("submit", "w.wdl", "--dir", self.folder, *arguments, **options)

    def said(self, *arguments, **options):
        """The last task's cluster, partition, node and count of GPUs, with nobody waiting for the run."""
        self.submit(*arguments, **options)
        return self.result()

    def result(self):
        outputs, error = self.folder / "outputs.json", self.folder / "error.json"
        until(lambda: outputs.exists() or error.exists(), "the run to end", 120)
        assert not error.exists(), error.read_text()
        return json.loads(outputs.read_text())["w.said"].split()

    def refusal(self, *arguments, **options):
        said = self.submit(*arguments, check=2, **options).stderr
        assert not self.folder.exists()
        until(lambda: not self.cluster.jobs(), "an empty queue", 20)
        return said

    def wrap(self, program, body):
        """Put a script before one of Slurm's commands, which it finds as $real."""
        path = self.hpcwdl.cwd / "wrappers" / program
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{body}\n")
        path.chmod(0o755)
        self.hpcwdl.env["PATH"] = f"{path.parent}:{self.hpcwdl.env['PATH']}"

    def site(self, text):
        (self.hpcwdl.cwd / "site.toml").write_text(text)
        return "--site=site.toml"

    @contextmanager
    def partition(self, name, change, back):
        self.cluster.run("scontrol", "update", f"PartitionName={name}", change)
        try:
            yield
        finally:
            self.cluster.run("scontrol", "update", f"PartitionName={name}", back)


def with_plugin(body, conf=""):
    return SlurmCluster(f"JobSubmitPlugins=lua\n{conf}", files={"job_submit.lua": PLUGIN % body})


@pytest.fixture
def plain(hpcwdl, slurm):
    return Runs(hpcwdl, slurm)


@pytest.fixture(scope="module")
def _accounting():
    with SlurmCluster(accounting=True) as cluster:
        for qos in ("small MaxTRESPerUser=cpu=4", "gpuq", "mingpu MinTRESPerJob=gres/gpu=1"):
            cluster.run("sacctmgr", "-i", "add", "qos", *qos.split())
        cluster.run("sacctmgr", "-i", "add", "account", "labgpu,frozen")
        cluster.run("sacctmgr", "-i", "modify", "account", "frozen", "set", "GrpSubmitJobs=0")
        cluster.add_user(account="labgpu")
        cluster.add_user(account="frozen")
        cluster.add_user(QOS="normal,gpuq,mingpu", MaxSubmitJobs=99)
        for name in ("short", "scavenge", "smt", "whole"):
            rules = ("DenyQos=gpuq", "DenyAccounts=labgpu")
            cluster.run("scontrol", "update", f"PartitionName={name}", *rules)
        yield cluster


@pytest.fixture
def accounts(hpcwdl, _accounting):
    yield Runs(hpcwdl, _accounting)
    _accounting.clear()


def test_a_wrapper_that_speaks_on_standard_output(plain):
    plain.wrap("sbatch", "echo Welcome; echo 'Give a project with -A'; exit $STATUS")
    assert "Give a project with -A" in plain.refusal(env={"STATUS": 0})
    plain.wrap("sbatch", 'echo Welcome; $real "$@" >/dev/null && echo Thank you')
    assert "lab short" in plain.submit("--wait").stdout


def test_commands_without_a_cluster(hpcwdl, plain, tmp_path):
    assert "add --executor local" in plain.refusal(env={"SLURM_CONF": tmp_path / "none.conf"})
    (tmp_path / "empty.conf").write_text("ClusterName=lab\n")
    said = plain.refusal(env={"SLURM_CONF": tmp_path / "empty.conf"})
    assert re.search("commands are installed, but no cluster answers .*add --executor local", said)


@slow
def test_a_run_or_an_input_on_a_disk_of_this_machine(plain):
    plain.wrap("scontrol", "$real \"$@\" | sed -E 's/(NodeAddr|NodeHostName)=\\S+/\\1=elsewhere/g'")
    said = plain.refusal("file=w.wdl")
    assert re.search(r"run's folder \S+ is on a disk .*\n.*the input \S+/w.wdl is on a disk", said, re.S)
    assert plain.said("file=w.wdl", plain.site('node.shared = ["/"]'))[1] == "short"


@slow
def test_a_limit_that_one_job_breaks(accounts):
    with accounts.partition("short", "QOS=small", "QOS="):
        assert "4 CPUs (MaxTRESPerUser of the QOS small)" in accounts.refusal("cpus=8", "--partition=short")
        assert accounts.said("cpus=8")[1] == "smt"


@slow
def test_a_frozen_account_and_those_that_a_partition_does_not_admit(accounts):
    assert "the account frozen has GrpSubmitJobs=0" in accounts.refusal("--account=frozen")
    assert "does not admit the QOS gpuq" in accounts.refusal("--qos=gpuq", "--partition=short")
    assert "does not admit the account labgpu" in accounts.refusal("--account=LabGpu", "--partition=smt")
    assert accounts.said("--qos=gpuq")[1] == "gpu"


@slow
@pytest.mark.parametrize("option", ["--qos=gpuq", "--account=labgpu", "--qos=mingpu"])
def test_the_helper_job_gets_in_beside_gpu_tasks(accounts, option):
    accounts.submit("gpus=1", "--partition=gpu", option)
    assert "short normal lab" in accounts.cluster.jobs("%P %q %a", "all")
    assert accounts.result() == ["lab", "gpu", "g1", "1"]


@slow
def test_another_cluster(accounts):
    accounts.cluster.run("sacctmgr", "-i", "add", "cluster", "far")
    for entity in (("account", "lab"), ("user", USER, "account=lab")):
        accounts.cluster.run("sacctmgr", "-i", "add", *entity, "cluster=far")
    with SlurmCluster(beside=accounts.cluster) as far:
        hpcwdl = accounts.hpcwdl
        assert accounts.said("--clusters=far")[0] == "far"

        accounts.submit(accounts.site("helper.enabled = false"), env={"SLURM_CLUSTERS": "far"})
        until(lambda: hpcwdl("resubmit", "--all") and (accounts.folder / "outputs.json").exists(), "cron")
        assert accounts.result()[0] == "far"

        far.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
        accounts.submit("gpus=1", accounts.site('defaults.clusters = "none,far"'))
        until(lambda: "PartitionDown" in hpcwdl("status", accounts.folder).stdout, "the reason")
        hpcwdl("cancel", accounts.folder)
        assert far.jobs() == []
        far.run("scontrol", "update", "PartitionName=gpu", "State=UP")
        hpcwdl("resubmit", accounts.folder, env={"SLURM_CLUSTERS": "lab"})
        assert accounts.result()[0] == "far"
    assert accounts.cluster.jobs() == []
    assert "the cluster none does not answer" in accounts.refusal("--clusters=none")


@slow
@pytest.mark.parametrize("change", ["PartitionName=gpu State=DOWN", "PartitionName=gpu State=DRAIN", ""])
def test_a_paused_partition_or_drained_nodes_mean_wait(plain, change):
    plain.cluster.run("scontrol", "update", *(change or "NodeName=g1 State=DRAIN Reason=test").split())
    try:
        plain.submit("gpus=1")
        time.sleep(15)
        assert "has been going" in plain.hpcwdl("status", plain.folder).stdout
    finally:
        back = "PartitionName=gpu State=UP" if change else "NodeName=g1 State=RESUME"
        plain.cluster.run("scontrol", "update", *back.split())
    assert plain.result()[1] == "gpu"


@slow
def test_a_job_in_two_partitions_waits_for_the_one_that_fits(hpcwdl):
    with with_plugin('if job.partition == "smt" then job.partition = "smt,gpu" end') as cluster:
        runs = Runs(hpcwdl, cluster)
        blocker = cluster.run("sbatch", "--parsable", "-p", "whole", "--wrap=sleep 200").strip()
        until(lambda: cluster.jobs(states="running"), "the other job")
        runs.submit("cpus=12", "--partition=smt", "--time=2d")
        until(lambda: "one of its partitions" in hpcwdl("status", runs.folder).stdout, "the other's reason")
        hpcwdl("resubmit", "--all")
        cluster.run("scancel", blocker)
        assert runs.result()[1] == "smt"


@slow
def test_a_plugin_that_chooses_the_partition(hpcwdl):
    chooser = """if job.partition ~= nil and job.partition ~= "auto" then
        slurm.log_user("Name no partition"); return slurm.ERROR end
        job.partition = job.cpus_per_task == 2 and "smt" or "short" """
    with with_plugin(chooser) as cluster:
        runs = Runs(hpcwdl, cluster)
        assert runs.said("cpus=2")[1] == "smt"
        assert runs.said("--partition=auto")[1] == "short"
        assert "Name no partition" in runs.refusal("--partition=smt")
        assert "would go to short" in runs.refusal("--time=2h")
        hpcwdl("site", "check", "--probe")


@slow
def test_no_way_in_for_a_helper_job(hpcwdl):
    picky = 'if job.cpus_per_task < 2 then slurm.log_user("Two CPUs at least"); return slurm.ERROR end'
    with with_plugin(picky) as cluster:
        runs = Runs(hpcwdl, cluster)
        assert re.search("could not go on by itself.*Two CPUs at least", runs.refusal("cpus=2"))
        assert "only with `hpcwdl wait` or cron" in runs.submit("cpus=2", "--wait").stderr


@slow
@pytest.mark.parametrize("private", ["nodes", "nodes,partitions"])
def test_private_data(hpcwdl, make_cluster, private):
    if os.getuid():
        pytest.skip("Slurm hides nothing from its own user, and only root can ask as another")
    require_for_other_users("scontrol")
    runs = Runs(hpcwdl, make_cluster(f"PrivateData={private}"))
    as_nobody = f"{require('setpriv', 'to ask as another user')} --reuid=65534 --regid=65534 --clear-groups"
    runs.wrap("scontrol", f'[[ "$1" = --all ]] && exec {as_nobody} $real "$@"; exec $real "$@"')
    assert runs.said("gpus=1", *["--partition=gpu"] * ("partitions" in private))[1] == "gpu"
    assert "Requested node configuration is not available" in runs.refusal("cpus=99")


@slow
def test_hidden_reserved_and_group_partitions(hpcwdl, make_cluster):
    group = grp.getgrgid(os.getgid()).gr_name
    cluster = make_cluster(f"""
        PartitionName=admin Nodes=c2 Hidden=YES
        PartitionName=course Nodes=c2 ReqResv=YES
        PartitionName=domain Nodes=c1 MaxTime=10 AllowGroups="domain users,{group}"
    """)
    runs = Runs(hpcwdl, cluster)
    cluster.run("scontrol", "delete", "PartitionName=scavenge")
    assert re.search("admin is hidden.*course needs --reservation", runs.refusal("--time=3d"))
    assert "domain (preemptible): fits too" in hpcwdl("site", "show", "--cpu=1").stdout
    for name, node in {"class": "c2", "threads": "h1"}.items():
        terms = (f"Users={USER}", f"Nodes={node}", "StartTime=now", "Duration=60")
        cluster.run("scontrol", "create", "reservation", f"ReservationName={name}", *terms)
    assert runs.said("--reservation=class", "--partition=course")[1:3] == ["course", "c2"]
    assert runs.said(env={"SBATCH_RESERVATION": "threads"})[2] == "h1"
    assert "reservation is invalid" in runs.refusal("--reservation=none")


@slow
def test_nodes_of_another_architecture_and_sliced_gpus(hpcwdl):
    if os.uname().machine != "x86_64":
        pytest.skip("setarch has a second name only for x86_64 here")
    foreign = [require("setarch", "it makes a node report another architecture"), "i686"]
    with SlurmCluster(wrap={"c1": foreign, "h1": foreign}) as cluster:
        runs = Runs(hpcwdl, cluster)
        assert runs.said()[2] == "c2"
        assert "its nodes are i686" in runs.refusal("--partition=smt")
        runs.wrap(
            "scontrol", "$real \"$@\" | sed 's/Gres=gpu:a100:4/Gres=gpu:a100_1g.10gb:7,gpu:a100_80gb:1/'"
        )
        assert "--gres=gpu:a100_80gb:1" in runs.submit("gpus=1", "kind=a100", "--dry-run").stdout


@slow
def test_gpu_nodes_without_gres(plain):
    site = plain.site('[partitions.short]\n[partitions.smt]\ngpu_option = "none"')
    assert plain.said("gpus=1", site) == ["lab", "smt", "h1", "1"]


@slow
@pytest.mark.parametrize(
    "text", ['partitions.short.container_runtime = "{}/apptainer"', 'node.setup = "PATH={}"']
)
def test_a_runtime_that_only_the_nodes_have(plain, apptainer, sif, text):
    folders = [each for each in os.get_exec_path(plain.hpcwdl.env) if not os.path.exists(f"{each}/apptainer")]
    if not shutil.which("sbatch", path=(path := os.pathsep.join(folders))):
        pytest.skip("Apptainer lies beside Slurm's commands")
    site = plain.site(text.format(os.path.dirname(apptainer)))
    assert plain.said(f"image={sif}", site, env={"PATH": path})[-1] == "0"


@slow
def test_hard_links_only_within_a_folder(plain, tmp_path):
    """As on BeeGFS. A library that is loaded first stands in for the filesystem."""
    source = """
        #include <errno.h>
        #include <fcntl.h>
        #include <string.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int linkat(int from, const char *old, int to, const char *new, int flags) {
            size_t folder = strrchr(old, '/') - old + 1;
            if (!strncmp(old, new, folder) && !strchr(new + folder, '/'))
                return syscall(SYS_linkat, from, old, to, new, flags);
            errno = EPERM;
            return -1;
        }
        int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }
    """
    compiler = require("cc", "it builds the stand-in for BeeGFS")
    build = [compiler, "-shared", "-fPIC", "-xc", "-o", tmp_path / "links.so", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    plain.hpcwdl.env["LD_PRELOAD"] = str(tmp_path / "links.so")
    first = plain.said("file=w.wdl")
    assert plain.said("file=w.wdl", "--reuse", plain.folder) == first


def nodes_without(folder, instead=""):
    """A cluster whose nodes find `folder` empty, once they have run the shell text `instead`."""
    if os.getuid():
        pytest.skip("only root can give the nodes mounts of their own")
    script = f'{instead or ":"} && mount -t tmpfs none {folder} && exec "$@"'
    command = [
        require("unshare", "it gives the nodes mounts of their own"),
        "--mount",
        "sh",
        "-c",
        script,
        "-",
    ]
    return SlurmCluster(wrap=dict.fromkeys(NODES, command))


@slow
def test_a_home_that_is_a_link_only_here(hpcwdl, tmp_path):
    home, disk = tmp_path / "home", tmp_path / "disk"
    (disk / "ann").mkdir(parents=True)
    home.mkdir()
    (home / "ann").symlink_to(disk / "ann")
    hpcwdl.cwd, hpcwdl.env["HOME"] = disk / "ann", str(home / "ann")
    mounted = f"mount -t tmpfs none {home} && mkdir {home}/ann && mount --bind {disk}/ann {home}/ann"
    with nodes_without(disk, mounted) as cluster:
        runs = Runs(hpcwdl, cluster)
        first = runs.said("file=w.wdl")
        assert runs.said("file=w.wdl", "--reuse", runs.folder) == first
        assert "reused" in hpcwdl("status", "run2").stdout
        assert "nothing to run again" in hpcwdl("resubmit", "run2").stderr


@slow
def test_what_the_nodes_lack_is_named_as_the_cause(hpcwdl, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "reads").mkdir()
    (disk / "reads/a.fq").touch()
    with nodes_without(disk) as cluster:
        runs = Runs(hpcwdl, cluster)
        said = runs.submit(f"file={disk}/reads/a.fq", "--wait", check=1).stdout
        assert f"has no {disk}/reads: unless it was removed, it is on a disk that only" in said
        said = hpcwdl("submit", "w.wdl", "--dir", disk / "run", "--wait", check=1, timeout=400)
        assert "on a disk that the node does not have" in said.stdout
