"""Copying and unpacking the inputs that a task may change."""

import os
from collections.abc import Iterator
from contextlib import suppress

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.staging.staged_files import copy_file
from hpcwdl.transfer.trees import walk
from hpcwdl.transfer.urls import TransferError

_MOST_ENTRIES_COPIED = 1000


def is_small(source: str, limit: int) -> bool:
    """Whether a file or a tree is quick to copy: of at most `limit` bytes, and with no broken link."""
    if not os.path.isdir(source):
        return os.path.getsize(source) <= limit
    try:
        for count, (_, entry) in enumerate(walk(source)):
            limit -= entry.stat().st_size
            if limit < 0 or count >= _MOST_ENTRIES_COPIED:
                return False
    except (OSError, TransferError):
        return False
    return True


def copy_input(source: str, target: str, unzip: str | None) -> Iterator[str]:
    """Copy a file or a tree, unpacking what has the suffix `unzip`. Yields the files made."""
    if not os.path.isdir(source):
        yield _copy_or_unpack(source, target, unzip)
        return
    os.makedirs(target, exist_ok=True)
    for name, entry in walk(source):
        if entry.is_dir():
            os.makedirs(f"{target}/{name}", exist_ok=True)
        elif unzip and name.endswith(f".{unzip}"):
            yield _copy_or_unpack(entry.path, f"{target}/{name.removesuffix(f'.{unzip}')}", unzip)
        else:
            yield _copy_or_unpack(entry.path, f"{target}/{name}", None)


def _copy_or_unpack(source: str, target: str, unzip: str | None) -> str:
    with suppress(FileNotFoundError):  # an input in an input folder takes the place of the folder's file
        os.unlink(target)
    if unzip:
        _unpack(source, target, unzip)
    else:
        copy_file(source, target)
    return target


def _unpack(source: str, target: str, kind: str) -> None:
    import bz2
    import gzip
    import shutil
    import zlib

    try:
        with gzip.open(source) if kind == "gz" else bz2.open(source) as packed, open(target, "wb") as plain:
            shutil.copyfileobj(packed, plain, 1 << 20)
    except (OSError, EOFError, zlib.error) as error:
        raise ShardError(ErrorType.INPUT, f"cannot unpack {source} as {kind}: {error}") from None
