"""Closing to other users those of an attempt's files that hold a secret."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from hpcwdl import log
from hpcwdl.errors import ShardError
from hpcwdl.masking import credentials_in, mask, secrets_among, secrets_by_name, secrets_in
from hpcwdl.model import Shard
from hpcwdl.store.files import read_bytes, read_record
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.outages import with_retries

UNSEARCHED = stat.S_ISVTX  # set in the mode of an attempt's folder that is closed only until it has ended
_SEARCHED_BYTES = 64 << 20  # a longer log is closed unread


def submitted_secrets(run: RunFolder) -> list[str]:
    """The secrets that `submit` found in the documents and inputs. They may reach a shard under any name."""
    with suppress(FileNotFoundError):
        return read_record(run.secrets, list[str])
    return []


@lru_cache(maxsize=1)
def _common_secrets(run: RunFolder) -> list[str]:
    return secrets_in(os.environ) + submitted_secrets(run)


@contextmanager
def guarding(run: RunFolder, folder: ShardFolder, shard: Shard) -> Iterator[None]:
    """Keep an attempt's folder closed to other users while it runs, since it could print any secret."""
    common = _common_secrets(run)
    own = _given_secrets(shard, common)
    if own or common:
        with log.tolerating("close an attempt's folder to other users", PermissionError):  # as on CIFS
            with_retries(_close, folder)
    try:
        with keeping_private(folder, secrets_among(shard.details.get("env", {}).items())):
            yield
    except ShardError as error:
        raise ShardError(error.error_type, mask(str(error), own + common)) from None
    finally:
        open_after_search(folder, shard, common)


def open_after_search(folder: ShardFolder, shard: Shard, common: list[str]) -> None:
    """Open the folder again, except files that hold a secret and the logs of a shard that was given one."""
    if (own := _given_secrets(shard, common)) or common:
        with log.tolerating("open an attempt's folder to other users", OSError):
            with_retries(_open, folder, own + common, was_given=bool(own))


def _close(folder: ShardFolder) -> None:
    if (mode := os.stat(folder.path).st_mode) & 0o077:
        os.chmod(folder.path, mode & ~0o077 | UNSEARCHED)


def _open(folder: ShardFolder, secrets: list[str], *, was_given: bool) -> None:
    names = os.listdir(folder.path)
    records = [f"{folder.path}/{name}" for name in names if name.startswith(("command", "stdout", "stderr"))]
    written = os.listdir(folder.written) if os.path.basename(folder.written) in names else []
    for path in (*records, *(f"{folder.written}/{name}" for name in written)):
        status = os.stat(path)
        if status.st_mode & 0o077 and (
            (was_given and path in records) or _may_hold_secret(path, status.st_size, secrets)
        ):
            os.chmod(path, status.st_mode & ~0o077)
    if is_unsearched(folder):
        os.chmod(folder.path, stat.S_IMODE(os.stat(os.path.dirname(folder.path)).st_mode))


def is_unsearched(folder: ShardFolder) -> bool:
    with suppress(FileNotFoundError):
        return bool(os.stat(folder.path).st_mode & UNSEARCHED)
    return False


def holds_secret(content: bytes, secrets: list[str]) -> bool:
    text = os.fsdecode(content)
    return any(secret in text for secret in secrets) or bool(credentials_in(text))


def _may_hold_secret(path: str, size: int, secrets: list[str]) -> bool:
    return size > _SEARCHED_BYTES or (size > 0 and holds_secret(read_bytes(path), secrets))


def _given_secrets(shard: Shard, common: list[str]) -> list[str]:
    if shard.kind != "wdl":
        return []
    reached = bool(common) and mask(shard.inputs, common) != shard.inputs
    return secrets_by_name(shard.inputs) + common * reached


@contextmanager
def keeping_private(folder: ShardFolder, secrets: list[str]) -> Iterator[None]:
    """If an attempt has secrets, close its folder to others and keep them out of its failure's reason."""
    if secrets:
        os.chmod(folder.path, os.stat(folder.path).st_mode & ~(0o077 | UNSEARCHED))
        # The logs have modes of their own, since a later run may link them into another folder.
        for path in (folder.stdout, folder.stderr):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        yield
    except ShardError as error:
        if secrets:
            raise ShardError(error.error_type, mask(str(error), secrets)) from None
        raise
