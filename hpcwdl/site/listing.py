"""The settings in force, written as a site file would have them."""

from collections.abc import Iterator

from msgspec import Struct, inspect
from msgspec.structs import asdict

from hpcwdl.model import Json
from hpcwdl.site.settings import NOT_IN_FILES, Site
from hpcwdl.site.site_file import Key, show_key, show_text, without_none
from hpcwdl.transfer.urls import redact


def list_settings(site: Site) -> Iterator[tuple[Key, str | None]]:
    """Each key with its value in TOML, or None if it has none. A named table lists only what it sets."""
    return _entries(site, inspect.type_info(Site), ())


def _entries(value: Json, kind: inspect.Type, key: Key) -> Iterator[tuple[Key, str | None]]:
    if isinstance(kind, inspect.StructType):
        named = len(key) > 1
        fields = [
            field
            for field in kind.fields
            if field.name not in NOT_IN_FILES
            and (not named or getattr(value, field.name) not in (None, "", [], {}))
        ]
        for field in fields:
            yield from _entries(getattr(value, field.name), without_none(field.type), (*key, field.name))
        if not fields:
            yield key, "{}"
    elif isinstance(kind, inspect.DictType) and value:
        for name, item in value.items():
            yield from _entries(item, kind.value_type, (*key, name))
    else:
        unit = (kind.extra or {})["unit"] if isinstance(kind, inspect.Metadata) else None
        yield key, None if value is None else spell(value, unit)


def spell(value: Json, unit: str | None = None) -> str:
    """A value in TOML."""
    if unit == "time":
        return _in_largest_unit(value, {"d": 86400, "h": 3600, "m": 60, "s": 1})
    if unit == "size":
        return _in_largest_unit(value, {"T": 2**40, "G": 2**30, "M": 2**20, "GB": 10**9, "MB": 10**6, "B": 1})
    if isinstance(value, Struct):
        pairs = (f"{show_key((name,))} = {spell(item)}" for name, item in asdict(value).items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    return show_text(redact(value)) if isinstance(value, str) else str(value).lower()


def _in_largest_unit(amount: int, units: dict[str, int]) -> str:
    """Exactly, so that the text reads back as the same value."""
    if not amount:
        return "0"
    return next(f'"{amount // size}{name}"' for name, size in units.items() if amount % size == 0)
