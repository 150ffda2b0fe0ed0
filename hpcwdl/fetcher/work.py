"""Working through a list of transfers, several at once."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from hpcwdl.containers.images import ImageStore
from hpcwdl.errors import HpcwdlError
from hpcwdl.model import Image
from hpcwdl.site.settings import Site
from hpcwdl.transfer.lists import Fetching, Outcome, Progress, Transfer
from hpcwdl.transfer.remote import Remote, open_remote
from hpcwdl.transfer.resume import Meter
from hpcwdl.transfer.urls import Outage, redact

_PULLS_AT_ONCE = 2  # each keeps several CPUs busy
_FAILURES_OF_AN_OUTAGE = 3  # URLs of one server in a row; fewer may be faults of those files
_OUTAGE_REMEMBERED_SECONDS = 60
_LONGEST_NAME = 100

FetchFile = Callable[[Transfer, Remote, Meter], object]
Report = Callable[[Transfer, Outcome], None]


def download_cache(site: Site) -> str:
    """Where `pull` puts files."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(site.transfers.cache or f"{user_cache}/hpcwdl/downloads")


class Outages:
    """Spares each further URL of a server that is down its own timeouts and pauses."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, Outage, float]] = {}  # how many in a row, the last, and when
        self._active: set[Remote] = set()

    def guard(self, remote: Remote, action: Callable[[], object]) -> None:
        count, last, when = self._failures.get(remote.server, (0, None, 0))
        if last and count >= _FAILURES_OF_AN_OUTAGE and time.monotonic() - when < _OUTAGE_REMEMBERED_SECONDS:
            if not last.answered:
                raise Outage(f"cannot fetch {redact(remote.url)}: {last.cause}", last.cause, answered=False)
            remote.retries = False  # one question is cheap, and this file may be there
        self._active.add(remote)
        try:
            action()
        except Outage as outage:
            count = self._failures.get(remote.server, (0,))[0]
            self._failures[remote.server] = count + 1, outage, time.monotonic()
            for other in list(self._active) if count + 1 >= _FAILURES_OF_AN_OUTAGE else ():
                other.retries &= other.server != remote.server
            raise
        finally:
            self._active.discard(remote)
        self._failures.pop(remote.server, None)


class Work:
    """Starts when it is made. Its threads never hold the process up: what they leave can be resumed."""

    def __init__(
        self,
        transfers: Sequence[Transfer],
        at_once: int,
        fetch_file: FetchFile,
        images: ImageStore,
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
                threading.Thread(target=self._serve, args=(queue,), daemon=True).start()

    def has_ended(self, patience: float) -> bool:
        """Raises what `report` has raised."""
        ended = not self._total or self._ended.wait(patience)
        if self._crash:
            raise self._crash
        return ended

    def __enter__(self) -> "Work":
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing more is begun or reported."""
        with self._reporting:
            self._ended.set()
        for meter in list(self._active.values()):
            meter.is_stopped = True
        self._images.stop()

    def fetching(self) -> Fetching:
        active = [Progress(_name(each), *meter.read()) for each, meter in list(self._active.items())]
        return Fetching(self._total, self._finished, active)

    def _serve(self, queue: deque[Transfer]) -> None:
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
                image = self._images.obtain(transfer.names)
            else:
                remote, meter = open_remote(transfer.names[0], transfer.profile), self._active[transfer]
                self._outages.guard(remote, lambda: self._fetch_file(transfer, remote, meter))
        except Outage as outage:
            where = "" if outage.answered else f" (tried from {os.uname().nodename})"
            return Outcome(transfer.id, f"{outage}{where}")
        except HpcwdlError as error:
            return Outcome(transfer.id, str(error))
        return Outcome(transfer.id, image=image)


def _name(transfer: Transfer) -> str:
    shown = redact(transfer.names[0]).rstrip("/")
    return (shown if transfer.kind == "image" else shown.rpartition("/")[2])[-_LONGEST_NAME:]
