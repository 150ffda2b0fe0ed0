"""Appending to a file so that other hosts can see it at once."""

import os

APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def append(descriptor: int, content: bytes) -> int:
    """Returns the offset after it."""
    while content:
        content = content[os.write(descriptor, content) :]
    os.close(os.dup(descriptor))  # any close makes an NFS client send what it holds
    return os.lseek(descriptor, 0, os.SEEK_CUR)


def append_to(path: str, content: bytes) -> int:
    descriptor = os.open(path, APPEND, 0o666)
    try:
        return append(descriptor, content)
    finally:
        os.close(descriptor)
