"""What the functions of WDL's standard library do. signatures.py has their types."""

import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any, Protocol

from hpcwdl.model import Json
from hpcwdl.units import parse_size
from hpcwdl.wdl.language import conversion
from hpcwdl.wdl.language.conversion import NoValue, as_boolean, as_float, as_int, as_text, key_text, mismatch
from hpcwdl.wdl.language.expressions import Apply
from hpcwdl.wdl.language.operators import as_number
from hpcwdl.wdl.language.types import MAPPINGS, PATHS, Kind, Type, paths_in
from hpcwdl.wdl.language.versions import Dialect

MAX_ITEMS = 10_000_000


class Files(Protocol):
    """Where expressions find and put files."""

    def locate(self, path: str) -> str:
        """What a relative path refers to."""

    def declared(self, path: str, wdl_type: Type) -> str | None:
        """The value of a File or Directory that is declared with this text."""

    def meanings(self, path: str) -> set[str]:
        """The files that a path may stand for. Two paths that share one are equal."""

    def text(self, path: str) -> str: ...

    def size(self, path: str) -> int:
        """Of a file, or of all in a folder."""

    def write(self, content: bytes, suffix: str) -> str: ...

    def stream(self, name: str) -> str:
        """The command's stdout or stderr."""

    def glob(self, pattern: str) -> list[str]: ...


def key_in(mapping: dict[str, Json], map_type: Type, key: Json, files: Files) -> str:
    """The text under which a Map would have a key."""
    if map_type.kind is Kind.MAP and map_type.key.kind in PATHS and key not in mapping:
        if (located := files.locate(key)) in mapping:
            return located
        meant = files.meanings(key)
        return next((path for path in mapping if meant & files.meanings(path)), located)
    return key_text(key)


