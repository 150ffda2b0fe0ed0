"""Reading a site file, checked against the settings' types, and writing keys and values as it has them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path

import tomli
from msgspec import Struct, inspect
from msgspec.structs import asdict

from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.model import CustomError, Json
from hpcwdl.readers.pasted import paste_advice
from hpcwdl.readers.text import read_text
from hpcwdl.readers.validation import FieldPath, ListOf, MapOf, RecordOf, Shape, Validator
from hpcwdl.site.settings import NOT_IN_FILES, Site
from hpcwdl.site.value_readers import READERS
from hpcwdl.transfer.urls import redact
from hpcwdl.units import MIB

MAX_SITE_BYTES = 4 * MIB
Key = tuple[str, ...]

_KEY = r"""(?:[\w. \t-]|"[^"]*"|'[^']*')+"""


class SiteFile(Validator):
    """One site file. `values` holds its tables, with units turned into numbers and paths made absolute."""

    def __init__(self, path: Path, problems: Problems) -> None:
        self.path = path
        self._text = read_text(path, MAX_SITE_BYTES)
        self._problems = problems
        try:
            document = tomli.loads(self._text)
        except (ValueError, RecursionError) as error:
            line = self._text.split("\n")[getattr(error, "lineno", 1) - 1]
            raise BadInput(f"{path}: is not valid TOML: {error}{paste_advice(line)}") from error
        shape = _shape_of(inspect.type_info(Site), str(path.absolute().parent))
        self.values: dict[str, Json] = self.read(document, shape)

    def place(self, key: Key) -> str:
        """The file, and the line that sets the key or the nearest table around it."""
        lines = (self._lines.get(key[:length]) for length in range(len(key), 0, -1))
        return next((f"{self.path}, line {line}" for line in lines if line), str(self.path))

    def explain_shape(self, value: Json, shape: ListOf | MapOf | RecordOf, path: FieldPath) -> str:
        key = show_key(_key_of(path))
        if isinstance(shape, ListOf):
            return f"must be a list; write {f'[[{key}]]' if isinstance(shape.item, RecordOf) else [value]}"
        return f"must be a section; write [{key}] above its keys"

    def report(self, path: FieldPath, problem: str) -> None:
        key = _key_of(path)
        self._problems.add(f"{self.place(key)}: {show_key(key)}: {problem}")

    def report_unknown(self, path: FieldPath, name: str, value: Json, record: RecordOf) -> None:
        key = _key_of(path)
        advice = _suggest(name, list(record.fields))
        if isinstance(value, dict) and key[0] == "tasks":
            advice = f"; put a name with dots in quotes: [{show_key((key[0], f'{key[1]}.{name}'))}]"
        self._problems.add(f"{self.place(key)}: unknown key {show_key(key)}{advice}")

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


def _key_of(path: FieldPath) -> Key:
    """TOML's keys do not number a list's items."""
    return tuple(step for step in path if isinstance(step, str))


def _shape_of(kind: inspect.Type, folder: str) -> Shape:
    kind = without_none(kind)
    if isinstance(kind, inspect.ListType):
        return ListOf(_shape_of(kind.item_type, folder))
    if isinstance(kind, inspect.DictType):
        return MapOf(_shape_of(kind.value_type, folder), partial(_convert, kind.key_type, folder))
    if isinstance(kind, inspect.StructType):
        fields = [field for field in kind.fields if field.name not in NOT_IN_FILES]
        return RecordOf(
            {field.name: _shape_of(field.type, folder) for field in fields},
            required=tuple(field.name for field in fields if field.required),
            check=_check_pattern if kind.cls is CustomError else None,
        )
    return partial(_convert, kind, folder)


def _convert(kind: inspect.Type, folder: str, value: Json) -> Json:
    if isinstance(kind, inspect.Metadata):
        value = READERS[(kind.extra or {})["unit"]](value, folder)
        return _convert(kind.type, folder, value) if isinstance(kind.type, inspect.IntType) else value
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


def _check_pattern(custom_error: dict[str, Json]) -> None:
    pattern = custom_error["pattern"] or ""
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
    tables = list(_tables_with(word))
    if tables:
        return f"; it belongs {' or '.join(tables)}"
    return did_you_mean(word, siblings) or f"; the keys here are {', '.join(siblings)}"


def _tables_with(name: str) -> Iterator[str]:
    site = inspect.type_info(Site)
    assert isinstance(site, inspect.StructType)
    for table in site.fields:
        if table.name == name not in NOT_IN_FILES:
            yield "at the top, above every [section]"
        elif isinstance(table.type, inspect.StructType) and table.name not in NOT_IN_FILES:
            yield from (f"under [{table.name}]" for field in table.type.fields if field.name == name)


def _parse_key(text: str) -> Key:
    key: Key = ()
    with suppress(tomli.TOMLDecodeError):  # a line inside a list can look like a key
        node = tomli.loads(f"{text}=0")
        while isinstance(node, dict):
            [(name, node)] = node.items()
            key += (name,)
    return key


def show_value(value: Json, unit: str | None = None) -> str:
    """A value in TOML."""
    if unit == "time":
        return _in_largest_unit(value, {"d": 86400, "h": 3600, "m": 60, "s": 1})
    if unit == "size":
        return _in_largest_unit(value, {"T": 2**40, "G": 2**30, "M": 2**20, "GB": 10**9, "MB": 10**6, "B": 1})
    if isinstance(value, Struct):
        pairs = (f"{show_key((name,))} = {show_value(item)}" for name, item in asdict(value).items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(show_value, value))}]"
    return show_text(redact(value)) if isinstance(value, str) else str(value).lower()


def _in_largest_unit(amount: int, units: dict[str, int]) -> str:
    """Exactly, so that the text reads back as the same value."""
    if not amount:
        return "0"
    return next(f'"{amount // size}{name}"' for name, size in units.items() if amount % size == 0)
