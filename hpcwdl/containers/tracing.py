"""Following inputs through their links, to learn what a container needs in order to see them."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from hpcwdl.links import link_text, walk
from hpcwdl.recent import Recent
from hpcwdl.store.folder import RunFolder

Place = tuple[str, str]  # a path in the container, and the host's path for it with no links in it

_ROOT: Place = ("/", "/")


class Listings:
    """What tracing needs of folders' content. Shards in a row often read from the same large folder."""

    def __init__(self) -> None:
        self.links_and_folders = Recent(_links_and_folders)
        self.by_stem = Recent(_by_stem)

    def forget_unused(self) -> None:
        self.links_and_folders.forget_unused()
        self.by_stem.forget_unused()


class Tracer:
    """Collects `needs`: the container's paths that must show the host's.

    A link is shown as it is, by binding its folder. Where that folder is closed (it may not be bound whole),
    what the link leads to is bound under the link's name.
    """

    def __init__(self, is_closed: Callable[[Place], bool], run_path: str, listings: Listings) -> None:
        self.needs: dict[str, str] = {}
        self.hidden: set[str] = set()  # the host's paths with a leading dot that were passed through
        self._is_closed = is_closed
        self._outputs = RunFolder(run_path).calls + "/"
        self._folders: dict[str, Place] = {"/": _ROOT}
        self._listings = listings
        self._stems: set[tuple[Place, str]] = set()
        self._scanned: set[Place] = set()
        self._traced: set[str] = set()

    def trace(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._traced:
                self._traced.add(path)
                parent, name = os.path.split(path.rstrip("/"))
                folder = self._folder(parent or "/")
                for entry in (name, *self._companions_of(folder, name)):
                    self._need(self._follow(folder, entry))

    def trace_links_in(self, place: Place) -> None:
        """Follow every link below a folder that the container sees."""
        pending = [place]
        while pending:
            folder = pending.pop()
            if folder in self._scanned:
                continue
            self._scanned.add(folder)
            for entry in self._listings.links_and_folders(folder[1]):
                if entry.is_symlink():
                    self._trace_inner_link(folder, entry.path)
                else:
                    pending.append((os.path.join(folder[0], entry.name), entry.path))

    def _trace_inner_link(self, folder: Place, path: str) -> None:
        """A link to one of its own parents, or to a closed folder, would bring in far more than the input."""
        with suppress(OSError):
            end = os.path.realpath(path)
            if not ((folder[1] + "/").startswith(end.rstrip("/") + "/") or self._is_closed((end, end))):
                self._need(self._follow(folder, os.readlink(path)))

    def _folder(self, path: str) -> Place:
        if path not in self._folders:
            parent, name = os.path.split(path)
            self._folders[path] = self._follow(self._folder(parent), name) if parent != path else _ROOT
        return self._folders[path]

    def _follow(self, folder: Place, path: str) -> Place:
        return walk(path, folder, _ROOT, self._step)

    def _step(self, folder: Place, name: str) -> tuple[Place, str | None]:
        seen, real = folder
        if name == "..":
            if not self._is_closed(folder):
                self.needs[seen] = real
            return (os.path.dirname(seen), os.path.dirname(real)), None
        place = f"{seen.rstrip('/')}/{name}", f"{real.rstrip('/')}/{name}"
        if name.startswith("."):
            self.hidden.add(place[1])
        if (link := link_text(place[1])) is None:
            return place, None
        if self._is_closed(folder):
            end = os.path.realpath(place[1])
            if os.path.isfile(end):
                self.needs[place[0]] = end
            return (place[0], end), None
        self.needs[seen] = real
        return place, link

    def _need(self, place: Place) -> None:
        seen, real = place
        if os.path.isdir(real):
            if not self._is_closed(place):
                self.needs[seen] = real
                self.trace_links_in(place)
            elif place not in self._scanned and real != "/":
                self._scanned.add(place)
                for entry in entries_of(real):
                    if entry.name.startswith("."):
                        continue
                    if not self._is_closed(member := self._follow(place, entry.name)):
                        self._need(member)
        elif seen not in self.needs:
            folder = os.path.dirname(seen), os.path.dirname(real)
            seen, real = place if self._is_closed(folder) else folder
            if seen not in self.needs and os.path.exists(real):
                self.needs[seen] = real

    def _companions_of(self, folder: Place, name: str) -> list[str]:
        """Siblings such as ref.dict and ref.fa.fai for ref.fa, where binding the folder would not show them.

        Each is given once. Shards' folders are not listed: a gather may read from 100,000 of them.
        """
        stem = name.partition(".")[0]
        if folder[1].startswith(self._outputs) or (folder, stem) in self._stems:
            return []
        self._stems.add((folder, stem))
        return self._listings.by_stem((folder[1], self._is_closed(folder))).get(stem, [])


def _links_and_folders(folder: str) -> list[os.DirEntry[str]]:
    return [entry for entry in entries_of(folder) if entry.is_symlink() or entry.is_dir()]


def _by_stem(wanted: tuple[str, bool]) -> dict[str, list[str]]:
    """The names of a folder's links, or with True of all its entries, by their part before the first dot."""
    folder, every_entry = wanted
    names: dict[str, list[str]] = {}
    for entry in entries_of(folder):
        if (every_entry or entry.is_symlink()) and (stem := entry.name.partition(".")[0]):
            names.setdefault(stem, []).append(entry.name)
    return names


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
