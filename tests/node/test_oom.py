"""The kernel's files are stood in for: the test cluster has no cgroups."""

from types import SimpleNamespace

import pytest

from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure
from hpcwdl.node.memory import MemoryKills, OomCounter
from hpcwdl.store.journal import Finished

VERSION_2 = ("0::/slurm/job_7/step_batch/user/task_0\n", "slurm/job_7/step_batch/user/task_0/memory.events")
VERSION_1 = (
    "5:memory:/slurm/uid_1/job_7/step_batch\n0::/system.slice\n",
    "memory/slurm/uid_1/job_7/step_batch/memory.oom_control",
)
SHARED = ("0::/user.slice\n", "user.slice/memory.events")


@pytest.mark.parametrize(("group", "ours"), [(VERSION_2, True), (VERSION_1, True), (SHARED, False)])
def test_a_kill_in_the_jobs_own_group_is_seen_once(tmp_path, group, ours):
    (tmp_path / "cgroup").write_text(group[0])
    events = tmp_path / group[1]
    events.parent.mkdir(parents=True)
    events.write_text("oom_kill_disable 0\noom_kill 1\n")
    counter = OomCounter(str(tmp_path / "cgroup"), str(tmp_path))
    assert not counter.new_kills()
    events.write_text("oom_kill_disable 0\noom_kill 2\n")
    assert [counter.new_kills(), counter.new_kills()] == [ours, 0]


def ending(code, peak):
    failure = Failure(ErrorType.COMMAND_FAILED, "exited") if code else None
    return Finished(0, 0, failure, return_code=code, peak_memory=peak)


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        ([(137, 200), (0, 50)], ["blamed", "succeeded"]),
        ([(1, 200), (2, 50)], ["blamed", "exited"]),
        ([(137, 90), (0, 140)], ["again alone", "succeeded"]),  # the kernel chose the larger, not the guilty
        ([(0, 400), (0, 50)], ["blamed", "succeeded"]),
        ([(0, 50), (0, 50)], ["again alone", "again alone"]),  # either may have lost a part of a pipe
        ([(1, 50), (137, 200)], ["again alone", "blamed"]),
    ],
)
def test_a_kill_is_blamed_only_on_a_shard_that_was_over_its_share(endings, expected):
    kills, found = MemoryKills(SimpleNamespace(new_kills=lambda: 1)), []
    kills.look(["0", "1"])
    for shard, (code, peak) in enumerate(endings):
        kills.judge(str(shard), result := ending(code, peak), 100)
        outcome = (result.failure.reason or "blamed") if result.failure else "succeeded"
        found.append("again alone" if result.is_suspect else outcome)
    assert found == expected


def test_a_shard_with_the_whole_allocation_is_blamed_even_after_exit_code_0():
    kills = MemoryKills(SimpleNamespace(new_kills=lambda: 1))
    kills.look(["0"])
    kills.judge("0", result := ending(0, 0), None)
    assert (result.failure.error_type, result.is_suspect) == (ErrorType.OUT_OF_MEMORY, False)


def test_a_hog_that_lost_two_processes_costs_its_small_neighbours_nothing():
    kills = MemoryKills(SimpleNamespace(new_kills=lambda: 2))
    kills.look("012")
    for shard, result in enumerate(results := [ending(137, 900), ending(0, 20), ending(0, 300)]):
        kills.judge(str(shard), result, 400)
    assert [(bool(each.failure), each.is_suspect) for each in results] == [(1, 0), (0, 0), (1, 1)]
