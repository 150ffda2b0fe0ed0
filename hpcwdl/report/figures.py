"""A run's figures, and their forms as JSON, TSV and a site file."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.safe_text import one_line, tsv_line, without_secrets
from hpcwdl.report.status import State, Status
from hpcwdl.report.suggestions import Suggestion, suggest
from hpcwdl.report.usage import CallUsage, call_usage
from hpcwdl.site.site_file import show_key, show_value
from hpcwdl.store.history import PastAttempt

_PLAIN_COLUMNS = (
    *("call", "task", "shards", "succeeded", "failed", "cancelled", "reused", "retries", "attempts"),
    *("core_hours_held", "core_hours_used"),
)
_RANKS = ("median", "p95", "most")
_UNITS = {"cpu": "", "memory": "_bytes", "time": "_seconds"}


class Figures(Struct, AsDict, rename="camel"):
    """A run's outcome, what its calls used, and the resources to ask for next time."""

    id: str
    name: str
    state: State
    reason: str | None
    submitted: float
    ended: float | None
    calls: list[CallUsage]
    suggested: dict[str, Suggestion]  # by task, or by call where two tasks have one name


def compute_figures(status: Status, attempts: Sequence[PastAttempt], now: float) -> Figures:
    by_call: dict[str, list[PastAttempt]] = {}
    for past in attempts:
        by_call.setdefault(past.spec.shard.call, []).append(past)
    return Figures(
        id=status.id,
        name=status.name,
        state=status.state,
        reason=status.reason and without_secrets(status.reason),
        submitted=status.submitted,
        ended=status.ended,
        calls=[call_usage(call, by_call.get(call.name, []), status.ended or now) for call in status.calls],
        suggested={task: found for task, own in _by_task_table(by_call).items() if (found := suggest(own))},
    )


def _by_task_table(by_call: dict[str, list[PastAttempt]]) -> dict[str, list[PastAttempt]]:
    """The attempts by the NAME for [tasks.NAME]: the task's, or the call's if that is ambiguous."""
    shards = {call: own[-1].spec.shard for call, own in by_call.items() if own[-1].spec.shard.is_task}
    matched: dict[str, set[str]] = {}
    for call, shard in shards.items():
        for name in (shard.name, call.rpartition(".")[2]):
            matched.setdefault(name, set()).add(f"{shard.task} {shard.name}")
    tables: dict[str, list[PastAttempt]] = {}
    for call, shard in shards.items():
        tables.setdefault(shard.name if len(matched[shard.name]) == 1 else call, []).extend(by_call[call])
    return tables


def as_json(figures: Figures) -> str:
    return msgspec.json.format(msgspec.json.encode(figures)).decode() + "\n"


def as_tsv(figures: Figures) -> str:
    """The figures as TSV, with a row for each call."""
    rows = [tsv_line(name for name, _ in _cells(None, None))]
    for call in figures.calls:
        cells = _cells(call, figures.suggested.get(call.call) or figures.suggested.get(call.task or ""))
        rows.append(tsv_line(value for _, value in cells))
    return "".join(rows)


def _cells(call: CallUsage | None, suggestion: Suggestion | None) -> Iterator[tuple[str, str | float | None]]:
    """Each column's name and value."""

    def figure(field: str, rank: str) -> float | None:
        return getattr(getattr(call, field, None), rank, None)

    yield from ((name, getattr(call, name, None)) for name in _PLAIN_COLUMNS)
    for resource, unit in _UNITS.items():
        yield f"{resource}_requested{unit}", figure(f"{resource}_requested", "most")
        yield from ((f"{resource}_used_{rank}{unit}", figure(f"{resource}_used", rank)) for rank in _RANKS)
        yield f"{resource}_suggested{unit}", getattr(suggestion, resource, None)
    yield from ((f"queued_{rank}_seconds", figure("time_queued", rank)) for rank in _RANKS)


def as_site_file(figures: Figures) -> str:
    lines = [
        f"# Resources suggested by run {one_line(figures.id)}, for `hpcwdl submit --site THIS_FILE`.",
        "# They suit inputs like that run's. Check tasks whose commands fix their own memory or threads.",
    ]
    for task, suggestion in figures.suggested.items():
        basis = f"{suggestion.measured:,} shard{'s' * (suggestion.measured != 1)} measured"
        lines += ["", f"[{show_key(('tasks', task))}]  # {basis}"]
        for key, unit in (("cpu", None), ("memory", "size"), ("time", "time")):
            if value := getattr(suggestion, key):
                lines.append(f"{key} = {show_value(value, unit)}")
    return "\n".join(lines) + "\n"
