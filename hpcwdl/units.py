"""Sizes, durations and index ranges, as people type and read them."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgtp])(i)?)?(b)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SPAN = re.compile(rf"{_NUMBER}\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_size(text: str, *, letter_base: int = 1024, bare_unit: int | None = None) -> int:
    """Bytes, rounded up. GB is 10^9 and GiB is 2^30; a lone G is 2^30 to Slurm's users but 10^9 in WDL."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        number, prefix, binary, byte = match.groups()
        if prefix:
            base = 1024 if binary else 1000 if byte else letter_base
            return math.ceil(Decimal(number) * int(base ** ("kmgtp".index(prefix) + 1)))
        if unit := 1 if byte else bare_unit:
            return math.ceil(Decimal(number) * unit)
    raise ValueError(f"{text!r} is not a size; write a number and a unit, like 512M, 8G or 1.5 GiB")


def parse_duration(text: str, *, bare_unit: int = 60) -> int:
    """Seconds, rounded up, from 90m, 1h30m or one of Slurm's forms (MM:SS, HH:MM:SS, D-HH[:MM[:SS]])."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return math.ceil(Decimal(plain) * bare_unit)
    if clock := _CLOCK.fullmatch(plain):
        days, *fields = clock.groups()
        units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
        return int(days or 0) * 86400 + sum(int(n or 0) * unit for n, unit in zip(fields, units, strict=True))
    if plain and not _SPAN.sub("", plain):
        return math.ceil(sum(Decimal(n) * _SECONDS[unit[0]] for n, unit in _SPAN.findall(plain)))
    raise ValueError(f"{text!r} is not a duration; write it like 45m, 2h, 1h30m or 1-12:00:00")


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"


def show_duration(seconds: float) -> str:
    """The two largest units, in a form that `parse_duration` reads."""
    rest = round(seconds)
    parts: list[str] = []
    for letter, unit in _SECONDS.items():
        count, rest = divmod(rest, unit)
        if count or parts:
            parts.append(f"{count}{letter}" if count else "")
    return "".join(parts[:2]) or "0s"


def parse_ranges(text: str) -> list[range]:
    """3,7-9 as ranges, so that a wide one takes no memory."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{text!r} is not a list of indexes; write it like 3,7-9")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def show_ranges(indexes: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for index in sorted(set(indexes)):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
