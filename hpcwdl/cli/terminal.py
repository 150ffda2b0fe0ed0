"""Writing to the standard streams: results on stdout, all else on stderr."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from hpcwdl.report.safe_text import printable

# JSON escapes the other control characters itself.
_C1_CONTROL = re.compile(rb"\xc2([\x80-\x9f])")


def is_fancy(stream: TextIO) -> bool:
    """Whether the stream is a terminal that takes colour and redrawing."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM", "dumb") != "dumb"


def say(message: str) -> None:
    """Print a message on standard error."""
    # A closed stderr is no reason to stop moving a run on.
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def show_log(asked: bool) -> None:
    if asked:
        import logging

        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%T")
        logging.getLogger("hpcwdl").setLevel(logging.INFO)


def show(text: str) -> None:
    """Print a result on standard output."""
    print(printable(text), flush=True)


def show_path(path: str) -> None:
    """Print a path: escaped for a terminal, and byte for byte for a script."""
    if sys.stdout.isatty():
        show(path)
    else:
        write([os.fsencode(path) + b"\n"])


def show_json(value: object) -> None:
    import msgspec

    write_json([msgspec.json.format(msgspec.json.encode(value)) + b"\n"])


def write_json(pieces: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        pieces = (_C1_CONTROL.sub(lambda match: b"\\u%04x" % match[1][0], piece) for piece in pieces)
    write(pieces)


def write_json_file(path: str) -> None:
    with open(path, "rb") as stream:
        write_json(stream)


def write(pieces: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(pieces)
    sys.stdout.buffer.flush()
