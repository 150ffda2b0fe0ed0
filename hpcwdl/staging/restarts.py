"""Starting a command again, within one attempt, when it failed only because of how its inputs were staged.

Its logs show what it was refused. That is saved in `state/learnt`, so the call's later shards need one start.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from hpcwdl.attempt import Attempt
from hpcwdl.containers.scratch import remove
from hpcwdl.staging.effects import Effect
from hpcwdl.store.files import Damaged, read_record, write_record
from hpcwdl.store.folder import RunFolder, ShardFolder, plain_name
from hpcwdl.store.outages import with_retries

_MOST_STARTS = 5
_KEPT_FOLDERS = ("written", "downloads")  # hpcwdl filled these, not the command
_HEAD_AND_TAIL = 1 << 20
_STDOUT_TAIL = 1 << 14
_MOST_LINES = 200

# A write that a read-only mount or a mode refused, or a program that will not work on a link.
READ_ONLY = re.compile(r"read-only file system|readonly database", re.IGNORECASE)
REFUSED = re.compile(
    READ_ONLY.pattern + r"|permission denied|operation not permitted|resource busy|cross-device link"
    r"|levels of symbolic links|not a (directory or a )?regular file|is a symbolic link|other links?\b"
    r"|is not writ|not writable|(fail(ed)?|unable) to (create|write|save|build)",
    re.IGNORECASE,
)
MISSING = re.compile(
    r"no such file|not found|not exist|no module named|can(no|')t (open|find|locate)|could not (open|find)",
    re.IGNORECASE,
)
EXISTS = re.compile(r"(file|already|directory|folder) exists?\b", re.IGNORECASE)
_WORD = re.compile(r"""[^\s'"`‘’“”:;,()<>\[\]=]+""")  # noqa: RUF001


class LearntEffects:
    """What a call's commands have turned out to do to their files. The runner chooses the keys."""

    def __init__(self, run: RunFolder, attempt: Attempt) -> None:
        self._attempt = attempt
        self._file = f"{run.state}/learnt/{plain_name(attempt.shard.call)}.json"
        self._is_trial = not attempt.folder.path.startswith(f"{run.calls}/")
        self._known: dict[str, int] | None = None
        self._starts = 1

    def __getitem__(self, key: str) -> Effect:
        return Effect(self._load().get(key, 0))

    def items(self) -> list[tuple[str, Effect]]:
        return [(key, Effect(effect)) for key, effect in self._load().items()]

    def start_over(self, found: Mapping[str, Effect]) -> bool:
        """If any of these effects is new, add it, clear the shard's folder and give True."""
        new = {key: int(self[key] | effect) for key, effect in found.items() if effect not in self[key]}
        if not new or self._starts >= _MOST_STARTS:
            return False
        self._load().update(new)
        folder = self._attempt.folder
        for entry in list(os.scandir(folder.path)):
            if entry.path in (folder.stdout, folder.stderr):
                mode = entry.stat().st_mode & 0o777
                os.rename(entry.path, f"{entry.path}.{self._starts}")
                os.close(os.open(entry.path, os.O_CREAT, mode))
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _KEPT_FOLDERS:
                remove(entry.path)
        os.makedirs(folder.work, exist_ok=True)
        self._attempt.start_over()
        self._starts += 1
        return True

    def keep(self) -> None:
        """After the command has succeeded: save what was learnt for the call's other shards."""
        if self._starts > 1 and not self._is_trial:
            with suppress(OSError):  # they can find out for themselves
                os.makedirs(os.path.dirname(self._file), exist_ok=True)
                write_record(self._file, self._read() | self._load())

    def _load(self) -> dict[str, int]:
        if self._known is None:
            self._known = self._read()
        return self._known

    def _read(self) -> dict[str, int]:
        try:
            return read_record(self._file, dict[str, int])
        except (OSError, Damaged):
            return {}


class LogSearch:
    """Searches the start and the end of a shard's logs for error messages."""

    def __init__(self, folder: ShardFolder) -> None:
        self._text = "\n".join(
            [
                with_retries(_head_and_tail, folder.stderr, _HEAD_AND_TAIL),
                with_retries(_head_and_tail, folder.stdout, _STDOUT_TAIL),
            ]
        )

    def lines(self, pattern: re.Pattern[str]) -> list[str]:
        """The last distinct lines that match."""
        found = dict.fromkeys(line[:4000] for line in self._text.split("\n") if pattern.search(line))
        return list(found)[-_MOST_LINES:]


def words_in(line: str) -> list[str]:
    """The words of a line that may be paths or file names."""
    return [word.rstrip(".") for word in _WORD.findall(line)]


def names_a_full_path(line: str) -> bool:
    """Whether a line has an absolute path, other than that of the program at its start."""
    return any(word.startswith("/") for word in words_in(re.sub(r"^/\S+: (?=.*: )", "", line)))


def _head_and_tail(path: str, size: int) -> str:
    with suppress(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
        # This host wrote it and knows its size, whereas opening it would ask the file server.
        if length := os.path.getsize(path):
            with open(path, "rb") as stream:
                head = stream.read(min(size, length))
                stream.seek(max(size, length - size))
                return os.fsdecode(head + stream.read(size) if length > size else head)
    return ""
