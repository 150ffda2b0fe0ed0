"""The links and copies that a command gets in the place of its inputs."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.links import real_path
from hpcwdl.staging.effects import Effect
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes, unique_name

# Inputs this small are always copied, so the command may do anything to them.
SMALL_BYTES = 1 << 20  # for all of a shard's inputs together
SMALL_COUNT = 16
MOST_STAGED = 100  # more files than this stay in place, unless the command changes them
MOST_MEMBERS = 200  # a larger folder is rebuilt from links only where the command changes it
_SHELL_SAFE = re.compile(r"[\w/.+-]+", re.ASCII)
_FICLONE = 0x40049409

_Method = Literal["link", "hard link", "copy"]


class StagedFiles:
    """Makes the links and copies of a shard's inputs, and tells afterwards which are unchanged."""

    def __init__(
        self, folder: str, on_host: bool, mode: str | None, effects: Callable[[str], Effect]
    ) -> None:
        """`folder` is the shard's, `mode` the site's `inputs`. `effects` gives those on a staged path."""
        self._folder = folder
        self.originals: dict[str, str] = {}  # by the staged path; folders too
        self.exposed: dict[str, str] = {}  # the same, for those through which a write reaches the original
        self.hard_linked: set[str] = set()  # the originals that have a hard link here
        self._on_host = on_host
        self._mode = mode
        self._effects = effects
        self._states: dict[str, tuple[int, ...]] = {}
        self._names: dict[str, set[str]] = {}  # the entries of each folder that we rebuilt
        self._small_bytes, self._small_count = SMALL_BYTES, SMALL_COUNT

    def has_room_for(self, sizes: list[int]) -> bool:
        """Whether files of these sizes are within what is left of the allowance for small ones."""
        return not self._mode and sum(sizes) <= self._small_bytes and len(sizes) <= self._small_count

    def takes_as_small(self, sizes: list[int]) -> bool:
        """As `has_room_for`, and if they fit, take their sizes from the allowance."""
        if fits := self.has_room_for(sizes):
            self._small_bytes -= sum(sizes)
            self._small_count -= len(sizes)
        return fits

    def add(
        self, original: str, path: str, rebuilds: Callable[[str], bool], effect: Effect = Effect.NONE
    ) -> None:
        """Stage a file or a folder at `path`. In a large folder, `rebuilds` picks the subfolders to enter."""
        status = os.stat(original)
        if not stat.S_ISDIR(status.st_mode):
            self._add_file(original, path, status, effect)
        elif self._mode == "copy" or members(original) is not None:
            self._add_folder(original, path, lambda _: True, effect)
        else:
            self._add_folder(original, path, rebuilds, effect)

    def link(self, original: str, path: str) -> None:
        self._make(original, path, "link")

    def files(self) -> dict[str, str]:
        """The original of each link and copy."""
        return {path: self.originals[path] for path in self._states}

    def is_untouched(self, path: str) -> bool:
        """Whether a staged file, or all of a staged folder, is as we made it."""
        try:
            if path in self._names:
                names = self._names[path]
                return set(os.listdir(path)) == names and all(self.is_untouched(f"{path}/{n}") for n in names)
            return path in self._states and _state(os.lstat(path)) == self._states[path]
        except OSError as error:
            outages.reraise_outage(error)
            return False

    def free_space(self) -> None:
        """Turn the copies and hard links that the command has not changed into links."""
        for path, state in self._states.items():
            with suppress(OSError):
                if (
                    stat.S_ISREG(state[0])
                    and self.is_untouched(path)
                    and real_path(path).startswith(f"{self._folder}/")
                ):
                    os.symlink(self.originals[path], draft := f"{self._folder}/.{unique_name()}")
                    os.replace(draft, path)
                    self._states[path] = _state(os.lstat(path))

    def _add_folder(self, original: str, path: str, rebuilds: Callable[[str], bool], effect: Effect) -> None:
        effect |= self._effects(path) & (Effect.INSPECT | Effect.ARCHIVE)
        entries = list(os.scandir(original))
        os.mkdir(path)
        self.originals[path], self._names[path] = original, {entry.name for entry in entries}
        for entry in entries:
            inner = f"{path}/{entry.name}"
            if entry.is_file():
                # Programs that walk a folder often skip symbolic links.
                hard_link = self._on_host and not entry.is_symlink()
                self._add_file(entry.path, inner, entry.stat(), effect, "hard link" if hard_link else "link")
            elif (
                entry.is_dir(follow_symlinks=False)
                and rebuilds(inner)
                and not path.startswith(entry.path + "/")
            ):
                self._add_folder(entry.path, inner, rebuilds, effect)
            else:
                self.link(entry.path, inner)

    def _add_file(
        self, original: str, path: str, status: os.stat_result, effect: Effect, default: _Method = "link"
    ) -> None:
        effect |= self._effects(path)
        if not stat.S_ISREG(status.st_mode) or self._mode == "link":
            methods: list[_Method] = ["link"]
        elif self._mode == "copy" or effect & Effect.EDIT:
            methods = ["copy"]
        elif self.takes_as_small([status.st_size]):
            methods = ["copy", "link"]
        elif effect & Effect.INSPECT:
            # In a container a hard link would be a way round the read-only mount.
            methods = ["hard link", "copy"] if self._on_host and not effect & Effect.ARCHIVE else ["copy"]
        else:
            methods = ["hard link" if effect & Effect.SCRIPTED and self._on_host else default, "link"]
        for method in methods[:-1]:
            with suppress(ShardError), outages.ignoring_absence():
                return self._make(original, path, method)
        return self._make(original, path, methods[-1])

    def _make(self, original: str, path: str, method: _Method) -> None:
        if method == "copy":
            copy_file(original, path)
        else:
            if method == "link":
                os.symlink(original, path)
            else:
                os.link(real_path(original), path)
                self.hard_linked.add(original)
            self.exposed[path] = original
        self.originals[path], self._states[path] = original, _state(os.lstat(path))


