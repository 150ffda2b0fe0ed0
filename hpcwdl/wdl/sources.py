"""Finding and reading the documents of a WDL program: on disk, in a zip or on a server."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from hpcwdl.errors import BadInput
from hpcwdl.paths import is_within
from hpcwdl.readers.text import decode, read_text
from hpcwdl.transfer.urls import TransferError, is_url, local_path, redact

if TYPE_CHECKING:
    from hpcwdl.readers.zips import Zip

MAX_DOCUMENTS = 1000
MAX_CHARACTERS = 5_000_000
_MAX_BYTES = 4 * MAX_CHARACTERS


class Source(Struct):
    """Where one of a program's documents came from, and which of the others it imports."""

    name: str  # as the user knows it
    folder: str  # where it was; empty for a URL or a member of a zip
    imports: dict[str, int] = {}  # namespace -> the number of a source


class _Location(NamedTuple):
    """A URL, a path on disk, or a path within a zip."""

    path: str
    archive: "Zip | None" = None

    def join(self, relative: str) -> "_Location":
        joined = os.path.join(self.path, relative)
        return _Location(os.path.normpath(joined) if self.archive else _tidy(joined), self.archive)

    @property
    def folder(self) -> "_Location":
        return _Location(os.path.dirname(self.path), self.archive)

    @property
    def is_file(self) -> bool:
        return self.path in self.archive.members if self.archive else os.path.isfile(self.path)

    def holds(self, other: "_Location") -> bool:
        if self.archive or other.archive:
            return self.archive is other.archive
        return is_within(os.path.abspath(other.path), os.path.abspath(self.path))


class Documents:
    """The texts of one program, numbered in the order that they were read. The main document is 0."""

    def __init__(self, places: Sequence[Path] = ()) -> None:
        """`places` are the further folders and zips to import from. Raises BadInput."""
        self.sources: list[Source] = []
        self.texts: list[str] = []
        self._places = places
        self._roots = [root for place in places for root in _roots_of(place)]
        self._locations: list[_Location] = []
        self._numbers: dict[_Location, int] = {}

    def read_main(self, file: Path | str) -> None:
        """From a path or a URL. Raises BadInput or TransferError."""
        self._read(_Location(str(file)))

    def restore(self, sources: list[Source], texts: list[str]) -> None:
        """Take a run's copies, whose imports have all been found already."""
        self.sources, self.texts = sources, texts

    def imported(self, importer: int, namespace: str, uri: str) -> int:
        """The number of the document that an import names. Raises BadInput, to be given a file and line."""
        imports = self.sources[importer].imports
        if namespace not in imports:
            try:
                imports[namespace] = self._read(self._find(self._locations[importer], uri))
            except (BadInput, TransferError) as error:
                raise BadInput(f"cannot import: {error}") from None
        return imports[namespace]

    def _find(self, importer: _Location, uri: str) -> _Location:
        from urllib.parse import urljoin

        uri = local_path(uri) or uri
        if not uri.isprintable():
            raise BadInput(f"{uri!r} is not a path or a URL")
        if is_url(uri):
            return _Location(uri)
        if is_url(importer.path):
            return _Location(urljoin(importer.path, uri))
        if os.path.isabs(uri):
            return _Location(_tidy(uri))
        candidates = [folder.join(uri) for folder in self._folders(importer)]
        if found := next((each for each in candidates if each.is_file), None):
            return found
        if not importer.archive and os.path.lexists(candidates[0].path):
            return candidates[0]  # reading it tells what is wrong with it
        raise BadInput(f"{_name(candidates[0])}: there is no such file{self._advice(uri)}")

    def _folders(self, importer: _Location) -> Iterator[_Location]:
        """Cromwell looks beside the main document too, and in the current folder."""
        yield importer.folder
        if importer != self._locations[0]:
            yield from (root for root in self._roots if root.holds(importer))
        yield self._locations[0].folder
        yield from self._roots
        yield _Location("")

    def _advice(self, uri: str) -> str:
        if not self._places:
            return "; if it lies in another folder or in a zip, name that with --imports"
        namesakes = (
            _name(_Location(member, root.archive))
            for root in self._roots
            if root.archive
            for member in root.archive.members
            if os.path.basename(member).lower() == os.path.basename(uri).lower()
        )
        but = next((f", but there is {name}; change the import or the zip" for name in namesakes), "")
        return f", nor is {uri} in {' or '.join(map(str, self._places))}{but}"

    def _read(self, location: _Location) -> int:
        on_disk = not (location.archive or is_url(location.path))
        identity = _Location(os.path.abspath(location.path)) if on_disk else location
        if identity not in self._numbers:
            text = _text(location)
            if len(text) > MAX_CHARACTERS or len(self.sources) >= MAX_DOCUMENTS:
                limits = f"{MAX_DOCUMENTS:,} documents of {MAX_CHARACTERS:,} characters each"
                raise BadInput(f"{_name(location)}: a WDL program may have at most {limits}")
            self._numbers[identity] = len(self.sources)
            self._locations.append(location)
            self.sources.append(Source(_name(location), identity.folder.path if on_disk else ""))
            self.texts.append(text)
        return self._numbers[identity]


def _roots_of(place: Path) -> list[_Location]:
    if os.path.isdir(place):
        return [_Location(str(place))]
    from hpcwdl.readers.zips import Zip

    try:
        archive = Zip(place)
    except BadInput as error:
        raise BadInput(f"--imports takes a folder or a zip: {error}") from None
    return [_Location(folder, archive) for folder in archive.tops(".wdl")]


def _name(location: _Location) -> str:
    return f"{location.archive.path}/{location.path}" if location.archive else redact(location.path)


def _text(location: _Location) -> str:
    if location.archive:
        return decode(location.archive.read(location.path, _MAX_BYTES), _name(location))
    if is_url(location.path):
        from hpcwdl.transfer.fetch import read_url

        return decode(read_url(location.path), _name(location))
    return read_text(Path(location.path))


def _tidy(path: str) -> str:
    """Without `..`, unless a link makes that another file."""
    short = os.path.normpath(path)
    return short if os.path.realpath(short) == os.path.realpath(path) else os.path.realpath(path)
