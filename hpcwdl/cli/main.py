"""The hpcwdl command: its subcommands, and how any error becomes a message and an exit status.

Commands import what they need when they run, so that --help and completion stay quick.
"""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from hpcwdl import __version__
from hpcwdl.cli import documents, files, options, running, site, viewing
from hpcwdl.cli.terminal import say
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.report.safe_text import without_secrets

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in (
    *(running.submit, documents.check, documents.pull, running.wait, viewing.status, viewing.list_runs),
    *(viewing.errors, viewing.logs, files.debug, running.resubmit, running.cancel),
    *(files.outputs, viewing.trace, viewing.report, files.clean),
):
    app.command(_command.__name__.removesuffix("_runs"), cls=options.Subcommand)(_command)
app.add_typer(site.app, name="site")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hpcwdl {__version__}")
        raise typer.Exit


@app.callback()
def _hpcwdl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Run WDL, TES batches and Tibanna jobs on Slurm as job arrays.

    \b
    Examples:
      hpcwdl submit align.wdl --rows samples.csv --wait
      hpcwdl errors RUN
      hpcwdl resubmit RUN --memory 16G

    RUN is a run's folder or its id; by default, your newest run. A shard is one execution of one task, such
    as one row of your table.

    The exit status is 0 when done, 1 when the run failed or was cancelled, and 2 for bad input or settings,
    with nothing submitted.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="hpcwdl")
    except (HpcwdlError, OSError) as error:
        _fail(_explain(error), 2 if isinstance(error, BadInput) else 1)
    except Exception as error:
        _fail(f"unexpected {type(error).__name__}: {_first_line(error)}{_save_details()}", 1)
    sys.exit(0)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _first_line(error: Exception) -> str:
    return without_secrets(str(error)).partition("\n")[0][:300]


def _save_details() -> str:
    """Write the traceback to a file. Returns the end of a message that names the file."""
    import platform
    import tempfile
    import traceback

    details = f"hpcwdl {__version__}, Python {platform.python_version()}\n{traceback.format_exc()}"
    try:
        with tempfile.NamedTemporaryFile(prefix="hpcwdl-bug-", suffix=".txt", delete=False) as file:
            file.write(without_secrets(details).encode(errors="backslashreplace"))
    except OSError:
        return ""
    return f" (details for a bug report are in {file.name})"


def _fail(message: str, status: int) -> NoReturn:
    say(f"error: {message}")
    # What a full disk left in the buffer would otherwise fail again at exit, with a traceback.
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
