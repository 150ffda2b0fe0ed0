"""The HTML report: one page with nothing to fetch. Its only script sorts and searches the table of shards."""

import json
import shlex
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from heapq import nsmallest
from itertools import islice

from msgspec import Struct

from hpcwdl import __version__, log
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Shard
from hpcwdl.report import diagram
from hpcwdl.report.error_json import LOG_TAIL_BYTES
from hpcwdl.report.explanations import next_steps
from hpcwdl.report.failures import FailureGroup, group_failures, show_shards, split_by_stderr
from hpcwdl.report.figures import as_site_file, compute_figures
from hpcwdl.report.keys import split_key
from hpcwdl.report.provenance import read_provenance
from hpcwdl.report.safe_text import last_lines, one_line, printable, with_label, without_secrets
from hpcwdl.report.secrets import RunSecrets
from hpcwdl.report.status import Status, summarise
from hpcwdl.report.status_text import elapsed
from hpcwdl.report.timeline import HEIGHT, WIDTH, Timeline
from hpcwdl.report.trace import Trace, TraceRow
from hpcwdl.site.settings import Site
from hpcwdl.site.templates import SHIPPED, render
from hpcwdl.store.files import read_record, read_tail
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History, PastAttempt, shards_in
from hpcwdl.store.info import RunInfo, is_own, read_info
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.units import show_duration, show_size

_GROUPS_SHOWN = 30
_EXAMPLES_IN_A_GROUP = 3
_RETRIED_SHOWN = 50
_ATTEMPTS_SHOWN = 6
_LOG_LINES = 30
_CALLS_DRAWN = 300
_INPUTS_SHOWN = 200

Hide = Callable[[str], str]
_MOST_TABLE_ROWS = 2000
_COMMAND_CHARACTERS = 6000
_ALL_COMMANDS_CHARACTERS = 3_000_000
_OUTCOME_ORDER = ("failed", "running", "succeeded")


class FailureExample(Struct):
    """One failed shard as the report shows it."""

    key: str
    reason: str
    facts: list[str]
    logs: dict[str, str]


class FailureCause(Struct):
    """A group of failures as the report shows it, with some examples."""

    error_type: str
    shards: str
    count: int
    examples: list[FailureExample]


def render_page(run: RunFolder, state: RunState) -> str:
    history, info = History(run, brief=True), read_info(run)
    status, attempts = summarise(run, info, state), list(history.attempts())
    now, with_reused = history.clocks.now(), [*history.reused_attempts(), *attempts]
    figures = compute_figures(status, with_reused, now)
    trace = Trace(run, info, state, history)
    rows, provenance = trace.rows(with_reused), read_provenance(run, info)
    is_ours = is_own(run, info)
    name = status.id if is_ours else run.path
    labelled = list(dict.fromkeys(row.call for row in rows if row.label))
    script = (SHIPPED / "report.js").read_text()
    timeline = Timeline(status.submitted, status.ended or now)
    groups = group_failures(state)
    retried = _retried(attempts)
    secrets = RunSecrets(run)

    def hide_for(shard: Shard) -> Hide:
        return partial(without_secrets, known=secrets.of(shard))

    retried_shown = {key: tries[-_ATTEMPTS_SHOWN:] for key, tries in list(retried.items())[:_RETRIED_SHOWN]}
    whole = shards_in(run, retried_shown) if retried else {}
    known = {*secrets.common, *(secret for shard in whole.values() for secret in secrets.of(shard))}
    page = render(
        "report.html.j2",
        # A template can run any code, so another user's is not used.
        read_record(run.settings, Site).templates if is_ours else None,
        status=status,
        figures=figures,
        elapsed=elapsed(status),
        canvas={"width": WIDTH, "height": HEIGHT},
        ticks=timeline.ticks(),
        lanes=timeline.lanes(attempts),
        graph=_graph(run, info, status),
        box={"width": diagram.BOX_WIDTH, "height": diagram.BOX_HEIGHT},
        samples=timeline.samples(rows, labelled),
        sample_calls=labelled,
        sample_count=len({row.label for row in rows} - {""}),
        table=_table_rows(run, rows, secrets),
        attempt_count=len(rows),
        provenance=provenance,
        images=list(trace.images),
        inputs=[
            (name, one_line(json.dumps(value, ensure_ascii=False), 400))
            for name, value in islice(provenance.inputs.items(), _INPUTS_SHOWN)
        ],
        script=script,
        script_digest=b64encode(sha256(script.encode()).digest()).decode(),
        named=with_label,
        shell_line=shlex.join,
        causes=[_cause(run, group, hide_for) for group in groups[:_GROUPS_SHOWN]],
        failures_left_out=sum(len(group.members) for group in groups[_GROUPS_SHOWN:]),
        steps=next_steps(shlex.quote(name), groups, state),
        run_name=name,
        retried=retried_shown,
        retried_count=len(retried),
        site_file=as_site_file(figures),
        version=__version__,
        now=now,
        size=show_size,
        span=_show_span,
        cores=lambda count: f"{count:.2f}".rstrip("0").removesuffix("."),
        moment=lambda at: time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at)),
        safe=partial(without_secrets, known=known),
    )
    return printable(page)


