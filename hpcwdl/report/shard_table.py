"""The report's table of attempts, each with its command."""

from collections.abc import Sequence
from heapq import nsmallest

from msgspec import Struct

from hpcwdl.report.safe_text import without_secrets
from hpcwdl.report.secrets import RunSecrets
from hpcwdl.report.trace import TraceRow
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import shards_in

MOST_ROWS = 2000
_COMMAND_CHARACTERS = 6000
_ALL_COMMANDS_CHARACTERS = 3_000_000
_PRESSING = ("failed", "running", "succeeded")


class TableRow(Struct):
    """An attempt as the table shows it."""

    attempt: TraceRow
    command: str


def table_rows(run: RunFolder, rows: Sequence[TraceRow], secrets: RunSecrets) -> list[TableRow]:
    """Of a large run: the failed, then the running, then the slowest."""

    def rank(number: int) -> tuple[int, float]:
        row = rows[number]
        return _PRESSING.index(row.outcome) if row.outcome in _PRESSING else len(_PRESSING), -(
            row.seconds or 0
        )

    shown = [rows[number] for number in sorted(nsmallest(MOST_ROWS, range(len(rows)), key=rank))]
    shards = shards_in(run, {row.key for row in shown if row.folder})
    longest = min(_COMMAND_CHARACTERS, _ALL_COMMANDS_CHARACTERS // max(1, len(shown)))
    table = []
    for row in shown:
        command = ""
        if row.folder and (shard := shards.get(row.key)):
            # Secrets are hidden before the cut, which could leave half of one.
            command = without_secrets(secrets.command(shard, row.folder), secrets.of(shard)).strip("\n")
        table.append(TableRow(row, command[:longest] + "\n..." * (len(command) > longest)))
    return table
