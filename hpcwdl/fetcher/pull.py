"""`hpcwdl pull`: filling the caches of images and files before any run."""

import os
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hpcwdl.containers.images import ImageStore
from hpcwdl.containers.runtime import find_runtime
from hpcwdl.errors import Problems
from hpcwdl.fetcher.pool import TransferPool, download_cache
from hpcwdl.frontend import Notify
from hpcwdl.site.lookup import node_settings
from hpcwdl.site.settings import Site
from hpcwdl.transfer import fetch
from hpcwdl.transfer.lists import Fetching, Outcome, Transfer
from hpcwdl.transfer.remote import Remote
from hpcwdl.transfer.resume import Meter


class Pulled(Struct, frozen=True):
    """An image or a URL's content, as it lies in a cache."""

    reference: str  # without secrets
    path: str
    kind: Literal["image", "file"]


def pull_all(
    transfers: Sequence[Transfer],
    site: Site,
    notify: Notify,
    watch: Callable[[Fetching], None] | None,
    *,
    refresh: bool,
) -> list[Pulled]:
    """Tries them all before it raises BadInput for those that failed."""
    pulled: dict[Transfer, Pulled] = {}
    problems, cache = Problems(), download_cache(site)

    def fetch_file(transfer: Transfer, remote: Remote, meter: Meter) -> None:
        pulled[transfer] = Pulled(transfer.shown, fetch.pull(remote, cache, meter), "file")

    def report(transfer: Transfer, outcome: Outcome) -> None:
        if outcome.failure:
            problems.add(outcome.failure)
        elif outcome.image:
            pulled[transfer] = Pulled(outcome.image.reference, outcome.image.path, "image")

    settings, node = site.containers, node_settings(site, os.environ.get("SLURM_JOB_PARTITION", ""))
    if any(transfer.kind == "image" for transfer in transfers):
        runtime = find_runtime(node.runtime, os.environ, node.setup, node.modules)
        settings = replace(settings, runtime=runtime or settings.runtime)
    images = ImageStore(settings, os.environ, notify, refresh=refresh)
    with TransferPool(transfers, site.transfers.at_once, fetch_file, images, report) as pool:
        pool.wait(watch)
    problems.raise_any()
    return [pulled[transfer] for transfer in transfers]
