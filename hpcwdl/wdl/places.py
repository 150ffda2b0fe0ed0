"""Where expressions find and put files: on the submitting side, and in a shard's folder."""

import os
import time
from collections.abc import Callable
from functools import cached_property

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.privacy import holds_secret, submitted_secrets
from hpcwdl.store import outages
from hpcwdl.store.files import write_atomically
from hpcwdl.store.folder import RunFolder, ShardFolder
from hpcwdl.store.seen import SeenFiles, disk_size, gone_around, read_text
from hpcwdl.store.values import digest
from hpcwdl.store.visibility import really_missing
from hpcwdl.transfer.buckets import RunBuckets
from hpcwdl.transfer.urls import TransferError, is_remote, is_url, local_path
from hpcwdl.wdl.language.program import Formula
from hpcwdl.wdl.language.types import Kind, Type
from hpcwdl.wdl.url_inputs import UrlInputs

_LATE_FILES_SECONDS = 10  # in all, for one plan


class BasePlace:
    """The file operations that all places share. A subclass says where a relative path leads."""

    formula: Formula  # the one being evaluated

    def __init__(self, run: RunFolder, written: str) -> None:
        self.run = run
        self.written = written
        self.buckets = RunBuckets(run)

    def locate(self, path: str) -> str:
        raise NotImplementedError

    def beside_document(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.formula.folder, path))

    def meanings(self, path: str) -> set[str]:
        found = self.original(self.locate(path))
        follows_links = self.formula.dialect.paths_must_exist and not is_url(found)
        return {os.path.realpath(found) if follows_links else found}

    def original(self, path: str) -> str:
        """What the path of a staged input stands for."""
        return path

    def readable(self, path: str) -> str:
        path = self.buckets.mapped(path)
        return self.copy_of(path) if is_remote(path) else self.locate(path)

    def copy_of(self, url: str) -> str:
        """A shard fetches for itself only what its own expressions come up with."""
        from hpcwdl.transfer.fetch import fetch

        try:
            return fetch(url, self.run.downloads)
        except TransferError as error:
            raise ShardError(ErrorType.INPUT, str(error)) from None

    def text(self, path: str) -> str:
        return read_text(self.readable(path))

    def size(self, path: str) -> int:
        return disk_size(self.readable(path))

    def declared(self, path: str, wdl_type: Type) -> str | None:
        found = self.locate(path)
        return found if self._is_there(path, found, wdl_type) else None

    def _is_there(self, written: str, found: str, wdl_type: Type) -> bool:
        """From WDL 1.3 on, a missing file is None where that is allowed, and an error elsewhere."""
        if not self.formula.dialect.paths_must_exist or is_url(path := self.buckets.mapped(found)):
            return True
        if not (path and self._exists(path)):
            if written and not (self.formula.folder or os.path.isabs(written) or is_url(written)):
                raise ShardError(
                    ErrorType.INPUT,
                    f"{written} cannot be looked for beside a document from a zip or a URL; "
                    "put the document and its files in a folder, and import it from there",
                )
            if wdl_type.optional:
                return False
            raise ShardError(ErrorType.INPUT, f"{path or 'an empty path'} does not exist")
        is_file = wdl_type.kind is Kind.FILE
        if outages.isdir(path) if is_file else outages.isfile(path):
            raise ShardError(
                ErrorType.INPUT, f"{path} is a {'folder' if is_file else 'file'}, not a {wdl_type}"
            )
        return True

    def _exists(self, path: str) -> bool:
        return outages.exists(path)

    def write(self, content: bytes, suffix: str) -> str:
        """Named by content, so that evaluating again gives the same value."""
        path = f"{self.written}/{digest(content)}{suffix}"
        if not (self.run.read_only or os.path.exists(path)):
            outages.make_folders(self.written)
            write_atomically(path, content, 0o600 if self._is_private(content) else 0o666)
        return path

    def _is_private(self, content: bytes) -> bool:
        return False  # an attempt's files are searched when it ends

    def stream(self, name: str) -> str:
        raise NotImplementedError

    def glob(self, pattern: str) -> list[str]:
        raise NotImplementedError


