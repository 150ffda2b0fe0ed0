"""Reading the values that a user gave, each as its WDL type says, and naming all that is wrong with them."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial, reduce
from pathlib import Path

from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.frontend import Notify, Submission
from hpcwdl.model import Json
from hpcwdl.readers import cells
from hpcwdl.readers.compound_cells import as_list, as_mapping
from hpcwdl.readers.documents import read_document
from hpcwdl.readers.labels import RowLabels
from hpcwdl.readers.paths import PathResolver
from hpcwdl.readers.tables import ColumnMatch, Row, Rows, Table, match_columns, read_table
from hpcwdl.transfer.buckets import mapped
from hpcwdl.transfer.urls import REMOTE_SCHEMES, is_url, scheme_of
from hpcwdl.wdl.attributes import interpret
from hpcwdl.wdl.extended_paths import ExtendedPaths
from hpcwdl.wdl.language.conversion import Convert, Locate, converter, mismatch, utf8
from hpcwdl.wdl.language.types import MAPPINGS, PATHS, TEXTS, Kind, Type
from hpcwdl.wdl.parameters import Parameters
from hpcwdl.wdl.remarks import meant_attribute

_NAMES_SHOWN = 12


class InputReader:
    """Reads a user's inputs by their WDL types. Its values are fit for use only if `problems` is empty."""

    def __init__(
        self,
        parameters: Parameters,
        check_files: bool = True,
        notify: Notify = lambda _: None,
        buckets: Mapping[str, str] | None = None,
        links: str | None = None,
        folders_as_files: bool = True,
    ) -> None:
        """`links` is the folder in which renamed files and listed folders are laid out."""
        self._extended, self._folders_as_files = ExtendedPaths(links), folders_as_files
        self._buckets = buckets or {}
        self._notify = notify
        self.parameters = parameters
        self.check_files = check_files
        self.problems = Problems()
        self.mentioned: set[str] = set()  # inputs given for the whole run, rightly or not
        self.tables: dict[str, None] = {}  # the files that arrays of structs were read from

    def common(self, submission: Submission) -> dict[str, Json]:
        """The inputs file's values, then those of the command line."""
        given, file = submission.inputs or {}, None
        if isinstance(submission.inputs, Path):
            file, given = submission.inputs, read_document(submission.inputs) or {}
        if not isinstance(given, dict):
            raise BadInput(
                f'{file}: expected names with their values, like {{"sample": "s1"}}; give a table with --rows'
            )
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

    def require(self, given: Iterable[str], where: str = "", advice: str = "") -> None:
        given = set(given)
        for name in self.parameters.required():
            if name not in given:
                qualified = f"{self.parameters.target.name}.{name}"
                self.problems.add(
                    f"{where}the input {qualified} ({self.parameters.inputs[name].type}) is missing"
                    + advice.format(name)
                )

    def rows(self, given: Rows, labels: RowLabels) -> tuple[Table, list[str], Iterator[Row]]:
        """A table, the inputs that its columns give, and their values in each row."""
        names = list(self.parameters.inputs)
        table = read_table(given, names + [f"{self.parameters.target.name}.{name}" for name in names])
        columns = self._match_inputs(table, labels.first_choice(table.columns))
        self.require(
            [*self.mentioned, *columns.values()],
            f"{table.source}: ",
            "; add a column {0}, or give {0}=VALUE for all rows",
        )
        resolver = PathResolver(given if isinstance(given, Path) else None)
        converters = {column: (name, self._converter(name, resolver)) for column, name in columns.items()}
        required = set(self.parameters.required()) - self.mentioned
        used = {*columns, *labels.chosen_among(table.columns)}
        rows = labels.watch(table.rows(used, self._notify), table.place, table.columns)
        return table, list(columns.values()), self._convert_rows(table, rows, converters, required)

    def _convert_rows(
        self,
        table: Table,
        rows: Iterable[Row],
        converters: dict[str, tuple[str, Convert]],
        required: Collection[str],
    ) -> Iterator[Row]:
        """`converters` has the name and the conversion of each column that is used."""
        needed = [column for column, (name, _) in converters.items() if name in required]
        try:
            for number, row in rows:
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
                yield number, values
        except BadInput as error:  # broken rows are named together with the wrong values of the others
            self.problems.add(str(error))

    def _match(
        self, table: Table, names: list[str], wanted: str, labelling: Collection[str] = ()
    ) -> ColumnMatch:
        match = match_columns(table.columns, names)
        for problem in match.problems:
            self.problems.add(f"{table.source}: {problem}")
        if ignored := [column for column in match.unused if column not in labelling]:
            shown = ", ".join(ignored[:_NAMES_SHOWN]) + ", ..." * (len(ignored) > _NAMES_SHOWN)
            self._notify(f"{table.source}: ignoring the columns that match no {wanted}: {shown}")
        return match

    def _match_inputs(self, table: Table, labelling: Collection[str]) -> dict[str, str]:
        parameters, file = self.parameters, table.source
        exact = [column for column in table.columns if parameters.resolve(column)]
        names = list(dict.fromkeys([*parameters.inputs, *exact]))
        match = self._match(table, names, f"input of {parameters.target.name}", labelling)
        for column in match.unused:
            owner = parameters.inputs.get(name := column.rpartition(".")[0])
            if owner and owner.type.members:
                form = "=...;".join(owner.type.members)
                self.problems.add(f"{file}: column {column!r}: give {name} in one column, as {form}=...")
        matched: dict[str, str] = {}
        for column, known in match.matched.items():
            name = parameters.resolve(known) or known
            if name in matched.values():
                self.problems.add(f"{file}: two columns give the input {name}")
            elif name in parameters.inputs or name.rpartition(".")[2] not in ("runtime", "hints"):
                matched[column] = name
        return matched

    def _structs(self, file: Path, array: Type) -> list[Json]:
        """An item for each row of a table. A member of a member has a column like reads.first."""
        struct, resolver = array.item, PathResolver(file)
        types = _column_types(struct)
        table = read_table(file, list(types))
        self.tables[os.path.abspath(file)] = None
        columns = self._match(table, list(types), f"member of {struct}").matched
        for name in columns.values():
            if (owner := name.rpartition(".")[0]) in columns.values():
                self.problems.add(f"{file}: two columns give {name}; remove its own or that of {owner}")
        required, absent = _required_columns(struct, set(columns.values()))
        if absent:
            raise ValueError(f"{file} has no column for {', '.join(absent)}, which {struct} needs")
        converters = {column: (name, self._typed(types[name], resolver)) for column, name in columns.items()}
        complete, items = converter(struct, lambda path, _: path), []
        for number, row in self._convert_rows(table, table.rows(columns, self._notify), converters, required):
            try:
                items.append(complete(_nested(row)))
            except ValueError as error:
                if not self.problems.count:  # else its cause has been named
                    self.problems.add(f"{table.place(number)}: {error}")
        if not (items or self.problems.count):
            raise ValueError(f"{file} has no rows; for an empty array, write []")
        return items

    def _typed(self, wdl_type: Type, resolver: PathResolver) -> Convert:
        return converter(wdl_type, self._locator(resolver), partial(self._reader, resolver))

    def _reader(self, resolver: PathResolver, wdl_type: Type) -> Convert:
        read, kind = _read(wdl_type), str(wdl_type.with_optional(False))
        if wdl_type.kind not in PATHS:
            return read
        return lambda value: read(
            self._extended.path(value, kind, resolver) if isinstance(value, dict) else value
        )

    def _locator(self, resolver: PathResolver) -> Locate:
        def locate(text: str, wdl_type: Type) -> str | None:
            if not is_url(place := mapped(text, self._buckets)):
                text = place
            scheme = scheme_of(text)
            if scheme in REMOTE_SCHEMES or not self.check_files:
                return text
            if scheme not in ("", "file"):
                raise ValueError(
                    f"{scheme}:// URLs cannot be fetched; give a path, http(s)://, s3:// or gs://"
                )
            path = resolver.resolve(text)
            if wdl_type.kind is Kind.DIRECTORY and not os.path.isdir(path):
                raise ValueError(f"{path} is not a folder")
            if wdl_type.kind is Kind.FILE and not self._folders_as_files and os.path.isdir(path):
                raise ValueError(f"{path} is a folder, not a File")
            return path

        return locate

    def _converter(self, name: str, resolver: PathResolver) -> Convert:
        if not (declaration := self.parameters.inputs.get(name)):
            section, attribute = name.split(".")[-2:]
            if section == "runtime" and (meant := meant_attribute(attribute)):
                self.problems.add(f"{name} would have no effect; did you mean {meant!r}?")
            return lambda value: _override(f"{section}.{attribute}", value)
        if name in self.parameters.ambiguous:
            self.problems.add(
                f"{name} cannot be given: its type differs among the branches that have a call of that name; "
                "set it in the calls"
            )
        # Null for an input that has a default asks for the default.
        wdl_type = declaration.type.with_optional() if declaration.formula else declaration.type
        convert = self._typed(wdl_type, resolver)
        if not (wdl_type.kind is Kind.ARRAY and wdl_type.item.kind is Kind.STRUCT):
            return convert
        read = lru_cache(16)(lambda path: self._structs(Path(path), wdl_type))
        return lambda value: read(resolver.resolve(str(value))) if _names_table(value) else convert(value)


