"""The client on real output of three Slurm releases (see record_outputs.py), and on odd text."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scheduler.record_outputs import answer_name

from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation
from hpcwdl.scheduler import slurm
from hpcwdl.scheduler.allocation import from_scontrol, from_variables
from hpcwdl.scheduler.cluster import User, survey
from hpcwdl.scheduler.protocol import Full, Job, JobRef, NodeShape, Placement, Refused, Unreachable
from hpcwdl.scheduler.records import names, parse_records
from hpcwdl.scheduler.rights import Rights, read_rights
from hpcwdl.scheduler.sbatch import Submitter, classify
from hpcwdl.scheduler.states import count_indexes, explain, parse_rows, read_ending
from hpcwdl.units import MIB, show_ranges

ASKED = Allocation(9, 9, "request")
DEATHS = {
    "timeout": ErrorType.TIMEOUT,
    "cancelled": ErrorType.CANCELLED,
    "node": ErrorType.NODE_FAILURE,
    "preempted": ErrorType.PREEMPTED,
}


class Replay(slurm.Slurm):
    def __init__(self, release):
        super().__init__({})
        self.folder = Path(__file__).parent / "outputs" / release

    def text(self, name):
        return (self.folder / f"{name}.txt").read_text()

    def ask(self, *argv, **_):
        return self.text(answer_name(argv))


@pytest.fixture(params=["22.05", "24.11", "26.05"])
def replay(request, monkeypatch):
    monkeypatch.setattr(slurm, "current_user", lambda: User("root", frozenset({"root"})))
    return Replay(request.param)


def assert_endings(states):
    endings = {(state.job.name, state.index): state.ending for state in states}
    assert {name: endings[name, 0].cause for name in DEATHS} == DEATHS
    assert [endings["exits", index].detail for index in range(3)] == [
        "COMPLETED",
        "FAILED with exit code 3",
        "FAILED on signal 9",
    ]


def test_squeue(replay):
    states = replay.poll()
    assert_endings(states)

    def rows(name):
        return {
            (state.index, state.phase, state.count, state.node) for state in states if state.job.name == name
        }

    assert rows("gpus") == {(0, "running", 1, "g1"), (1, "running", 1, "g1"), (None, "pending", 8, "")}
    assert (None, "ended", 0, "") in rows("trimmed")
    assert rows("requeued") == {(0, "pending", 1, "")}
    assert [state.job.name for state in states if state.stuck] == ["stuck"]


def test_sacct(replay):
    assert_endings(replay.recall([state.job for state in replay.poll()], 0))


def test_logs(replay):
    causes = DEATHS | {"memory": ErrorType.OUT_OF_MEMORY, "requeued": ErrorType.PREEMPTED}
    assert {name: read_ending(replay.text(f"log-{name}")).cause for name in causes} == causes


def test_describe(replay):
    cluster = replay.describe()
    limits = (cluster.max_array_size, cluster.max_job_count, cluster.max_submit_jobs)
    assert (cluster.name, *limits) == ("lab", 1001, 10000, 50)
    assert cluster.booted > 10**9
    assert [
        (each.name, each.max_time, each.default, each.exclusive, each.preemptible, each.closed)
        for each in cluster.partitions
    ] == [
        ("short", 1800, True, False, False, None),
        ("scavenge", 7200, False, False, True, None),
        ("smt", 7200, False, False, False, None),
        ("whole", 7200, False, True, False, None),
        ("gpu", 600, False, False, False, None),
    ]
    assert cluster.partitions[2].shapes == (NodeShape(16, 128000 * MIB, features=("avx512",)),)
    assert cluster.partitions[4].shapes == (NodeShape(8, 64000 * MIB, (("a100", 4),)),)


def test_allocation(replay):
    text = replay.text("scontrol-job")
    found = from_scontrol(text, ASKED)
    assert (found.cpu, found.memory, found.gpu_ids, found.source) == (1, 100 * MIB, ("2", "3"), "scontrol")
    assert found.end_time > 10**9
    assert from_scontrol(text.replace("Mem=100 ", "Mem=0 "), ASKED).memory == ASKED.memory
    assert from_scontrol(text[:200], ASKED) == ASKED
    for gres, ids in {
        "gpu:a:1(IDX:0),gpu:b:2(IDX:3,5)": "035",
        "nic:1(IDX:7),gpu(CNT:2)": "01",
        "": "",
    }.items():
        assert from_scontrol(text.replace("gpu:a100:2(IDX:2-3)", gres), ASKED).gpu_ids == tuple(ids)


def test_with_no_variables_the_request_stands():
    found = from_variables({}, Placement("gpu", 3, 5 * MIB, gpus=2))
    assert (found.cpu, found.memory, found.gpu_ids, found.source) == (3, 5 * MIB, ("0", "1"), "request")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=5.batch. Some", ErrorType.OUT_OF_MEMORY),
        ("[2026-01-01] error: Detected 2 oom_kill events in StepId=5.batch. Some", ErrorType.OUT_OF_MEMORY),
        ("the tool was cancelled due to time limit", None),
        ("", None),
    ],
)
def test_other_logs(log, cause):
    ending = read_ending(log)
    assert (ending and ending.cause) == cause


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates accounting/QOS policy", Full),
        ("AssocGrpSubmitJobsLimit\nsbatch: error: Job violates accounting/QOS policy", Full),
        (
            "QOSMaxCpuPerJobLimit\nsbatch: error: Job violates accounting/QOS policy (job submit limit)",
            Refused,
        ),
        ("Batch job submission failed: MaxJobCount limit reached", Full),
        ("Batch job submission failed: Required partition not available (inactive or drain)", Full),
        ("Batch job submission failed: Invalid qos specification", Refused),
        ("Batch job submission failed: Zero Bytes were transmitted or received", Unreachable),
        ("", Unreachable),
    ],
)
def test_sbatch_errors(words, kind):
    assert type(classify(f"sbatch: error: {words}\n")) is kind


def test_only_reasons_that_never_clear_are_stuck():
    never = ["DependencyNeverSatisfied", "QOSMaxWallDurationPerJobLimit", "AssocMaxCpuPerJobLimit"]
    never += ["QOSMaxGRESPerJob", "QOSMinGRES", "launch failed requeued held", "PartitionNodeLimit"]
    later = ["None", "Dependency", "QOSMaxJobsPerUserLimit", "AssocMaxJobsLimit", "QOSMaxCpuPerUserLimit"]
    later += ["QOSMaxNodePerUserLimit", "AssocGrpCPUMinutesLimit", "PartitionDown", "JobHeldAdmin", "NewOne"]
    assert [reason for reason in never + later if explain(reason)[1]] == never


@given(st.sets(st.integers(0, 200), min_size=1), st.sampled_from(["", "%7"]))
def test_counting_indexes(indexes, throttle):
    assert count_indexes(f"{show_ranges(indexes)}{throttle}]") == len(indexes)


def test_counting_strides():
    assert count_indexes("1-9:4,20%2") == 4


@given(st.text("ab|_[]: \n\r\x1c\u2028", max_size=30))
def test_no_job_name_hides_a_neighbour(name):
    text = f"1|RUNNING|0:0|c1|{name}|None\n2_3|COMPLETING|0:0|c1|ours|None\n3|NEW_STATE|0:0|c1|{name}|None\n"
    states = list(parse_rows(text))
    assert [state.phase for state in states] == ["running"] * 3
    assert (states[1].job, states[1].index) == (JobRef("2", "ours"), 3)


def partitions(*records, config=None, node=None, rights=None):
    records = [{"PartitionName": f"p{index}", **record} for index, record in enumerate(records)]
    node = {"Partitions": "p0,p1", "CPUTot": "8", "RealMemory": "1000", **(node or {})}
    return survey(
        config or {}, records, [node], User("ann", frozenset({"bio"})), rights or Rights()
    ).partitions


@pytest.mark.parametrize(
    ("record", "closed"),
    [
        ({"AllowGroups": "chem,bio"}, None),
        ({"AllowGroups": "chem"}, "it is for the groups chem"),
        ({"RootOnly": "YES"}, "only root may use it"),
        ({"DisableRootJobs": "YES"}, None),
        ({"State": "DOWN"}, None),
        ({"MinNodes": "2"}, "it is for jobs on several nodes"),
    ],
)
def test_who_may_use_a_partition(record, closed):
    assert partitions(record, {})[0].closed == closed


def test_a_partition_in_maintenance_is_paused_but_not_closed():
    found = partitions({"State": "DOWN"}, {"State": "INACTIVE"})
    assert [(each.closed, each.paused) for each in found] == [(None, "is down"), (None, "is inactive")]


@given(st.lists(st.from_regex(r"[a-z@\\.-]+( [a-z]+){0,2}", fullmatch=True), min_size=1, max_size=4))
def test_group_names_may_hold_spaces(groups):
    for rest in (" AllowAccounts=ALL AllowQos=ALL\n", " DenyAccounts=x\n", "\n"):
        [record] = parse_records(
            f"PartitionName=p\n   AllowGroups={','.join(groups)}{rest}   State=UP", "PartitionName"
        )
        assert (names(record, "AllowGroups"), record["State"]) == (groups, "UP")


@pytest.mark.parametrize(
    ("partitions", "reason", "stuck"),
    [
        ("a", "PartitionConfig", True),
        ("a,b", "PartitionConfig", False),
        ("a", "Job's QOS not permitted to use this partition (a allows x not y)", True),
        ("a", "Job's account not permitted to use this partition (a allows x not y)", True),
        ("a,b", "Job's account not permitted to use this partition (a allows x not y)", False),
        ("a,b", "DependencyNeverSatisfied", True),
        ("a", "PartitionInactive", False),
    ],
)
def test_one_partitions_reason_does_not_speak_for_the_others(partitions, reason, stuck):
    [state] = parse_rows(f"7|PENDING|0:0|0:00@{partitions}@|ours|{reason}\n")
    assert (state.stuck, state.node, state.job.name) == (stuck, "", "ours")


def test_a_wrappers_words_on_standard_output():
    refusal = classify("", "Welcome\nGive a project with -A\n")
    assert (type(refusal), str(refusal)) == (Refused, "Welcome; Give a project with -A")
    assert type(classify("sbatch: error: Socket timed out on send/recv operation", "Welcome")) is Unreachable
    assert type(classify("sbatch: error: AssocMaxSubmitJobLimit", "Munge is updated tonight")) is Full


def test_a_nodes_shape_is_what_jobs_can_have():
    gres = "gpu:v100:2(S:0,1),gpu:1(S:0),gpu:1g.10gb:7,gpumem:16,shard:gpu:8,gpu:v100:1"
    [partition] = partitions({}, node={"CPUEfctv": "6", "MemSpecLimit": "100", "Gres": gres, "TmpDisk": "5"})
    gpus = (("", 1), ("1g.10gb", 7), ("v100", 3))
    assert partition.shapes == (NodeShape(6, 900 * MIB, gpus, tmp=5 * MIB),)


def test_preemption_by_qos():
    association = {"Account": "lab", "UserName": "ann(1000)", "DefAssoc": "Yes"}
    qos = [{"Name": "normal", "Preempt": "spare"}, {"Name": "spare"}]
    rights = read_rights("ann", [association], [{"Account": "lab", "QOS": "normal,spare"}], qos)
    config = {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE"}
    found = partitions({"DenyQos": "spare"}, {"AllowQos": "spare"}, config=config, rights=rights)
    assert [(each.preemptible, each.needs_qos) for each in found] == [(False, ()), (True, ("spare",))]


@pytest.mark.parametrize("option", ["--exclude=n[1-2]", "--exclude n[1-2]", "-x n[1-2]", "-xn[1-2]"])
def test_avoiding_a_node_keeps_the_nodes_that_the_site_excludes(option):
    job = Job("j", "script", "/logs", Placement("short", 1, MIB, options=(option,)), avoid_nodes=("bad",))
    assert Submitter({}).command(job)[-2] == "--exclude=n[1-2],bad"
