"""Real clusters as a user sees them, with and without accounting."""

import time

import pytest
from support.cluster import until

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import Full, JobRef, NodeShape, Partition, Refused
from hpcwdl.units import MIB

PLAIN = NodeShape(16, 64000 * MIB)
THREADED = NodeShape(16, 128000 * MIB, features=("avx512",))
GUARDED = """
SchedulerParameters=batch_sched_delay=0,sched_interval=1,max_array_tasks=50
PartitionName=drained Nodes=c1 State=DRAIN
PartitionName=mixed Nodes=c1,c2,g1 Hidden=YES MaxCPUsPerNode=12 MaxMemPerNode=9000 DefaultTime=5
"""


def test_partitions_and_limits(slurm_jobs):
    cluster = slurm_jobs.scheduler.describe()
    assert cluster.partitions == (
        Partition("short", (PLAIN,), default=True, max_time=1800, nodes=2),
        Partition("scavenge", (PLAIN,), preemptible=True, nodes=2),
        Partition("smt", (THREADED,), max_time=2 * 86400, nodes=1),
        Partition("whole", (THREADED,), max_time=2 * 86400, exclusive=True, nodes=1),
        Partition("gpu", (NodeShape(8, 64000 * MIB, (("a100", 4),)),), max_time=86400, nodes=1),
    )
    limits = (cluster.max_array_size, cluster.max_job_count, cluster.max_submit_jobs)
    assert (cluster.name, *limits) == ("lab", 1001, 10000, None)


def test_without_accounting_nothing_is_recalled(slurm_jobs):
    job = slurm_jobs.submit("true")
    slurm_jobs.await_end(job)
    assert slurm_jobs.scheduler.recall([job], 0) == []


def test_accounting(make_cluster, jobs_on):
    slurm = make_cluster(GUARDED, accounting=True)
    jobs = jobs_on(slurm)
    slurm.run("sacctmgr", "-i", "add", "qos", "long", "MaxWall=600", "Flags=DenyOnLimit")
    slurm.run("sacctmgr", "-i", "add", "qos", "brief", "MaxWall=10", "MaxSubmitJobsPerUser=2")
    slurm.run("sacctmgr", "-i", "add", "account", "faculty")
    slurm.run("sacctmgr", "-i", "add", "account", "grant", "parent=faculty")
    slurm.run("sacctmgr", "-i", "add", "account", "others")
    slurm.add_user(account="grant")
    slurm.add_user(QOS="normal,long", MaxWall=120, MaxSubmitJobs=5)
    slurm.run("scontrol", "update", "PartitionName=gpu", "QOS=brief")
    rules = {
        "theirs": "AllowAccounts=others",
        "funded": "AllowAccounts=faculty,grant",
        "long": "AllowQos=long",
    }
    for name, rule in rules.items():
        slurm.run("scontrol", "create", f"PartitionName={name}", "Nodes=c1", rule)

    cluster = jobs.scheduler.describe()
    found = {partition.name: partition for partition in cluster.partitions}
    assert (cluster.max_array_size, cluster.max_submit_jobs) == (50, 5)
    assert {name: partition.closed for name, partition in found.items() if partition.closed} == {
        "theirs": "it admits none of your accounts and QOS",
    }
    assert (found["drained"].paused, found["mixed"].hidden) == ("is drained", True)
    assert (found["funded"].needs_account, found["long"].needs_qos) == (("grant",), ("long",))
    assert (found["short"].needs_account, found["short"].needs_qos) == ((), ())
    assert [found[name].max_time for name in ("short", "smt", "gpu")] == [1800, 36000, 600]
    assert [found[name].default_time for name in ("short", "smt", "gpu")] == [1800, 7200, 600]
    assert found["gpu"].max_submit_jobs == 2
    assert found["mixed"].default_time == 300
    assert set(found["mixed"].shapes) == {NodeShape(12, 9000 * MIB), NodeShape(8, 9000 * MIB, (("a100", 4),))}

    with pytest.raises(Full, match="AssocMaxSubmitJobLimit"):
        jobs.submit("true", elements=6)
    with pytest.raises(Refused, match="QOSMaxWallDurationPerJobLimit"):
        jobs.submit("true", placement={"partition": "long", "qos": "long", "time": 86400})

    since = time.time()
    job = jobs.submit("exit $SLURM_ARRAY_TASK_ID", elements=2, placement={"time": 60})

    def recalled():
        states = jobs.scheduler.recall([job], since)
        return {state.index: state.ending.cause for state in states if state.ending and state.node}

    until(lambda: recalled() == {0: None, 1: ErrorType.LOST}, "accounting")
    assert jobs.scheduler.recall([JobRef(job.id, "another-name")], since) == []
