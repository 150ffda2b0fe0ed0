"""Working through a list of transfers, several at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence

from hpcwdl import timing
from hpcwdl.containers.images import ImageStore
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image
from hpcwdl.site.lookup import cache_folder
from hpcwdl.site.settings import Site
from hpcwdl.transfer.lists import ActiveTransfer, Fetching, Outcome, Transfer
from hpcwdl.transfer.opening import open_remote
from hpcwdl.transfer.remote import Outages, Remote
from hpcwdl.transfer.resume import Meter
from hpcwdl.transfer.urls import Outage, redact

_PULLS_AT_ONCE = 2  # each keeps several CPUs busy
_LONGEST_NAME = 100

FetchFile = Callable[[Transfer, Remote, Meter], object]
Report = Callable[[Transfer, Outcome], None]


def download_cache(site: Site) -> str:
    """Where `pull` puts files."""
    return cache_folder(site.transfers.cache, "downloads", os.environ)


class TransferPool:
    """Carries out transfers in threads, from the moment it is made. The process may exit at any time."""

    def __init__(
        self,
        transfers: Sequence[Transfer],
        at_once: int,
        fetch_file: FetchFile,
        images: ImageStore | None,
        report: Report,
    ) -> None:
        """`report` is given each outcome, one at a time."""
        self._fetch_file, self._images, self._report = fetch_file, images, report
        self._total, self._finished = len(transfers), 0
        self._outages = Outages()
        self._active: dict[Transfer, Meter] = {}
        self._reporting = threading.Lock()
        self._crash: BaseException | None = None
        self._ended = threading.Event()
        pulls = deque(each for each in transfers if each.kind == "image")
        files = deque(each for each in transfers if each.kind != "image")
        for queue, most in ((pulls, min(at_once, _PULLS_AT_ONCE)), (files, at_once)):
            for _ in range(min(most, len(queue))):
                threading.Thread(target=self._work_through, args=(queue,), daemon=True).start()

    def has_ended(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for all transfers to end. Raises what a thread has raised."""
        ended = not self._total or self._ended.wait(timeout)
        if self._crash:
            raise self._crash
        return ended

    def wait(self, watch: Callable[[Fetching], None] | None) -> None:
        while not self.has_ended(timing.FETCHER_BEAT):
            if watch:
                watch(self.fetching())

    def __enter__(self) -> "TransferPool":
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the transfers. No more are begun or reported."""
        with self._reporting:
            self._ended.set()
        for meter in list(self._active.values()):
            meter.is_stopped = True
        if self._images:
            self._images.stop()

    def fetching(self) -> Fetching:
        active = [
            ActiveTransfer(_short_name(each), *meter.read()) for each, meter in list(self._active.items())
        ]
        return Fetching(self._total, self._finished, active)

    def _work_through(self, queue: deque[Transfer]) -> None:
        try:
            while not self._ended.is_set():
                try:
                    transfer = queue.popleft()
                except IndexError:
                    return
                self._active[transfer] = Meter()
                outcome = self._carry_out(transfer)
                with self._reporting:
                    del self._active[transfer]
                    if not self._ended.is_set():
                        self._report(transfer, outcome)
                        self._finished += 1
                    if self._finished == self._total:
                        self._ended.set()
        except BaseException as error:  # the main thread raises it
            self._crash = error
            self._ended.set()

    def _carry_out(self, transfer: Transfer) -> Outcome:
        image: Image | None = None
        try:
            if transfer.kind == "image":
                assert self._images
                image = self._images.obtain(transfer.names)
            else:
                remote = open_remote(transfer.names[0], transfer.profile, self._outages)
                self._fetch_file(transfer, remote, self._active[transfer])
        except Outage as outage:
            where = "" if outage.answered else f" (tried from {os.uname().nodename})"
            return Outcome(transfer.id, f"{outage}{where}", final=outage.answered)
        except HpcwdlError as error:
            return Outcome(transfer.id, str(error))
        return Outcome(transfer.id, image=image)


def _short_name(transfer: Transfer) -> str:
    shown = redact(transfer.names[0]).rstrip("/")
    return (shown if transfer.kind == "image" else shown.rpartition("/")[2])[-_LONGEST_NAME:]
