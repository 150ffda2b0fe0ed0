"""Delivering outputs to a path or to S3. Each file appears whole or not at all."""

import os
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress

from hpcwdl.links import real_path
from hpcwdl.store import outages
from hpcwdl.store.files import unique_name
from hpcwdl.transfer import urls
from hpcwdl.transfer.trees import walk
from hpcwdl.transfer.urls import TransferError, redact, scheme_of


def deliver(
    local_path: str, url_or_path: str, tags: Mapping[str, str] | None = None, spent: bool = False
) -> None:
    """Copy a file or a folder's content to a path, a file URL or S3.

    `tags` apply to S3 alone. `spent` says that nobody will write to the source again, so a hard link may
    stand for a copy.
    """
    target = urls.local_path(url_or_path)
    try:
        if target is not None:
            outages.with_retries(_deliver_locally, local_path, os.path.abspath(target), spent)
        elif scheme_of(url_or_path) == "s3":
            outages.with_retries(_upload, local_path, url_or_path, tags or {})
        else:
            raise TransferError(f"cannot deliver to {redact(url_or_path)}: use a path, file:// or s3://")
    except OSError as error:
        outages.reraise_outage(error)
        cause = f"{error.strerror}: {error.filename2 or error.filename}" if error.filename else error.strerror
        raise TransferError(f"cannot deliver {local_path} to {redact(url_or_path)}: {cause}") from None


def _upload(source: str, url: str, tags: Mapping[str, str]) -> None:
    from urllib.parse import quote, urlencode

    from hpcwdl.transfer.s3 import S3Object

    tagging = urlencode(tags, quote_via=quote)
    if outages.isdir(source):
        files = {
            f"{url.rstrip('/')}/{name}": entry.path for name, entry in walk(source) if not entry.is_dir()
        }
    elif url.endswith("/") or url.count("/") < 3:
        raise TransferError(f"cannot deliver the file {source} to {redact(url)}: that names a folder")
    else:
        files = {url: source}
    for path in files.values():
        _require_regular(path)
    for destination, path in files.items():
        S3Object(destination, None).upload(path, tagging)


def _deliver_locally(source: str, target: str, spent: bool) -> None:
    if not outages.isdir(source):
        _require_regular(source)
        outages.make_folders(os.path.dirname(target))
        _deliver_file(source, target, spent)
        return
    entries = list(walk(source))
    for _, entry in entries:
        if not entry.is_dir():
            _require_regular(entry.path)
    outages.make_folders(target)
    for name, entry in entries:
        if entry.is_dir():
            outages.make_folders(f"{target}/{name}")
        else:
            _deliver_file(entry.path, f"{target}/{name}", spent)


def _require_regular(path: str) -> None:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise TransferError(f"cannot deliver {path}: it is not a regular file")


def _deliver_file(source: str, target: str, spent: bool) -> None:
    draft = f"{os.path.dirname(target)}/.draft-{unique_name()}"
    try:
        if not (spent and _link(source, draft)):
            shutil.copy(source, draft)
            # With its time kept, a result that is delivered again is the same input to whatever reads it.
            with suppress(PermissionError):
                os.utime(draft, ns=(time.time_ns(), os.stat(source).st_mtime_ns))
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            outages.with_retries(os.unlink, draft)


def _link(source: str, draft: str) -> bool:
    """Try a hard link, unless the file is also someone else's or a copy would get another group."""
    file, folder = os.stat(source), os.stat(os.path.dirname(draft))
    shared = file.st_nlink > 1 or real_path(source) != os.path.abspath(source)
    if shared or (folder.st_mode & stat.S_ISGID and folder.st_gid != file.st_gid):
        return False
    try:
        os.link(source, draft)
    except OSError as error:
        outages.reraise_outage(error)
        return False
    return True
