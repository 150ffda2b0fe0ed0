"""The commands that work with a run's files: gather them, free them, or try a shard again beside them."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.terminal import say, show, show_json, write_json_file
from hpcwdl.errors import PROBLEMS_SHOWN, BadInput


def outputs(
    run: options.RunName,
    to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the output files to DIR/OUTPUT/, and print their new paths."),
    ] = None,
    link: Annotated[
        bool, typer.Option("--link", help="With --to, make hard links where the disk allows.")
    ] = False,
) -> None:
    """Print a run's outputs JSON, or gather its output files.

    The exit status is 1 unless the run has succeeded. --to never overwrites a file.

    \b
    Examples:
      hpcwdl outputs RUN
      hpcwdl outputs RUN --to results
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.units import show_size

    opened = open_run(run)
    if to is not None:
        collected = opened.collect(to, link=link)
        show_json(collected.outputs)
        present = f"; {collected.present:,} had been gathered before" * bool(collected.present)
        say(f"Gathered {_files(collected.files)} ({show_size(collected.size)}) in {to}{present}")
    elif link:
        raise BadInput("--link goes with --to DIR")
    else:
        try:
            write_json_file(opened.folder.outputs)
        except FileNotFoundError:
            show_json(opened.outputs())


def clean(
    run: options.RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say how much; remove nothing.")] = False,
) -> None:
    """Free the intermediate files of a run that has ended.

    Inputs, final outputs, logs and records stay. So does all that `resubmit` needs of a failed run.

    \b
    Example:
      hpcwdl clean RUN --dry-run
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.units import show_size

    cleaned = open_run(run).clean(dry_run=dry_run)
    show(f"{'Would free' if dry_run else 'Freed'} {show_size(cleaned.size)} in {_files(cleaned.files)}")
    if cleaned.problems:
        say("\n".join(["error: some files could not be removed:", *cleaned.problems[:PROBLEMS_SHOWN]]))
        raise typer.Exit(1)


def _files(count: int) -> str:
    return f"{count:,} file{'s' * (count != 1)}"


def debug(
    run: options.RunName,
    key: Annotated[
        str | None,
        typer.Argument(
            metavar="[KEY]", help="A shard: wf.align[17], align[17] or 17. Default: a failed one."
        ),
    ] = None,
    shell: Annotated[
        bool, typer.Option("--shell", help="Open a shell where the command would run, in its container.")
    ] = False,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help="The scratch folder, new or empty. Default: a temporary one."
        ),
    ] = None,
) -> None:
    """Run one shard again by hand, or open a shell in its place.

    It runs on this machine, in a scratch folder, with the shard's inputs and image. The run is not changed
    and nothing is delivered. Prints the shard's outputs if it succeeds.

    \b
    Examples:
      hpcwdl debug RUN 'wf.align[17]'
      srun -c 8 --mem 16G --pty hpcwdl debug RUN 17 --shell
    """
    from hpcwdl.api.run import open_run
    from hpcwdl.cli.log_printer import LogPrinter

    with closing(LogPrinter(sys.stderr)) as printer:
        trial = open_run(run).debug(key, shell=shell, dir=folder, notify=say, watch=printer.print)
    if trial.failure:
        say(f"\n{trial.key} failed with {trial.failure.error_type.value}: {trial.failure.reason}")
    elif not shell:
        show_json(trial.outputs)
    say(f"Its files are in {trial.folder}")
    raise typer.Exit(1 if trial.failure else 0)
