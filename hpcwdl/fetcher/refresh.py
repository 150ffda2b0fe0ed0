"""Bringing a run's downloads up to date, before `resubmit` looks for what has changed."""

from collections import Counter
from collections.abc import Callable

from hpcwdl.errors import PROBLEMS_SHOWN
from hpcwdl.fetcher.pool import TransferPool
from hpcwdl.frontend import Notify
from hpcwdl.site.settings import Site
from hpcwdl.transfer.downloads import all_downloads
from hpcwdl.transfer.fetch import renew
from hpcwdl.transfer.lists import Fetching, Outcome, Transfer
from hpcwdl.transfer.remote import Remote
from hpcwdl.transfer.resume import Meter


def fetch_changed(
    downloads_folder: str,
    site: Site,
    notify: Notify,
    watch: Callable[[Fetching], None] | None,
    *,
    missing_too: bool,
) -> None:
    """Fetch again each download whose URL now has another content. One that is out of reach stays."""
    known = {Transfer("file", (each.url,), each.profile): each for each in all_downloads(downloads_folder)}
    counts = Counter[str]()

    def notify_first_few(message: str, summary: str) -> None:
        counts[summary] += 1
        if counts[summary] <= PROBLEMS_SHOWN:
            notify(message)

    def fetch_file(transfer: Transfer, remote: Remote, meter: Meter) -> None:
        if renew(remote, downloads_folder, known[transfer], meter, missing_too=missing_too):
            notify_first_few(f"{transfer.shown} has changed, and was fetched again", "were fetched again")

    def report(transfer: Transfer, outcome: Outcome) -> None:
        if outcome.failure:
            notify_first_few(
                f"{outcome.failure}; the run goes on with what it fetched before", "could not be checked"
            )

    with TransferPool(list(known), site.transfers.at_once, fetch_file, None, report) as pool:
        pool.wait(watch)
    for summary, count in counts.items():
        if count > PROBLEMS_SHOWN:
            notify(f"{count:,} URLs {summary} in all")
