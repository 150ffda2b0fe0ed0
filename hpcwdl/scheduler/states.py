"""What Slurm says of a job: the rows of squeue and sacct, why it is pending, and how it ended."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import Ending, JobRef, JobState
from hpcwdl.units import parse_duration

# The free text comes last, so that other jobs' odd names can spoil nothing but their own reasons.
SQUEUE_FORMAT = "JobArrayID:0|,State:0|,exit_code:0|,TimeUsed:0@,Partition:0@,NodeList:0|,Name:0|,Reason:0"
SACCT_FORMAT = "JobID,State,ExitCode,NodeList,JobName"
_ROW = re.compile(
    r"^(?P<id>\d+(?:\+\d+)?)(?:_(?P<index>\d+)|_\[(?P<indexes>[^|\n]*))?\|(?P<state>[A-Z_]+[^|\n]*)"
    r"\|(?P<status>\d*)(?::(?P<signal>\d+))?\|(?:(?P<used>[\w:-]*)@(?:(?P<partitions>[^|\n]*)@)?)?"
    r"(?P<node>[^|\n]*)\|(?P<name>[^|\n]*)\|?(?P<reason>.*)",
    re.MULTILINE,
)
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
FINAL_STATES = {
    "COMPLETED": None,
    "FAILED": ErrorType.LOST,  # even with signal 9: only the log tells whether memory was the cause
    "REVOKED": ErrorType.LOST,
    "CANCELLED": ErrorType.CANCELLED,
    "TIMEOUT": ErrorType.TIMEOUT,
    "DEADLINE": ErrorType.TIMEOUT,
    "OUT_OF_MEMORY": ErrorType.OUT_OF_MEMORY,
    "PREEMPTED": ErrorType.PREEMPTED,
    "NODE_FAIL": ErrorType.NODE_FAILURE,
    "BOOT_FAIL": ErrorType.NODE_FAILURE,
}
_CANNOT_OPEN_LOG = 53  # reported in place of a signal
_STOPPED = re.compile(r"\*\*\* (JOB \S+ ON \S+ CANCELLED AT [^*\n]*?) \*\*\*")
_STOPPED_FOR = {
    "DUE TO TIME LIMIT": ErrorType.TIMEOUT,
    "DUE TO PREEMPTION": ErrorType.PREEMPTED,
    "DUE TO JOB REQUEUE": ErrorType.PREEMPTED,
    "DUE TO NODE FAILURE": ErrorType.NODE_FAILURE,
}
_PROLOG = re.compile(r"^Error running slurm prolog.*", re.MULTILINE)
_MEMORY = re.compile(
    r"error: ((?:(?:Job|Step)\S* \S+ |StepId=\S+ )exceeded (?:virtual )?memory limit.*"
    r"|Exceeded (?:job|step) memory limit|Detected \d+ oom.kill event.*)"
)
HELD = "JobHoldMaxRequeue|.*requeued.held"
LACKS_NODES = "ReqNodeNotAvail|NodeDown|Nodes required"
# Pending reasons in plain words. The first pattern that matches counts.
_NEVER_CLEARS = {
    "DependencyNeverSatisfied": "it depends on a job that cannot end as required",
    "ReservationDeleted": "its reservation has ended",
    HELD: "Slurm could not start it and has put it on hold",
}
# A job in several partitions shows the reason of just one, and may yet start in another.
_NEVER_CLEARS_THERE = {
    "PartitionTimeLimit": "it asks for more time than the partition allows",
    "PartitionConfig": "it asks for more time or resources than the partition allows",
    "PartitionNodeLimit|BadConstraints": "no node of the partition can hold it",
    "MaxMemPerLimit": "it asks for more memory than the partition allows",
    "(QOS|Assoc)MaxWall": "it asks for more time than the account or QOS allows a job",
    r"(QOS|Assoc)Max\w+Per(Job|Node)": "it asks for more than the account or QOS allows a job",
    "QOSMin": "it asks for less than the QOS demands of a job",
    "AccountNotAllowed|Job's.account.not": "the partition does not admit its account",
    "QOSNotAllowed|InvalidQOS|Job's.QOS.not": "it may not use its QOS there",
}
_CLEARS = {
    "None$|$": "the scheduler has not looked at it yet",
    "Priority": "other jobs are ahead in the queue",
    "Resources": "the nodes are busy",
    "Dependency": "another job must end first",
    "BeginTime": "its start time has not come",
    "JobArrayTaskLimit": "as many shards are running as --max-parallel allows",
    "JobHeldUser": "it is on hold until you run scontrol release",
    "JobHeldAdmin": "an administrator has put it on hold",
    "Partition(Down|Inactive)": "the partition is not starting jobs",
    ".*[Rr]eserved for maintenance": "it would run into planned maintenance",
    LACKS_NODES: "the nodes it needs are down, drained or reserved",
    "Reservation": "its reservation is not available yet",
    "Licenses": "a licence is in use",
    "Prolog|Cleaning": "a node is being made ready",
    r"(QOS|Assoc)?(Max|Grp)Jobs|(QOS|Association)JobLimit": "as many jobs are running as your quota allows",
    r"(QOS|Assoc)Grp\w*(Minutes|Wall)|QOSUsage": "the account or QOS has too little computing time left",
    r"QOS|Assoc|Max\w+PerAccount": "running jobs have used up your quota",
}


def job_state(
    job: JobRef,
    indexes: int | str | None,
    state: str,
    *,
    node: str,
    reason: str,
    code: int,
    signal: int,
    used: int = 0,
    partitions: str = "",
) -> JobState:
    """`indexes` is one index, the ranges of elements that share a row, or None where Slurm shows neither."""
    index, count = (None, count_indexes(indexes)) if isinstance(indexes, str) else (indexes or 0, 1)
    word, node = state.split()[0], node.removeprefix("None assigned")
    if word in _WAITING:
        waiting_for, stuck = explain(reason, several_partitions="," in partitions)
        held, lacks_nodes = (bool(re.match(pattern, reason)) for pattern in (HELD, LACKS_NODES))
        return JobState(job, "pending", index, count, "", waiting_for, stuck, held, lacks_nodes)
    if word not in FINAL_STATES:
        return JobState(job, "running", index, count, node, running_for=used, is_ending=word == "COMPLETING")
    if word == "CANCELLED" and indexes is None and not node:
        index, count = None, 0  # the cancelled rest of an array looks like a job that is no array
    return JobState(
        job, "ended", index, count, node, ending=state_ending(state, code, signal), running_for=used
    )


def count_indexes(ranges: str) -> int:
    """The number of elements in 0,4-20:2%5."""
    found = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges.partition("%")[0])
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in found)


def parse_rows(text: str) -> Iterator[JobState]:
    for row in _ROW.finditer(text):
        status = int(row["status"] or 0)
        # 22.05's squeue prints the raw wait status.
        code, signal = (status, int(row["signal"])) if row["signal"] else (status >> 8, status & 0x7F)
        yield job_state(
            JobRef(row["id"], row["name"]),
            int(row["index"]) if row["index"] else row["indexes"],
            row["state"],
            node=row["node"],
            reason=row["reason"],
            code=code,
            signal=signal,
            used=parse_duration(row["used"]) if ":" in (row["used"] or "") else 0,
            partitions=row["partitions"] or "",
        )


def latest(history: Iterable[JobState], jobs: Collection[JobRef]) -> list[JobState]:
    """Of accounting's rows, oldest first, the last for each element of these jobs."""
    return list({(state.job, state.index): state for state in history if state.job in jobs}.values())


