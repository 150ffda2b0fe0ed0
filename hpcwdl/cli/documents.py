"""The commands that work on a document without running it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hpcwdl.cli import options
from hpcwdl.cli.terminal import say, show, show_json
from hpcwdl.errors import BadInput


def check(
    files: Annotated[list[str], typer.Argument(metavar="FILE ...", help="WDL, TES or Tibanna documents.")],
    template: Annotated[bool, typer.Option("--template", help="Print an inputs file to fill in.")] = False,
    optional: Annotated[
        bool, typer.Option("--optional", help="With --template: show the optional inputs too, as comments.")
    ] = False,
    task: options.Task = None,
    imports: options.Imports = None,
    site: options.SiteFile = None,
) -> None:
    """Look for mistakes in WDL, TES or Tibanna files.

    \b
    Examples:
      hpcwdl check pipeline.wdl tasks/*.wdl
      hpcwdl check pipeline.wdl --template > inputs.json
    """
    from hpcwdl.api import documents

    if template and len(files) > 1:
        raise BadInput("--template takes one file")
    if template:
        return show_json(documents.template(files[0], task, optional=optional, imports=imports))
    if optional:
        raise BadInput("--optional goes with --template")
    if task:
        raise BadInput("--task goes with --template; without it, every task is checked")
    all_valid = True
    for file in files:
        try:
            show(f"{file}: {documents.check(file, imports=imports, site=site, notify=say)}")
        except BadInput as error:
            say(f"error: {error}")
            all_valid = False
    raise typer.Exit(0 if all_valid else 2)


def pull(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE [NAME=VALUE ...]", help="A WDL, TES or Tibanna document; then any inputs."
        ),
    ],
    inputs: options.Inputs = None,
    task: options.Task = None,
    imports: options.Imports = None,
    workflow_options: options.WorkflowOptions = None,
    rows: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="A table, for the URLs in its rows.")
    ] = None,
    site: options.SiteFile = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Pull images again even if they are in the cache.")
    ] = False,
) -> None:
    """Fetch a document's container images and URLs ahead of time.

    Prints the name of each, and its local copy.

    \b
    Examples:
      hpcwdl pull pipeline.wdl -i inputs.json
      hpcwdl pull pipeline.wdl --refresh
    """
    from hpcwdl.api import documents
    from hpcwdl.cli.progress import progress_display

    files, assignments = options.split_words(words)
    if len(files) != 1:
        raise BadInput("pull takes one document; give inputs with -i FILE or NAME=VALUE")
    choices: dict[str, Any] = {"assignments": assignments, "task": task, "rows": rows, "site": site}
    with progress_display() as progress:
        pulled = documents.pull(
            files[0],
            inputs,
            **choices,
            imports=imports,
            options=workflow_options,
            refresh=refresh,
            notify=progress.notify,
            watch=progress.watch_fetching,
        )
    for each in pulled:
        show(f"{each.reference}\t{each.path}")
