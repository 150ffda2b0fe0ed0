"""What a command does to files, besides reading them."""

import os
from enum import IntFlag
from fnmatch import fnmatchcase

from hpcwdl.paths import has_wildcard


class Effect(IntFlag):
    """Something that a link to an input, or a read-only input, may not allow."""

    NONE = 0
    MOVE = 1  # renames, replaces or removes it
    EDIT = 2  # writes into it or changes its mode, or is a program that refuses a link
    MAKE = 4  # makes it, and fails if it is there already
    LINK = 8  # makes a hard link to it
    INSPECT = 16  # would describe or copy a link, and not what the link leads to
    AROUND = 32  # uses the folder that it is in
    ABOVE = 64  # uses the folder above that
    SCRIPTED = 128  # gives it to a script, which may do any of these
    ARCHIVE = 256  # with INSPECT: fails if another shard makes a hard link to it meanwhile, as GNU tar does


CHANGES = Effect.MOVE | Effect.EDIT | Effect.MAKE | Effect.LINK


class Effects:
    """Effects by absolute path. A path may have wildcards."""

    def __init__(self) -> None:
        self.by_path: dict[str, Effect] = {}
        self._patterns: list[str] = []
        self._in: dict[str, Effect] = {}
        self._below: dict[str, Effect] = {}

    def add(self, path: str, effect: Effect) -> None:
        if path not in self.by_path and has_wildcard(path):
            self._patterns.append(path)
        self.by_path[path] = self.by_path.get(path, Effect.NONE) | effect
        folder = os.path.dirname(path)
        self._in[folder] = self._in.get(folder, Effect.NONE) | effect
        while folder and effect not in self._below.get(folder, Effect.NONE):
            self._below[folder] = self._below.get(folder, Effect.NONE) | effect
            folder = folder.rpartition("/")[0]

    def on(self, path: str) -> Effect:
        """The effects on this very path."""
        effect = self.by_path.get(path, Effect.NONE)
        for pattern in self._patterns:
            if fnmatchcase(path, pattern):
                effect |= self.by_path[pattern]
        return effect

    def directly_in(self, folder: str) -> Effect:
        """The effects on the entries of a folder."""
        return self._in.get(folder, Effect.NONE)

    def below(self, folder: str) -> Effect:
        """The effects on anything below a folder."""
        effect = self._below.get(folder, Effect.NONE)
        for pattern in self._patterns:
            if fnmatchcase(folder, "/".join(pattern.split("/")[:-1][: folder.count("/") + 1])):
                effect |= self.by_path[pattern]
        return effect