class PlanPlace(BasePlace):
    """The place of a workflow's expressions.

    A relative path is sought where the run was submitted, then beside its document, then left as it is.
    From WDL 1.3 on it is always beside its document.
    """

    def __init__(self, run: RunFolder, base: str, seen: SeenFiles, urls: UrlInputs | None = None) -> None:
        super().__init__(run, run.written)
        self.base = base
        self._seen = seen
        self._urls = urls or UrlInputs(run, seen)
        self._seconds_left_to_wait = _LATE_FILES_SECONDS

    def copy_of(self, url: str) -> str:
        self._urls.require([url])
        return self._urls.copy_of(url)

    def write(self, content: bytes, suffix: str) -> str:
        self._urls.require_mentioned(os.fsdecode(content))  # whatever takes the file may open those
        return super().write(content, suffix)

    @cached_property
    def secrets(self) -> list[str]:
        return submitted_secrets(self.run)

    def _is_private(self, content: bytes) -> bool:
        return holds_secret(content, self.secrets)

    def readable(self, path: str) -> str:
        self._urls.require_mentioned(path)
        path = super().readable(path)
        if any(gone_around(path, self._seen.gone)):
            return path
        # On NFS a shard's files may show here a moment after its result does.
        while self._seconds_left_to_wait and path.startswith(self.run.calls) and really_missing([path]):
            self._seconds_left_to_wait -= 1
            time.sleep(1)
        return path

    def _exists(self, path: str) -> bool:
        if self._urls.is_copy(path) or any(gone_around(path, self._seen.gone)):
            return True  # or will be by the time that a shard takes it
        return self._seen.exists(self.readable(path))

    def text(self, path: str) -> str:
        return self._seen.text(self.readable(path))

    def size(self, path: str) -> int:
        return self._seen.size(self.readable(path))

    def locate(self, path: str) -> str:
        path = local_path(path) or path
        if not path or is_url(path):
            return path
        if self.formula.dialect.paths_must_exist:
            path = os.path.join(self.formula.folder or self.base, path)
        elif not path.startswith("/"):
            candidates = (os.path.join(folder, path) for folder in (self.base, self.formula.folder) if folder)
            path = next(filter(self._seen.exists, candidates), path)
        return os.path.normpath(path)


class PrivatePlace(PlanPlace):
    """The place of a task's private declarations, where a relative path may name a file not yet made."""

    def declared(self, path: str, wdl_type: Type) -> str | None:
        return super().declared(path, wdl_type) if self.formula.dialect.paths_beside_document else path


class WorkPlace(BasePlace):
    """A place in a shard's folder, where a relative path starts from the working folder."""

    def __init__(self, run: RunFolder, folder: ShardFolder, original: Callable[[str], str] = str) -> None:
        super().__init__(run, folder.written)
        self.folder = folder
        self._original = original

    def original(self, path: str) -> str:
        return self._original(path)

    def meanings(self, path: str) -> set[str]:
        """An output may name a Map's key as the private declaration did."""
        found = super().meanings(path)
        is_beside = self.formula.dialect.paths_beside_document and path and not is_url(path)
        return found | super().meanings(self.beside_document(path)) if is_beside else found

    def locate(self, path: str) -> str:
        path = local_path(path) or path
        return path if is_url(path) else os.path.normpath(os.path.join(self.folder.work, path))


class CommandPlace(WorkPlace):
    """The place of what is evaluated on the node before the command runs."""

    def locate(self, path: str) -> str:
        beside, dialect = self.beside_document(path), self.formula.dialect
        may_be_beside = dialect.paths_beside_document and path and os.path.isabs(beside) and not is_url(path)
        if may_be_beside and (dialect.paths_must_exist or outages.exists(beside)):
            return beside
        return super().locate(path)

    def readable(self, path: str) -> str:
        """The inputs are staged only once the command is known."""
        return self.original(super().readable(path))

    def declared(self, path: str, wdl_type: Type) -> str | None:
        found = super().readable(path)
        return found if self._is_there(path, path and self.readable(found), wdl_type) else None
