"""Checking a shard's input files, and summing its inputs up for --reuse."""

import os
import stat

import msgspec
from msgspec import Struct

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Json
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest, reference, unstow
from hpcwdl.wdl.coercion import converter
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.language.types import holds_paths
from hpcwdl.wdl.program import Declaration

_LARGE_VALUES_KEPT = 16
_SAMPLE_BYTES = 4 << 20


class Input(Struct):
    value: Json
    paths: list[str]
    digest: str


class Inspector:
    """Looks at a large value once, however many shards take it."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._large: dict[tuple[str, Declaration], Input] = {}

    def inspect(self, declaration: Declaration, given: Json) -> Input:
        """Raises ShardError where an input file is missing."""
        name = reference(given)
        if name is None:
            return self._inspect(declaration, given)
        if (name, declaration) not in self._large:
            if len(self._large) >= _LARGE_VALUES_KEPT:
                del self._large[next(iter(self._large))]
            self._large[name, declaration] = self._inspect(declaration, unstow(self.run, given))
        return self._large[name, declaration]

    def _inspect(self, declaration: Declaration, value: Json) -> Input:
        paths: list[str] = []

        def identify(path: str, _: Type.Base) -> str:
            try:
                if not path.startswith("/"):
                    raise FileNotFoundError(0, "No such file or directory")
                identity = self._identity(path)
            except OSError as error:
                if declaration.is_input:
                    raise ShardError(
                        ErrorType.INPUT, f"input {declaration.name}: {path}: {error.strerror}"
                    ) from None
                return path  # a private declaration may name what the command will make
            paths.append(path)
            return identity

        summary = converter(declaration.type, identify)(value) if holds_paths(declaration.type) else value
        return Input(value, paths, digest(msgspec.json.encode(summary)))

    def _identity(self, path: str) -> str:
        """The same for a file of this run as for its counterpart in a run that reuses it."""
        status = os.stat(path)
        if path.startswith(self.run.written + "/"):
            return os.path.basename(path)
        name = os.path.basename(path) if path.startswith(self.run.path + "/") else path
        if path.startswith((self.run.calls + "/", self.run.reused + "/")):
            # Two samples' files may agree in name, size and time. A hard link keeps the inode.
            name += f" {status.st_ino}"
        if not stat.S_ISDIR(status.st_mode):
            return f"{name} {self._state(path, status)}"
        members = []
        for folder, _, files in os.walk(path):
            for member in filter(os.path.exists, (f"{folder}/{file}" for file in files)):
                members.append(f"{member.removeprefix(path)} {self._state(member, os.stat(member))}")
        return f"{name} {digest(os.fsencode(repr(sorted(members))))}"

    def _state(self, path: str, status: os.stat_result) -> str:
        downloads = self.run.downloads + "/"  # which may also hold links to the user's own files
        if not (
            path.startswith(downloads) and os.path.realpath(path).startswith(os.path.realpath(downloads))
        ):
            return f"{status.st_size} {status.st_mtime_ns}"
        # A download's time tells nothing. Its place, which follows from its URL, and its two ends stand in.
        with open(path, "rb") as stream:
            start = stream.read(_SAMPLE_BYTES)
            stream.seek(max(len(start), status.st_size - _SAMPLE_BYTES))
            return f"{path.removeprefix(self.run.downloads)} {status.st_size} {digest(start + stream.read())}"
