"""The fetchers that `submit` and `resubmit` start on their own host, and that end with the command."""

import subprocess
import time
from collections.abc import Sequence
from functools import cached_property

from hpcwdl import liveness, log, timing
from hpcwdl.containers.runtime import find_runtime
from hpcwdl.engine.context import Context
from hpcwdl.store.files import unique_name
from hpcwdl.transfer.lists import FetcherHeartbeat, Fetching, Transfer, TransferFolder

HOST_LIST = "host-"  # begins the name of each list that one of them works through
_MOST_PROCESSES = 4
_FAILURES_TOLD = 5


class HostFetchers:
    """Open from the command's start until it first has nothing to fetch. What comes up later is a job."""

    def __init__(self, context: Context, foreseen: Sequence[Transfer]) -> None:
        self.foreseen = foreseen
        self._context, self._folder = context, TransferFolder(context.run)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._epoch = self._offset = self._failures = 0
        self.is_open = False

    def open(self) -> None:
        self.is_open = not self._context.site.transfers.on_nodes

    def takes(self, transfer: Transfer) -> bool:
        return self.is_open and (transfer.kind != "image" or self._can_pull)

    @cached_property
    def _can_pull(self) -> bool:
        return find_runtime(self._context.site.containers.runtime, self._context.environment) is not None

    @property
    def has_room(self) -> bool:
        return len(self._processes) < _MOST_PROCESSES

    @property
    def are_running(self) -> bool:
        return bool(self._processes)

    def start(self, transfers: list[Transfer], epoch: int, awaited: int) -> str:
        """Gives the name of the list. Shards wait for its first `awaited` transfers."""
        from hpcwdl.fetcher.main import command

        name, self._epoch, context = f"{HOST_LIST}{unique_name()}", epoch, self._context
        self._folder.write_list(name, transfers, epoch)
        beat = FetcherHeartbeat(liveness.own_name(), time.time(), Fetching(len(transfers)))
        self._folder.write_beat(name, beat, first=True)
        with open(self._folder.log, "ab") as log:
            self._processes[name] = subprocess.Popen(
                command(context.run, name, epoch, awaited=awaited),
                env=context.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return name

    def look(self) -> bool:
        """Tell the user of failures. True if a transfer or a fetcher has ended."""
        if not self._processes:
            return False
        ended = [name for name, process in self._processes.items() if process.poll() is not None]
        outcomes, self._offset = self._folder.read_outcomes(self._epoch, self._offset)
        for outcome in (outcome for outcome in outcomes if outcome.failure):
            self._failures += 1
            if self._failures <= _FAILURES_TOLD:
                self._context.notify(
                    outcome.failure + "; a job tries again if it is needed" * (not outcome.final)
                )
        for name in ended:
            self._folder.remove_beat(name)
            if self._processes.pop(name).returncode:
                self._context.notify(
                    f"a job will fetch the rest, as this host stopped; see {self._folder.log}"
                )
                self.is_open = False
        return bool(ended or outcomes)

    def close(self) -> None:
        """They keep what has arrived, for a job to go on with."""
        self.is_open = False
        for process in self._processes.values():
            process.terminate()
        for name, process in self._processes.items():
            with log.tolerating("see the fetcher end", subprocess.TimeoutExpired):
                process.wait(timing.FETCHER_EXIT)
            self._folder.remove_beat(name)
        self._processes = {}
