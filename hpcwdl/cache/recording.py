"""Recording, on the node, what a shard was given and what it made."""

import time
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from hpcwdl.cache.fingerprints import Fingerprinter, count_staged
from hpcwdl.cache.origins import NodeNotes
from hpcwdl.description import Description
from hpcwdl.errors import HpcwdlError
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.info import read_info
from hpcwdl.store.journal import Finished
from hpcwdl.store.outages import with_retries
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.stamps import Stamp

if TYPE_CHECKING:
    from hpcwdl.cache.reused_files import ReusedFiles

# How many bytes of a shard's outputs get a full checksum, which alone shows that a file made again is the
# same. It grows with the shard's time, and faster outside a scatter, where many may depend on the file.
_CHECKSUM_AT_LEAST = 16 << 20
_CHECKSUM_RATE_IN_SCATTER = 1 << 20
_CHECKSUM_RATE_ALONE = 16 << 20
_MORE_FOR_A_LATER_ATTEMPT = 8  # which may be faster than the one that it is compared with


class Recorder:
    """Adds a fingerprint and the stamps of the outputs to each result of one element."""

    def __init__(self, run: RunFolder) -> None:
        info = with_retries(read_info, run)
        self._reuses = bool(info.reuse)
        self._fingerprinter = Fingerprinter(run, info)
        self._description: Description | None = None
        self._began = 0.0
        self._notes = NodeNotes(run)

    def begin(self, spec: AttemptSpec, result: Finished) -> None:
        """Before the command: take the fingerprint, and protect reused input files."""
        shard, self._description = spec.shard, None
        # The runner will meet the same error, and gives a better message.
        with suppress(HpcwdlError, OSError, ValueError):
            self._description = with_retries(self._fingerprinter.describe, shard)
        if self._description is None or shard.details.get("deliver") is False:  # `debug` records nothing
            return
        self._notes.add(spec, self._fingerprinter.image_marks(spec.images))
        if self._reuses and not spec.images:
            self._reused_files.protect(self._description)
        result.fingerprint = with_retries(
            self._fingerprinter.take, shard, self._description, spec.images, spec.requested
        )
        self._began = time.monotonic()

    def end(self, spec: AttemptSpec, folder: ShardFolder, result: Finished) -> None:
        """After a success: stamp the outputs."""
        with_retries(self._end, spec, folder, result)

    def _end(self, spec: AttemptSpec, folder: ShardFolder, result: Finished) -> None:
        if self._description and result.fingerprint:
            self._fingerprinter.add_urls(result.fingerprint, self._description)
            rate = _CHECKSUM_RATE_IN_SCATTER if spec.shard.index else _CHECKSUM_RATE_ALONE
            checksum_bytes = _CHECKSUM_AT_LEAST + rate * (time.monotonic() - self._began)
            checksum_bytes *= _MORE_FOR_A_LATER_ATTEMPT if spec.tries.serial else 1
            self._fingerprinter.record_outputs(spec.shard, folder, result, checksum_bytes)
            if staged := self._description.staging_folder:
                result.output_stamps[staged] = Stamp(count_staged(staged), "", "")

    @cached_property
    def _reused_files(self) -> "ReusedFiles":
        from hpcwdl.cache.reused_files import ReusedFiles

        return ReusedFiles(self._fingerprinter)
