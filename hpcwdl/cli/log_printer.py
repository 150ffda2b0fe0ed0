"""Printing logs under headings, as `tail` does for several files, with no terminal control in them."""

from typing import TextIO

from hpcwdl.report.logs import LogPaths, LogPiece, Stream
from hpcwdl.report.safe_text import printable, with_label

_LONGEST_HELD = 1 << 20


class LogPrinter:
    """Prints pieces of logs, with a heading wherever the shard, attempt or stream changes."""

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._heading: tuple[LogPaths, Stream] | None = None
        self._held = b""  # an unfinished line may end in half a character or colour code

    def print(self, piece: LogPiece) -> None:
        if self._heading != (piece.logs, piece.stream):
            self.close()
            gap = "\n" * (self._heading is not None)
            gap += "It runs again.\n" * (self._heading is not None and self._heading[0] != piece.logs)
            self._heading = (piece.logs, piece.stream)
            self._write(
                f"{gap}==> {with_label(piece.logs.key, piece.logs.label)} {piece.stream} <==\n".encode()
            )
        content = self._held + piece.content
        # A final \r may be half of \r\n.
        end = max(content.rfind(b"\n"), content.rfind(b"\r", 0, -1)) + 1
        end = len(content) if len(content) - end > _LONGEST_HELD else end
        self._write(content[:end])
        self._held = content[end:]

    def close(self) -> None:
        if self._held:
            self._write(self._held + b"\n")
            self._held = b""

    def _write(self, content: bytes) -> None:
        lines = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._output.write(printable(lines.decode(errors="backslashreplace")))
        self._output.flush()
