"""manifest.tsv: a line for each file that has been delivered to a folder by label."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from hpcwdl.errors import BadInput
from hpcwdl.report.safe_text import FORMULA_STARTS
from hpcwdl.store.files import publish

NAME = "manifest.tsv"
_HEADER = b"label\toutput\tpath\tsize\tchecksum"
_COLUMNS = 5
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class Line(NamedTuple):
    """One file, with each cell as it is written."""

    label: str
    output: str
    path: str  # from the manifest's folder
    size: str
    checksum: str  # SHA-256


def text_cell(text: str) -> str:
    return "'" * text.startswith(FORMULA_STARTS) + text.translate(_ESCAPES)


def path_cell(path: str) -> str:
    """It still leads to the file, unlike with a quote in front."""
    return "./" * path.startswith((*FORMULA_STARTS, " ")) + path.translate(_ESCAPES)


class ManifestFile:
    """The manifest of one folder. Whoever adds to it must hold the folder's lock."""

    def __init__(self, root: str) -> None:
        self.path = f"{root}/{NAME}"
        self._lines: dict[str, dict[str, Line]] = {}  # by label, then by path
        self._read = b""

    @property
    def labels(self) -> Iterable[str]:
        return self._lines.keys()

    def lines_of(self, label: str) -> dict[str, Line]:
        """As the file has them now. Raises BadInput if it is some other file of that name."""
        self._catch_up()
        return dict(self._lines.get(text_cell(label), {}))

    def add(self, lines: list[Line]) -> None:
        """Each takes the place of any line with its path."""
        self._catch_up()
        new = [line for line in lines if self._lines.get(line.label, {}).get(line.path) != line]
        replaces = any(line.path in self._lines.get(line.label, {}) for line in new)
        for line in new:
            self._lines.setdefault(line.label, {})[line.path] = line
        # A manifest that another user began can only be replaced.
        if replaces or not (self._read.endswith(b"\n") and os.access(self.path, os.W_OK)):
            kept = (line for own in self._lines.values() for line in own.values())
            publish(self.path, b"".join([_HEADER, b"\n", *map(_encode, kept)]))
        elif new:
            with open(self.path, "ab") as stream:
                stream.write(b"".join(map(_encode, new)))

    def _catch_up(self) -> None:
        try:
            with open(self.path, "rb") as stream:
                content = stream.read()
        except FileNotFoundError:
            content = b""
        # A spreadsheet may have saved it, with a byte order mark and other line ends.
        if content and content.partition(b"\n")[0].removeprefix(b"\xef\xbb\xbf").rstrip() != _HEADER:
            raise self._foreign(1)
        if not (self._read.endswith(b"\n") and content.startswith(self._read)):
            self._lines, self._read = {}, content[: content.find(b"\n") + 1]
        lines = content[len(self._read) :].splitlines()
        for number, text in enumerate(lines, self._read.count(b"\n") + 1):
            cells = os.fsdecode(text).split("\t")
            if any(cells[_COLUMNS:]):  # someone's notes, which would be lost
                raise self._foreign(number)
            if len(cells) >= _COLUMNS:  # else its writer was killed
                self._lines.setdefault(cells[0], {})[cells[2]] = Line(*cells[:_COLUMNS])
        self._read = content

    def _foreign(self, line: int) -> BadInput:
        return BadInput(
            f"{self.path}, line {line}: it has other columns than {', '.join(Line._fields)}; "
            "rename the file, and a new one is begun"
        )


def _encode(line: Line) -> bytes:
    return os.fsencode("\t".join(line) + "\n")
