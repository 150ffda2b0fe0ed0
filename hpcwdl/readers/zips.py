"""Zips as people make them. Members are read into memory, and never extracted."""

import os
import stat
import unicodedata
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from hpcwdl.errors import BadInput
from hpcwdl.paths import lineage
from hpcwdl.units import MIB, show_size

MAX_UNPACKED_BYTES = 100 * MIB  # of all the members that are read
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


class Zip:
    """The files of one zip, by their paths with forward slashes."""

    def __init__(self, path: Path) -> None:
        """Raises BadInput."""
        self.path = path
        self._unpacked = 0
        try:
            self._file = zipfile.ZipFile(path)
        except OSError as error:
            raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
        except _DAMAGE:
            raise BadInput(f"{path}: is not a zip, or is cut short") from None
        named = ((_path_of(entry), entry) for entry in self._file.infolist())
        self.members = {name: entry for name, entry in named if name}

    def tops(self, suffix: str) -> list[str]:
        """The zip's own top, and each folder that holds all of its files of one kind, from the outermost."""
        folders = [os.path.dirname(name) for name in self.members if name.lower().endswith(suffix)]
        return ["", *sorted(lineage(os.path.commonpath(folders or [""])), key=len)]

    def read(self, member: str, limit: int) -> bytes:
        """Raises BadInput."""
        entry, name = self.members[member], f"{self.path}/{member}"
        self._unpacked += entry.file_size
        if entry.file_size > limit:
            raise BadInput(f"{name}: is larger than the limit of {show_size(limit)}; split it")
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise BadInput(f"{name}: at most {show_size(MAX_UNPACKED_BYTES)} are unpacked from one zip")
        if fault := _why_unreadable(entry):
            raise BadInput(f"{name}: {fault}; make the zip again with plain `zip -r`")
        try:
            with self._file.open(entry) as stream:
                return stream.read(entry.file_size + 1)  # bounded, even if the size is not the true one
        except (*_DAMAGE, OSError):
            raise BadInput(f"{name}: is damaged; make or download the zip again") from None


def _why_unreadable(entry: zipfile.ZipInfo) -> str | None:
    if entry.flag_bits & _ENCRYPTED:
        return "needs a password"
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a link"
    # Python unpacks the other methods without a bound on the size.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed in an unusual way"
    return None


def _path_of(entry: zipfile.ZipInfo) -> str | None:
    """None for a folder, for what macOS adds, and for a name that leads out of the zip."""
    name = entry.filename.replace("\\", "/")
    if not entry.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
            name = name.encode("cp437").decode()
    parts = [part for part in unicodedata.normalize("NFC", name).split("/") if part not in ("", ".")]
    return None if name.endswith("/") or {"..", "__MACOSX"}.intersection(parts) else "/".join(parts)
