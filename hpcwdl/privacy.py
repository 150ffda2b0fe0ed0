"""Closing to other users those of an attempt's files that hold a secret."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from hpcwdl import log
from hpcwdl.errors import ShardError
from hpcwdl.masking import credentials_in, keeping_private, mask, secrets_among, secrets_by_name, secrets_in
from hpcwdl.model import Shard
from hpcwdl.store.files import read_bytes, read_record
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.outages import outlast

_SEARCHED_BYTES = 64 << 20  # a longer log is closed unread


def submitted_secrets(run: RunFolder) -> list[str]:
    """Those that `submit` found in the documents and inputs. They may reach a shard under any name."""
    with suppress(FileNotFoundError):
        return read_record(run.secrets, list[str])
    return []


@lru_cache(maxsize=1)
def _common_secrets(run: RunFolder) -> list[str]:
    return secrets_in(os.environ) + submitted_secrets(run)


@contextmanager
def guarding(run: RunFolder, folder: ShardFolder, shard: Shard) -> Iterator[None]:
    """Around an attempt. One that is given a secret has a private command and logs from the start.

    Any attempt could print a secret of the run, so its files are searched for those when it ends.
    """
    common = _common_secrets(run)
    own = secrets_by_name(shard.inputs) if shard.kind == "wdl" else []
    if shard.kind == "wdl" and mask(shard.inputs, common) != shard.inputs:
        own += common
    for path in (folder.command, folder.stdout, folder.stderr) if own else ():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        with keeping_private(folder, secrets_among(shard.details.get("env", {}).items())):
            yield
    except ShardError as error:
        raise ShardError(error.error_type, mask(str(error), own + common)) from None
    finally:
        if own or common:
            with log.tolerating("close the files that hold a secret", OSError):
                outlast(_close_telling_files, folder, own + common)


def _close_telling_files(folder: ShardFolder, secrets: list[str]) -> None:
    names = os.listdir(folder.path)
    paths = [f"{folder.path}/{name}" for name in names if name.startswith(("command", "stdout", "stderr"))]
    if os.path.basename(folder.written) in names:
        paths += [f"{folder.written}/{name}" for name in os.listdir(folder.written)]
    for path in paths:
        status = os.stat(path)
        if status.st_size and status.st_mode & 0o077:
            text = os.fsdecode(read_bytes(path)) if status.st_size <= _SEARCHED_BYTES else None
            if text is None or any(secret in text for secret in secrets) or credentials_in(text):
                os.chmod(path, status.st_mode & ~0o077)
