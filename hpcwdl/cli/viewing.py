"""The commands that show a run."""

import sys
from typing import Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.terminal import is_fancy, say, show, show_json, write_json, write_json_file

_GROUPS_SHOWN = 20


def status(run: options.RunName, as_json: options.AsJson = False) -> None:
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
    from hpcwdl.report.failure_text import explain_failures

    opened = open_run(run)
    if as_json:
        write_json(error_document(opened.folder, opened.info, opened.tally()))
    else:
        show(explain_failures(opened.folder, opened.info, opened.tally(), None if every else _GROUPS_SHOWN))


def outputs(run: options.RunName) -> None:
    """Print a run's outputs JSON."""
    from hpcwdl.api.run import open_run

    opened = open_run(run)
    try:
        write_json_file(opened.folder.outputs)
    except FileNotFoundError:
        show_json(opened.outputs())
