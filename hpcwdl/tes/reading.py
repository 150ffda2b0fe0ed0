"""Reading a TES task or batch: its template, its form (repeat, vars or partials) and its rows."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hpcwdl.errors import BadInput, Problems, did_you_mean
from hpcwdl.frontend import Notify, Submission
from hpcwdl.model import Json
from hpcwdl.readers.documents import LazyList, read_document
from hpcwdl.readers.labels import RowLabels
from hpcwdl.readers.tables import Rows, match_columns, read_table
from hpcwdl.tes import dsub
from hpcwdl.tes.schema import as_text, read_task
from hpcwdl.tes.template import INDEX, PLACEHOLDER, Batch, Form, variables_used

MAX_INDEXES = 10_000_000
_FORMS: tuple[Form, ...] = ("repeat", "vars", "partials")
_NAME_BYTES = 100


@dataclass
class GivenBatch:
    """A batch as the user gave it. The template has been read, and the rows are read on iteration."""

    batch: Batch
    file: Path
    rows: Iterable[tuple[int, Json]]  # each with its number in its file
    place: Callable[[int], str]  # names the row with that number
    row_file: Path
    labels: RowLabels
    needs_rows: bool = False  # a template with no repeat, vars or partials


def parsed_document(submission: Submission, file: Path) -> Json:
    return submission.parsed[file] if file in submission.parsed else read_document(file, lazy=_FORMS)


def run_name(text: str, default: str) -> str:
    """The text made fit for a shard's key and a folder's name."""
    name = re.sub(r"[/\[\]\x00-\x1f]", "_", PLACEHOLDER.sub("", text))
    return name.encode()[:_NAME_BYTES].decode(errors="ignore").strip(" ._-:") or default


def read_given_batch(submission: Submission, buckets: dict[str, str], notify: Notify) -> GivenBatch:
    file = submission.files[0]
    if len(submission.files) > 1 or submission.task:
        raise BadInput(f"{file}: a TES task or batch is submitted alone and without --task")
    if submission.once:
        raise BadInput(f"{file}: --once is for the calls of a WDL workflow, and a TES task has none")
    document = parsed_document(submission, file)
    wrapped = isinstance(document, dict) and "template" in document
    template = _read_template(file, document, wrapped)
    form, given = _choose_form(file, document if wrapped else {}, submission)
    row_file = given if isinstance(given, Path) else file
    folders = [os.getcwd(), *(os.path.dirname(os.path.abspath(path)) for path in (file, row_file))]
    name = run_name(template.get("name", ""), "task")
    batch = Batch(name, form or "task", template, list(dict.fromkeys(folders)), buckets=buckets)
    batch.variables = _common_variables(submission)
    batch.count = 0 if form else 1
    given_batch = GivenBatch(
        batch, file, [(0, {})], lambda _: str(file), row_file, RowLabels(submission.label)
    )
    if submission.label and form in (None, "repeat"):
        raise BadInput(f"--label: {file} has no rows to label; give it --rows, or leave --label out")
    if form == "repeat" or (form is None and (batch.variables or wrapped)):
        batch.form = "repeat"
        given_batch.rows = ((index, {}) for index in range(_read_repeat(file, given if form else 1, batch)))
        given_batch.place = lambda index: f"{file}: index {index}"
        given_batch.needs_rows = form is None and not batch.variables
    elif form == "vars" and submission.rows is not None:
        given_batch.rows, given_batch.place = _table_rows(given, batch, given_batch.labels, notify)
    elif form:
        given_batch.place = lambda position: f"{row_file}: {form}[{position}]"
        given_batch.rows = given_batch.labels.watch(
            enumerate(_listed(row_file, form, given)), given_batch.place
        )
    return given_batch


def _read_template(file: Path, document: Json, wrapped: bool) -> dict[str, Json]:
    problems = Problems()

    def report(field: str, problem: str) -> None:
        problems.add(f"{file}: {field or 'the task'}: {problem}")

    for key in document if wrapped else ():
        if key not in ("template", *_FORMS):
            report(key, f"is not a field of a batch{did_you_mean(key, _FORMS)}")
    template = read_task(document["template"] if wrapped else document, "template" * wrapped, report)
    problems.raise_any()
    return template


def _choose_form(file: Path, document: dict[str, Json], submission: Submission) -> tuple[Form | None, Json]:
    """The batch's form and what gives its rows. An option replaces the same form in the file."""
    options = dict(zip(_FORMS, (submission.repeat, submission.rows, submission.partials), strict=True))
    given = {form: document.get(form) if options[form] is None else options[form] for form in _FORMS}
    chosen = [form for form in _FORMS if given[form] is not None]
    if len(chosen) > 1:
        raise BadInput(
            f"{file}: a batch has one of repeat, vars (--rows) and partials, not {' and '.join(chosen)}"
        )
    return (chosen[0], given[chosen[0]]) if chosen else (None, None)


