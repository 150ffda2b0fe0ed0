"""Checking every index of a batch before anything is submitted.

What is the same for all rows is checked once. For each row, only the fields that have variables are checked,
since a batch may have millions of rows.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob
from itertools import groupby, islice
from typing import NamedTuple

from hpcwdl.errors import PROBLEMS_SHOWN, BadInput, Problems, did_you_mean
from hpcwdl.frontend import Notify
from hpcwdl.model import Json
from hpcwdl.paths import has_wildcard, is_within
from hpcwdl.readers.paths import PathResolver
from hpcwdl.tes import dsub
from hpcwdl.tes.destinations import Destinations, normal_destination
from hpcwdl.tes.places import declared_path, has_parent_step, locate, require_scheme
from hpcwdl.tes.reading import GivenBatch, read_variables
from hpcwdl.tes.resources import BACKEND_PARAMETERS, amount
from hpcwdl.tes.schema import ReportProblem, read_task
from hpcwdl.tes.template import (
    INDEX,
    PLACEHOLDER,
    RESERVED,
    Batch,
    has_placeholder,
    is_read_by_command,
    merge,
    substitute,
    variables_of,
    variables_used,
)
from hpcwdl.transfer.buckets import why_unsupported
from hpcwdl.transfer.urls import REMOTE_SCHEMES, is_url, redact

Rule = Callable[[str], object]  # raises ValueError
_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[^/]+)+")
StoreRow = Callable[[dict[str, Json]], object]


class FieldCheck(NamedTuple):
    """A field that has variables, and the rule that its value must pass in each row."""

    field: str
    format: str  # the field's text, for the % operator with a row's variables
    rule: Rule


class RowChecks(NamedTuple):
    """The checks of a template that have to be made for each row."""

    used: dict[str, str]  # each variable, and the first field that needs it
    fields: list[FieldCheck]
    deliveries: list[FieldCheck]  # of outputs' URLs; each rule returns the destination


class BatchChecker:
    """Checks a batch in one pass over its rows, and collects the images that it names."""

    def __init__(self, given_batch: GivenBatch, *, inputs_exist: bool) -> None:
        self.given_batch = given_batch
        self.batch = given_batch.batch
        resolvers = [PathResolver(file) for file in dict.fromkeys((given_batch.row_file, given_batch.file))]
        self.checker = FieldChecker(self.batch, resolvers if inputs_exist else None)
        self.problems = Problems()
        self.images: dict[str, None] = {}
        self._number: int | None = None  # of the row being checked
        self._reserved_seen: set[str] = set()  # the reserved names that rows have had so far

    def run(self, store: StoreRow, notify: Notify) -> None:
        """Check each row and pass it to `store`. Raises BadInput, naming every bad row."""
        if self.batch.form == "partials":
            self._check_partials(store)
        else:
            checks = self.checker.check_template(self.batch.template, self._report)
            self.problems.raise_any()
            if self.batch.form == "vars":
                self._check_vars(checks, store)
            elif not self.given_batch.needs_rows:
                self._check_repeat(checks)
        if not (self.batch.count or self.problems.count):
            raise BadInput(f"{self.given_batch.row_file}: there are no rows, so there is nothing to run")
        self._refuse_clashes()
        self.problems.raise_any()
        for note in self.checker.notes:
            notify(f"{self.given_batch.file}: {note}")

    def _report(self, field: str, problem: str) -> None:
        row = self.given_batch.file if self._number is None else self.given_batch.place(self._number)
        self.problems.add(f"{row}: {field}: {problem}" if field else f"{row}: {problem}")

    def _check_repeat(self, checks: RowChecks) -> None:
        """Check a repeat's indexes, and stop as soon as further ones can show nothing new."""
        must_clash = any(f"%({INDEX})s" not in check.format for check in checks.deliveries)
        for index, _ in islice(self.given_batch.rows, 2 if must_clash else None):
            self._number = index
            variables = variables_of(self.batch, index, {})
            self.checker.check_row(checks, index, variables, self._report)
            if self.problems.count >= (PROBLEMS_SHOWN if index else 1):
                break
            if index == 0:
                self._note_images(self.batch.template, variables)
                if not (must_clash or self.checker.needs_every_index(checks)):
                    break

    def _check_vars(self, checks: RowChecks, store: StoreRow) -> None:
        batch, checker, report = self.batch, self.checker, self._report
        images_vary = any(PLACEHOLDER.search(entry.get("image", "")) for entry in batch.template["executors"])
        for index, (number, given) in enumerate(self.given_batch.rows):
            self._number = number
            try:
                row = read_variables(given)
            except ValueError as error:
                report("", str(error))
                continue
            variables = variables_of(batch, index, row)
            checker.check_row(checks, index, variables, report)
            checker.check_files(index, row, report)
            if not RESERVED.isdisjoint(row):
                self._check_reserved(row)
            if images_vary or not index:
                self._note_images(batch.template, variables)
            self._store(row, store)

    def _check_reserved(self, row: dict[str, str]) -> None:
        """Keep a column such as PATH out of the environment, and refuse it if a command reads $PATH."""
        for name in sorted(RESERVED.intersection(row) - self._reserved_seen):
            self._reserved_seen.add(name)
            if has_placeholder(name, self.batch.template):
                continue
            advice = f'to set it, give the executor env: {{"{name}": "{{% {name} %}}"}}'
            if is_read_by_command(name, self.batch.template):
                problem = f"${name} could mean the system's or the column {name}"
                self.problems.add(f"{self.given_batch.file}: {problem}; rename the column, or {advice}")
            else:
                self.checker.note(f"the column {name} stays out of the environment; {advice}")

    def _check_partials(self, store: StoreRow) -> None:
        for index, given in self.given_batch.rows:
            self._number = index
            before = self.problems.count
            partial = read_task(given, "", self._report)
            if self.problems.count == before:
                template = merge(self.batch.template, partial)
                variables = self.batch.variables | {INDEX: str(index)}
                checks = self.checker.check_template(template, self._report)
                self.checker.check_row(checks, index, variables, self._report)
                self._note_images(template, variables)
            self._store(partial, store)

    def _store(self, row: dict[str, Json], store: StoreRow) -> None:
        self.batch.count += 1
        store(row)

    def _note_images(self, template: dict[str, Json], variables: dict[str, str]) -> None:
        for executor in () if self.problems.count else template["executors"]:
            image = executor.get("image", "")
            if image := image if self.batch.form == "task" else substitute(image, variables):
                self.images[image] = None

    def _refuse_clashes(self) -> None:
        by_place = groupby(self.checker.destinations.clashes(), lambda clash: clash.place)
        for clash in (next(clashes) for _, clashes in by_place):
            place = redact(clash.place)
            if clash.first == clash.second:
                problem = f"index {clash.first} would deliver two outputs to {place}; give each its own url"
            else:
                first, second = sorted((clash.first, clash.second))
                problem = (
                    f"indexes {first} and {second} would both deliver to {place}; "
                    f"make the url differ, for example with {{% {INDEX} %}}"
                )
            self.problems.add(f"{self.given_batch.file}: {clash.field}: {problem}")


