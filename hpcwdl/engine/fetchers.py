"""The two places where a list of transfers is fetched: as a shard in a job, or on the submitting host."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from hpcwdl import liveness, log, timing
from hpcwdl.containers.runtime import find_runtime
from hpcwdl.engine.context import Context
from hpcwdl.errors import ErrorType
from hpcwdl.model import FETCH_CALL, Failure, Request, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.placement import Placer
from hpcwdl.site.settings import HelperTable, PartitionSettings, Site
from hpcwdl.store.files import unique_name
from hpcwdl.store.folder import shard_name
from hpcwdl.store.queue import AttemptSpec, QueueKind
from hpcwdl.store.transaction import Transaction
from hpcwdl.transfer.lists import FAULT, FetcherHeartbeat, Fetching, Transfer, TransferFolder

_FEWEST_FILES = 32  # in a list, before a second list is started
_RETRIES = 20  # each attempt resumes where the last ran out of time
HOST_LIST = "host-"  # begins the name of each list that is fetched on the submitting host
_MOST_PROCESSES = 4
_FAILURES_TOLD = 5


def transfer_request(site: Site) -> Request:
    """The request of a shard that only moves files."""
    own = site.transfers
    return Request(
        cpu=1,
        memory=own.memory,
        time=own.time,
        partition=own.partition or site.helper.partition,
        account=own.account or site.helper.account,
        qos=own.qos or site.helper.qos,
    )


class FetchJobs:
    """Queues the shards that fetch, which are retried and cancelled like any other. No plan knows of them."""

    def __init__(self, context: Context, transaction: Transaction) -> None:
        self._context, self._transaction, self._state = context, transaction, transaction.state
        self._folder = TransferFolder(context.run)
        self.partitions: dict[Transfer, str] = {}  # for each image, that of a shard which needs it

    @property
    def count(self) -> int:
        """How many such shards the run has had."""
        state, count = self._state, 0
        records = state.open, state.successes, state.failed, state.repairs.redo
        while FETCH_CALL in state.calls and any(_key(count) in keys for keys in records):
            count += 1
        return count

    def queue(self, transfers: list[Transfer]) -> dict[str, list[Transfer]]:
        """Queue shards for these transfers, and return each one's list by its key. Raises ShardError."""
        lists, epoch = {}, self._state.epoch
        placed = [(each, request, self.place(request)) for each, request in self._divide(transfers)]
        for number, (each, request, placement) in enumerate(placed, self.count if placed else 0):
            shard = Shard(_key(number), FETCH_CALL, FETCH_CALL, "fetcher", "list", (number,), request=request)
            shard.max_retries, shard.details = _RETRIES, {"list": self._file(shard.key), "epoch": epoch}
            self._folder.write_list(self._file(shard.key), each, epoch)
            movable = not (request.partition or request.account or request.qos)
            spec = AttemptSpec(shard, "", shard_name(FETCH_CALL, shard.index, 0))
            self._transaction.enqueue(spec, QueueKind(placement, movable=movable, timed=True))
            lists[shard.key] = each
        self._transaction.commit()
        return lists

    def place(self, request: Request) -> Placement:
        """Placed like a helper job, since --partition is meant for the tasks. Raises ShardError."""
        site, own = self._context.site, self._context.site.transfers
        where = request.partition, request.account, request.qos
        helper = HelperTable(True, *where, request.memory or own.memory, request.time or own.time)
        admitted = site.settled.helper
        found = Placer(replace(site, helper=helper), self._context.cluster).helper_placements(
            [admitted] if admitted else []
        )
        # Slurm has said at submission where it takes a helper job, so that is the safest place.
        return min(found, key=lambda each: admitted is not None and _terms(each) != _terms(admitted))

    def lists(self) -> dict[str, str]:
        """The file of each list that is under way or whose job has failed, by its shard's key."""
        files = {}
        for key in map(_key, range(self.count)):
            if key in self._state.open:
                files[key] = self._transaction.reader.spec(*self._state.open[key]).shard.details["list"]
            elif self.failure(key):
                files[key] = self._file(key)
        return files

    def has_ended(self, key: str) -> bool:
        if key not in self._state.open:
            self._folder.remove_beat(self._file(key))
        return key not in self._state.open

    def failure(self, key: str) -> Failure | None:
        if failed := self._state.failed.get(key):
            return failed.failure
        fault = key in self._state.successes and self._state.successes[key].outputs.get(FAULT)
        return Failure(ErrorType.INPUT, fault) if fault else None

    def _divide(self, transfers: list[Transfer]) -> Iterator[tuple[list[Transfer], Request]]:
        site, own = self._context.site, self._context.site.transfers
        request = transfer_request(site)
        files = [each for each in transfers if each.kind != "image"]
        count = min(own.jobs, -(-len(files) // _FEWEST_FILES))
        yield from ((files[first::count], request) for first in range(count))
        for image in (each for each in transfers if each.kind == "image"):
            # A partition with settings of its own may be the only one that has Apptainer.
            its = site.partitions.get(partition := self.partitions.get(image, ""), PartitionSettings())
            follows = not own.partition and (its.container_runtime or its.setup or its.modules)
            yield [image], replace(request, partition=partition) if follows else request

    def _file(self, key: str) -> str:
        """The name of a shard's list. It has the epoch, so that a resubmission forgets earlier failures."""
        return f"{key}-{self._state.epoch}"


def _terms(placement: Placement) -> Placement:
    return replace(placement, memory=0, time=None)


def _key(number: int) -> str:
    return f"{FETCH_CALL}[{number}]"


class HostFetchers:
    """The fetchers that `submit` and `resubmit` start on their own host, and that end with the command.

    They take transfers until there first is nothing to fetch. Whatever is needed later is fetched by a job.
    """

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
        """Start a fetcher, and return the name of its list. Shards wait for the first `awaited` transfers."""
        from hpcwdl.fetcher.main import command

        name, self._epoch, context = f"{HOST_LIST}{unique_name()}", epoch, self._context
        self._folder.write_list(name, transfers, epoch)
        beat = FetcherHeartbeat(liveness.own_name(), time.time(), Fetching(len(transfers)))
        self._folder.write_beat(name, beat, first=True)
        with open(self._folder.log, "ab") as output:
            self._processes[name] = subprocess.Popen(
                command(context.run, name, epoch, awaited=awaited),
                env=context.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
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
        """Stop the fetchers. What has arrived is kept, so that a job can resume it."""
        self.is_open = False
        for process in self._processes.values():
            process.terminate()
        for name, process in self._processes.items():
            with log.tolerating("see the fetcher end", subprocess.TimeoutExpired):
                process.wait(timing.FETCHER_EXIT)
            self._folder.remove_beat(name)
        self._processes = {}