def _names_table(value: Json) -> bool:
    """As against structs that are written out, like [{"id": "a"}] or id=a."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if not value or value.lstrip().startswith(("[", "{")):
        return False
    return not re.match(r"\s*\w+\s*=", value) or os.path.isfile(value)


def _column_types(struct: Type, prefix: str = "") -> dict[str, Type]:
    types: dict[str, Type] = {}
    for name, member in struct.members.items():
        types |= {prefix + name: member} | _column_types(member, f"{prefix}{name}.")
    return types


def _required_columns(struct: Type, columns: set[str], prefix: str = "") -> tuple[list[str], list[str]]:
    """Those that every row must fill, and the required members that have none."""
    required: list[str] = []
    absent: list[str] = []
    for name, member in struct.members.items():
        if member.optional:
            continue
        if (name := prefix + name) in columns:
            required.append(name)
        elif any(column.startswith(f"{name}.") for column in columns):
            inner = _required_columns(member, columns, f"{name}.")
            required, absent = required + inner[0], absent + inner[1]
        else:
            absent.append(name)
    return required, absent


def _nested(row: dict[str, Json]) -> dict[str, Json]:
    record: dict[str, Json] = {}
    for name, value in row.items():
        *owners, last = name.split(".")
        reduce(lambda owner, member: owner.setdefault(member, {}), owners, record)[last] = value
    return record


def _override(name: str, value: Json) -> Json:
    if isinstance(value, cells.Cell) and value.startswith("["):
        value = as_list(value)
    value = cells.guess(value)
    interpret({}, {}, {name: value})
    return value


def _read(wdl_type: Type) -> Convert:
    """From what a person typed or a program wrote to the JSON of this type."""
    read: Convert
    if wdl_type.kind in TEXTS:
        read = _read_text
    elif wdl_type.kind is Kind.ARRAY:
        read = _read_array
    elif wdl_type.kind in MAPPINGS:
        read = as_mapping
    elif members := wdl_type.members:
        return lambda value: _read_record(value, wdl_type, list(members))
    else:
        read = _PRIMITIVES.get(wdl_type.kind, cells.guess)
    # Many pipelines' inputs files say "" for an optional file that is not given.
    blank = wdl_type.optional and wdl_type.kind not in (Kind.STRING, Kind.ARRAY)
    return lambda value: None if value is None or (blank and value == "") else read(value)


def _read_text(value: Json) -> Json:
    if isinstance(value, (str, os.PathLike)):
        if "\0" in (text := str(value)):
            raise ValueError("has a NUL character, which no command can take")
        return utf8(text)
    if isinstance(value, (list, dict)):
        raise mismatch(value, "text")
    return str(value).lower()  # a number or a Boolean, as JSON wrote it


def _read_array(value: Json) -> Json:
    if isinstance(value, (list, tuple)):
        return list(value)
    if not isinstance(value, cells.Cell) and not str(value).startswith("["):
        raise mismatch(value, "an array")
    return as_list(value)


def _read_record(value: Json, wdl_type: Type, members: list[str]) -> Json:
    if value is None:
        return None
    is_pair = wdl_type.kind is Kind.PAIR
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


_PRIMITIVES: dict[Kind, Convert] = {
    Kind.INT: cells.as_int,
    Kind.FLOAT: cells.as_float,
    Kind.BOOLEAN: cells.as_bool,
}