def _check_path(text: str) -> None:
    if not _PLAIN_PATH.fullmatch(text):
        declared_path(text)


def _check_name(name: str) -> None:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{name!r} cannot name an environment variable")


class FieldChecker:
    """Checks the fields of a template, and collects the destinations of its outputs."""

    def __init__(self, batch: Batch, resolvers: list[PathResolver] | None) -> None:
        """With `resolvers` None, inputs need not exist."""
        self.batch = batch
        self.resolvers = resolvers
        self.destinations = Destinations()
        self.notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def check_template(self, template: dict[str, Json], report: ReportProblem) -> RowChecks:
        """Check all that is the same for every row, and return the rest."""
        literal = self.batch.form == "task"
        checks = RowChecks({}, [], [])
        for name, field in () if literal else variables_used(template):
            checks.used.setdefault(name, field)
        for field, text, rule in self._rules(template, report):
            if not literal and PLACEHOLDER.search(text):
                checks.fields.append(FieldCheck(field, _percent_format(text), rule))
            else:
                _apply(rule, text, field, report)
        folders = set()  # one task may merge several into one place
        for position, output in enumerate(template.get("outputs", ())):
            if url := output.get("url"):
                if output.get("type") == "DIRECTORY":
                    if url in folders:
                        continue
                    folders.add(url)
                field = f"outputs[{position}].url"
                if url.endswith("/") and output.get("type") != "DIRECTORY" and not _matches_many(output):
                    url += os.path.basename(output.get("path", ""))
                rule = partial(self._check_destination, url)
                check = FieldCheck(field, url.replace("%", "%%") if literal else _percent_format(url), rule)
                if "%(" in check.format or _apply(rule, url, field, report):
                    # What a wildcard matches is not known yet; the runner refuses a clash there.
                    (checks.fields if _matches_many(output) else checks.deliveries).append(check)
        return checks

    def check_row(
        self, checks: RowChecks, index: int, variables: dict[str, str], report: ReportProblem
    ) -> None:
        if not checks.used.keys() <= variables.keys():
            for name in checks.used.keys() - variables.keys():
                near = did_you_mean(name, [other for other in variables if other not in checks.used])
                report(checks.used[name], f"the variable {name} has no value{near}")
            return
        for field, text, rule in checks.fields:
            _apply(rule, text % variables, field, report)
        for field, text, rule in checks.deliveries:
            if place := _apply(rule, text % variables, field, report):
                self.destinations.add(str(place), index, field)

    def check_files(self, index: int, row: dict[str, str], report: ReportProblem) -> None:
        """Check the cells of a dsub table that name files."""
        for column in self.batch.file_columns:
            if column.name in row:
                _apply(partial(self._check_file_cell, column, index), row[column.name], column.name, report)

    def _check_file_cell(self, column: dsub.FileColumn, index: int, cell: str) -> None:
        url, pattern = dsub.split_wildcard(cell)
        if "*" in url or (pattern and column.recursive):
            raise ValueError(f"in {cell!r}, '*' may stand only in the name of a file")
        if column.is_output:
            if (pattern or column.recursive) and has_wildcard(url):
                raise ValueError(f"the folder in {cell!r} may not have '?' or '[' in its name")
            place = self._check_destination(url, url)
            if not pattern and not column.recursive:
                self.destinations.add(place, index, column.name)
        elif (found := self._check_input(None, url)) and pattern and not glob(f"{escape(found)}/{pattern}"):
            raise ValueError(f"no file matches {cell!r}")

    def _rules(self, template: dict[str, Json], report: ReportProblem) -> Iterator[tuple[str, str, Rule]]:
        """Each field that has a rule to pass, with its text and that rule."""
        if not template.get("executors"):
            report("executors", "is missing; a task needs at least one, with a command")
        for position, executor in enumerate(template.get("executors", ())):
            where, command = f"executors[{position}]", executor.get("command", ())
            if len(command) == 1 and " " in PLACEHOLDER.sub("", command[0]):
                self.note(f'{where}.command is one program name; for a shell, write ["sh", "-c", "..."]')
            yield from _executor_rules(executor, where, report)
        for position, volume in enumerate(template.get("volumes", ())):
            yield f"volumes[{position}]", volume, _check_path
        for section in ("inputs", "outputs"):
            for position, entry in enumerate(template.get(section, ())):
                where = f"{section}[{position}]"
                if "path" not in entry:
                    report(f"{where}.path", "is missing")
                    continue
                yield f"{where}.path", entry["path"], _check_path
                if section == "inputs":
                    yield from self._input_rules(entry, where, report)
                elif _matches_many(entry):
                    _check_wildcards(entry, where, report)
        yield from self._resource_rules(template.get("resources", {}), report)

    def _input_rules(
        self, entry: dict[str, str], where: str, report: ReportProblem
    ) -> Iterator[tuple[str, str, Rule]]:
        if "url" in entry and not entry.get("content"):
            if self.resolvers is not None or "://" in entry["url"]:
                yield f"{where}.url", entry["url"], partial(self._check_input, entry.get("type"))
        elif "content" not in entry:
            self.note(f"{where} has no url: it is the host's own file at its path, where there is one")
        elif entry.get("type") == "DIRECTORY":
            report(f"{where}.type", "must be FILE for an input with content")

    def _resource_rules(
        self, resources: dict[str, Json], report: ReportProblem
    ) -> Iterator[tuple[str, str, Rule]]:
        for field in ("cpu_cores", "ram_gb", "disk_gb"):
            if field in resources:
                yield f"resources.{field}", resources[field], amount
        if resources.get("zones"):
            self.note("resources.zones is ignored; choose a partition in backend_parameters")
        for key, text in resources.get("backend_parameters", {}).items():
            field = f"resources.backend_parameters.{key}"
            if key in BACKEND_PARAMETERS:
                yield field, text, partial(_unless_empty, BACKEND_PARAMETERS[key][1])
                continue
            near = did_you_mean(key, list(BACKEND_PARAMETERS))
            if resources.get("backend_parameters_strict"):
                report(field, f"is not supported{near}")
            else:
                self.note(f"{field} is not supported and is ignored{near}")

    def _check_input(self, kind: str | None, url: str) -> str | None:
        """Check an input's URL. Returns its local path, if it has one and must exist."""
        place = locate(url, self.batch.buckets)
        if self.resolvers is None:
            return None
        if not place.startswith("/"):
            if is_url(place):
                require_scheme(place, REMOTE_SCHEMES)
                if why := why_unsupported(place):
                    raise ValueError(why)
                return None
            place = self._resolve(self.resolvers, place)
        if not os.access(place, os.R_OK):
            raise ValueError(f"{place} {'cannot be read' if os.path.exists(place) else 'does not exist'}")
        if kind and os.path.isdir(place) != (kind == "DIRECTORY"):
            raise ValueError(f"{place} is not a {kind.lower()}, as its type says")
        return place

    @staticmethod
    def _resolve(resolvers: list[PathResolver], path: str) -> str:
        for resolver in resolvers[1:]:
            if not os.path.exists(path):
                with suppress(ValueError):
                    return resolver.resolve(path)
        return resolvers[0].resolve(path)

    def _check_destination(self, written: str, url: str) -> str:
        """Check an output's URL and return its normal form. `written` is the URL in the template."""
        if not url:
            raise ValueError("is empty")
        place = locate(url, self.batch.buckets)
        if "\0" in place:
            raise ValueError("has a NUL character")
        if (
            has_parent_step(place)
            and not written.startswith("{%")
            and place.count("..") > written.count("..")
        ):
            raise ValueError(f"a variable leads {url!r} out of its folder")
        if self.resolvers is None and place.startswith("gs://"):  # the site that runs it may map the bucket
            return place.rstrip("/")
        return normal_destination(place, self.batch.folders[0])

    def needs_every_index(self, checks: RowChecks) -> bool:
        """Whether each index of a repeat must be checked. If not, the first stands for all."""
        if any(check.rule is not _check_path for check in checks.fields):
            return True
        # An index is digits, so places that differ in more than their digits differ at every index.
        variables = self.batch.variables | {INDEX: "0"}
        shapes = [re.sub(r"\d", "", str(check.rule(check.format % variables))) for check in checks.deliveries]
        return any(".." in check.format for check in checks.deliveries) or any(
            is_within(one, other) for i, one in enumerate(shapes) for j, other in enumerate(shapes) if i != j
        )


