"""Estimating how many of an earlier run's results a new run can take, before its plan has unfolded."""

import os

import msgspec

from hpcwdl import log
from hpcwdl.cache.finished_run import FinishedRun
from hpcwdl.json_values import leaves_of
from hpcwdl.model import Json
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.stamps import entries


def submitted_values(run: RunFolder) -> set[Json]:
    """Each string and number in its inputs and rows."""
    found: set[Json] = set()
    for name, path, _ in entries(run.documents, None):
        if name.endswith((".json", ".jsonl")) and os.path.basename(name) != "manifest.json":
            with log.tolerating(f"read {path}", OSError, msgspec.DecodeError):
                found.update(leaves_of(msgspec.json.Decoder().decode_lines(read_bytes(path))))
    return found


def likely_reusable(source: FinishedRun, wanted: set[Json]) -> int:
    """Its results that follow from no submitted value but those in `wanted`."""
    identities = source.fingerprinter.identities
    others = {value for value in submitted_values(source.run) - wanted if not identities.is_own(str(value))}
    unwanted: set[str] = set()  # the folders of the remaining results
    for result in source.results.values() if others else ():
        values = leaves_of(result.ticket.shard.inputs)
        if any(value in others or identities.shard_of(str(value)) in unwanted for value in values):
            unwanted.add(result.ticket.folder)
    return len(source.results) - len(unwanted)
