"""Why an attempt failed, in words for the user: from how its job ended, or from the task's logs."""

import math
import re
from collections.abc import Iterable

from hpcwdl.errors import ErrorType
from hpcwdl.model import CustomError, Failure
from hpcwdl.scheduler.protocol import Ending
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import ShardFolder
from hpcwdl.units import GIB, MIB, show_duration, show_size

_SEARCHED_LOG_BYTES = 32 << 20
_QUOTED_CHARACTERS = 500


def explain(ending: Ending, memory: int, time: int | None, node: str = "") -> Failure:
    """The failure of an attempt whose job ended so, with the next step for the user."""
    where = f" on {node}" if node else ""
    detail = f" ({ending.detail})" if ending.detail else ""
    match ending.cause:
        case ErrorType.OUT_OF_MEMORY:
            more = f"{math.ceil(2 * memory / GIB)}G" if 2 * memory >= GIB else f"{2 * memory // MIB}M"
            reason = f"used more than its {show_size(memory)}; resubmit with --memory {more}"
        case ErrorType.TIMEOUT if time:
            more = show_duration(2 * time)
            reason = f"ran past its time limit of {show_duration(time)}; resubmit with --time {more}"
        case ErrorType.TIMEOUT:
            reason = "ran past its time limit; resubmit with a longer --time"
        case ErrorType.PREEMPTED:
            reason = "was preempted by a job of higher priority; resubmit, perhaps with another --partition"
        case ErrorType.NODE_FAILURE:
            reason = f"its node{f' {node}' if node else ''} failed{detail}; resubmit to run it again"
        case ErrorType.CANCELLED:
            reason = "its job was cancelled; resubmit to run it again"
        case _:
            reason = f"its job{where} ended without a result{detail}; resubmit to run it again"
    return Failure(ending.cause or ErrorType.LOST, reason)


def find_custom_error(folder: ShardFolder, errors: Iterable[CustomError]) -> tuple[str, str] | None:
    """The type of the first custom error whose pattern is in the logs, and the text that matched."""
    logs = None
    for error in errors:
        logs = logs or [read_tail(path, _SEARCHED_LOG_BYTES) for path in (folder.stderr, folder.stdout)]
        for text in logs:
            if found := re.search(error.pattern, text, re.MULTILINE if error.multiline else 0):
                return error.error_type, " ".join(found[0][:_QUOTED_CHARACTERS].split())
    return None
