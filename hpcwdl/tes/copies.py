"""Private copies of inputs, unpacked if need be."""

import os
import shutil

from hpcwdl.errors import ErrorType, ShardError


def copy_input(source: str, target: str, unzip: str | None) -> None:
    """Copy a file or a tree, unpacking what has the suffix `unzip`."""
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            packed = unzip and (name.endswith(f".{unzip}") or os.path.isdir(f"{source}/{name}"))
            plain = name if os.path.isdir(f"{source}/{name}") else name.removesuffix(f".{unzip}")
            copy_input(f"{source}/{name}", f"{target}/{plain if packed else name}", unzip if packed else None)
    elif unzip:
        _unpack(source, target, unzip)
    else:
        shutil.copyfile(source, target)
        if os.access(source, os.X_OK):
            os.chmod(target, os.stat(target).st_mode | 0o100)


def _unpack(source: str, target: str, kind: str) -> None:
    import bz2
    import gzip
    import zlib

    try:
        with gzip.open(source) if kind == "gz" else bz2.open(source) as packed, open(target, "wb") as plain:
            shutil.copyfileobj(packed, plain, 1 << 20)
    except (OSError, EOFError, zlib.error) as error:
        raise ShardError(ErrorType.INPUT, f"cannot unpack {source} as {kind}: {error}") from None
