"""A workflow whose processes are killed and stalled at random, and the promise that must hold afterwards."""

import os
import random
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from support.command import SCRIPTS
from support.trial import numbers

from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History

SABOTEUR = Path(__file__).with_name("saboteur.py")


def sabotage_jobs(trial, seed):
    """A site file whose templates start every element and helper job through the saboteur."""
    (trial.folder / "templates").mkdir()
    (trial.folder / "run.strikes").mkdir()
    start = shlex.join([sys.executable, "-I", "-S", str(SABOTEUR), str(trial.run), str(seed)])
    for name in ("array.sbatch.j2", "helper.sbatch.j2"):
        block = f"exec {start} {{{{ command[3:] | map('quote') | join(' ') }}}}"
        text = f'{{% extends "hpcwdl/{name}" %}}{{% block before %}}{block}{{% endblock %}}'
        (trial.folder / "templates" / name).write_text(text)
    return 'templates = "templates"\n[retries]\ncluster = 50\nnode_failures = 50\n'


def run_under_faults(hpcwdl, trial, seed, shards=12, slowness=1):
    """`slowness` stretches the time allowed, and the pauses between our own `wait` and cron passes."""
    chance = random.Random(seed)
    site = sabotage_jobs(trial, seed) + f"[node]\npack_window = '{chance.choice([0, 10, 10])}m'\n"
    failing = chance.randrange(min(9, shards))
    command = f"sleep 0.$((~{{i}} % 3)); [ ~{{i}}$HPCWDL_ATTEMPT != {failing}0 ] || exit 1; echo ~{{i}}"
    arguments = trial.write(shards, command, "maxRetries: 1", chained=True, site=site)
    hpcwdl(*arguments, "--max-parallel", chance.choice([2, 4, 12]), timeout=120 * slowness)

    waiting, deadline = [], time.monotonic() + 240 * slowness
    sabotaged_wait = [sys.executable, SABOTEUR, trial.run, str(seed), SCRIPTS / "hpcwdl", "wait", trial.run]
    try:
        while "outputs.json" not in (names := os.listdir(trial.run)):
            assert time.monotonic() < deadline, "the run hangs"
            assert "error.json" not in names, trial.errors()
            if chance.random() < 0.5 and sum(process.poll() is None for process in waiting) < 2:
                waiting.append(subprocess.Popen(sabotaged_wait, env=hpcwdl.env))
            elif chance.random() < 0.5:
                assert hpcwdl("resubmit", "--all", timeout=120 * slowness).stderr == ""
            time.sleep(chance.random() * 3 * slowness)
    finally:
        for process in waiting:
            process.kill()
            process.wait()

    assert trial.said() == numbers(shards, "!")
    attempts = list(History(RunFolder(str(trial.run))).attempts())
    reported = Counter(a.spec.shard.key for a in attempts if a.finished and not a.finished.failure)
    counted = Counter(a.spec.shard.key for a in attempts if a.succeeded)
    assert reported == counted == {f"w.{call}[{i}]": 1 for call in ("t", "after") for i in range(shards)}
    assert os.listdir(f"{trial.run}.strikes")
    hpcwdl("resubmit", "--all", timeout=120 * slowness)
