"""Bringing a run's downloads up to date, before `resubmit` looks for what has changed."""

import os

from hpcwdl import timing
from hpcwdl.containers.images import ImageStore
from hpcwdl.fetcher.work import Work
from hpcwdl.frontend import Notify
from hpcwdl.site.settings import Site
from hpcwdl.transfer.downloads import all_downloads
from hpcwdl.transfer.fetch import renew
from hpcwdl.transfer.lists import Outcome, Transfer
from hpcwdl.transfer.remote import Remote
from hpcwdl.transfer.resume import Meter


def fetch_changed(downloads_folder: str, site: Site, notify: Notify, *, missing_too: bool) -> None:
    """Fetch again each download whose URL now has another content. One that is out of reach stays."""
    known = {Transfer("file", (each.url,), each.profile): each for each in all_downloads(downloads_folder)}

    def fetch_file(transfer: Transfer, remote: Remote, meter: Meter) -> None:
        if renew(remote, downloads_folder, known[transfer], meter, missing_too=missing_too):
            notify(f"{transfer.shown} has changed, and was fetched again")

    def report(transfer: Transfer, outcome: Outcome) -> None:
        if outcome.failure:
            notify(f"{outcome.failure}; the run goes on with what it fetched before")

    images = ImageStore(site.containers, os.environ, notify)
    with Work(list(known), site.transfers.at_once, fetch_file, images, report) as work:
        while not work.has_ended(timing.FETCHER_BEAT):
            continue
