"""The user's index for `--reuse all`: which runs have a result with a given fingerprint.

The run itself is always checked, so a line that is lost or out of date only means that a shard runs again.
The lines are spread over a fixed number of files of bounded size, which bounds the cost of a look-up.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from hpcwdl import log
from hpcwdl.errors import HpcwdlError
from hpcwdl.store import registry
from hpcwdl.store.files import mark, read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder

BUCKET_BYTES = 1 << 20  # when a file grows past this, its older half is dropped
_BUCKET_DIGITS = 2


def _folder() -> str:
    return f"{registry.state_folder()}/index"


def _bucket(key: str) -> str:
    return f"{_folder()}/{key[:_BUCKET_DIGITS]}"


def _completed() -> str:
    """Holds a marker for each run that has ended with all its results in the index."""
    return f"{_folder()}/completed"


def add(run_id: str, keys: Iterable[str], *, complete: bool) -> None:
    """Record that a run has results with these fingerprint keys. Raises OSError."""
    os.makedirs(_completed(), mode=0o700, exist_ok=True)
    buckets = defaultdict(list)
    for key in keys:
        buckets[key[:_BUCKET_DIGITS]].append(f"{key} {run_id}\n")
    for digits, lines in buckets.items():
        with open(_bucket(digits), "ab") as stream:
            stream.write("".join(lines).encode())
            full = stream.tell() > BUCKET_BYTES
        if full:
            newest = b"".join(
                reversed(dict.fromkeys(reversed(read_bytes(stream.name).splitlines(keepends=True))))
            )
            write_atomically(_bucket(digits), newest[-BUCKET_BYTES // 2 :])
    if complete:
        mark(f"{_completed()}/{run_id}")


def catch_up() -> None:
    """Add the runs that ended without adding themselves: of format 1, or with a read-only home."""
    from hpcwdl.cache.run_results import RunResults

    with log.tolerating("bring the index for --reuse all up to date", OSError):
        os.makedirs(_completed(), mode=0o700, exist_ok=True)
        for run_id in sorted(registry.ids() - set(os.listdir(_completed()))):
            with log.tolerating(f"add the run {run_id} to that index", HpcwdlError, OSError):
                run = RunFolder(registry.folder_of(run_id), read_only=True)
                if os.path.exists(run.outputs) or os.path.exists(run.error):
                    fingerprints = (
                        result.finished.fingerprint for result in RunResults(run).results.values()
                    )
                    add(run_id, (each.key for each in fingerprints if each), complete=True)


class IndexReader:
    """Looks fingerprints up, reading each file of the index once."""

    def __init__(self) -> None:
        self._content = cache(_read_bucket)

    def runs_with(self, key: str) -> Iterable[str]:
        """The ids of the runs that have this fingerprint key, the newest first."""
        content, needle = self._content(key[:_BUCKET_DIGITS]), f"{key} ".encode()
        end = len(content)
        while (end := content.rfind(needle, 0, end)) >= 0:
            yield content[end + len(needle) : content.find(b"\n", end)].decode(errors="replace")


def _read_bucket(digits: str) -> bytes:
    try:
        return read_bytes(_bucket(digits))
    except OSError:
        return b""
