"""Holds shards back until their URLs and images are fetched, and has a fetcher fetch them.

The engine itself never fetches. It writes a list for a fetcher (see engine.fetchers) and reads the outcomes.
Only the waiting shards are saved in a snapshot; the rest can be read again.
"""

import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpcwdl import liveness, timing
from hpcwdl.containers.run_images import RunImages
from hpcwdl.engine.context import Context
from hpcwdl.engine.fetchers import HOST_LIST, FetchJobs
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Failure, Image, Json, Shard
from hpcwdl.site.lookup import override
from hpcwdl.store.files import mark
from hpcwdl.store.lease import ChangeWatch
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.transaction import Transaction
from hpcwdl.store.values import load_value
from hpcwdl.transfer.lists import Outcome, Transfer, TransferFolder, files_at, images_named

_FORESEEN = "foreseen"


class _Need(Struct):
    """Some transfers that shards need together. Many shards may share one large set."""

    missing: set[Transfer]
    failure: Failure | None = None
    waiters: list[str] = []


class TransferTracker:
    """Knows which transfers are needed, which are on a list, and which shards wait for each."""

    def __init__(self, context: Context, transaction: Transaction, images: RunImages) -> None:
        self._context, self._state, self._images = context, transaction.state, images
        self._folder, self._here = TransferFolder(context.run), context.host_fetchers
        self.jobs = FetchJobs(context, transaction)
        self._watches: dict[str, ChangeWatch] = {}
        self._epoch = -1
        self.is_unsure = False  # whether a fetcher on another host is alive
        self.reset(SeenFiles(context.run))

    def reset(self, seen: SeenFiles, waiting: Iterable[Shard] = ()) -> None:
        """For a new plan, which reads files through `seen`."""
        self._seen = seen
        self._waiting: dict[str, Shard] = {}
        self.released = deque(waiting)  # to be considered again
        self._needs: dict[object, _Need] = {}
        self._wanted: dict[str, tuple[Transfer, list[_Need]]] = {}  # by id
        if self._epoch != self._state.epoch:
            self._epoch, self._offset = self._state.epoch, 0
            self._lists: dict[str, list[Transfer]] | None = None  # those under way; None until it matters
            self._listed: dict[Transfer, str] = {}
            self._unlisted: dict[Transfer, None] = {}
            self._outcomes: dict[str, Outcome] = {}
            self._job_failures: dict[Transfer, Failure] = {}

    def waiting(self) -> list[Shard]:
        return [*self.released, *self._waiting.values()]

    @property
    def are_awaited(self) -> bool:
        return bool(self._waiting or self.released or self._seen.awaited)

    @property
    def depend_on_a_host(self) -> bool:
        """Whether shards wait for a fetcher on the submitting host, whose death would wake no helper job."""
        return self.are_awaited and any(name.startswith(HOST_LIST) for name in self._lists or ())

    # What a shard needs. Each raises ShardError if that cannot be had.

    def images(self, shard: Shard, partition: str) -> tuple[Image, ...] | None:
        """The shard's images, or None if it has to wait for one, or for one that its retries will name."""
        for names in shard.retry_images:
            with suppress(ShardError):  # it matters only if that retry is made
                if self._images_named(shard, (names,), partition) is None:
                    return None
        return self._images_named(shard, shard.images, partition)

    def _images_named(
        self, shard: Shard, names: tuple[tuple[str, ...], ...], partition: str
    ) -> tuple[Image, ...] | None:
        images = []
        for transfer in images_named(names if self._context.info.containers else ()):
            if transfer not in self._needs:
                if (image := self._images.find(transfer.names)) or self._context.is_dry_run:
                    images.append(image or Image(transfer.names[0], ""))  # which is no earlier run's
                    continue
                self.jobs.partitions[transfer] = partition
                self._add_need(transfer, [transfer])
            if self._must_wait(shard, [self._needs[transfer]]):
                return None
            images += filter(None, [self._outcomes[transfer.id].image])
        return tuple(images)

    def lacks_files(self, shard: Shard, *, versions_only: bool = False) -> bool:
        """Whether the shard has to wait for a download."""
        groups = () if self._context.is_dry_run else shard.downloads
        return bool(groups) and self._must_wait(
            shard, [self._files(group, versions_only) for group in groups]
        )

    def forget(self, key: str) -> None:
        """Stop holding a shard that has failed."""
        self._waiting.pop(key, None)

    def _files(self, group: Json, versions_only: bool) -> _Need:
        if (key := (versions_only, msgspec.json.encode(group))) not in self._needs:
            transfers = files_at(load_value(self._context.run, group), versions_only=versions_only)
            self._add_need(key, [each for each in transfers if each in self._listed or not self._has(each)])
        return self._needs[key]

    def _must_wait(self, shard: Shard, needs: list[_Need]) -> bool:
        if failure := next((need.failure for need in needs if need.failure), None):
            raise ShardError(failure.error_type, failure.reason)
        unmet = [need for need in needs if need.missing]
        for need in unmet:
            self._waiting[shard.key] = shard
            need.waiters.append(shard.key)
        return bool(unmet)

    def _add_need(self, key: object, transfers: list[Transfer]) -> None:
        need = self._needs[key] = _Need(set(transfers))
        if transfers and self._lists is None:
            self._look()
        for transfer in set(transfers):
            self._wanted.setdefault(transfer.id, (transfer, []))[1].append(need)
        for transfer in transfers:
            self._update_waiters(transfer.id)

    def _has(self, transfer: Transfer) -> bool:
        if transfer.kind == "image":
            with suppress(ShardError):  # pulling would not help, and its shards will report the error
                return self._images.find(transfer.names) is not None
            return True
        from hpcwdl.transfer.fetch import is_there

        return is_there(transfer, self._context.run.downloads)

    # What has been fetched.

    def has_news(self) -> bool:
        """Whether a transfer or a fetcher has ended. It reads nothing while nothing is awaited."""
        ended = bool(self._here and self._here.look())
        self.is_unsure = False
        return (bool(self._wanted) and self._look()) or ended

    def _look(self) -> bool:
        """Read the new outcomes and see which lists have ended. True if anything has changed."""
        if self._lists is None:
            self._lists = {}
            own = [name for name in self._folder.beating() if name.startswith(HOST_LIST)]
            for name, file in (dict(zip(own, own, strict=True)) | self.jobs.lists()).items():
                self._add_list(name, self._folder.read_list(file))
        # A list's end is seen first, so that all its outcomes are read with it.
        ended = [name for name in self._lists if self._has_ended(name)]
        outcomes, self._offset = self._folder.read_outcomes(self._epoch, self._offset)
        for outcome in outcomes:
            earlier = self._outcomes.get(outcome.id)
            # A node with no network could not tell that the file is missing.
            if outcome.failure and earlier and not earlier.final and earlier.failure != outcome.failure:
                outcome.failure += f"; at submission: {earlier.failure}"
            self._outcomes[outcome.id] = outcome
        changed = [outcome.id for outcome in outcomes]
        for name in ended:
            failure = self.jobs.failure(name)
            for transfer in (each for each in self._lists.pop(name) if self._listed.get(each) == name):
                del self._listed[transfer]
                self._job_failures |= {transfer: failure} if failure else {}
                changed.append(transfer.id)
        for transfer_id in changed:
            self._update_waiters(transfer_id)
        return bool(changed)

    def _add_list(self, name: str, transfers: list[Transfer]) -> None:
        assert self._lists is not None
        self._lists[name] = transfers
        self._listed |= dict.fromkeys(transfers, name)
        for transfer in transfers:
            self._unlisted.pop(transfer, None)

    def _has_ended(self, name: str) -> bool:
        if not name.startswith(HOST_LIST):
            return self.jobs.has_ended(name)
        try:
            beat = self._folder.read_beat(name)
        except FileNotFoundError:
            return True
        watch = self._watches.setdefault(name, ChangeWatch())
        silence = watch.unchanged_for(beat.time if beat else None)
        if beat and beat.process.startswith(f"{liveness.process_table()}@"):
            silence = time.time() - beat.time  # on this host's own clock
        else:
            self.is_unsure |= not watch.changes and silence < timing.LEASE_SILENCE
        if silence < timing.LEASE_SILENCE and not (beat and liveness.has_exited(beat.process)):
            return False
        self._folder.remove_beat(name)
        return True

    def _update_waiters(self, transfer_id: str) -> None:
        """If the transfer has ended, release the shards that waited for it. Otherwise get it onto a list."""
        if transfer_id not in self._wanted:
            return
        (transfer, needs), outcome = self._wanted[transfer_id], self._outcomes.get(transfer_id)
        kind = ErrorType.CONTAINER if transfer.kind == "image" else ErrorType.INPUT
        if outcome and outcome.final:
            failure = Failure(kind, outcome.failure) if outcome.failure else None
        elif failure := self._job_failures.get(transfer):
            kind = ErrorType.CANCELLED if failure.error_type is ErrorType.CANCELLED else kind
            failure = Failure(kind, f"the job that fetches {transfer.shown} has ended: {failure.reason}")
        else:
            name = self._listed.get(transfer)
            if name is None or (outcome and name.startswith(HOST_LIST)):
                self._unlisted[transfer] = None
            return
        del self._wanted[transfer_id]
        self._unlisted.pop(transfer, None)
        for need in needs:
            need.missing.discard(transfer)
            need.failure = need.failure or failure
            if failure or not need.missing:
                self.released += [self._waiting.pop(key) for key in need.waiters if key in self._waiting]
                need.waiters = []
        if transfer.kind == "file":
            self._seen.end_wait((transfer.names[0], transfer.profile), failure)

    # Having it fetched.

    def begin(self, later_calls: Sequence[Shard] = ()) -> None:
        """At a submission or a resubmission: have all that is known by now fetched, from this host."""
        self.reset(self._seen, self.waiting())
        context, known = self._context, list(self._here.foreseen if self._here else ())
        for shard in (override(context.site, later) for later in later_calls if context.info.containers):
            known += images_named(shard.images)
            try:
                for names in shard.images:
                    self._images.find(names)
            except ShardError as error:
                context.notify(f"{shard.call} will fail unless this is fixed: {error}")
        if not self._here:
            return
        self._here.open()
        if self._epoch:
            earlier = (self._folder.read_outcomes(epoch)[0] for epoch in range(self._epoch))
            arrived = {outcome.id for outcomes in earlier for outcome in outcomes if not outcome.failure}
            known = [each for each in self._folder.read_list(_FORESEEN) if each.id not in arrived]
        elif context.info.reuse and context.info.kind != "wdl":
            known = [replace(each, kind="version") if each.kind == "file" else each for each in known]
        ahead = [
            each
            for each in known
            if each.kind != "image" or (context.info.containers and not self._has(each))
        ]
        if ahead and not self._epoch:
            self._folder.write_list(_FORESEEN, ahead, self._epoch)
        self._unlisted |= dict.fromkeys(ahead)

    def dispatch(self, *, more_to_come: bool) -> None:
        """Put each needed transfer that is on no list onto one, and start its fetcher."""
        if self._context.is_dry_run:
            return
        for transfer in files_at(list(self._seen.awaited)):
            if transfer.id not in self._wanted:
                if (known := self._outcomes.get(transfer.id)) and not known.failure:
                    del self._outcomes[transfer.id]  # the plan has not found it, so it is late or gone
                    self._listed.pop(transfer, None)
                self._add_need((transfer, "for the plan"), [transfer])
        if self._unlisted:
            self._look()
            with suppress(FileNotFoundError):
                os.unlink(self._folder.unneeded(self._epoch))
            self._list_new()
        if self._here and not (
            self._here.are_running or more_to_come or self.released or self._seen.has_news
        ):
            self._here.is_open = False

    def _list_new(self) -> None:
        here = self._here
        # What shards wait for comes first. An earlier command may still be fetching some of the rest.
        new = [each for each in self._unlisted if each.id in self._wanted or each not in self._listed]
        new.sort(key=lambda transfer: transfer.id not in self._wanted)
        self._unlisted = dict.fromkeys(
            each for each in new if here and here.takes(each) and each.id not in self._outcomes
        )
        for_jobs = [each for each in new if each not in self._unlisted]
        if here and self._unlisted and here.has_room:
            awaited = sum(each.id in self._wanted for each in self._unlisted)
            self._add_list(here.start(own := list(self._unlisted), self._epoch, awaited), own)
        try:
            for key, transfers in self.jobs.queue(for_jobs).items():
                self._add_list(key, transfers)
        except ShardError as error:
            self._job_failures |= dict.fromkeys(for_jobs, Failure(error.error_type, str(error)))
            for transfer in for_jobs:
                self._update_waiters(transfer.id)

    def stop_fetching_ahead(self) -> None:
        """Tell the jobs that fetch ahead to stop, since no shard is left that could need anything."""
        self._unlisted = {}
        if self.jobs.count:
            mark(self._folder.unneeded(self._epoch))
