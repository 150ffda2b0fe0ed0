"""Clears this host's NFS caches of a run's results, so that the user who waited sees them at once."""

import os
from collections.abc import Iterator
from itertools import islice

import msgspec

from hpcwdl import log
from hpcwdl.errors import HpcwdlError
from hpcwdl.json_values import texts_in
from hpcwdl.store.files import read_bytes
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History
from hpcwdl.store.info import RunInfo
from hpcwdl.store.visibility import refresh_way_to

# Each costs the file server a few requests. In a shard's folder, a name is stale only if this host looked for
# it before it was there.
_MOST_OWN_OUTPUTS = 200
_MOST_ENTERED = 10_000  # delivered paths, and entries of those that are folders


def refresh_results(run: RunFolder, info: RunInfo, *, succeeded: bool) -> None:
    """Call this once the run has ended."""
    refresh_way_to([run.outputs])
    with log.tolerating("refresh this host's view of the results", OSError, HpcwdlError, ValueError):
        paths = [path for path in _results(run, info.kind, succeeded) if path.startswith("/")]
        own = [path for path in paths if path.startswith(f"{run.path}/")]
        # What a WDL workflow lists outside its run are its inputs.
        delivered = [path for path in paths if not path.startswith(f"{run.path}/")] * (info.kind != "wdl")
        delivered += [info.publish] if info.publish else []
        refresh_way_to([*own[:_MOST_OWN_OUTPUTS], *delivered])
        for _ in islice(_entered(delivered), _MOST_ENTERED):
            continue


def _results(run: RunFolder, kind: str, succeeded: bool) -> Iterator[str]:
    if succeeded:
        yield from texts_in(msgspec.json.decode(read_bytes(run.outputs)))
    elif kind != "wdl":  # the shards that succeeded have delivered all the same
        for result in History(run, brief=True).results().values():
            yield from result.finished.output_paths
    if kind == "tibanna":
        from hpcwdl.tibanna.job import read_jobs

        yield from (job.job_log.stem for job in read_jobs(run).jobs)


def _entered(paths: list[str]) -> Iterator[str]:
    """Lists each folder, which makes NFS show the files in it as they are now."""
    for path in paths:
        yield path
        for _, folders, files in os.walk(path):
            yield from (*folders, *files)
