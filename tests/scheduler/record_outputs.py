"""Records what the installed Slurm prints, as fixtures for test_parsers.py. It takes two minutes.

Run from tests/: python -m scheduler.record_outputs
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from support.cluster import SlurmCluster, until
from support.jobs import Jobs

from hpcwdl.scheduler.slurm import Slurm

HOLD = "echo started; sleep 300"
GREEDY = f"'{sys.executable}' -c 'import time; x = b\"x\" * 200_000_000; time.sleep(100)'"


class Recorder(Slurm):
    def __init__(self, env):
        super().__init__(env)
        self.answers = {}

    def ask(self, *argv, **options):
        self.answers[answer_name(argv)] = super().ask(*argv, **options)
        return self.answers[answer_name(argv)]


def answer_name(argv):
    """Such as squeue or scontrol-node."""
    return f"{argv[0]}-{argv[argv.index('show') + 1]}" if "show" in argv else argv[0]


def play(cluster, jobs):
    """Jobs that end in every way, and some that do not."""

    def started(name, body=HOLD, partition="smt", **placement):
        job = jobs.submit(body, name=name, placement={"partition": partition, **placement})
        jobs.await_log(job, "started")
        return job

    ended = [started("timeout", time=60), started("memory", f"echo started; {GREEDY}")]
    ended += [
        started("cancelled"),
        started("node", partition="gpu"),
        started("preempted", partition="scavenge"),
    ]
    cluster.run("scancel", ended[2].id)
    cluster.run("scontrol", "update", "NodeName=g1", "State=DOWN", "Reason=test")
    exits = "[ $SLURM_ARRAY_TASK_ID = 2 ] && kill -9 $$; exit $((SLURM_ARRAY_TASK_ID * 3))"
    ended.append(jobs.submit(exits, name="exits", elements=3, placement={"cpu": 16}))
    for job in ended:
        jobs.await_end(job, 180)
    cluster.run("scontrol", "update", "NodeName=g1", "State=RESUME", check=False)  # unless back by itself
    cluster.run("scontrol", "update", "NodeName=h1", "State=DRAIN", "Reason=CPUEfctv=1 is no field")

    requeued = jobs.submit(HOLD, name="requeued", requeue=True)
    jobs.await_log(requeued, "started")
    jobs.scheduler.requeue(requeued)
    trimmed = jobs.submit(HOLD, name="trimmed", elements=5, max_parallel=1)
    gpus = jobs.submit(
        HOLD, name="gpus", elements=10, max_parallel=2, placement={"partition": "gpu", "gpus": 2}
    )
    stuck = jobs.submit(HOLD, name="stuck", placement={"time": 3600})
    jobs.await_counts(trimmed, running=1, pending=4)
    jobs.scheduler.cancel(trimmed, pending_only=True)
    jobs.await_counts(gpus, running=2, pending=8)
    jobs.await_counts(requeued, pending=1)
    until(lambda: jobs.states(stuck)[0].stuck, "the reason")
    jobs.scheduler.ask("scontrol", "--details", "show", "job", f"{gpus.id}_1")
    time.sleep(10)  # for accounting to catch up
    return [*ended, requeued]


def main():
    with SlurmCluster(accounting=True) as cluster, tempfile.TemporaryDirectory() as scratch:
        cluster.run("sacctmgr", "-i", "add", "qos", "brief", "MaxWall=10", "MaxSubmitJobsPerUser=20")
        cluster.run("scontrol", "update", "PartitionName=gpu", "QOS=brief")
        recorder = Recorder(cluster.env)
        jobs = Jobs(recorder, Path(scratch), "short")
        finished = play(cluster, jobs)
        cluster.add_user(MaxWall=120, MaxSubmitJobs=50)
        recorder.describe()
        recorder.poll()
        recorder.recall(finished, time.time() - 600)
        logs = {f"log-{job.name}": jobs.log(job) for job in finished if job.name != "exits"}
        folder = Path(__file__).parent / "outputs" / "{}.{:02}".format(*cluster.release)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (recorder.answers | logs).items():
            for private, neutral in {scratch: "/scratch", cluster.folder: "/cluster"}.items():
                text = text.replace(os.fspath(private), neutral)
            (folder / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    main()