def _graph(run: RunFolder, info: RunInfo, status: Status) -> diagram.Diagram | None:
    if info.kind == "wdl":
        from hpcwdl.wdl.call_graph import call_graph

        with log.tolerating("work out the workflow's graph", OSError, HpcwdlError):
            if len(awaited := call_graph(run, _CALLS_DRAWN)) > 1:
                return diagram.draw(awaited, status)
    return None


def _show_span(seconds: float) -> str:
    return f"{seconds:.2g}s" if 0.01 <= seconds < 9.5 else show_duration(seconds)


def _cause(run: RunFolder, group: FailureGroup, hide_for: Callable[[Shard], Hide]) -> FailureCause:
    """A group of failures for the page, with an example of each of the commonest ends of stderr."""
    kinds = split_by_stderr(run, group)[:_EXAMPLES_IN_A_GROUP]
    examples = [_example(run, members[0], hide_for(members[0].shard)) for members in kinds]
    return FailureCause(group.error_type, show_shards(group.members), len(group.members), examples)


def _example(run: RunFolder, failed: Failed, hide: Hide) -> FailureExample:
    facts = [f"attempt {failed.tries.attempt}"] if failed.element else ["never started"]
    if failed.duration >= 0:
        facts.append(f"ran {_show_span(failed.duration)}")
    if failed.finished and failed.finished.peak_memory and failed.placement:
        facts.append(f"{show_size(failed.finished.peak_memory)} of {show_size(failed.placement.memory)}")
    if failed.allocation and failed.allocation.node:
        facts.append(f"on {failed.allocation.node}")
    logs = {}
    if failed.folder:
        folder = run.shard(failed.folder)
        logs = {"stderr": _log_end(folder.stderr, hide), "stdout": _log_end(folder.stdout, hide)}
    reason = one_line(hide(failed.failure.reason), 2000)
    return FailureExample(
        with_label(failed.shard.key, failed.shard.label),
        reason,
        facts,
        {name: text for name, text in logs.items() if text},
    )


def _log_end(path: str, hide: Hide) -> str:
    # Secrets are hidden before the cut, which could part one from what marks it as such.
    text = hide(read_tail(path, 2 * LOG_TAIL_BYTES))[-LOG_TAIL_BYTES // 2 :]
    return "\n".join(last_lines(text, _LOG_LINES))


def _retried(attempts: Sequence[PastAttempt]) -> dict[str, list[PastAttempt]]:
    """The attempts to show of each shard that has had several."""
    keys = {past.spec.shard.key for past in attempts if past.spec.tries.attempt}
    shards: dict[str, list[PastAttempt]] = {key: [] for key in sorted(keys, key=split_key)}
    for past in attempts:
        if past.spec.shard.key in shards and (past.verdict is None or (past.reported and past.failure)):
            shards[past.spec.shard.key].append(past)
    return shards


class TableRow(Struct):
    """An attempt as the table shows it."""

    attempt: TraceRow
    command: str


def _table_rows(run: RunFolder, rows: Sequence[TraceRow], secrets: RunSecrets) -> list[TableRow]:
    """The rows of the table of attempts. Of a large run: the failed, the running, then the slowest."""

    def rank(number: int) -> tuple[int, float]:
        row = rows[number]
        return _OUTCOME_ORDER.index(row.outcome) if row.outcome in _OUTCOME_ORDER else len(_OUTCOME_ORDER), -(
            row.seconds or 0
        )

    shown = [rows[number] for number in sorted(nsmallest(_MOST_TABLE_ROWS, range(len(rows)), key=rank))]
    shards = shards_in(run, {row.key for row in shown if row.folder})
    longest = min(_COMMAND_CHARACTERS, _ALL_COMMANDS_CHARACTERS // max(1, len(shown)))
    table = []
    for row in shown:
        command = ""
        if row.folder and (shard := shards.get(row.key)):
            # Secrets are hidden before the cut, which could leave half of one.
            command = without_secrets(secrets.command(shard, row.folder), secrets.of(shard)).strip("\n")
        table.append(TableRow(row, command[:longest] + "\n..." * (len(command) > longest)))
    return table
