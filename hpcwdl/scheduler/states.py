"""The rows of squeue and sacct as job states."""

import re
from collections.abc import Collection, Iterable, Iterator

from hpcwdl.scheduler.endings import FINAL_STATES, state_ending
from hpcwdl.scheduler.protocol import JobRef, JobState
from hpcwdl.scheduler.reasons import HELD, LACKS_NODES, explain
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
