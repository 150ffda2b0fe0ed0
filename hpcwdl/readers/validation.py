"""Checking a parsed document against the fields that it may have, and naming every bad one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Union

from hpcwdl.model import Json

FieldPath = tuple[str | int, ...]  # keys as they were written, and positions in lists
Convert = Callable[[Json], Json]  # gives the value in force, or raises ValueError with the cause
Shape = Union[Convert, "ListOf", "MapOf", "RecordOf"]


class ListOf(NamedTuple):
    """A list whose items all have one shape."""

    item: Shape
    example: str = ""  # for the message about a value that is not a list


class MapOf(NamedTuple):
    """A mapping with names of the author's choice, whose values all have one shape."""

    item: Shape
    name: Convert = str


class RecordOf(NamedTuple):
    """A mapping with known fields."""

    fields: dict[str, Shape]
    required: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    check: Callable[[dict[str, Json]], None] | None = None  # of the converted fields; raises ValueError


class Validator(ABC):
    """Converts a document by its shape. A subclass words and reports the problems for its own format."""

    def read(self, value: Json, shape: Shape, path: FieldPath = ()) -> Json:
        """The converted value, with None in the place of each bad part. A null field counts as left out."""
        try:
            if callable(shape):
                return shape(value)
            if isinstance(shape, ListOf) and isinstance(value, list):
                return [self.read(item, shape.item, (*path, position)) for position, item in enumerate(value)]
            if isinstance(shape, MapOf) and isinstance(value, dict):
                return {
                    shape.name(key): self.read(item, shape.item, (*path, key))
                    for key, item in value.items()
                    if item is not None
                }
            if isinstance(shape, RecordOf) and (isinstance(value, dict) or value is None):
                return self._read_record(value or {}, shape, path)
            self.report(path, self.explain_shape(value, shape, path))
        except (ValueError, ArithmeticError) as error:
            self.report(path, str(error))
        return None

    def _read_record(self, given: dict[str, Json], record: RecordOf, path: FieldPath) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for key, value in given.items():
            name = None if value is None else self.field_name(key, value)
            if name is None or name in record.ignored:
                continue
            if name not in record.fields:
                self.report_unknown((*path, key), name, value, record)
            elif name in found:
                self.report((*path, key), f"repeats {name} in another spelling; keep one")
            else:
                found[name] = self.read(value, record.fields[name], (*path, key))
        if missing := [name for name in record.required if name not in found]:
            raise ValueError(f"needs {' and '.join(missing)}")
        if record.check:
            record.check(found)
        return found

    def field_name(self, key: str, value: Json) -> str | None:
        """The field that a key sets, or None if it counts as left out."""
        return key

    @abstractmethod
    def explain_shape(self, value: Json, shape: ListOf | MapOf | RecordOf, path: FieldPath) -> str:
        """The problem with a value that should have been a list or a mapping."""

    @abstractmethod
    def report(self, path: FieldPath, problem: str) -> None:
        """Note a bad value."""

    @abstractmethod
    def report_unknown(self, path: FieldPath, name: str, value: Json, record: RecordOf) -> None:
        """Note a field that the record does not have."""
