"""manifest.tsv: a line for each file that has been delivered to a folder by label."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from hpcwdl.errors import BadInput
from hpcwdl.report.safe_text import FORMULA_STARTS
from hpcwdl.store.files import write_atomically

NAME = "manifest.tsv"
_HEADER = b"label\toutput\tpath\tsize\tchecksum"
_COLUMNS = 5
_END_BYTES = 256
_ESCAPED = {"\\\\": "\\", "\\t": "\t", "\\n": "\n", "\\r": "\r"}
_ESCAPES = str.maketrans({character: escape for escape, character in _ESCAPED.items()})


class ManifestLine(NamedTuple):
    """One file, with each cell as it is written."""

    label: str
    output: str
    path: str  # from the manifest's folder
    size: str
    checksum: str  # SHA-256

    @property
    def file(self) -> str:
        """The path as it is on the disk."""
        return re.sub(r"\\[\\tnr]", lambda found: _ESCAPED[found[0]], self.path.removeprefix("./"))


def text_cell(text: str) -> str:
    return "'" * text.startswith(FORMULA_STARTS) + text.translate(_ESCAPES)


def path_cell(path: str) -> str:
    """A path as a cell. It gets ./ where text gets a quote, so that it still leads to the file."""
    return "./" * path.startswith((*FORMULA_STARTS, " ")) + path.translate(_ESCAPES)


class ManifestFile:
    """The manifest of one folder. Whoever adds to it must hold the folder's lock."""

    def __init__(self, root: str) -> None:
        self.path = f"{root}/{NAME}"
        self._lines: dict[str, dict[str, ManifestLine]] = {}  # by label, then by path
        self._inode = self._size = self._count = 0  # of the file, and the bytes and lines read from it
        self._end = b""  # the last of those bytes

    @property
    def labels(self) -> Iterable[str]:
        return self._lines.keys()

    def lines_of(self, label: str) -> dict[str, ManifestLine]:
        """A label's lines by path, as the file has them now. Raises BadInput if it is no manifest."""
        self._read_new()
        return dict(self._lines.get(text_cell(label), {}))

    def add(self, lines: list[ManifestLine], outdated: list[ManifestLine]) -> None:
        """Add `lines`, each in place of any line with its path, and remove the `outdated` ones."""
        self._read_new()
        new = [line for line in lines if self._lines.get(line.label, {}).get(line.path) != line]
        replaces = outdated or any(line.path in self._lines.get(line.label, {}) for line in new)
        # A manifest that another user began can only be replaced.
        if replaces or not (self._end.endswith(b"\n") and os.access(self.path, os.W_OK)):
            self._rewrite(lines, outdated)
        elif new:
            with open(self.path, "ab") as stream:
                stream.write(b"".join(map(_encode, new)))

    def _rewrite(self, lines: list[ManifestLine], outdated: list[ManifestLine]) -> None:
        self._end = b""  # so that all is read anew: another's rewriting may have given it the same inode
        self._read_new()
        for line in outdated:
            self._lines.get(line.label, {}).pop(line.path, None)
        for line in lines:
            self._lines.setdefault(line.label, {})[line.path] = line
        kept = (line for own in self._lines.values() for line in own.values())
        write_atomically(self.path, b"".join([_HEADER, b"\n", *map(_encode, kept)]))

    def _read_new(self) -> None:
        content = self._unread()
        lines = content.splitlines()
        if lines and not self._count:
            # A spreadsheet may have saved it, with a byte order mark and other line ends.
            if lines.pop(0).removeprefix(b"\xef\xbb\xbf").rstrip() != _HEADER:
                raise self._other_columns(1)
            self._count = 1
        for number, text in enumerate(lines, self._count + 1):
            cells = os.fsdecode(text).split("\t")
            if any(cells[_COLUMNS:]):  # someone's notes, which would be lost
                raise self._other_columns(number)
            if len(cells) >= _COLUMNS:  # else its writer was killed
                self._lines.setdefault(cells[0], {})[cells[2]] = ManifestLine(*cells[:_COLUMNS])
        self._count, self._size = self._count + len(lines), self._size + len(content)
        self._end = (self._end + content)[-_END_BYTES:]

    def _unread(self) -> bytes:
        """What was appended since the last read. If the file was replaced, start again and return all."""
        content = b""
        with suppress(FileNotFoundError), open(self.path, "rb") as stream:
            status = os.fstat(stream.fileno())
            stream.seek(self._size - len(self._end))
            if (
                status.st_ino == self._inode
                and self._end.endswith(b"\n")
                and stream.read(len(self._end)) == self._end
            ):
                return stream.read()
            stream.seek(0)
            self._inode, content = status.st_ino, stream.read()
        self._lines, self._size, self._count, self._end = {}, 0, 0, b""
        return content

    def _other_columns(self, line: int) -> BadInput:
        return BadInput(
            f"{self.path}, line {line}: it has other columns than {', '.join(ManifestLine._fields)}; "
            "rename the file, and a new one is begun"
        )


def _encode(line: ManifestLine) -> bytes:
    return os.fsencode("\t".join(line) + "\n")
