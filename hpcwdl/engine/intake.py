"""Makes a ready shard into a ticket in the queue for its placement, unless it can be reused or cannot run."""

import os
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from hpcwdl.engine.book import Book
from hpcwdl.engine.context import Context
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Failure, Image, Shard
from hpcwdl.report.error_json import error_entry
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.placement import override
from hpcwdl.store import ledger
from hpcwdl.store.files import mark, publish_record
from hpcwdl.store.folder import shard_name
from hpcwdl.store.queue import Ticket, Tries
from hpcwdl.units import show_size

if TYPE_CHECKING:
    from hpcwdl.containers.images import ImageStore
    from hpcwdl.engine.reuse import Reuse


class Intake:
    def __init__(self, context: Context, book: Book) -> None:
        self._context = context
        self._book = book
        self._told_of_clamping: set[str] = set()

    def admit(self, shard: Shard, digest: str, serial: int) -> bool:
        """False if an earlier run's result stands in for it."""
        shard, tries = override(self._context.site, shard), Tries(serial=serial)
        if redo := self._book.tally.redo.get(shard.key):
            shard, tries = redo.applied_to(shard), redo
        try:
            if shard.problem:
                raise ShardError(shard.problem.error_type, shard.problem.reason)
            placement = self.place(shard, tries)
            ticket = make_ticket(shard, digest, tries, self.obtain_images(shard))
        except ShardError as error:
            self.fail(ledger.Failed(shard, Failure(error.error_type, str(error)), tries))
            return True
        if self._context.info.reuse and not redo and (reused := self._reuse.take(ticket)):
            self._book.decide(reused)
            return False
        self._book.enqueue(ticket, placement)
        return True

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
        if not shard.images or not self._context.info.containers or self._context.rehearsal:
            return ()
        return tuple(map(self._images.obtain, shard.images))

    @cached_property
    def _images(self) -> "ImageStore":
        from hpcwdl.containers.images import ImageStore

        return ImageStore(self._context.site.containers, self._context.environment, self._context.notify)

    @cached_property
    def _reuse(self) -> "Reuse":
        from hpcwdl.engine.reuse import Reuse

        return Reuse(self._context)


def make_ticket(shard: Shard, digest: str, tries: Tries, images: tuple[Image, ...]) -> Ticket:
    return Ticket(shard, digest, shard_name(shard.call, shard.index, tries.serial), tries, images)
