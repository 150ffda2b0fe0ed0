"""Opening the run that a command names, or by default the user's newest."""

from typing import TYPE_CHECKING, Annotated

import typer

from hpcwdl.cli.terminal import say

if TYPE_CHECKING:
    from hpcwdl.api.run import Run

ShardName = Annotated[
    str | None,
    typer.Argument(
        metavar="[KEY]",
        help="A shard or a sample: wf.align[17], align[17], 17, S07 or align[S07]. Default: one that failed.",
    ),
]


def open_named(name: str | None) -> "Run":
    """Open the run of this name. With none, open the newest and say which that is."""
    from hpcwdl.api.run import open_run

    run = open_run(name)
    if name is None:
        say(f"Taking your newest run, {run.id}")
    return run


def open_with_key(name: str | None, key: str | None) -> tuple["Run", str | None]:
    """The run and the key of `logs` or `debug`. A single word that names no run is a key in the newest."""
    from hpcwdl.errors import BadInput
    from hpcwdl.report.keys import select
    from hpcwdl.store.reader import RunReader
    from hpcwdl.store.registry import NoSuchRun, newest

    try:
        return open_named(name), key
    except NoSuchRun as no_run:
        if key is not None or not name:
            raise
        try:
            select(name, run := newest(), RunReader(run).state)
        except BadInput:
            raise no_run from None
        return open_named(None), name
