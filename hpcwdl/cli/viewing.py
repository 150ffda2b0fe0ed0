"""The commands that show a run."""

import sys
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.choosing_run import ShardName, open_named, open_with_key
from hpcwdl.cli.terminal import is_fancy, say, show, show_json, show_path, write, write_json
from hpcwdl.errors import BadInput

_GROUPS_SHOWN = 20


class Form(str, Enum):
    """The formats that `report` can write."""

    HTML = "html"
    JSON = "json"
    TSV = "tsv"
    TOML = "toml"


class ListedState(str, Enum):
    """The states that `list` can choose by."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


def status(
    run: options.RunName = None, as_json: options.AsJson = False, verbose: options.Verbose = False
) -> None:
    """Show a run's progress, and why its jobs are pending.

    \b
    Examples:
      hpcwdl status RUN
      hpcwdl status RUN --json | jq -r .state
    """
    from hpcwdl.report.status_text import status_lines

    found = open_named(run).status()
    if as_json:
        show_json(found)
    elif is_fancy(sys.stdout):
        from hpcwdl.cli.live import print_status

        print_status(found)
    else:
        show("\n".join(status_lines(found)))


def list_runs(
    state: Annotated[
        list[ListedState] | None, typer.Option(help="Only runs in this state. May be repeated.")
    ] = None,
    name: Annotated[
        str, typer.Option(metavar="TEXT", help="Only runs with this in their id or workflow's name.")
    ] = "",
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Only runs submitted since then: 3d, 12h or 2026-05-01."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Only the newest N.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List your runs, newest first.

    \b
    Examples:
      hpcwdl list --state failed --since 7d
      hpcwdl list --json | jq -r '.[].folder'
    """
    from hpcwdl.api import run as api
    from hpcwdl.report.status_text import run_table

    runs = api.list_runs(
        state=[each.value for each in state or ()], name=name, since=_read_since(since), limit=limit
    )
    if as_json:
        show_json(runs)
    elif runs:
        show("\n".join(run_table(runs)))
    elif state or name or since:
        say("None of your runs fits.")
    else:
        say("You have no runs yet; `hpcwdl submit --help` shows how to start one.")


def _read_since(text: str | None) -> float:
    import time
    from datetime import datetime

    from hpcwdl.units import parse_duration

    if text is None:
        return 0
    try:
        return (
            datetime.fromisoformat(text).timestamp()
            if text[4:5] == "-"
            else time.time() - parse_duration(text)
        )
    except ValueError:
        raise BadInput(f"--since: {text!r} is neither a span like 3d nor a date like 2026-05-01") from None


def errors(
    run: options.RunName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the error JSON.")] = False,
    every: Annotated[
        bool, typer.Option("--all", help=f"Show every cause, not only the {_GROUPS_SHOWN} most common.")
    ] = False,
) -> None:
    """Show a run's failures, grouped by cause.

    Works while the run is still going. The exit status is 0 whether or not anything has failed.

    \b
    Examples:
      hpcwdl errors RUN
      hpcwdl errors RUN --json | jq -r '.tasks | keys[]'
    """
    from hpcwdl.report.error_json import error_document
    from hpcwdl.report.explanations import explain_failures

    opened = open_named(run)
    if as_json:
        write_json(error_document(opened.folder, opened.info, opened.look().state))
    else:
        show(
            explain_failures(
                opened.folder, opened.info, opened.look().state, None if every else _GROUPS_SHOWN
            )
        )


def logs(
    run: options.RunName = None,
    key: ShardName = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the shard has ended.")
    ] = False,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="An earlier attempt, counted from 0. Default: the last.")
    ] = None,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines of each.")
    ] = None,
    stdout: Annotated[bool, typer.Option("--stdout", help="Only stdout; unaltered when piped.")] = False,
    stderr: Annotated[bool, typer.Option("--stderr", help="Only stderr; unaltered when piped.")] = False,
) -> None:
    """Print a shard's stdout and stderr.

    \b
    Examples:
      hpcwdl logs RUN 'wf.align[17]'
      hpcwdl logs RUN S07 --attempt 0 --stderr
      hpcwdl logs RUN --follow
    """
    from hpcwdl.cli.log_printer import LogPrinter
    from hpcwdl.report.logs import STREAMS, follow_logs, read_logs

    if follow and attempt is not None:
        raise BadInput("--follow takes the latest attempt, so it cannot go with --attempt")
    streams = STREAMS if stdout == stderr else STREAMS[:1] if stdout else STREAMS[1:]
    opened, key = open_with_key(run, key)
    if follow:
        pieces = follow_logs(opened.folder, key, streams, tail, lambda: bool(opened.look().state.outcome))
    else:
        pieces = read_logs(opened.logs(key, attempt), streams, tail)
    if len(streams) == 1 and not sys.stdout.isatty():
        for piece in pieces:
            write([piece.content])
    else:
        with closing(LogPrinter(sys.stdout)) as printer:
            for piece in pieces:
                printer.print(piece)


def trace(
    run: options.RunName = None,
    as_json: options.AsJson = False,
    provenance: Annotated[
        bool,
        typer.Option("--provenance", help="Print the version, command line, checksums and images instead."),
    ] = False,
) -> None:
    """Print a table with a row for each attempt at a shard.

    It has the sample, job, image, resources, times and outcome.

    \b
    Examples:
      hpcwdl trace RUN > trace.tsv
      hpcwdl trace RUN --json | jq 'map(.core_hours) | add'
      hpcwdl trace RUN --provenance
    """
    from hpcwdl.report.trace import as_tsv

    opened = open_named(run)
    if provenance or as_json:
        show_json(opened.provenance() if provenance else opened.trace())
    else:
        write(line.encode() for line in as_tsv(opened.trace()))


def report(
    run: options.RunName = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Where to write. Default: ID.html for a page, else stdout."
        ),
    ] = None,
    form: Annotated[
        Form | None, typer.Option("--format", help="Default: as FILE's name ends, else html.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Write a web page about a run: its steps, timeline, resources and failures.

    The same figures come as json and tsv. toml gives the resources to ask for next time, as a site file.

    \b
    Examples:
      hpcwdl report RUN -o report.html
      hpcwdl report RUN --format tsv
      hpcwdl report RUN -o sizes.toml && hpcwdl submit ... --site sizes.toml
    """
    from hpcwdl.report.formats import report_text

    opened = open_named(run)
    chosen = "json" if as_json else form.value if form else None
    if str(file) == "-" or (file is None and chosen not in (None, "html")):
        write_json([report_text(opened.folder, opened.look().state, chosen or "html").encode()])
    else:
        show_path(opened.report(file or f"{opened.id}.html", chosen))