def _executor_rules(
    executor: dict[str, Json], where: str, report: ReportProblem
) -> Iterator[tuple[str, str, Rule]]:
    if not executor.get("command"):
        report(f"{where}.command", "is missing")
    for field in ("stdin", "stdout", "stderr", "workdir"):
        if field in executor and (field, executor[field]) != ("workdir", "/"):
            yield f"{where}.{field}", executor[field], _check_path
    for name in executor.get("env", ()):
        yield f"{where}.env", name, _check_name


def _check_wildcards(output: dict[str, str], where: str, report: ReportProblem) -> None:
    path = output["path"]
    if "path_prefix" not in output:
        report(f"{where}.path_prefix", f"is needed, since {path!r} has a wildcard; it is cut from each match")
    elif not _percent_format(path).startswith(_percent_format(output["path_prefix"])):
        report(f"{where}.path_prefix", f"must be the start of {path!r}")
    if has_wildcard(path.lstrip("/").partition("/")[0]):
        report(f"{where}.path", "may have wildcards only inside a folder, such as /out/*.txt")


def _matches_many(output: dict[str, str]) -> bool:
    """Whether an output's path is a pattern. With no path_prefix, `?` and `[` are part of a name."""
    path = output.get("path", "")
    return has_wildcard(path) if "path_prefix" in output else "*" in path


def _unless_empty(rule: Rule, text: str) -> object:
    return text and rule(text)


def _percent_format(text: str) -> str:
    parts = PLACEHOLDER.split(text)
    return "".join(
        f"%({part})s" if position % 2 else part.replace("%", "%%") for position, part in enumerate(parts)
    )


def _apply(rule: Rule, text: str, field: str, report: ReportProblem) -> object:
    """The rule's result, or None after reporting why the text fails it."""
    try:
        return rule(text)
    except ValueError as error:
        report(field, str(error))
        return None
