"""A status in plain lines."""

import os
import time
from collections.abc import Iterator, Sequence

from hpcwdl.report.safe_text import one_line, show_labels
from hpcwdl.report.status import CallStatus, Status
from hpcwdl.transfer.lists import ActiveTransfer, Fetching
from hpcwdl.units import show_duration, show_size

_LABELS_NAMED = 4
_LEAST_ESTIMATE = 3  # seconds; starting a job takes as long
TRANSFERS_SHOWN = 8


def elapsed(status: Status) -> str:
    return show_duration(status.seconds)


def headline(status: Status) -> str:
    match status.state:
        case "running":
            return f"Run {status.id} has been going for {elapsed(status)}{_time_left(status)}"
        case "succeeded":
            return f"Run {status.id} succeeded in {elapsed(status)}"
        case "failed":
            return f"Run {status.id} failed after {elapsed(status)}"
        case "cancelled":
            return f"Run {status.id} was cancelled after {elapsed(status)}"


def _time_left(status: Status) -> str:
    seconds = status.seconds_left
    if seconds is None or seconds < _LEAST_ESTIMATE:
        return ""
    span = show_duration(seconds if seconds < 120 else round(seconds / 60) * 60)
    return f", about {span} left" + " for the calls under way" * status.more_to_come


def call_counts(call: CallStatus) -> dict[str, int]:
    """How many of a call's shards are running, waiting, failed and so on, without the zeros."""
    counts = {"running": call.running, "waiting": call.waiting}
    counts |= {"failed": call.failed - call.cancelled, "cancelled": call.cancelled}
    counts["not run"] = call.total - call.succeeded - sum(counts.values())
    counts |= {"reused": call.reused, "retried": call.retries}
    return {word: count for word, count in counts.items() if count}


def call_phrases(call: CallStatus) -> dict[str, str]:
    """The counts in words, with the first few labels of those that run or have failed."""
    labels = {"running": call.running_labels, "failed": call.failed_labels}
    return {
        word: f"{count:,} {word}"
        + (f" ({show_labels(labels[word], _LABELS_NAMED)})" if labels.get(word) else "")
        for word, count in call_counts(call).items()
    }


def call_line(call: CallStatus) -> str:
    counts = "".join(f", {phrase}" for phrase in call_phrases(call).values())
    why = f" ({'; '.join(call.waiting_for)})" if call.waiting_for else ""
    return one_line(f"{call.name}: {call.succeeded:,}/{call.total:,} done{counts}{why}", 1000)


def fetching_lines(fetching: Fetching | None) -> list[str]:
    """A headline, and a line for each of the first few transfers that are under way."""
    if not fetching:
        return []
    active = (
        f"Fetching {one_line(each.name)}: {bytes_fetched(each)}" for each in fetching.active[:TRANSFERS_SHOWN]
    )
    return [f"Transfers: {fetching.finished:,}/{fetching.total:,} done", *active]


def bytes_fetched(progress: ActiveTransfer) -> str:
    if progress.size is None:
        return show_size(progress.done) if progress.done else "under way"
    return f"{show_size(progress.done)} of {show_size(progress.size)}"


def status_lines(status: Status) -> Iterator[str]:
    yield headline(status)
    yield from (f"  {call_line(call)}" for call in status.calls)
    yield from (f"  {line}" for line in fetching_lines(status.fetching))
    yield from remarks(status)
    yield f"Folder: {status.folder}"


def remarks(status: Status) -> Iterator[str]:
    yield from (one_line(note, 1000) for note in status.notes)
    if status.reason:
        yield one_line(status.reason, 1000)


def run_table(runs: Sequence[Status]) -> list[str]:
    rows = [("ID", "STATE", "DONE", "FAILED", "SUBMITTED", "TIME", "FOLDER")]
    for run in runs:
        done, total = sum(call.succeeded for call in run.calls), sum(call.total for call in run.calls)
        failed = sum(call.failed - call.cancelled for call in run.calls)
        submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.submitted))
        folder = short_path(run.folder).replace("\n", "\\n")
        rows.append((run.id, run.state, f"{done}/{total}", str(failed), submitted, elapsed(run), folder))
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def short_path(path: str) -> str:
    """The path, made relative if it lies under the current folder."""
    try:
        near = path.removeprefix(os.getcwd() + "/")
    except FileNotFoundError:
        return path
    return f"./{near}" if near.startswith(("-", "~")) else near
