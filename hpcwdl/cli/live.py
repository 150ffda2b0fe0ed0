"""Progress bars for a terminal. Users' text only ever enters as Text, which Rich does not read as markup."""

from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from hpcwdl.report.safe_text import one_line, printable
from hpcwdl.report.status import CallStatus, Status
from hpcwdl.report.status_text import (
    TRANSFERS_SHOWN,
    bytes_fetched,
    call_phrases,
    fetching_lines,
    headline,
    remarks,
)
from hpcwdl.transfer.lists import Fetching

_STATE_STYLES = {"running": "bold", "succeeded": "bold green", "failed": "bold red", "cancelled": "bold"}
_COUNT_STYLES = {"running": "cyan", "failed": "red", "retried": "yellow"}
_BAR_WIDTHS = (8, 28)


class LiveProgress:
    """Shows a run's progress as bars that are redrawn in a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def watch(self, status: Status) -> None:
        # The terminal may be gone, and the run should still be moved on.
        with suppress(OSError):
            if status.state != "running":
                self._live.stop()
                self._console.print(Group(*_calls(status, self._console, fit=False)))
                return
            calls = _calls(status, self._console, fit=True)
            self._draw(_headline(status), *calls, *_transfers(status.fetching), *_remarks(status))

    def watch_fetching(self, fetching: Fetching) -> None:
        with suppress(OSError):
            self._draw(*_transfers(fetching))

    def _draw(self, *parts: RenderableType) -> None:
        self._live.update(Group(*parts))
        self._live.start()
        self._console.show_cursor()  # a killed process would leave it hidden
        self._live.refresh()

    def notify(self, message: str) -> None:
        with suppress(OSError):
            self._console.print(Text(printable(message)), soft_wrap=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


def print_status(status: Status) -> None:
    console = Console()
    calls = _calls(status, console, fit=False)
    console.print(Group(_headline(status), *calls, *_transfers(status.fetching), *_remarks(status)))
    console.print(Text(printable(f"Folder: {status.folder}"), "dim"), soft_wrap=True)


def _headline(status: Status) -> Text:
    return Text(one_line(headline(status)), _STATE_STYLES[status.state])


def _remarks(status: Status) -> list[Text]:
    return [Text(remark, "yellow") for remark in remarks(status)]


def _calls(status: Status, console: Console, *, fit: bool) -> list[RenderableType]:
    """A row for each call. With `fit`, only as many as the screen has room for, the active ones first."""
    calls = status.calls
    room = max(3, console.height - 8) if fit else len(calls)
    busiest_first = sorted(calls, key=lambda call: (not call.running, not call.failed, not call.waiting))
    kept = {call.name for call in busiest_first[:room]}
    least, most = _BAR_WIDTHS
    bar_width = min(most, max(least, console.width - 56 - max((len(name) for name in kept), default=0)))
    table = Table.grid(
        Column(overflow="fold"), Column(), Column(justify="right", no_wrap=True), Column(), padding=(0, 2)
    )
    for call in calls:
        if call.name in kept:
            done = Text(f"{call.succeeded:,}/{call.total:,}")
            name = Text(f"  {one_line(call.name)}")
            table.add_row(name, _bar(call, bar_width), done, _counts(call))
    reasons = dict.fromkeys(reason for call in calls for reason in call.waiting_for)
    notes = [f"  and {len(calls) - room} more calls"] * (len(calls) > room)
    notes += [f"Pending: {one_line(reason)}" for reason in reasons]
    return [table, *(Text(note, "dim") for note in notes)]


def _transfers(fetching: Fetching | None) -> list[RenderableType]:
    if not fetching:
        return []
    table = Table.grid(Column(overflow="fold"), Column(), Column(no_wrap=True), padding=(0, 2))
    for each in fetching.active[:TRANSFERS_SHOWN]:
        bar = ProgressBar(each.size, each.done, _BAR_WIDTHS[1], complete_style="cyan")  # no size: it pulses
        table.add_row(Text(f"  {one_line(each.name)}"), bar, Text(bytes_fetched(each)))
    return [Text(fetching_lines(fetching)[0]), table]


def _bar(call: CallStatus, width: int) -> ProgressBar:
    colour = "red" if call.failed > call.cancelled else "cyan"
    return ProgressBar(call.total or 1, call.succeeded, width, complete_style=colour, finished_style="green")


def _counts(call: CallStatus) -> Text:
    phrases = call_phrases(call).items()
    return Text(", ").join(Text(phrase, _COUNT_STYLES.get(word, "")) for word, phrase in phrases)