def state_ending(state: str, code: int, signal: int) -> Ending:
    """The ending for a final state, which may have more words: CANCELLED by 1000."""
    if state != "FAILED":
        return Ending(FINAL_STATES[state.split()[0]], state)
    if signal == _CANNOT_OPEN_LOG:
        return Ending(
            ErrorType.LOST,
            "FAILED to open its log: the run is on a disk that the node does not have, or read-only",
        )
    return Ending(ErrorType.LOST, f"FAILED on signal {signal}" if signal else f"FAILED with exit code {code}")


def read_ending(log_text: str) -> Ending | None:
    """How a job ended, if Slurm has said so in the job's log."""
    if prolog := _PROLOG.search(log_text):
        return Ending(ErrorType.NODE_FAILURE, prolog[0])
    stops = _STOPPED.findall(log_text)
    for words, cause in _STOPPED_FOR.items():
        if stops and words in stops[-1]:
            return Ending(cause, stops[-1])
    # A job killed for its memory is logged as plainly cancelled too.
    if memory := _MEMORY.search(log_text):
        return Ending(ErrorType.OUT_OF_MEMORY, memory[1])
    return Ending(ErrorType.CANCELLED, stops[-1]) if stops else None


@lru_cache(maxsize=256)
def explain(reason: str, *, several_partitions: bool = False) -> tuple[str, bool]:
    """The reason in words, with Slurm's name for it, and whether the job will never start."""
    for table in (_NEVER_CLEARS, _NEVER_CLEARS_THERE, _CLEARS):
        for pattern, words in table.items():
            if re.match(pattern, reason):
                if table is _NEVER_CLEARS_THERE and several_partitions:
                    return f"one of its partitions cannot take it, and the others are busy ({reason})", False
                return words if reason in ("", "None") else f"{words} ({reason})", table is not _CLEARS
    return f"Slurm says {reason}", False
