"""Catching a mistyped or expired URL before anything is submitted."""

from collections.abc import Sequence

from hpcwdl import timing
from hpcwdl.errors import Problems
from hpcwdl.fetcher.pool import TransferPool
from hpcwdl.site.settings import Site
from hpcwdl.transfer.lists import Transfer, files_at
from hpcwdl.transfer.remote import Remote
from hpcwdl.transfer.resume import Meter
from hpcwdl.transfer.urls import Refusal

_MOST_URLS_CHECKED = 200


def require_urls(inputs: Sequence[tuple[str, str]], site: Site) -> None:
    """Check pairs of an input's name and a URL. Raises BadInput for those that a server refuses at once."""
    names, refusals = {url: name for name, url in inputs[:_MOST_URLS_CHECKED]}, dict[str, str]()

    def check(transfer: Transfer, remote: Remote, meter: Meter) -> None:
        remote.retries = False
        try:
            remote.check_access()
        except Refusal as refusal:
            refusals[transfer.names[0]] = str(refusal)

    transfers = files_at((url, None) for url in names)
    with TransferPool(transfers, site.transfers.at_once, check, None, lambda *_: None) as pool:
        pool.has_ended(timing.URLS_LOOKED_AT)
    problems = Problems()
    for url in (url for url in names if url in refusals):
        problems.add(f"input {names[url]}: {refusals[url]}")
    problems.raise_any()
