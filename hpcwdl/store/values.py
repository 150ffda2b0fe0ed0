"""Large values, stored once however many shards take them."""

import os
from hashlib import blake2b

import msgspec

from hpcwdl.model import Json
from hpcwdl.store.files import publish, read_bytes
from hpcwdl.store.folder import RunFolder

INLINE_BYTES = 2048
_REFERENCE = "$stored"


def digest(content: bytes) -> str:
    return blake2b(content, digest_size=10).hexdigest()


def stow(run: RunFolder, value: Json) -> Json:
    """The value itself if it is small, else a reference to it. Remember it for a value that repeats."""
    content = msgspec.json.encode(value)
    if len(content) <= INLINE_BYTES and reference(value) is None:
        return value
    name = digest(content)
    path = f"{run.values}/{name}.json"
    if not (run.read_only or os.path.exists(path)):
        os.makedirs(run.values, exist_ok=True)
        publish(path, content)
    return {_REFERENCE: name}


def reference(value: Json) -> str | None:
    """The name of the stored value that this stands for, if it does."""
    return str(value[_REFERENCE]) if isinstance(value, dict) and _REFERENCE in value else None


def unstow(run: RunFolder, value: Json) -> Json:
    name = reference(value)
    return value if name is None else msgspec.json.decode(stored_text(run, name))


def stored_text(run: RunFolder, name: str) -> bytes:
    return read_bytes(f"{run.values}/{name}.json")
