"""Runs WDL in this process, with no engine or scheduler: a plan, a runner, and bash."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hpcwdl.attempt import Attempt
from hpcwdl.errors import ShardError
from hpcwdl.frontend import Submission
from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.wdl import frontend
from hpcwdl.wdl.runner import Runner

ALLOCATION = Allocation(cpu=2, memory=2 << 30, source="local")


@dataclass
class Outcome:
    outputs: dict | None = None
    faults: list[str] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)


def prepare(file, folder, notify=lambda line: None, **submission):
    os.makedirs(folder)
    run = RunFolder(str(folder))
    return run, frontend.prepare(Submission([Path(file)], **submission), run, None, notify)


def open_plan(run, saved=None):
    return frontend.open_plan(run, None, saved)


def new_attempt(run, shard, tmpdir, allocation=ALLOCATION, images=(), number=0):
    folder = ShardFolder(f"{run.calls}/{shard.key}-{number}")
    os.makedirs(folder.work)

    def execute(command):
        env = {**os.environ, "TMPDIR": tmpdir, **command.env}
        with open(command.stdout, "ab") as stdout, open(command.stderr, "ab") as stderr:
            return subprocess.call(command.argv, cwd=folder.work, env=env, stdout=stdout, stderr=stderr)

    shard = msgspec.json.decode(msgspec.json.encode(shard), type=Shard)
    return Attempt(shard, folder, number, allocation, images, tmpdir, execute)


def drive(run, **conditions):
    plan, runner, outcome = open_plan(run), Runner(run), Outcome()
    while shards := plan.take(10):
        for shard in shards:
            if shard.problem:
                outcome.failures[shard.key] = shard.problem
                continue
            with tempfile.TemporaryDirectory() as tmpdir:
                attempt = outcome.attempts[shard.key] = new_attempt(run, shard, tmpdir, **conditions)
                try:
                    runner.run(attempt)
                except ShardError as error:
                    outcome.failures[shard.key] = Failure(error.error_type, str(error))
                    continue
            plan.succeeded(shard.key, msgspec.json.decode(msgspec.json.encode(attempt.outputs)))
        plan = open_plan(run, plan.save())
    outcome.outputs, outcome.faults = plan.outputs(), plan.faults()
    return outcome
