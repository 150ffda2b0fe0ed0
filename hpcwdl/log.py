"""The engine's log, RUN/engine.log, which any layer may add a line to.

Elements use it too, and importing `logging` would add a tenth to their start-up. A program that has imported
`logging` gets each line from the logger "hpcwdl" as well.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

MOST_BYTES = 1 << 20  # then the file becomes engine.log.1, in the place of the one before
_LONGEST_LINE = 2000
_LINES_HELD = 200


class _Writer:
    """Collects lines and writes them together, since each write costs a file server three requests."""

    def __init__(self, path: str, author: str, without_secrets: Callable[[str], str]) -> None:
        self.path = path
        self.prefix = f"{os.uname().nodename} {author}[{os.getpid()}]"
        self.without_secrets = without_secrets
        self.lines: list[str] = []
        self.allowed = False

    def flush(self) -> None:
        # On a full disk the lines are kept, to be written once there is room.
        with suppress(OSError):
            if self.lines and self.allowed:
                with open(self.path, "ab") as stream:
                    stream.write("".join(self.lines).encode(errors="backslashreplace"))
                    full = stream.tell() > MOST_BYTES
                self.lines.clear()
                if full:
                    os.replace(self.path, f"{self.path}.1")
                    open(self.path, "ab").close()
        del self.lines[:-_LINES_HELD]


_writer: ContextVar[_Writer | None] = ContextVar("writer", default=None)


@contextmanager
def writing(path: str, author: str, without_secrets: Callable[[str], str] = str) -> Iterator[None]:
    """Within the block, `note` adds lines to this file. None is written before `allow` is called."""
    token = _writer.set(writer := _Writer(path, author, without_secrets))
    try:
        yield
    finally:
        _writer.reset(token)
        writer.flush()


def note(text: str) -> None:
    writer, text = _writer.get(), " ".join(text.split())
    if writer:
        text = writer.without_secrets(text)[:_LONGEST_LINE]
        writer.lines.append(
            f"{time.strftime('%F %T%z', time.localtime(time.time()))} {writer.prefix} {text}\n"
        )
        if len(writer.lines) > _LINES_HELD:
            writer.flush()
    if logging := sys.modules.get("logging"):
        logging.getLogger("hpcwdl").info("%s", text)


def allow() -> None:
    """Let the lines be written, now that this process is known to be one that may change the run."""
    if writer := _writer.get():
        writer.allowed = True


def flush() -> None:
    if writer := _writer.get():
        writer.flush()


@contextmanager
def tolerating(doing: str, *errors: type[Exception]) -> Iterator[None]:
    """Like `suppress`, but logs "could not DOING" with the error."""
    try:
        yield
    except errors as error:
        note(f"could not {doing}: {error}")


@contextmanager
def command(argv: list[str] | tuple[str, ...]) -> Iterator[None]:
    """Notes a Slurm command with its duration, and its error if the block raises one."""
    flush()  # the command may hang
    began, outcome = time.monotonic(), "ok"
    try:
        yield
    except Exception as error:
        outcome = f"error: {error}"
        raise
    finally:
        note(f"{' '.join(argv)}: {time.monotonic() - began:.2f} s, {outcome}")
