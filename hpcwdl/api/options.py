"""Options that `submit` and `resubmit` share, read from the text that a user typed."""

from collections.abc import Callable
from typing import TypeVar

from hpcwdl.errors import BadInput
from hpcwdl.units import MIB, parse_duration, parse_size

T = TypeVar("T")


def _read(option: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    try:
        value = None if text is None else parse(text)
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from None
    if value == 0:
        raise BadInput(f"{option}: must be more than 0")
    return value


def read_time(text: str | None) -> int | None:
    """--time in seconds. A bare number is minutes, as for sbatch."""
    return _read("--time", text, parse_duration)


def read_memory(text: str | None) -> int | None:
    """--memory in bytes. A bare number is MiB, as for sbatch."""
    return _read("--memory", text, lambda size: parse_size(size, bare_unit=MIB))
