"""Makes a ready shard into a ticket in the queue for its placement, unless it can be reused or cannot run."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcwdl.engine.book import Book
from hpcwdl.engine.context import Context
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Failure, Image, Request, Shard
from hpcwdl.report.error_json import error_entry
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.placement import override
from hpcwdl.site.settings import Containers
from hpcwdl.store import ledger
from hpcwdl.store.files import mark, publish_record
from hpcwdl.store.folder import shard_name
from hpcwdl.store.queue import Ticket, Tries
from hpcwdl.units import show_size

if TYPE_CHECKING:
    from hpcwdl.cache.fingerprints import Fingerprinter
    from hpcwdl.cache.reuse import Reuse
    from hpcwdl.containers.images import ImageStore

_REASONS_TOLD = 5


class Intake:
    def __init__(self, context: Context, book: Book) -> None:
        self._context = context
        self._book = book
        self._told_of_clamping: set[str] = set()
        self._reruns: list[str] = []  # lines for reuse.log
        self._withdrawn: Counter[str] = Counter()  # how many finished shards run again for each reason

    def admit(self, shard: Shard, digest: str, lacks: Callable[[Shard], bool] | None) -> bool:
        """False if an earlier run's result stands in for it, or if it `lacks` a file that is made again."""
        tally = self._book.tally
        shard, tries = override(self._context.site, shard), tally.redo.get(shard.key) or Tries()
        asked, shard = shard.request, tries.applied_to(shard) if tries.memory or tries.time else shard
        try:
            if shard.problem:
                raise ShardError(shard.problem.error_type, shard.problem.reason)
            placement = self.place(shard, tries)
            ticket = make_ticket(shard, digest, tries, self.obtain_images(shard), asked)
        except ShardError as error:
            self.fail(ledger.Failed(shard, Failure(error.error_type, str(error)), tries))
            return True
        miss = None
        if (
            self._context.info.reuse
            and shard.key not in tally.remaking
            and not (miss := self._take_over(ticket))
        ):
            return False
        if lacks and lacks(shard):
            return False
        if miss:
            self._reruns.append(f"{shard.key} runs again: {miss}\n")
        self._book.enqueue(ticket, placement)
        return True

    def _take_over(self, ticket: Ticket) -> str | None:
        """Gives the reason if it cannot be done."""
        from hpcwdl.cache.takeover import Miss

        try:
            reused, draft = self._reuse.take(ticket)
        except Miss as miss:
            return str(miss)
        self._book.decide(reused)
        self._book.move(draft, self._context.run.shard(ticket.folder).path)
        return None

    def note_rerun(self, key: str, reason: str, summary: str) -> None:
        """Of a shard that had finished."""
        self._reruns.append(f"{key} runs again: {reason}\n")
        self._withdrawn[summary] += 1

    def report_reruns(self) -> None:
        told = self._withdrawn.most_common(_REASONS_TOLD)
        if rest := self._withdrawn.total() - sum(count for _, count in told):
            told.append((f"{self._context.run.reuse_log} has the reason for each", rest))
        for summary, count in told:
            self._context.notify(
                f"{count:,} finished shard{' runs' if count == 1 else 's run'} again: {summary}"
            )
        if self._reruns:
            with open(self._context.run.reuse_log, "a", encoding="utf-8", errors="replace") as log:
                log.writelines(self._reruns)
        self._reruns, self._withdrawn = [], Counter()

    def look_afresh(self) -> None:
        if "fingerprinter" in vars(self):
            self.fingerprinter.look_afresh()

    def place(self, shard: Shard, tries: Tries, *, clamp: bool = False) -> Placement:
        request, local = shard.request, not self._context.on_slurm
        preemptible = tries.preempted < request.preemptible
        placement = self._context.placer.place(request, preemptible=preemptible, clamp=clamp or local)
        smaller = placement.cpu < (request.cpu or 0) or placement.memory < (request.memory or 0)
        if smaller and not clamp and shard.call not in self._told_of_clamping:
            self._told_of_clamping.add(shard.call)
            granted = f"{placement.cpu} CPUs and {show_size(placement.memory)}"
            self._context.notify(f"{shard.call} asks for more than there is, and gets {granted}")
        return placement

    def fail(self, failed: ledger.Failed) -> None:
        if failed.element or failed.failure.error_type is not ErrorType.CANCELLED:
            failed.folder = shard_name(failed.shard.call, failed.shard.index, failed.tries.serial)
            self.leave_note(failed)
        self._book.decide(failed)

    def leave_note(self, failed: ledger.Failed) -> None:
        """Keep an attempt's entry of the error JSON beside its logs."""
        assert failed.folder
        run = self._context.run
        folder = run.shard(failed.folder)
        # The task may have damaged its own folder, which must not stop the run.
        with suppress(OSError):
            os.makedirs(folder.path, exist_ok=True)
            mark(folder.stdout)
            mark(folder.stderr)
            publish_record(folder.error, error_entry(run, self._context.info, failed, whole_inputs=False))

    def obtain_images(self, shard: Shard) -> tuple[Image, ...]:
        if not shard.images or not self._context.info.containers:
            return ()
        if self._context.rehearsal:
            # One that would have to be pulled is no earlier run's.
            return self.images_at_hand(shard) or tuple(Image(names[0], "") for names in shard.images)
        return tuple(map(self._images.obtain, shard.images))

    def images_at_hand(self, shard: Shard) -> tuple[Image, ...]:
        """None if one would have to be pulled."""
        shard = override(self._context.site, shard)
        if shard.images and self._context.info.containers:
            with suppress(ShardError):
                return tuple(map(self._images_offline.obtain, shard.images))
        return ()

    @cached_property
    def _images(self) -> "ImageStore":
        return self._image_store(self._context.site.containers)

    @cached_property
    def _images_offline(self) -> "ImageStore":
        return self._image_store(replace(self._context.site.containers, offline=True))

    def _image_store(self, settings: Containers) -> "ImageStore":
        from hpcwdl.containers.images import ImageStore

        return ImageStore(settings, self._context.environment, self._context.notify)

    @cached_property
    def fingerprinter(self) -> "Fingerprinter":
        from hpcwdl.cache.fingerprints import Fingerprinter

        return Fingerprinter(self._context.run, self._context.info)

    @cached_property
    def _reuse(self) -> "Reuse":
        from hpcwdl.cache.reuse import Reuse

        context = self._context
        return Reuse(self.fingerprinter, context.info, self._book.tally, rehearsal=context.rehearsal)


def make_ticket(
    shard: Shard, digest: str, tries: Tries, images: tuple[Image, ...], asked: Request | None = None
) -> Ticket:
    folder = shard_name(shard.call, shard.index, tries.serial)
    return Ticket(shard, digest, folder, tries, images, None if asked == shard.request else asked)
