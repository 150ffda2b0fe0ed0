"""The real engine and elements, under faults, in a simulated world. SIMULATED_SEEDS=10000 tries more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.simulator.checks import check
from support.simulator.scenario import Scenario

from hpcwdl.engine import reconcile
from hpcwdl.engine.helper import HelperPolicy
from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import Ending

SEEDS = int(os.environ.get("SIMULATED_SEEDS", "300"))
A_TEST = 50


def first_broken_promise(seeds):
    for seed in seeds:
        try:
            check(Scenario(seed).play())
        except AssertionError as error:
            return f"seed {seed}: {error}"
    return None


@pytest.mark.parametrize("first", range(0, SEEDS, A_TEST))
def test_no_shard_is_lost_every_cause_is_true_and_every_run_ends(first):
    assert first_broken_promise(range(first, first + A_TEST)) is None


def test_the_user_is_told_of_a_held_job_that_could_not_be_cancelled_at_the_end():
    scenario = Scenario(4919).play()
    check(scenario)
    assert b"type `scancel 100`" in scenario.simulation.files.nodes["/sim/run/engine.log"].data


def test_a_running_job_whose_id_was_never_recorded_is_not_taken_for_lost_under_a_cached_squeue():
    assert first_broken_promise([6358]) is None


def test_a_seed_gives_the_same_run_in_any_process():
    code = (
        "from support.simulator.scenario import Scenario\n"
        "for n in range(4): print(Scenario(n).play().simulation.files.nodes['/sim/run/engine.log'].data)"
    )
    logs = [
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": salt},
        )
        for salt in "12"
    ]
    assert logs[0] == logs[1] and b"the run has" in logs[0]


def _ignore_late_records(patch):
    patch.setattr(reconcile, "_after_grace", lambda notice, delay: notice.time)


def _blame_the_node(patch):
    patch.setattr(reconcile, "_find_ending", lambda *_: Ending(ErrorType.NODE_FAILURE))


def _leave_no_successor(patch):
    patch.setattr(HelperPolicy, "begin", lambda self, engine: None)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (_ignore_late_records, "finished"),
        (_blame_the_node, "was given for"),
        (_leave_no_successor, "never ended"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    assert complaint in (first_broken_promise(range(300)) or "")
