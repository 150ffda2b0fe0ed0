"""Files as text, whichever editor or spreadsheet saved them."""

import io
import os
import re
from pathlib import Path
from typing import TextIO

from hpcwdl.errors import BadInput
from hpcwdl.units import GIB, show_size

MAX_FILE_BYTES = GIB
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# A byte-order mark or an accented letter, as when two files were joined.
_SURELY_UTF8 = re.compile(rb"\xef\xbb\xbf|\xc3[\xa0-\xbf]")


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text, without a byte-order mark and with every line ending in LF."""
    return decode(read_content(path, limit), path)


def read_content(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size  # 0 for a pipe
            content = b"" if size > limit else stream.read((size or limit) + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from error
    if max(size, len(content)) > limit:
        raise BadInput(f"{path}: is larger than the limit of {show_size(limit)}; split it")
    return content


def decode(content: bytes, source: object) -> str:
    """As `read_text`, for bytes that came from `source`."""
    return open_text(content, source).read()


def open_text(content: bytes, source: object) -> TextIO:
    """The same text as a stream, so that a large file is never held twice for long."""
    from charset_normalizer import from_bytes

    # Sampling one character turns the statistics off: a byte-order mark decides, then valid UTF-8 does.
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    text = str(match or "")
    if 0 < text.count("\0") < len(text) // 20:  # with more, it is UTF-16 that has no mark, or no text
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{source}, line {line}: has a NUL character, so it is not text; remove that")
    if match is None or "\0" in text:
        raise BadInput(f"{source}: is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    if match.encoding == "cp1252" and (utf8 := _SURELY_UTF8.search(content)):
        line = content.count(b"\n", 0, utf8.start()) + 1
        raise BadInput(
            f"{source}, line {line}: is UTF-8, but the rest of the file is not; save it all as UTF-8"
        )
    return io.TextIOWrapper(io.BytesIO(content), "utf_8_sig" if match.encoding == "utf_8" else match.encoding)
