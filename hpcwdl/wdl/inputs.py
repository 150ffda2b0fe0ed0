"""Reading the values that a user gave, each as its WDL type says, and naming all that is wrong with them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.frontend import Notify, Submission
from hpcwdl.model import Json
from hpcwdl.readers import cells
from hpcwdl.readers.compound_cells import as_list, as_mapping
from hpcwdl.readers.documents import read_document
from hpcwdl.readers.labels import RowLabels
from hpcwdl.readers.paths import PathResolver
from hpcwdl.readers.tables import match_columns, read_table
from hpcwdl.transfer.urls import scheme_of
from hpcwdl.wdl.attributes import interpret, meant_attribute
from hpcwdl.wdl.coercion import Convert, converter, mismatch, utf8
from hpcwdl.wdl.language import Type
from hpcwdl.wdl.language.types import PATHS, members_of
from hpcwdl.wdl.parameters import Parameters

_NAMES_SHOWN = 12


class InputReader:
    """Reads a user's inputs by their WDL types. Its values are fit for use only if `problems` is empty."""

    def __init__(self, parameters: Parameters, check_files: bool = True) -> None:
        self.parameters = parameters
        self.check_files = check_files
        self.problems = Problems()
        self.mentioned: set[str] = set()  # inputs given for the whole run, rightly or not

    def common(self, submission: Submission) -> dict[str, Json]:
        """The inputs file's values, then those of the command line."""
        given, file = submission.inputs or {}, None
        if isinstance(submission.inputs, Path):
            file, given = submission.inputs, read_document(submission.inputs) or {}
        if not isinstance(given, dict):
            raise BadInput(f'{file}: expected names with their values, like {{"sample": "s1"}}')
        values = self.named(given, file, f"{file}: " if file else "")
        return values | self.named({name: cells.Cell(text) for name, text in submission.assignments.items()})

    def named(self, given: dict[str, Json], file: Path | None = None, where: str = "") -> dict[str, Json]:
        resolver = PathResolver(file)
        values: dict[str, Json] = {}
        seen: set[str] = set()
        for key, name, value in self._resolved(given, where):
            try:
                if name in seen:
                    raise ValueError("it is given twice, under two names")
                seen.add(name)
                converted = self._converter(name, resolver)(value)
                if converted is not None or self._takes_none(name):
                    values[name] = converted
            except ValueError as error:
                self.problems.add(f"{where}{key}: {error}")
        self.mentioned |= seen
        return values

    def _resolved(self, given: dict[str, Json], where: str) -> Iterator[tuple[str, str, Json]]:
        for key, value in given.items():
            name = self.parameters.resolve(str(key).strip())
            if name is None:
                if not str(key).startswith(("#", "_comment")):  # how pipelines' inputs files hold comments
                    self.problems.add(f"{where}{key} {self.parameters.why_unknown(str(key))}")
            elif name not in self.parameters.inputs and name.rpartition(".")[2] in ("runtime", "hints"):
                if isinstance(value, dict):
                    yield from self._resolved({f"{key}.{each}": item for each, item in value.items()}, where)
                else:
                    self.problems.add(f"{where}{key}: name an attribute, like {key}.memory")
            else:
                yield key, name, value

    def _takes_none(self, name: str) -> bool:
        return name in self.parameters.inputs and self.parameters.inputs[name].type.optional

    def require(self, given: Iterable[str], where: str = "") -> None:
        given = set(given)
        for name in self.parameters.required():
            if name not in given:
                qualified = f"{self.parameters.target.name}.{name}"
                self.problems.add(
                    f"{where}the input {qualified} ({self.parameters.inputs[name].type}) is missing"
                )

    def rows(
        self, file: Path, labels: RowLabels, notify: Notify
    ) -> tuple[list[str], Iterator[dict[str, Json]]]:
        """The inputs that a table's columns give, and its rows."""
        names = list(self.parameters.inputs)
        table = read_table(file, names + [f"{self.parameters.target.name}.{name}" for name in names])
        columns = self._match(file, table.columns, notify)
        self.require([*self.mentioned, *columns.values()], f"{file}: there is no column for it, so ")
        resolver = PathResolver(file)
        converters = {column: (name, self._converter(name, resolver)) for column, name in columns.items()}
        required = set(self.parameters.required()) - self.mentioned
        needed = [column for column, name in columns.items() if name in required]

        def read() -> Iterator[dict[str, Json]]:
            for number, row in self._whole_rows(labels.watch(table, table.place, table.columns)):
                values = {}
                for column, cell in row.items():
                    if column in converters:
                        name, convert = converters[column]
                        try:
                            values[name] = convert(cell)
                        except ValueError as error:
                            self.problems.add(f"{table.place(number)}, column {column}: {error}")
                for column in needed:
                    if column not in row:
                        self.problems.add(f"{table.place(number)}, column {column}: a value is required")
                yield values

        return list(columns.values()), read()

    def _whole_rows(self, rows: Iterable[tuple[int, Json]]) -> Iterator[tuple[int, dict[str, Json]]]:
        """Broken rows are named together with the wrong values of the others."""
        try:
            yield from rows
        except BadInput as error:
            self.problems.add(str(error))

    def _match(self, file: Path, columns: list[str], notify: Notify) -> dict[str, str]:
        exact = [column for column in columns if self.parameters.resolve(column)]
        match = match_columns(columns, list(dict.fromkeys([*self.parameters.inputs, *exact])))
        for problem in match.problems:
            self.problems.add(f"{file}: {problem}")
        for column in match.unused:
            owner = self.parameters.inputs.get(name := column.rpartition(".")[0])
            if owner and members_of(owner.type):
                form = "=...;".join(members_of(owner.type))
                self.problems.add(f"{file}: column {column!r}: give {name} in one column, as {form}=...")
        if match.unused:
            shown = ", ".join(match.unused[:_NAMES_SHOWN]) + ", ..." * (len(match.unused) > _NAMES_SHOWN)
            notify(
                f"{file}: ignoring the columns that match no input of {self.parameters.target.name}: {shown}"
            )
        matched: dict[str, str] = {}
        for column, known in match.matched.items():
            name = self.parameters.resolve(known) or known
            if name in matched.values():
                self.problems.add(f"{file}: two columns give the input {name}")
            elif name in self.parameters.inputs or name.rpartition(".")[2] not in ("runtime", "hints"):
                matched[column] = name
        return matched

    def _converter(self, name: str, resolver: PathResolver) -> Convert:
        def locate(text: str, wdl_type: Type.Base) -> str | None:
            scheme = scheme_of(text)
            if scheme in ("http", "https", "s3") or not self.check_files:
                return text
            if scheme not in ("", "file"):
                raise ValueError(f"{scheme}:// URLs cannot be fetched; give a path, http(s):// or s3://")
            path = resolver.resolve(text)
            if isinstance(wdl_type, Type.Directory) and not os.path.isdir(path):
                raise ValueError(f"{path} is not a folder")
            return path

        if not (declaration := self.parameters.inputs.get(name)):
            section, attribute = name.split(".")[-2:]
            if section == "runtime" and (meant := meant_attribute(attribute)):
                self.problems.add(f"{name} would have no effect; did you mean {meant!r}?")
            return lambda value: _override(f"{section}.{attribute}", value)
        # Null for an input that has a default asks for the default.
        return converter(
            declaration.type.copy(optional=True) if declaration.formula else declaration.type, locate, _read
        )