def _common_variables(submission: Submission) -> dict[str, str]:
    inputs = submission.inputs
    given = read_document(inputs) if isinstance(inputs, Path) else inputs or {}
    try:
        return read_variables(given) | read_variables(submission.assignments)
    except ValueError as error:
        raise BadInput(f"the variables given by -i or NAME=VALUE: {error}") from None


def read_variables(row: Json) -> dict[str, str]:
    """A row's values as text, without its nulls. Raises ValueError."""
    if not isinstance(row, dict):
        raise ValueError("must be a map of names to values")
    if INDEX in row:
        raise ValueError(f"{INDEX} is set by hpcwdl; give the variable another name")
    variables = {
        name: value if type(value) is str else as_text(value)
        for name, value in row.items()
        if value is not None
    }
    if "\0" in "".join(variables.values()):
        raise ValueError("a value has a NUL character, which no command can take")
    return variables


def _read_repeat(file: Path, given: Json, batch: Batch) -> int:
    text = as_text(given).removesuffix(".0")
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= MAX_INDEXES):
        raise BadInput(f"{file}: repeat: must be a whole number from 1 to {MAX_INDEXES:,}, not {text[:40]}")
    batch.count = int(text)
    return batch.count


def _listed(file: Path, form: Form, given: Json) -> Iterable[Json]:
    if isinstance(given, Path):
        given = read_document(given, lazy=[form])
        given = given.get(form) if isinstance(given, dict) else given
    if not isinstance(given, list | LazyList):
        raise BadInput(f"{file}: {form}: must be a list, with one object for each index")
    if len(given) > MAX_INDEXES:
        raise BadInput(f"{file}: {form}: has more than {MAX_INDEXES:,} rows; split the batch")
    return given


def _table_rows(
    given: Rows, batch: Batch, labels: RowLabels, notify: Notify
) -> tuple[Iterator[tuple[int, Json]], Callable[[int], str]]:
    """A table's rows with variables for keys, and a function that names a row by its number."""
    known = list(dict(variables_used(batch.template)).keys() - {INDEX})
    table = read_table(given, known)
    file = table.source
    if dsub.is_task_table(table.columns):
        try:
            names, batch.file_columns = dsub.read_header(table.columns)
        except ValueError as error:
            raise BadInput(f"{file}: {error}") from None
    else:
        names = _column_variables(file, table.columns, known, notify)
    absent = [name for name in known if name not in names.values() and name not in batch.variables]
    if absent:
        raise BadInput(f"{file}: no column gives {', '.join(sorted(absent))}, which the template uses")
    watched = labels.watch(
        table.rows({*names, *labels.chosen_among(table.columns)}, notify), table.place, table.columns
    )
    rows = ((n, {names[key]: cell for key, cell in row.items() if key in names}) for n, row in watched)
    return rows, table.place


def _column_variables(
    file: Path | str, columns: list[str], known: list[str], notify: Notify
) -> dict[str, str]:
    """The variable of each column. One that no placeholder names still goes to the environment."""
    unnamed = [name for name in known if name not in columns]
    match = match_columns([column for column in columns if column not in known], unnamed)
    if match.problems:
        raise BadInput("\n".join(f"{file}: {problem}" for problem in match.problems))
    names = {column: match.matched.get(column) or column for column in columns}
    unusable = [column for column, name in names.items() if name not in known and not name.isidentifier()]
    if unusable:
        listed = ", ".join(map(repr, unusable))
        if len(unusable) == len(columns):
            raise BadInput(
                f"{file}: no column names a variable: {listed}; use letters, digits and underscores"
            )
        notify(f"{file}: ignoring columns whose names cannot be environment variables: {listed}")
    return {column: name for column, name in names.items() if column not in unusable}
