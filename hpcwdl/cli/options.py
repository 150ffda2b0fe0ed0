"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hpcwdl.cli.terminal import show_log
from hpcwdl.errors import BadInput

_TAKE_ONE_FILE = ("inputs", "rows", "partials", "site", "workflow_options")  # a second would replace it
_SBATCH_RESOURCES = ("--mem", "--memory", "--mem-per-cpu", "-c", "--cpus-per-task", "--gres", "--gpus")


class Subcommand(TyperCommand):
    """A subcommand that explains sbatch's options for resources, and refuses a second file for an option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        unknown = [name for word in args if (name := word.partition("=")[0]) in _SBATCH_RESOURCES]
        if unknown and self.name == "submit" and not ctx.resilient_parsing:
            raise BadInput(
                f"submit has no {unknown[0]}, since each task asks for its own resources. Edit the task, "
                'or set them in a --site file, like memory = "8G" and cpu = 4 under [tasks.NAME]'
            )
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.name in _TAKE_ONE_FILE and given.count(option) > 1 and not ctx.resilient_parsing:
                raise BadInput(f"{option.opts[0]} is given twice, but takes one file; merge them")
        return super().parse_args(ctx, args)


def _complete_run(incomplete: str) -> list[str]:
    from hpcwdl.store.registry import registered

    # With no id to offer, the shell falls back on file names.
    runs = registered().items()
    return sorted(name for name, run in runs if name.startswith(incomplete) and os.path.exists(run.info))


RunName = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUN]",
        help="A run's folder, its id, or the id's start or last part. Default: your newest run.",
        autocompletion=_complete_run,
    ),
]
Reuse = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RUN",
        help="Reuse an earlier run's finished shards where task, inputs and image are unchanged. "
        "Repeat it for several runs, or give `all` for all of yours.",
        autocompletion=_complete_run,
    ),
]
Inputs = Annotated[
    Path | None, typer.Option("--inputs", "-i", metavar="FILE", help="Inputs as JSON or YAML.")
]
Imports = Annotated[
    list[Path] | None,
    typer.Option(metavar="ZIP_OR_DIR", help="Where else WDL imports are looked for. Repeatable."),
]
WorkflowOptions = Annotated[
    Path | None, typer.Option("--options", metavar="FILE", help="Cromwell's workflow options, as JSON.")
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="Use this task rather than the workflow.")]
SiteFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A file of settings; it wins over the others.")
]
Partition = Annotated[
    str | None, typer.Option(metavar="NAME", help="The Slurm partition; '' leaves it to Slurm.")
]
Account = Annotated[str | None, typer.Option(metavar="NAME", help="The Slurm account.")]
Qos = Annotated[str | None, typer.Option(metavar="NAME", help="The Slurm quality of service.")]
Reservation = Annotated[str | None, typer.Option(metavar="NAME", help="The Slurm reservation to run in.")]
Clusters = Annotated[
    str | None, typer.Option(metavar="NAME", help="The Slurm cluster, if not the default one.")
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Stay until the end, then print the outputs or the failures.")
]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", callback=show_log, help="Show each Slurm command and decision, as in engine.log."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def split_words(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The files and the NAME=VALUE pairs among submit's arguments."""
    files: list[str] = []
    assignments: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and name) or "/" in name or os.path.isfile(word):
            files.append(word)
        elif name in assignments:
            raise BadInput(f'{name} is given twice; write an array as {name}=\'["a", "b"]\'')
        else:
            assignments[name] = value
    if not files:
        raise BadInput("name the file to run: hpcwdl submit FILE [NAME=VALUE ...]")
    return files, assignments
