"""Why a job died, from its final state or from its log."""

import re

from hpcwdl.errors import ErrorType
from hpcwdl.scheduler.protocol import Ending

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


def state_ending(state: str, code: int, signal: int) -> Ending:
    """`state` is a final one, perhaps with more words: CANCELLED by 1000."""
    if state != "FAILED":
        return Ending(FINAL_STATES[state.split()[0]], state)
    if signal == _CANNOT_OPEN_LOG:
        return Ending(
            ErrorType.LOST,
            "FAILED to open its log: the run is on a disk that the node does not have, or read-only",
        )
    return Ending(ErrorType.LOST, f"FAILED on signal {signal}" if signal else f"FAILED with exit code {code}")


def read_ending(log_text: str) -> Ending | None:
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
