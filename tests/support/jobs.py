"""Small shell jobs for the schedulers' own tests."""

import os

from support.cluster import until

from hpcwdl.scheduler.protocol import Job, JobRef, Placement
from hpcwdl.scheduler.states import read_ending
from hpcwdl.units import MIB


class Jobs:
    def __init__(self, scheduler, folder, partition):
        self.scheduler = scheduler
        self.folder = folder
        self.partition = partition

    def make(self, body, *, name=None, placement=None, **fields):
        name = name or f"test-{os.urandom(4).hex()}"
        (self.folder / name).mkdir(parents=True)
        script = self.folder / f"{name}.sbatch"
        placement = Placement(
            **{"partition": self.partition, "cpu": 1, "memory": 100 * MIB, **(placement or {})}
        )
        job = Job(name, str(script), str(self.folder / name), placement, **fields)
        directives = [f"#SBATCH {option}" for option in self.scheduler.directives(job)]
        script.write_text("\n".join(["#!/bin/bash", *directives, body, ""]))
        return job

    def submit(self, body, **fields):
        job = self.make(body, **fields)
        return JobRef(self.scheduler.submit(job), job.name)

    def states(self, job):
        return [state for state in self.scheduler.poll() if state.job == job]

    def counts(self, job):
        counts = {}
        for state in self.states(job):
            counts[state.phase] = counts.get(state.phase, 0) + state.count
        return counts

    def await_counts(self, job, **counts):
        until(lambda: self.counts(job) == counts, f"{counts}")

    def await_end(self, job, timeout=60):
        """Each index's ending."""
        until(lambda: set(self.counts(job)) == {"ended"}, "the job's end", timeout)
        return {state.index: state.ending for state in self.states(job)}

    def log(self, job, index=0):
        path = self.folder / job.name / f"{index}.log"
        return path.read_text() if path.exists() else ""

    def await_log(self, job, text, index=0):
        until(lambda: text in self.log(job, index), f"{text!r} in the log")

    def logged_cause(self, job, index=0):
        ending = read_ending(self.log(job, index))
        return ending and ending.cause