def _override(name: str, value: Json) -> Json:
    if isinstance(value, cells.Cell) and value.startswith("["):
        value = as_list(value)
    value = cells.guess(value)
    interpret({}, {}, {name: value})
    return value


def _read(wdl_type: Type.Base) -> Convert:
    """From what a person typed or a program wrote to the JSON of this type."""
    read: Convert
    if isinstance(wdl_type, (Type.String, *PATHS)):
        read = _read_text
    elif isinstance(wdl_type, Type.Array):
        read = _read_array
    elif isinstance(wdl_type, Type.Map):
        read = as_mapping
    elif members := members_of(wdl_type):
        return lambda value: _read_record(value, wdl_type, list(members))
    else:
        read = _PRIMITIVES.get(type(wdl_type), cells.guess)
    # Many pipelines' inputs files say "" for an optional file that is not given.
    blank = wdl_type.optional and not isinstance(wdl_type, (Type.String, Type.Array))
    return lambda value: None if value is None or (blank and value == "") else read(value)


def _read_text(value: Json) -> Json:
    if isinstance(value, (str, os.PathLike)):
        return utf8(str(value))
    if isinstance(value, (list, dict)):
        raise mismatch(value, "text")
    return str(value).lower()  # a number or a Boolean, as JSON wrote it


def _read_array(value: Json) -> Json:
    if isinstance(value, (list, tuple)):
        return list(value)
    if not isinstance(value, cells.Cell) and not str(value).startswith("["):
        raise mismatch(value, "an array")
    return as_list(value)


def _read_record(value: Json, wdl_type: Type.Base, members: list[str]) -> Json:
    if value is None:
        return None
    is_pair = isinstance(wdl_type, Type.Pair)
    if is_pair and (isinstance(value, (list, tuple)) or (isinstance(value, str) and value.startswith("["))):
        if len(items := _read_array(value)) != 2:
            raise mismatch(value, wdl_type)
        return {"left": items[0], "right": items[1]}
    record = {str(name).lower() if is_pair else name: item for name, item in as_mapping(value).items()}
    for name in record.keys() - members:
        # The specification lets an object carry more than a struct takes, but a misspelling must not pass.
        if near := did_you_mean(str(name), [member for member in members if member not in record]):
            raise ValueError(f"{wdl_type} has no member {name}{near}")
    return record


_PRIMITIVES: dict[type, Convert] = {
    Type.Int: cells.as_int,
    Type.Float: cells.as_float,
    Type.Boolean: cells.as_bool,
}
