"""The commands that work with a run's files: gather them, free them, or try a shard again beside them."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcwdl.cli import options
from hpcwdl.cli.choosing_run import ShardName, open_named, open_with_key
from hpcwdl.cli.terminal import say, show, show_json, write_json_file
from hpcwdl.errors import PROBLEMS_SHOWN, BadInput

if TYPE_CHECKING:
    from hpcwdl.api.run import Run


def outputs(
    run: options.RunName = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the output files to DIR/OUTPUT/, and print their new paths."),
    ] = None,
    link: Annotated[
        bool, typer.Option("--link", help="With --to, make hard links where the disk allows.")
    ] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="What has finished so far, also of a running or failed run.")
    ] = False,
    by_label: Annotated[
        bool, typer.Option("--by-label", help="With --to, make a folder for each sample, and manifest.tsv.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="With --by-label, replace the files there that differ.")
    ] = False,
) -> None:
    """Print a run's outputs as JSON, or copy its output files.

    Without --partial, the exit status is 1 unless the run has succeeded. No file is overwritten unasked.

    \b
    Examples:
      hpcwdl outputs RUN
      hpcwdl outputs RUN --to results
      hpcwdl outputs RUN --partial --to results --by-label
    """
    from hpcwdl.report.safe_text import show_labels
    from hpcwdl.units import show_size

    if to is None and (link or by_label or overwrite):
        raise BadInput(
            f"{'--link' if link else '--by-label' if by_label else '--overwrite'} goes with --to DIR"
        )
    opened = open_named(run)
    if to is not None:
        collected = opened.collect(to, link=link, partial=partial, by_label=by_label, overwrite=overwrite)
        show_json(collected.outputs)
        present = f"; {collected.present:,} had been gathered before" * bool(collected.present)
        say(f"Gathered {_files(collected.files)} ({show_size(collected.size)}) in {to}{present}")
        if collected.unfinished:
            say(f"Not finished, so their files are not all there: {show_labels(collected.unfinished)}")
    elif opened.info.folder == opened.path and os.path.exists(opened.folder.outputs):
        write_json_file(opened.folder.outputs)
    else:
        show_json(opened.outputs(partial=partial))


def clean(
    run: options.RunName = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say how much it would free.")] = False,
) -> None:
    """Delete the intermediate files of a run that has ended.

    Inputs, final outputs, logs and records stay. So does all that `resubmit` needs of a failed run.
    Without RUN, it asks before it cleans your newest run.

    \b
    Example:
      hpcwdl clean RUN --dry-run
    """
    from hpcwdl.units import show_size

    opened = open_named(run)
    if run is None and not dry_run:
        _confirm_cleaning(opened)
    cleaned = opened.clean(dry_run=dry_run)
    show(f"{'Would free' if dry_run else 'Freed'} {show_size(cleaned.size)} in {_files(cleaned.files)}")
    if cleaned.problems:
        say("\n".join(["error: some files could not be removed:", *cleaned.problems[:PROBLEMS_SHOWN]]))
        raise typer.Exit(1)


def _confirm_cleaning(run: "Run") -> None:
    """The newest run may not be the one that the user means, and deleting cannot be undone."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise BadInput(f"clean deletes files, so name the run: hpcwdl clean {run.id}")
    say(f"Delete the intermediate files in {run.path}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        say("Nothing was deleted")
        raise typer.Exit(1)


def _files(count: int) -> str:
    return f"{count:,} file{'s' * (count != 1)}"


def debug(
    run: options.RunName = None,
    key: ShardName = None,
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
    """Try one shard again on this machine, or open a shell with its inputs.

    It runs in a scratch folder, with the shard's inputs and image. The run is not changed
    and nothing is delivered. Prints the shard's outputs if it succeeds.

    \b
    Examples:
      hpcwdl debug RUN 'wf.align[17]'
      srun -c 8 --mem 16G --pty hpcwdl debug RUN 17 --shell
    """
    from hpcwdl.cli.log_printer import LogPrinter

    opened, key = open_with_key(run, key)
    with closing(LogPrinter(sys.stderr)) as printer:
        trial = opened.debug(key, shell=shell, dir=folder, notify=say, watch=printer.print)
    if trial.failure:
        say(f"\n{trial.key} failed with {trial.failure.error_type.value}: {trial.failure.reason}")
    elif not shell:
        show_json(trial.outputs)
    say(f"Its files are in {trial.folder}")
    raise typer.Exit(1 if trial.failure else 0)
