"""One site file, checked against the settings' types."""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import tomli
from msgspec import inspect

from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.model import CustomError, Json
from hpcwdl.readers.text import read_text
from hpcwdl.site.settings import Site, TaskOverride
from hpcwdl.site.spelling import READERS
from hpcwdl.units import MIB

MAX_SITE_BYTES = 4 * MIB
Key = tuple[str, ...]

_KEY = r"""(?:[\w. \t-]|"[^"]*"|'[^']*')+"""
_BUILT_IN_ONLY = "overrides"


class SiteFile:
    """`values` holds the file's tables, with units turned into numbers and paths made absolute."""

    def __init__(self, path: Path, problems: Problems) -> None:
        self.path = path
        self._text = read_text(path, MAX_SITE_BYTES)
        self._problems = problems
        try:
            document = tomli.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}: is not valid TOML: {error}") from error
        self.values: dict[str, Json] = self._read(document, inspect.type_info(Site), ())

    def place(self, key: Key) -> str:
        """The file, and the line that sets the key or the nearest table around it."""
        lines = (self._lines.get(key[:length]) for length in range(len(key), 0, -1))
        return next((f"{self.path}, line {line}" for line in lines if line), str(self.path))

    def _read(self, value: Json, kind: inspect.Type, key: Key) -> Json:
        try:
            return self._convert(value, without_none(kind), key)
        except (ValueError, ArithmeticError) as error:
            self._problems.add(f"{self.place(key)}: {show_key(key)}: {error}")
            return None

    def _convert(self, value: Json, kind: inspect.Type, key: Key) -> Json:
        if isinstance(kind, inspect.Metadata):
            value = READERS[(kind.extra or {})["unit"]](value, str(self.path.absolute().parent))
            return _check_simple(value, kind.type) if isinstance(kind.type, inspect.IntType) else value
        if isinstance(kind, inspect.ListType):
            if not isinstance(value, list):
                table = isinstance(kind.item_type, inspect.StructType)
                raise ValueError(f"must be a list; write {f'[[{show_key(key)}]]' if table else [value]}")
            return [self._read(item, kind.item_type, key) for item in value]
        if not isinstance(kind, inspect.StructType | inspect.DictType):
            return _check_simple(value, kind)
        if not isinstance(value, dict):
            raise ValueError(f"must be a table; write [{show_key(key)}] above its keys")
        if isinstance(kind, inspect.StructType):
            return self._table(value, kind, key)
        return {
            self._convert(name, kind.key_type, key): self._read(item, kind.value_type, (*key, name))
            for name, item in value.items()
        }

    def _table(self, table: dict[str, Json], kind: inspect.StructType, key: Key) -> dict[str, Json]:
        fields = {field.name: field for field in kind.fields if field.name != _BUILT_IN_ONLY}
        values = {}
        for name, value in table.items():
            if name in fields:
                values[name] = self._read(value, fields[name].type, (*key, name))
                continue
            advice = _suggest(name, list(fields))
            if isinstance(value, dict) and kind.cls is TaskOverride:
                advice = f"; put a name with dots in quotes: [{show_key((key[0], f'{key[1]}.{name}'))}]"
            self._problems.add(f"{self.place((*key, name))}: unknown key {show_key((*key, name))}{advice}")
        if missing := [name for name, field in fields.items() if field.required and name not in table]:
            raise ValueError(f"needs {' and '.join(missing)}")
        if kind.cls is CustomError:
            _check_pattern(values["pattern"] or "")
        return values

    @cached_property
    def _lines(self) -> dict[Key, int]:
        """Where each key first appears. The TOML parser keeps no positions."""
        lines: dict[Key, int] = {}
        table: Key = ()
        text = re.sub(r"(?s)(\"{3}|'{3}).*?\1", lambda block: "\n" * block[0].count("\n"), self._text)
        for number, line in enumerate(text.split("\n"), 1):
            if header := re.match(rf"\s*\[\[?({_KEY})\]", line):
                key = table = _parse_key(header[1])
            elif pair := re.match(rf"({_KEY})=", line):
                key = table + _parse_key(pair[1])
            else:
                continue
            for length in range(len(key)):
                lines.setdefault(key[: length + 1], number)
        return lines


def show_key(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[A-Za-z0-9_-]+", part) else show_text(part) for part in key)


def show_text(text: str) -> str:
    """As a TOML string."""
    escaped = (f"\\U{ord(c):08X}" if not c.isprintable() else f"\\{c}" if c in '"\\' else c for c in text)
    return '"' + "".join(escaped).replace("\\U0000000A", "\\n") + '"'


def without_none(kind: inspect.Type) -> inspect.Type:
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def _check_simple(value: Json, kind: inspect.Type) -> Json:
    if isinstance(kind, inspect.StrType):
        return READERS["text"](value, "")
    if isinstance(kind, inspect.BoolType) and not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false; write one of them without quotes")
    if isinstance(kind, inspect.LiteralType) and value not in kind.values:
        raise ValueError(f"{value!r} is not one of {', '.join(map(repr, kind.values))}")
    if isinstance(kind, inspect.IntType):
        if type(value) is not int:
            raise ValueError(f"{value!r} is not a whole number; write one without quotes")
        if value < (kind.ge or 0):
            raise ValueError("must be more than 0" if kind.ge else "cannot be negative")
        if value >= 2**63:
            raise ValueError("is too large")
    return value


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not a regular expression: {error}") from error


def _suggest(name: str, siblings: list[str]) -> str:
    """The nearest key of the same table, unless another table has this very key."""
    word = name.lower().replace("-", "_")
    longer = [sibling for sibling in siblings if sibling.endswith(f"_{word}")]
    if near := get_close_matches(word, siblings, n=1, cutoff=0.8) or longer:
        return f"; did you mean {near[0]!r}?"
    homes = list(_homes(word))
    if homes:
        return f"; it belongs {' or '.join(homes)}"
    return did_you_mean(word, siblings) or f"; the keys here are {', '.join(siblings)}"


def _homes(name: str) -> Iterator[str]:
    site = inspect.type_info(Site)
    assert isinstance(site, inspect.StructType)
    for table in site.fields:
        if table.name == name != _BUILT_IN_ONLY:
            yield "at the top, above every [table]"
        elif isinstance(table.type, inspect.StructType) and table.name != _BUILT_IN_ONLY:
            yield from (f"under [{table.name}]" for field in table.type.fields if field.name == name)


def _parse_key(text: str) -> Key:
    key: Key = ()
    with suppress(tomli.TOMLDecodeError):  # a line inside a list can look like a key
        node = tomli.loads(f"{text}=0")
        while isinstance(node, dict):
            [(name, node)] = node.items()
            key += (name,)
    return key