class Library:
    """Has a method for each function. An argument that a signature takes as text may be any primitive."""

    def __init__(self, call: Apply, dialect: Dialect, files: Files) -> None:
        self._call, self._lenient, self._files = call, dialect.lenient, files

    def _text(self, value: Json) -> str:
        return as_text(value, self._lenient)

    @property
    def _first_type(self) -> Type:
        return self._call.arguments[0].type

    # Numbers.

    def floor(self, number: float) -> int:
        return as_int(math.floor(number))

    def ceil(self, number: float) -> int:
        return as_int(math.ceil(number))

    def round(self, number: float) -> int:
        """Halves go away from zero."""
        whole = math.floor(abs(number)) + (abs(number) % 1 >= 0.5)
        return as_int(-whole if number < 0 else whole)

    def min(self, *numbers: Json) -> Json:
        return min(as_number(number, self._call.type.kind) for number in numbers)

    def max(self, *numbers: Json) -> Json:
        return max(as_number(number, self._call.type.kind) for number in numbers)

    # Strings.

    def _pattern(self, pattern: Json) -> Any:
        import regex  # it has POSIX's classes and longest match, and is slow to import

        text = self._text(pattern)
        try:
            return regex.compile(text, 0 if _is_lazy(text) else regex.POSIX)
        except regex.error as error:
            raise ValueError(f"{text!r} is not a regular expression: {error}") from None

    def sub(self, text: Json, pattern: Json, replacement: Json) -> Json:
        template = self._text(replacement)
        if self._lenient:
            template = _from_java(template, "(" in self._text(pattern))
        return self._pattern(pattern).sub(template, self._text(text))

    def find(self, text: Json, pattern: Json) -> Json:
        match = self._pattern(pattern).search(self._text(text))
        return match and match[0]

    def matches(self, text: Json, pattern: Json) -> bool:
        return self.find(text, pattern) is not None

    def split(self, text: Json, pattern: Json) -> Json:
        delimiter = self._pattern(pattern)
        return delimiter.split(self._text(text))[:: delimiter.groups + 1]

    def basename(self, path: Json, suffix: Json = None) -> str:
        return os.path.basename(self._text(path).rstrip("/")).removesuffix(self._text(suffix))

    def join_paths(self, *parts: Json) -> str:
        paths = [self._text(path) for part in parts for path in (part if isinstance(part, list) else [part])]
        if not paths or parts[-1] == []:
            raise ValueError("join_paths takes at least one path in its array")
        if any(path.startswith("/") for path in paths[1:]):
            raise ValueError("only the first path of join_paths may be absolute")
        joined = os.path.join(*paths)
        return os.path.normpath(joined if joined.startswith("/") else f"{self._files.locate('.')}/{joined}")

    def sep(self, separator: Json, items: list[Json]) -> str:
        return self._text(separator).join(map(self._text, items))

    def prefix(self, prefix: Json, items: list[Json]) -> list[str]:
        return [self._text(prefix) + self._text(item) for item in items]

    def suffix(self, suffix: Json, items: list[Json]) -> list[str]:
        return [self._text(item) + self._text(suffix) for item in items]

    def quote(self, items: list[Json]) -> list[str]:
        return [f'"{self._text(item)}"' for item in items]

    def squote(self, items: list[Json]) -> list[str]:
        return [f"'{self._text(item)}'" for item in items]

    # Arrays.

    def defined(self, value: Json) -> bool:
        return value is not None

    def length(self, value: Json) -> int:
        if not isinstance(value, (list, dict, str)):
            raise mismatch(value, "an array")
        return len(value)

    def scattered(self, value: Json) -> Json:
        """No document can call this. The checker puts it around what a scatter takes on trust."""
        if not isinstance(value, list):
            raise ValueError(f"{self._call.arguments[0]} is not an array")
        return value

    def range(self, length: int) -> list[int]:
        if length > MAX_ITEMS or (length < 0 and not self._lenient):
            raise ValueError(f"range takes a length from 0 to {MAX_ITEMS:,}, not {length:,}")
        return list(range(length))

    def select_first(self, items: list[Json], *default: Json) -> Json:
        for candidates in (items or (), default):
            for item in candidates:
                if item is not None:
                    return item
        raise NoValue(f"{self._call} found no value that is defined")

    def select_all(self, items: list[Json]) -> list[Json]:
        return [item for item in items if item is not None]

    def flatten(self, rows: list[list[Json]]) -> list[Json]:
        return [item for row in self._all_defined(rows) for item in row]

    def transpose(self, rows: list[list[Json]]) -> list[list[Json]]:
        if len(set(map(len, self._all_defined(rows)))) > 1:
            raise ValueError("transpose takes rows of one length")
        return list(map(list, zip(*rows, strict=True)))

    def _all_defined(self, items: list[Json]) -> list[Json]:
        if any(item is None for item in items):
            raise NoValue(f"an item of {self._call.arguments[0]} has no value")
        return items

    def zip(self, lefts: list[Json], rights: list[Json]) -> list[Json]:
        if len(lefts) != len(rights):
            raise ValueError(f"zip takes arrays of one length, not of {len(lefts):,} and {len(rights):,}")
        return [{"left": left, "right": right} for left, right in zip(lefts, rights, strict=True)]

    def unzip(self, pairs: list[Json]) -> Json:
        return {side: [pair[side] for pair in self._all_defined(pairs)] for side in ("left", "right")}

    def cross(self, lefts: list[Json], rights: list[Json]) -> list[Json]:
        if (length := len(lefts) * len(rights)) > MAX_ITEMS:
            raise ValueError(f"cross makes at most {MAX_ITEMS:,} pairs, not {length:,}")
        return [{"left": left, "right": right} for left in lefts for right in rights]

    def chunk(self, items: list[Json], length: int) -> list[list[Json]]:
        if length < 1:
            raise ValueError(f"chunk takes a length of 1 or more, not {length}")
        return [items[start : start + length] for start in range(0, len(items), length)]

    def contains(self, items: list[Json], wanted: Json) -> bool:
        if wanted in items or wanted is None or self._first_type.item.kind not in PATHS:
            return wanted in items
        meant = self._files.meanings(wanted)
        return any(path and meant & self._files.meanings(path) for path in items)

    # Maps and enums.

    def keys(self, mapping: dict[str, Json]) -> list[Json]:
        return conversion.keys_of(mapping, self._first_type)

    def values(self, mapping: dict[str, Json]) -> list[Json]:
        return list(mapping.values())

    def as_pairs(self, mapping: dict[str, Json]) -> list[Json]:
        return conversion.as_pairs(mapping, self._first_type)

    def collect_by_key(self, pairs: list[Json]) -> dict[str, list[Json]]:
        groups: dict[str, list[Json]] = {}
        for pair in self._all_defined(pairs):
            groups.setdefault(key_text(pair["left"]), []).append(pair["right"])
        return groups

    def as_map(self, pairs: list[Json]) -> dict[str, Json]:
        groups = self.collect_by_key(pairs)
        if len(groups) < len(pairs):
            raise ValueError(f"as_map got the key {next(key for key in groups if groups[key][1:])!r} twice")
        return {key: group[0] for key, group in groups.items()}

    def contains_key(self, owner: Json, key: Json) -> bool:
        if not isinstance(key, list):
            return key_in(owner, self._first_type, key, self._files) in owner
        for name in key:
            if not isinstance(owner, dict) or name not in owner:
                return False
            owner = owner[name]
        return bool(key)

    def value(self, choice: str) -> Json:
        return self._first_type.choices[choice]

    # Reading files.

    def stdout(self) -> str:
        return self._files.stream("stdout")

    def stderr(self) -> str:
        return self._files.stream("stderr")

    def glob(self, pattern: Json) -> list[str]:
        return self._files.glob(self._text(pattern))

    def size(self, subject: Json, unit: Json = "B") -> float:
        wdl_type = self._first_type
        paths = paths_in(subject, wdl_type) if wdl_type.holds_paths else _texts_in(subject)
        total = sum(map(self._files.size, paths))
        try:
            return total / parse_size(f"1 {unit}", letter_base=1000)
        except ValueError:
            raise ValueError(f"size takes a unit like GB or GiB, not {unit!r}") from None

    def _content(self, file: Json) -> str:
        if not isinstance(file, str):
            raise mismatch(file, "a file")
        text = self._files.text(file)
        # In Cromwell, empty lines at the end are no lines: `echo "" > list` gives an empty array.
        return text.rstrip("\r\n") if self._lenient else text

    def read_string(self, file: Json) -> str:
        text = self._content(file)
        return text.strip(" \t\r\n") if self._lenient else text.rstrip("\r\n")

    def read_int(self, file: Json) -> int:
        text = self._content(file).strip()
        try:
            number = int(text)
        except ValueError:
            raise mismatch(text, "Int") from None
        return as_int(number)

    def read_float(self, file: Json) -> float:
        return as_float(self._content(file).strip())

    def read_boolean(self, file: Json) -> bool:
        return as_boolean(self._content(file).strip())

    def read_json(self, file: Json) -> Json:
        return json.loads(self._content(file))

    def read_lines(self, file: Json) -> list[str]:
        text = self._content(file)
        return [line.rstrip("\r") for line in text.removesuffix("\n").split("\n")] if text else []

    def read_tsv(self, file: Json, header: bool = False, names: list[Json] | None = None) -> list[Json]:
        rows = [line.split("\t") for line in self.read_lines(file)]
        if not header and names is None:
            return rows
        columns = next(iter(rows), []) if names is None else list(map(self._text, names))
        if len(set(columns) - {""}) < len(columns):
            raise ValueError(f"each column needs a name of its own, but they are {', '.join(columns)}")
        for number, row in enumerate(rows, 1):
            if len(row) != len(columns):
                raise ValueError(f"line {number} has {len(row)} columns, and not {len(columns)}")
        return [dict(zip(columns, row, strict=True)) for row in rows[header:]]

    def read_objects(self, file: Json) -> list[Json]:
        return self.read_tsv(file, header=True)

    def read_object(self, file: Json) -> Json:
        if len(objects := self.read_objects(file)) != 1:
            raise ValueError(f"expected a header and one row, not {len(objects):,} rows")
        return objects[0]

    def read_map(self, file: Json) -> dict[str, str]:
        mapping: dict[str, str] = {}
        for number, row in enumerate(self.read_tsv(file), 1):
            if len(row) != 2:
                raise ValueError(f"line {number} has {len(row)} columns, and not 2")
            if row[0] in mapping and not self._lenient:
                raise ValueError(f"line {number} has the key {row[0]!r} a second time")
            mapping[row[0]] = row[1]
        return mapping

    # Writing files.

    def _write_rows(self, rows: Iterable[Iterable[Json]], suffix: str) -> str:
        text = "".join(["\t".join(map(self._text, row)) + "\n" for row in rows])
        return self._files.write(text.encode(), suffix)

    def write_lines(self, lines: list[Json]) -> str:
        return self._write_rows(([line] for line in lines), ".txt")

    def write_tsv(self, rows: list[Json], header: bool = False, names: list[Json] | None = None) -> str:
        row_type = self._first_type.item
        if row_type.kind in MAPPINGS:
            return self.write_objects(rows)
        if row_type.kind is Kind.STRUCT:
            rows = [list(row.values()) for row in self._all_defined(rows)]
            names = list(row_type.members) if names is None else names
        if header and (not names or any(len(row) != len(names) for row in rows)):
            raise ValueError("write_tsv needs a name in the header for each column")
        return self._write_rows([names or []] * header + self._all_defined(rows), ".tsv")

    def write_map(self, mapping: dict[str, Json]) -> str:
        entries = zip(self.keys(mapping), mapping.values(), strict=True)
        rows = [list(map(self._text, entry)) for entry in entries]
        if any("\t" in cell or "\n" in cell for row in rows for cell in row):
            raise ValueError("write_map cannot write a key or a value that holds a tab or a line break")
        return self._write_rows(rows, ".tsv")

    def write_object(self, members: dict[str, Json]) -> str:
        return self.write_objects([members])

    def write_objects(self, objects: list[Json]) -> str:
        names = list(self._all_defined(objects)[0]) if objects else []
        for members in objects:
            if members.keys() != set(names) or any(isinstance(v, (list, dict)) for v in members.values()):
                raise ValueError("objects must have the same members, of primitive types, to be written")
        rows = [[members[name] for name in names] for members in objects]
        return self._write_rows([names] * bool(objects) + rows, ".txt")

    def write_json(self, value: Json) -> str:
        if not self._lenient and _has_other_keys(self._first_type):
            raise ValueError("write_json cannot write a Map whose keys are not strings")
        return self._files.write(json.dumps(value).encode(), ".json")


def _is_lazy(pattern: str) -> bool:
    """Whether it asks for a short match, as .*? does. POSIX's longest match would overrule that."""
    return any(re.findall(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|([*+?}]\?)", pattern))


def _from_java(replacement: str, has_groups: bool) -> str:
    """Cromwell's `sub` names a group as $1, and takes a mark after a backslash as it is."""

    def translate(match: re.Match[str]) -> str:
        if match[1]:
            return f"\\g<{match[1]}>" if has_groups or match[1] == "0" else match[0]
        return match[0] if match[2] == "\\" else match[2]

    return re.sub(r"\$(\d)|\\([\W_])", translate, replacement)


def _texts_in(value: Json) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    if not (value is None or isinstance(value, str)):
        raise mismatch(value, "a file")
    return [] if value is None else [value]


def _has_other_keys(wdl_type: Type) -> bool:
    if wdl_type.kind is Kind.MAP and wdl_type.key.kind in (Kind.INT, Kind.FLOAT, Kind.BOOLEAN):
        return True
    return any(map(_has_other_keys, wdl_type.parameters))
