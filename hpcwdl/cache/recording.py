"""Noting, on the node, what a shard was given and what it made."""

from contextlib import suppress

from hpcwdl.cache.fingerprints import Fingerprinter
from hpcwdl.description import Description
from hpcwdl.errors import HpcwdlError
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.info import read_info
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import Ticket


class Recorder:
    """Adds a fingerprint and the stamps of the outputs to each result of one element."""

    def __init__(self, run: RunFolder) -> None:
        info = read_info(run)
        self._reuses = bool(info.reuse)
        self._fingerprinter = Fingerprinter(run, info)
        self._description: Description | None = None

    def begin(self, ticket: Ticket, result: Finished) -> None:
        shard, self._description = ticket.shard, None
        # The runner meets the same fault, and knows better what to say of it.
        with suppress(HpcwdlError, OSError, ValueError):
            self._description = self._fingerprinter.describe(shard)
        if self._description is None or shard.details.get("deliver") is False:  # `debug` records nothing
            return
        if self._reuses and not ticket.images:
            from hpcwdl.cache.own_copies import protect_reused

            protect_reused(self._fingerprinter.identities, self._fingerprinter.paths(self._description))
        result.fingerprint = self._fingerprinter.take(
            shard, self._description, ticket.images, ticket.requested
        )

    def end(self, ticket: Ticket, folder: ShardFolder, result: Finished) -> None:
        """After a success."""
        if self._description and result.fingerprint:
            self._fingerprinter.add_urls(result.fingerprint, self._description)
            self._fingerprinter.record_outputs(ticket.shard, folder, result)
