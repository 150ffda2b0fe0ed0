"""The kernel's files are stood in for: the test cluster has no cgroups."""

import pytest

from hpcwdl.node.oom import OomCounter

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
    assert not counter.rose()
    events.write_text("oom_kill_disable 0\noom_kill 2\n")
    assert [counter.rose(), counter.rose()] == [ours, False]
