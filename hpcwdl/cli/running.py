"""The commands that start, follow and stop runs."""

import os
import shlex
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcwdl.cli import options
from hpcwdl.cli.choosing_run import open_named
from hpcwdl.cli.terminal import say, show, show_path, write_json_file
from hpcwdl.errors import BadInput

if TYPE_CHECKING:
    from hpcwdl.api.run import Run
    from hpcwdl.report.status import Status

_CAUSES_SHOWN = 3


class ExecutorChoice(str, Enum):
    """The values of `--executor`."""

    SLURM = "slurm"
    LOCAL = "local"


def submit(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE [NAME=VALUE ...]",
            help="WDL, a TES task or batch, or Tibanna job descriptions; then any inputs.",
        ),
    ],
    inputs: options.Inputs = None,
    task: options.Task = None,
    imports: options.Imports = None,
    workflow_options: options.WorkflowOptions = None,
    rows: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE", help="Run once for each row of a sample sheet: CSV, TSV, Excel or JSON."
        ),
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column that names each sample. Default: sample, name, id or the like.",
        ),
    ] = None,
    once: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CALL", help="With --rows: run this workflow step only once, for all rows. Repeatable."
        ),
    ] = None,
    repeat: Annotated[int | None, typer.Option(metavar="N", help="Run a TES template N times.")] = None,
    partials: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run a TES template once for each partial task.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="RUN", help="The run's folder, new or empty. Default: one under hpcwdl-runs/."
        ),
    ] = None,
    wait: options.Wait = False,
    executor: Annotated[
        ExecutorChoice | None,
        typer.Option(help="Run on Slurm or on this machine. Default: Slurm if sbatch is found."),
    ] = None,
    no_container: Annotated[bool, typer.Option("--no-container", help="Ignore the tasks' images.")] = False,
    site: options.SiteFile = None,
    partition: options.Partition = None,
    account: options.Account = None,
    qos: options.Qos = None,
    reservation: options.Reservation = None,
    clusters: options.Clusters = None,
    time: Annotated[
        str | None, typer.Option(metavar="SPAN", help="The time limit of tasks that give none, like 2h.")
    ] = None,
    max_parallel: Annotated[
        int | None, typer.Option(metavar="N", help="Run at most N shards at a time.")
    ] = None,
    reuse: options.Reuse = None,
    publish: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Copy each sample's outputs to DIR/LABEL/ as soon as it has finished."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="With --publish, replace the files there that differ.")
    ] = False,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Cancel the rest at the first failure.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the sbatch commands and scripts; submit nothing.")
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Start a run and print its folder.

    Each execution of a task is called a shard, and shards are submitted as job arrays. A Slurm run goes on by
    itself, even after Ctrl-C or logging out.

    \b
    Examples:
      hpcwdl submit pipeline.wdl -i inputs.json
      hpcwdl submit align.wdl reference=ref.fa --rows samples.csv --wait
      hpcwdl submit task.json --repeat 100 --max-parallel 10
    """
    from hpcwdl.api import submit as api
    from hpcwdl.cli.progress import progress_display

    files, assignments = options.split_words(words)
    choices: dict[str, Any] = {
        "assignments": assignments,
        "task": task,
        "imports": imports,
        "options": workflow_options,
        "rows": rows,
        "label": label,
        "once": once,
        "repeat": repeat,
        "partials": partials,
        "dir": folder,
        "executor": executor.value if executor else None,
        "containers": not no_container,
        "site": site,
        "partition": partition,
        "account": account,
        "qos": qos,
        "reservation": reservation,
        "clusters": clusters,
        "time": time,
        "max_parallel": max_parallel,
        "reuse": reuse,
        "publish": publish,
        "overwrite": overwrite,
        "fail_fast": fail_fast,
    }
    if dry_run:
        for script in api.dry_run(files, inputs, **choices, notify=say):
            show(f"{shlex.join(script.command)}\n{script.text}")
    elif wait:
        with progress_display() as progress:
            run = api.submit(
                files, inputs, **choices, wait=True, watch=progress.watch, notify=progress.notify
            )
            progress.watch(status := run.status())
        _print_result(run, status)
    else:
        with progress_display() as progress:
            run = api.submit(files, inputs, **choices, watch=progress.watch, notify=progress.notify)
        _print_folder(run)


def wait(run: options.RunName = None, verbose: options.Verbose = False) -> None:
    """Follow a run to its end.

    Prints the outputs as JSON. If the run fails, it says why, and a pipe or a file gets the error JSON.

    \b
    Example:
      hpcwdl wait RUN > outputs.json
    """
    from hpcwdl.cli.progress import progress_display

    opened = open_named(run)
    with progress_display() as progress:
        progress.watch(status := opened.wait(watch=progress.watch, notify=progress.notify))
    _print_result(opened, status)


def _print_folder(run: "Run") -> None:
    """Print the folder of a run that goes on by itself, unless it has failed already."""
    show_path(str(run.path))
    if os.path.exists(run.folder.error):
        _say_outcome(run, run.status())
        raise typer.Exit(1)


def _print_result(run: "Run", status: "Status") -> None:
    """Print the outputs JSON or the error JSON, and exit. A terminal gets the errors only in words."""
    succeeded = status.state == "succeeded"
    try:
        if succeeded or not sys.stdout.isatty():
            write_json_file(run.folder.outputs if succeeded else run.folder.error)
    finally:
        _say_outcome(run, status)
    raise typer.Exit(0 if succeeded else 1)


def _say_outcome(run: "Run", status: "Status") -> None:
    from hpcwdl.report.explanations import explain_failures
    from hpcwdl.report.status_text import headline

    if status.state == "succeeded":
        say(headline(status))
    else:
        why = explain_failures(run.folder, run.info, run.look().state, _CAUSES_SHOWN)
        say(f"{headline(status)}: {why}")


def resubmit(
    run: options.RunName = None,
    every: Annotated[
        bool,
        typer.Option(
            "--all", help="For cron: submit what your unfinished runs need next. Skips failed runs."
        ),
    ] = False,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory for the shards that run again, like 16G.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="SPAN", help="Their time limit, like 4h.")] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="SHARDS", help="Only these indexes, labels or keys, like 3,7-9 or S07,S12."),
    ] = None,
    keep_finished: Annotated[
        bool,
        typer.Option("--keep-finished", help="Keep finished shards even if their input files have changed."),
    ] = False,
    wait: options.Wait = False,
    site: options.SiteFile = None,
    partition: options.Partition = None,
    account: options.Account = None,
    qos: options.Qos = None,
    reservation: options.Reservation = None,
    verbose: options.Verbose = False,
) -> None:
    """Run the failed and cancelled shards again.

    Then the rest of the workflow follows. Shards that succeeded are kept, unless their inputs have changed.

    \b
    Examples:
      hpcwdl resubmit RUN --memory 16G --wait
      hpcwdl resubmit RUN --only 3,7-9
      hpcwdl resubmit --all
    """
    choices: dict[str, Any] = {"memory": memory, "time": time, "only": only, "site": site}
    choices |= {"partition": partition, "account": account, "qos": qos, "reservation": reservation}
    if every and (run or wait or keep_finished or any(choice is not None for choice in choices.values())):
        raise BadInput("--all takes no run and no other option")
    if every:
        return _resubmit_all()

    from hpcwdl.cli.progress import progress_display

    opened, choices["keep_finished"] = open_named(run), keep_finished
    if wait:
        with progress_display() as progress:
            opened.resubmit(**choices, wait=True, watch=progress.watch, notify=progress.notify)
            progress.watch(status := opened.status())
        return _print_result(opened, status)
    with progress_display() as progress:
        opened.resubmit(**choices, watch=progress.watch, notify=progress.notify)
    return _print_folder(opened)


def _resubmit_all() -> None:
    from hpcwdl.api.cron import resubmit_all

    if problems := resubmit_all():
        say("\n".join(problems))
        raise typer.Exit(1)


def cancel(run: options.RunName = None, verbose: options.Verbose = False) -> None:
    """Stop every job of a run.

    What has finished is kept, and `hpcwdl resubmit` continues the run.

    \b
    Example:
      hpcwdl cancel RUN
    """
    from hpcwdl.report.status_text import headline

    try:
        found = open_named(run)
    except BadInput:
        from hpcwdl.api.run import cancel_deleted

        if not (run and (done := cancel_deleted(run))):
            raise
        return say(done)
    return say(headline(found.cancel(notify=say)))
