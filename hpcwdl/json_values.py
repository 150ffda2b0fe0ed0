"""Finding and changing what a JSON value holds, at any depth."""

from collections.abc import Callable, Iterator
from typing import Any


def leaves_of(value: Any) -> Iterator[Any]:
    """Every string, number, Boolean and null in a value, without the keys of objects."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value


def texts_in(value: Any) -> list[str]:
    """Every text, with the keys of objects."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def map_texts(value: Any, change: Callable[[str], Any], *, keys: bool = False) -> Any:
    """A copy with each text changed, and with `keys` the keys of objects too."""
    if isinstance(value, dict):
        return {
            map_texts(key, change) if keys else key: map_texts(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_texts(item, change, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value
