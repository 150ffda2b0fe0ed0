"""Large values, stored once however many shards take them and however deep they lie in their inputs."""

import os
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from hashlib import blake2b
from typing import Generic, NamedTuple, TypeVar

import msgspec

from hpcwdl.model import Json
from hpcwdl.recent import Recent
from hpcwdl.store.files import read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder

INLINE_BYTES = 2048
FEW_ITEMS = 64
_INLINE_BYTES_AMONG_MANY = 32 << 10  # so that a long table does not become a file for each row
_REMEMBERED = 256
_REFERENCE = "$stored"
_WITH_PARTS = "-parts"  # ends the name of a stored value that holds references

T = TypeVar("T")


def digest(content: bytes) -> str:
    return blake2b(content, digest_size=10).hexdigest()


def store_if_large(run: RunFolder, value: Json) -> Json:
    """The value itself if it is small; otherwise a reference to a file that now holds it."""
    content = msgspec.json.encode(value)
    if len(content) <= INLINE_BYTES and _REFERENCE.encode() not in content:
        return value
    return _store(run, content, digest(content))


def _store(run: RunFolder, content: bytes, name: str) -> Json:
    path = stored_path(run, name)
    if not (run.read_only or os.path.exists(path)):
        os.makedirs(run.values, exist_ok=True)
        write_atomically(path, content)
    return {_REFERENCE: name}


class ByIdentity(Generic[T]):
    """Caches results for the latest large values. It knows each by its id(), since comparing them is slow."""

    def __init__(self) -> None:
        # Holding a value stops its id being reused.
        self._known: dict[tuple[int, Hashable], tuple[Json, T]] = {}

    def recall(self, value: Json, variant: Hashable) -> T | None:
        if known := self._known.pop(key := (id(value), variant), None):
            self._known[key] = known  # last, as the one most recently used
        return known[1] if known else None

    def remember(self, value: Json, variant: Hashable, result: T) -> T:
        self._known[id(value), variant] = value, result
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return result

    def get(self, value: Json, variant: Hashable, compute: Callable[[], T]) -> T:
        known = self.recall(value, variant)
        return self.remember(value, variant, compute()) if known is None else known


class _Packed(NamedTuple):
    """A value with references in place of its large parts."""

    value: Json
    has_references: bool


class ValueStore:
    """Stores each large part of a value by itself, so that shards share it, and skips parts seen lately.

    What it returns depends on the value alone, since a later plan must get the same.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._run_path = run.path.encode()
        self._recent: ByIdentity[_Packed] = ByIdentity()

    def store(self, value: Json) -> Json:
        packed = self._pack(value, INLINE_BYTES)
        return packed.value if packed.has_references else store_if_large(self._run, value)

    def _pack(self, value: Json, limit: int) -> _Packed:
        if known := self._recent.recall(value, limit):
            return known
        packed = self._pack_members(value, limit)
        content = msgspec.json.encode(packed.value)
        # Without the run's path, so that another run divides the same value alike and can reuse the result.
        size = len(content) - content.count(self._run_path) * len(self._run_path)
        if size > limit or reference(value):
            name = digest(content) + _WITH_PARTS * packed.has_references
            packed = _Packed(_store(self._run, content, name), True)
        return self._recent.remember(value, limit, packed) if len(content) > INLINE_BYTES else packed

    def _pack_members(self, value: Json, limit: int) -> _Packed:
        if isinstance(value, str):
            return _Packed(value, False)
        if len(value) > FEW_ITEMS:
            limit = _INLINE_BYTES_AMONG_MANY
        parts = {}
        for place, member in members(value):
            may_be_large = (
                len(member) > limit if isinstance(member, str) else isinstance(member, (list, dict))
            )
            if may_be_large and (packed := self._pack(member, limit)).has_references:
                parts[place] = packed.value
        return _Packed(with_members(value, parts), bool(parts))


def members(value: Json) -> Iterable[tuple[Json, Json]]:
    """An object's keys or an array's positions, each with what is there."""
    return value.items() if isinstance(value, dict) else enumerate(value)


def with_members(value: Json, changed: dict[Json, Json]) -> Json:
    """The object or array with these in place of its own; the same one if there are none."""
    if not changed:
        return value
    return value | changed if isinstance(value, dict) else [changed.get(*each) for each in enumerate(value)]


def reference(value: Json) -> str | None:
    """The name of the stored value that this stands for, if it does."""
    return str(value[_REFERENCE]) if isinstance(value, dict) and _REFERENCE in value else None


def has_parts(name: str) -> bool:
    return name.endswith(_WITH_PARTS)


def stored_path(run: RunFolder, name: str) -> str:
    return f"{run.values}/{name}.json"


def stored_value(run: RunFolder, name: str) -> Json:
    """The content of a stored value's file, with references in place of any parts."""
    return msgspec.json.decode(read_bytes(stored_path(run, name)))


def map_references(run: RunFolder, value: Json, replace: Callable[[str], Json]) -> Json:
    """The value with each stored piece that holds no others replaced, given that piece's name."""
    if name := reference(value):
        if not has_parts(name):
            return replace(name)
        value = stored_value(run, name)
    if isinstance(value, dict):
        return {key: map_references(run, member, replace) for key, member in value.items()}
    return [map_references(run, item, replace) for item in value] if isinstance(value, list) else value


def load_value(run: RunFolder, value: Json) -> Json:
    """The value with every reference replaced by what it stands for."""
    return map_references(run, value, Recent(partial(stored_value, run)))


def whole_text(run: RunFolder, value: Json) -> bytes:
    """The JSON of what `load_value` gives."""
    return msgspec.json.encode(
        map_references(run, value, lambda name: msgspec.Raw(read_bytes(stored_path(run, name))))
    )
