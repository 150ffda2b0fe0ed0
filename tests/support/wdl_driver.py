"""Runs WDL in this process, with no engine or scheduler: a plan, a runner, and bash."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import dedent

import msgspec
import pytest

from hpcwdl.attempt import Attempt
from hpcwdl.errors import BadInput, ErrorType, ShardError
from hpcwdl.frontend import Submission
from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.site.settings import Site
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.values import load_value
from hpcwdl.transfer.fetch import fetch
from hpcwdl.transfer.urls import TransferError
from hpcwdl.wdl import frontend
from hpcwdl.wdl.runner import WdlRunner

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
    return run, frontend.prepare(Submission([Path(file)], **submission), run, Site(), notify)


def open_plan(run, saved=None, seen=None):
    return frontend.open_plan(run, Site(), saved, seen)


def _fetch(run, sources):
    """In the engine's and the fetcher's place. Gives the first failure."""
    try:
        for url, _ in sources:
            fetch(url, run.downloads)
    except TransferError as error:
        return Failure(ErrorType.INPUT, str(error))
    return None


def _take(plan, run, seen):
    while not (shards := plan.take(10)) and seen.awaited:
        for source in list(seen.awaited):
            seen.end_wait(source, _fetch(run, [source]))
    for shard in shards:
        sources = [source for group in shard.downloads for source in load_value(run, group)]
        shard.problem = shard.problem or _fetch(run, sources)
    return shards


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
    plan, runner, outcome = open_plan(run, None, seen := SeenFiles(run)), WdlRunner(run), Outcome()
    while shards := _take(plan, run, seen):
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
        plan = open_plan(run, plan.save(), seen := SeenFiles(run))
    outcome.outputs, outcome.faults = plan.outputs(), plan.faults()
    return outcome


class Bench:
    """Prepares and runs documents in one folder, each in a run of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.notices = []
        self._runs = 0

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return path

    def prepare(self, text, version="1.1", **submission):
        """`text` is on the lines after the version's, so its first line is line 2."""
        header = "# draft-2" if version == "draft-2" else f"version {version}"
        self.write("main.wdl", f"{header}\n{dedent(text).lstrip()}")
        self._runs += 1
        run, self.prepared = prepare(
            "main.wdl", self.folder / f"run{self._runs}", self.notices.append, **submission
        )
        return run

    def run(self, text, version="1.1", **submission):
        return drive(self.prepare(text, version, **submission))

    def outputs(self, text, version="1.1", **submission):
        """Of a run that must succeed, under their unqualified names."""
        outcome = self.run(text, version, **submission)
        assert (outcome.faults, outcome.failures) == ([], {})
        return {name.partition(".")[2]: value for name, value in outcome.outputs.items()}

    def refusal(self, text, version="1.1", **submission):
        with pytest.raises(BadInput) as caught:
            self.prepare(text, version, **submission)
        return str(caught.value)