def members(folder: str, most: int = MOST_MEMBERS) -> list[os.DirEntry[str]] | None:
    """All that is below a folder, or None if that is more than `most`."""
    found: list[os.DirEntry[str]] = []
    pending = [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    found.append(entry)
                    if len(found) > most:
                        return None
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except OSError as error:
            outages.reraise_outage(error)
            return None
    return found


def can_hard_link(original: str, folder: str) -> bool:
    status = os.stat(original)
    return status.st_dev == os.stat(folder).st_dev and os.geteuid() in (0, status.st_uid)


def safe_name(folder: str, link: str, originals: Iterable[str] = ("/",)) -> str:
    """The folder, or `link` made to lead to it if the folder's path needs quotes in a shell command.

    No link is made if every original's path needs quotes too, since the command must then have them.
    """
    if _SHELL_SAFE.fullmatch(folder) or not _SHELL_SAFE.fullmatch(link):
        return folder
    if not any(map(_SHELL_SAFE.fullmatch, originals)):
        return folder
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(folder, link)
    return link


def small_text(path: str, most: int = 1 << 18) -> str | None:
    """A file's text, or None if it is missing or has more than `most` bytes."""
    with outages.ignoring_absence():
        if outages.isfile(path) and os.path.getsize(path) <= most:
            return os.fsdecode(read_bytes(path))
    return None


def copy_file(original: str, path: str) -> None:
    """A writable copy with the original's time, which shares its blocks where the filesystem can."""
    import shutil

    try:
        with open(original, "rb", buffering=0) as source:
            status = os.fstat(source.fileno())
            mode = stat.S_IMODE(status.st_mode) & 0o777 | 0o600
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as target:
                try:
                    fcntl.ioctl(target, _FICLONE, source.fileno())
                except OSError:
                    shutil.copyfileobj(source, target, 1 << 20)
        # In the past, so that a write shows even where times are whole seconds.
        os.utime(path, ns=(status.st_atime_ns, min(status.st_mtime_ns, time.time_ns() - 2 * 10**9)))
    except OSError as error:
        with suppress(OSError):
            os.unlink(path)
        outages.reraise_outage(error)
        raise ShardError(ErrorType.INPUT, f"cannot copy the input {original}: {error.strerror}") from None


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns
