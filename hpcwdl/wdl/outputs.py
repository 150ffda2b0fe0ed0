"""Finding a task's output files once its command has ended."""

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from stat import S_ISREG

from hpcwdl.attempt import Attempt, Command, Mount
from hpcwdl.containers.scratch import remove
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.links import real_path
from hpcwdl.staging.command_paths import CommandPaths, Found
from hpcwdl.store import outages
from hpcwdl.store.files import read_bytes, unique_name
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.values import digest
from hpcwdl.transfer.urls import is_url
from hpcwdl.wdl.language.conversion import utf8
from hpcwdl.wdl.language.types import Kind, Type
from hpcwdl.wdl.places import WorkPlace

# What bash must take as it is: a character after a backslash, and any that is not part of a pattern.
_LITERAL = re.compile(r"\\(.)|[^\w*?\[\]{},.^!:/-]", re.DOTALL)
_PLAIN_PATTERN = re.compile(r"[\w.*-]+", re.ASCII)
_WITH_ANY_SHELL = 'export LC_ALL=C; command -v bash >/dev/null && exec bash --norc -c "$0"; eval "$0"'


class OutputPlace(WorkPlace):
    """Takes paths as the command meant them, and gives paths that are still valid after the shard."""

    def __init__(
        self, run: RunFolder, attempt: Attempt, volumes: Sequence[Mount], original: Callable[[str], str]
    ) -> None:
        """`original` gives what the path of a staged input stands for."""
        super().__init__(run, attempt.folder, original)
        self._attempt = attempt
        self._volumes = volumes
        self._paths = CommandPaths(attempt)
        self._checked_folders: set[str] = set()  # folders whose links all lead to something that lasts
        self._relinked: set[str] = set()  # now lead to the host's paths, which a container may not have had

    def stream(self, name: str) -> str:
        return self.folder.stdout if name == "stdout" else self.folder.stderr

    def glob(self, pattern: str) -> list[str]:
        work = self.folder.work
        if _PLAIN_PATTERN.fullmatch(pattern) and outages.isdir(work):
            listed = _matching_names(pattern, work)
        else:
            listed = outages.matched_twice(lambda: self._ask_bash(pattern), work)
        found = (self._on_host(path, files_only=True) for path in dict.fromkeys(map(self.locate, listed)))
        return [utf8(self._lasting(path)) for path in found if outages.isfile(path)]

    def _ask_bash(self, pattern: str) -> list[str]:
        word = _LITERAL.sub(lambda match: "'" + (match[1] or match[0]).replace("'", "'\\''") + "'", pattern)
        # Through a link, any folder may be one that only the container has.
        if self._attempt.images and "/" in pattern:
            script = f'for path in {word}; do [ ! -f "$path" ] || printf \'%s\\0\' "$path"; done'
            listed = self._in_container(["sh", "-c", _WITH_ANY_SHELL, script])
        else:
            listed = _expand(word, self.folder.work)
        return os.fsdecode(listed).split("\0")[:-1]

    def readable(self, path: str) -> str:
        if is_url(path):
            return super().readable(path)
        path = self.locate(path)
        if self._is_own_file(path):
            return path
        if found := self._on_host(path):
            return found
        # The command may have moved or unpacked an input whose size is asked for.
        if (original := self.original(path)) != path and outages.exists(original):
            return original
        raise ShardError(ErrorType.OUTPUT, f"the command did not make {path}")

    def declared(self, path: str, wdl_type: Type) -> str | None:
        if is_url(path):
            return path
        if wdl_type.kind is Kind.FILE and self._is_own_file(located := self.locate(path)):
            return located
        try:
            if not path:
                raise ShardError(ErrorType.OUTPUT, "its path is empty")
            found = self.readable(path)
        except ShardError:
            if wdl_type.optional:
                return None
            raise
        if wdl_type.kind is Kind.DIRECTORY and not outages.isdir(found):
            raise ShardError(ErrorType.OUTPUT, f"{found} is not a folder")
        if wdl_type.kind is Kind.FILE and self.formula.dialect.paths_must_exist and outages.isdir(found):
            raise ShardError(ErrorType.OUTPUT, f"{found} is a folder; declare it as a Directory")
        found = self._lasting(found)
        if outages.isdir(found):
            self._make_links_last(found)
        return found

    def _is_own_file(self, path: str) -> bool:
        """The usual case, which takes one look: a log, or a plain file in the working folder."""
        if path.rpartition("/")[0] != self.folder.work and path not in (
            self.folder.stdout,
            self.folder.stderr,
        ):
            return False
        return (found := outages.status(path, follow=False)) is not None and S_ISREG(found.st_mode)

    def _on_host(self, path: str, files_only: bool = False) -> str:
        """A path at which the host has what the command had at `path`. Empty if there is nothing."""
        if path in self._relinked or (os.path.dirname(path) == self.folder.work and not outages.islink(path)):
            return path if outages.exists(path) else ""
        found = self._paths.find(path)
        if found.real and not outages.exists(found.real):
            return ""
        if found.is_direct or (files_only and outages.isdir(found.real)):
            return path if found.is_direct else ""
        # A link of the shard's own makes way for what it meant, so that what is beside it stays so.
        parent = self._paths.find(os.path.dirname(path))
        own = f"{parent.real}/{os.path.basename(path)}"
        if own.startswith(f"{self.folder.path}/") and outages.islink(own):
            return own if self._paths.find(own).is_direct or self._put(path, found, own, files_only) else ""
        if found.real and not found.is_temporary and os.path.basename(found.real) == os.path.basename(path):
            return found.real
        if self._attempt.images or not found.is_temporary:
            kept = self._keeping_place(path)
            return kept if outages.exists(kept) or self._put(path, found, kept, files_only) else ""
        return path

    def _lasting(self, path: str) -> str:
        """The path, or a copy if it is in the host's TMPDIR, which is about to be removed."""
        if path.startswith(f"{self.folder.work}/") and os.path.dirname(path) == self.folder.work:
            return path
        if self._attempt.images or not (found := self._paths.find(path)).is_temporary:
            return path
        if not outages.exists(kept := self._keeping_place(path)):
            self._put(path, found, kept)
        return kept

    def _keeping_place(self, path: str) -> str:
        """Where a copy goes. Files that were siblings stay siblings."""
        source, name = os.path.split(path)
        return f"{self.folder.path}/kept/{digest(os.fsencode(source))[:8]}/{name}"

    def _put(self, path: str, found: Found, place: str, files_only: bool = False) -> bool:
        """Put at `place` a link to what the command had at `path`, or a copy if that will not last."""
        draft = f"{self.folder.work}/.draft-{unique_name()}"
        try:
            return self._put_through(draft, path, found, place, files_only)
        except OSError:
            remove(draft)  # a glob must not find it when the outputs are read again
            raise

    def _put_through(self, draft: str, path: str, found: Found, place: str, files_only: bool) -> bool:
        import shutil

        if found.real and not found.is_temporary:
            os.symlink(found.real, draft)
            self._relinked.add(place)
        elif outages.isfile(found.real):
            shutil.copy2(found.real, draft)
        elif self._attempt.images:
            script = f'[ {"-f" if files_only else "-e"} "$0" ] && cp -RL -- "$0" "$1" && echo copied'
            if not self._in_container(["sh", "-c", script, path, draft]):
                remove(draft)
                return False
        else:
            shutil.copytree(found.real, draft)
        outages.with_retries(_replace, draft, place)
        return True

    def _make_links_last(self, top: str) -> None:
        """Make every link in a folder of the shard's own lead to something that lasts."""
        pending = [real_path(top)]
        while pending:
            folder = pending.pop()
            if folder in self._checked_folders or not folder.startswith(f"{self.folder.path}/"):
                continue
            self._checked_folders.add(folder)
            for entry in list(os.scandir(folder)):
                if entry.is_symlink():
                    self._make_link_last(entry.path)
                if entry.is_dir():
                    pending.append(real_path(entry.path))

    def _make_link_last(self, link: str) -> None:
        if link in self._relinked:
            return
        path = self._paths.as_seen(link)
        found = self._paths.find(path)
        if found.is_direct and real_path(link) == found.real and outages.exists(link):
            return
        if (found.real and not outages.exists(found.real)) or not self._put(path, found, link):
            cause = f"{link} is a link to {os.readlink(link)}, which does not exist"
            raise ShardError(ErrorType.OUTPUT, f"{cause}; remove the link or copy the file")

    def _in_container(self, argv: Sequence[str]) -> bytes:
        """What a program prints in the container as the command left it."""
        printed = f"{self._attempt.tmpdir}.printed"
        try:
            self._attempt.execute(
                Command(
                    argv,
                    printed,
                    os.devnull,
                    workdir=self.folder.work,
                    image=self._attempt.images[0],
                    mounts=self._volumes,
                    follows_up=True,
                )
            )
            return read_bytes(printed)
        finally:
            remove(printed)


def _replace(draft: str, place: str) -> None:
    import shutil

    outages.make_folders(os.path.dirname(place))
    with outages.ignoring_absence():
        outages.with_retries(os.unlink, place)
    remove(place)  # if it is a folder
    try:
        outages.rename(draft, place)
    except PermissionError:  # a folder must be writable to get another parent
        shutil.move(draft, place)


def _matching_names(pattern: str, folder: str) -> list[str]:
    """What bash would give for a pattern with no other wildcard than `*`, without the cost of starting it."""
    names = (name for name in os.listdir(folder) if pattern.startswith(".") or not name.startswith("."))
    return sorted((name for name in names if fnmatchcase(name, pattern)), key=os.fsencode)


def _expand(word: str, folder: str) -> bytes:
    """The specification defines `glob` by what bash does."""
    import subprocess

    env = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C.UTF-8"}
    argv = ["bash", "--norc", "-c", f"printf '%s\\0' {word}"]
    return subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout
