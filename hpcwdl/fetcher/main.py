"""The fetcher: a process that works through one list of a run's transfers."""

import gc
import os
import signal
import sys
import time

from msgspec.structs import replace

from hpcwdl import boot, liveness, log, timing
from hpcwdl.containers.images import ImageStore
from hpcwdl.fetcher.pool import TransferPool, download_cache
from hpcwdl.site.lookup import node_settings
from hpcwdl.site.settings import Site
from hpcwdl.store import once
from hpcwdl.store.files import read_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.transfer import fetch
from hpcwdl.transfer.lists import FetcherHeartbeat, Outcome, Transfer, TransferFolder
from hpcwdl.transfer.remote import Remote
from hpcwdl.transfer.resume import Meter

_ON_THE_SUBMITTING_HOST = "-"


def command(
    run: RunFolder, name: str, epoch: int, partition: str | None = None, awaited: int = 0
) -> list[str]:
    """The command line of a fetcher for the list `name`. Shards wait for its first `awaited` transfers.

    `partition` is that of its job, or None on the submitting host.
    """
    where = _ON_THE_SUBMITTING_HOST if partition is None else partition
    return boot.command("hpcwdl.fetcher.main", run.path, name, str(epoch), where, str(awaited))


def main(run_path: str, name: str, epoch: str, partition: str, awaited: str) -> int:
    gc.enable()
    return _Fetcher(RunFolder(run_path), name, int(epoch), partition, int(awaited)).run()


class _Fetcher:
    """Reports through files in the run's folder, so it does not need the process that started it."""

    def __init__(self, run: RunFolder, name: str, epoch: int, partition: str, awaited: int) -> None:
        self._run, self._name, self._epoch = run, name, epoch
        self._in_job = partition != _ON_THE_SUBMITTING_HOST
        self._folder, self._process = TransferFolder(run), liveness.own_name()
        self._site = site = read_record(run.settings, Site)
        runtime = node_settings(site, partition).runtime if self._in_job else site.containers.runtime
        self._images = ImageStore(replace(site.containers, runtime=runtime), os.environ, _log)
        self._transfers = self._folder.read_list(name)
        self._awaited = set(self._transfers[:awaited])
        self._signal = 0

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _: setattr(self, "_signal", received))
        transfers, at_once = self._transfers, self._site.transfers.at_once
        try:
            with TransferPool(transfers, at_once, self._fetch_file, self._images, self._report) as pool:
                self._wait_with_heartbeats(pool)
        finally:
            once.release_all()
            self._folder.remove_beat(self._name)
        return self._signal and 128 + self._signal

    def _wait_with_heartbeats(self, pool: TransferPool) -> None:
        pause, last_beat = timing.FETCHER_BEAT_IN_JOB if self._in_job else timing.FETCHER_BEAT, 0.0
        while not (pool.has_ended(timing.FETCHER_SLEEP) or self._signal):
            if not last_beat or time.monotonic() - last_beat >= pause:
                if self._is_unneeded():
                    return
                beat = FetcherHeartbeat(self._process, time.time(), pool.fetching())
                with log.tolerating("show progress", OSError):
                    self._folder.write_beat(self._name, beat, first=not last_beat)
                last_beat = time.monotonic()

    def _is_unneeded(self) -> bool:
        ends = self._folder.unneeded(self._epoch), self._run.outputs, self._run.error
        return any(map(os.path.exists, ends)) or not os.path.exists(self._run.info)

    def _fetch_file(self, transfer: Transfer, remote: Remote, meter: Meter) -> None:
        action = fetch.learn_version if transfer.kind == "version" else fetch.download
        with log.writing(self._run.log, "fetcher"):
            log.allow()
            action(remote, self._run.downloads, meter, download_cache(self._site))

    def _report(self, transfer: Transfer, outcome: Outcome) -> None:
        if outcome.failure and transfer.kind == "image":
            time.sleep(timing.TERM_FOLLOWS_CONT)  # the signal that ended the pull may be on its way to us
        if not (outcome.failure and self._signal):
            _log(outcome.failure or f"fetched {transfer.shown}")
            # A node may reach what this host cannot, and a file may be there by the time that it is needed.
            final = self._in_job or not outcome.failure or (outcome.final and transfer in self._awaited)
            self._folder.add_outcome(replace(outcome, final=final), self._epoch)


def _log(message: str) -> None:
    with log.tolerating("write to the fetcher's log", OSError):
        print(time.strftime("%F %T"), message, file=sys.stderr, flush=True)
