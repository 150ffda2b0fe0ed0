"""The commands that show a run."""

import sys
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.terminal import is_fancy, say, show, show_json, show_path, write, write_json
from hpcwdl.errors import BadInput

_GROUPS_SHOWN = 20


class Form(str, Enum):
    """The formats that `report` can write."""

    HTML = "html"
    JSON = "json"
    TSV = "tsv"
    TOML = "toml"


def status(run: options.RunName, as_json: options.AsJson = False, verbose: options.Verbose = False) -> None:
    """Show a run's progress, and why its jobs wait.

    \b
    Examples:
      hpcwdl status RUN
      hpcwdl status RUN --json | jq -r .state
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.report.status_text import status_lines

    found = open_run(run).status()
    if as_json:
        show_json(found)
    elif is_fancy(sys.stdout):
        from hpcwdl.cli.live import print_status

        print_status(found)
    else:
        show("\n".join(status_lines(found)))


def list_runs(as_json: options.AsJson = False) -> None:
    """List your runs, newest first.

    \b
    Example:
      hpcwdl list --json | jq -r '.[] | select(.state == "failed") | .id'
    """
    from hpcwdl.api import run as api
    from hpcwdl.report.status_text import run_table

    runs = api.list_runs()
    if as_json:
        show_json(runs)
    elif runs:
        show("\n".join(run_table(runs)))
    else:
        say("You have no runs yet; `hpcwdl submit --help` shows how to start one.")


def errors(
    run: options.RunName,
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
    from hpcwdl.api.run import open_run
    from hpcwdl.report.error_json import error_document
    from hpcwdl.report.explanations import explain_failures

    opened = open_run(run)
    if as_json:
        write_json(error_document(opened.folder, opened.info, opened.look().state))
    else:
        show(
            explain_failures(
                opened.folder, opened.info, opened.look().state, None if every else _GROUPS_SHOWN
            )
        )


def logs(
    run: options.RunName,
    key: Annotated[
        str | None,
        typer.Argument(
            metavar="[KEY]",
            help="A shard: wf.align[17], align[17] or 17. Default: a failed one, else a running one.",
        ),
    ] = None,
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
      hpcwdl logs RUN 17 --attempt 0 --stderr
      hpcwdl logs RUN --follow
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.cli.log_printer import LogPrinter
    from hpcwdl.report.logs import STREAMS, follow_logs, read_logs

    if follow and attempt is not None:
        raise BadInput("--follow takes the latest attempt, so it cannot go with --attempt")
    streams = STREAMS if stdout == stderr else STREAMS[:1] if stdout else STREAMS[1:]
    if follow:
        opened = open_run(run)
        pieces = follow_logs(opened.folder, key, streams, tail, lambda: bool(opened.look().state.outcome))
    else:
        pieces = read_logs(open_run(run).logs(key, attempt), streams, tail)
    if len(streams) == 1 and not sys.stdout.isatty():
        for piece in pieces:
            write([piece.content])
    else:
        with closing(LogPrinter(sys.stdout)) as printer:
            for piece in pieces:
                printer.print(piece)


def report(
    run: options.RunName,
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
    """Write a page on a run's timeline, resources and failures.

    The same figures come as json and tsv. toml gives the resources to ask for next time, as a site file.

    \b
    Examples:
      hpcwdl report RUN -o report.html
      hpcwdl report RUN --format tsv
      hpcwdl report RUN -o sizes.toml && hpcwdl submit ... --site sizes.toml
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.report.forms import report_text

    opened = open_run(run)
    chosen = "json" if as_json else form.value if form else None
    if str(file) == "-" or (file is None and chosen not in (None, "html")):
        write_json([report_text(opened.folder, chosen or "html", opened.look().state).encode()])
    else:
        show_path(opened.report(file or f"{opened.id}.html", chosen))
