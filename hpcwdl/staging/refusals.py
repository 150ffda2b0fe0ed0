"""Finding in a command's logs the signs that it failed only because of how its files were staged."""

import os
import re
from contextlib import suppress

from hpcwdl.store.folder import ShardFolder
from hpcwdl.store.outages import outlast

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


class Logs:
    """The parts of a shard's logs where a program would have complained."""

    def __init__(self, folder: ShardFolder) -> None:
        self._text = "\n".join(
            [outlast(_ends, folder.stderr, _HEAD_AND_TAIL), outlast(_ends, folder.stdout, _STDOUT_TAIL)]
        )

    def lines(self, sign: re.Pattern[str]) -> list[str]:
        found = dict.fromkeys(line[:4000] for line in self._text.split("\n") if sign.search(line))
        return list(found)[-_MOST_LINES:]


def words_in(line: str) -> list[str]:
    """Those that may be paths or file names."""
    return [word.rstrip(".") for word in _WORD.findall(line)]


def names_a_full_path(line: str) -> bool:
    """Apart from that of the script or program, with which a message begins."""
    return any(word.startswith("/") for word in words_in(re.sub(r"^/\S+: (?=.*: )", "", line)))


def _ends(path: str, size: int) -> str:
    with suppress(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
        # This host wrote it and knows its size, whereas opening it would ask the file server.
        if length := os.path.getsize(path):
            with open(path, "rb") as stream:
                head = stream.read(min(size, length))
                stream.seek(max(size, length - size))
                return os.fsdecode(head + stream.read(size) if length > size else head)
    return ""
