"""A cache that does not grow with the number of shards."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Caches a function's results for as long as each shard in turn uses them."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute
        self._used: dict[K, V] = {}
        self._earlier: dict[K, V] = {}

    def __call__(self, key: K) -> V:
        if key not in self._used:
            self._used[key] = self._earlier.pop(key) if key in self._earlier else self._compute(key)
        return self._used[key]

    def forget_unused(self) -> None:
        """Drop what nobody has asked for since the last call of this."""
        self._earlier, self._used = self._used, {}
