"""Checking every index of a batch before anything is submitted.

A template is taken apart once. For each row, only the strings that vary and can be wrong are looked at.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob
from typing import NamedTuple

from hpcwdl.errors import did_you_mean
from hpcwdl.model import Json
from hpcwdl.paths import has_wildcard, is_within
from hpcwdl.readers.paths import PathResolver
from hpcwdl.tes import dsub
from hpcwdl.tes.destinations import Destinations, normal_destination
from hpcwdl.tes.places import climbs, declared_path, locate, require_reachable
from hpcwdl.tes.resources import BACKEND_PARAMETERS, amount
from hpcwdl.tes.schema import Complain
from hpcwdl.tes.template import INDEX, PLACEHOLDER, Batch
from hpcwdl.transfer.urls import REMOTE_SCHEMES, is_url

Rule = Callable[[str], object]  # raises ValueError
_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[^/]+)+")


class Probe(NamedTuple):
    """A field that has variables, and the rule that its value must pass in each row."""

    field: str
    form: str  # for the % operator
    rule: Rule


class TemplateChecks(NamedTuple):
    """The checks of a template that have to be made for each row."""

    used: dict[str, str]  # each variable, and the first field that needs it
    probes: list[Probe]
    deliveries: list[Probe]  # their rules give the place


def variables_used(value: Json, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if "{%" in value:
            yield from ((name, field) for name in PLACEHOLDER.findall(value))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from variables_used(item, f"{field}[{position}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from variables_used(key, field)
            yield from variables_used(item, f"{field}.{key}" if field else key)


def _check_path(text: str) -> None:
    if not _PLAIN_PATH.fullmatch(text):
        declared_path(text)


def _check_name(name: str) -> None:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{name!r} cannot name an environment variable")


class Checker:
    """Checks a batch's template and rows, and collects the places that they deliver to."""

    def __init__(self, batch: Batch, resolvers: list[PathResolver] | None) -> None:
        """Without resolvers, inputs need not exist."""
        self.batch = batch
        self.resolvers = resolvers
        self.destinations = Destinations()
        self.notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def take_apart(self, template: dict[str, Json], complain: Complain) -> TemplateChecks:
        """Check all that is the same for every row, and return the rest."""
        literal = self.batch.form == "task"
        checks = TemplateChecks({}, [], [])
        for name, field in () if literal else variables_used(template):
            checks.used.setdefault(name, field)
        for field, text, rule in self._rules(template, complain):
            if not literal and PLACEHOLDER.search(text):
                checks.probes.append(Probe(field, _form(text), rule))
            else:
                _apply(rule, text, field, complain)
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
                rule = partial(self._destination, url)
                probe = Probe(field, url.replace("%", "%%") if literal else _form(url), rule)
                if "%(" in probe.form or _apply(rule, url, field, complain):
                    # What a wildcard matches is not known yet; the runner guards those places.
                    (checks.probes if _matches_many(output) else checks.deliveries).append(probe)
        return checks

    def check_row(
        self, checks: TemplateChecks, index: int, variables: dict[str, str], complain: Complain
    ) -> None:
        if not checks.used.keys() <= variables.keys():
            for name in checks.used.keys() - variables.keys():
                near = did_you_mean(name, [other for other in variables if other not in checks.used])
                complain(checks.used[name], f"the variable {name} has no value{near}")
            return
        for field, form, rule in checks.probes:
            _apply(rule, form % variables, field, complain)
        for field, form, rule in checks.deliveries:
            if place := _apply(rule, form % variables, field, complain):
                self.destinations.add(str(place), index, field)

    def check_files(self, index: int, row: dict[str, str], complain: Complain) -> None:
        """The cells of a dsub table that name files."""
        for column in self.batch.file_columns:
            if column.name in row:
                _apply(partial(self._file_cell, column, index), row[column.name], column.name, complain)

    def _file_cell(self, column: dsub.FileColumn, index: int, cell: str) -> None:
        url, pattern = dsub.split_wildcard(cell)
        if "*" in url or (pattern and column.recursive):
            raise ValueError(f"in {cell!r}, '*' may stand only in the name of a file")
        if column.is_output:
            if (pattern or column.recursive) and has_wildcard(url):
                raise ValueError(f"the folder in {cell!r} may not have '?' or '[' in its name")
            place = self._destination(url, url)
            if not pattern and not column.recursive:
                self.destinations.add(place, index, column.name)
        elif (found := self._source(None, url)) and pattern and not glob(f"{escape(found)}/{pattern}"):
            raise ValueError(f"no file matches {cell!r}")

    def _rules(self, template: dict[str, Json], complain: Complain) -> Iterator[tuple[str, str, Rule]]:
        if not template.get("executors"):
            complain("executors", "is missing; a task needs at least one, with a command")
        for position, executor in enumerate(template.get("executors", ())):
            where, command = f"executors[{position}]", executor.get("command", ())
            if len(command) == 1 and " " in PLACEHOLDER.sub("", command[0]):
                self.note(f'{where}.command is one program name; for a shell, write ["sh", "-c", "..."]')
            yield from _executor_rules(executor, where, complain)
        for position, volume in enumerate(template.get("volumes", ())):
            yield f"volumes[{position}]", volume, _check_path
        for section in ("inputs", "outputs"):
            for position, entry in enumerate(template.get(section, ())):
                where = f"{section}[{position}]"
                if "path" not in entry:
                    complain(f"{where}.path", "is missing")
                    continue
                yield f"{where}.path", entry["path"], _check_path
                if section == "inputs":
                    yield from self._input_rules(entry, where, complain)
                elif _matches_many(entry):
                    _check_wildcards(entry, where, complain)
        yield from self._resource_rules(template.get("resources", {}), complain)

    def _input_rules(
        self, entry: dict[str, str], where: str, complain: Complain
    ) -> Iterator[tuple[str, str, Rule]]:
        if "url" in entry and not entry.get("content"):
            if self.resolvers is not None or "://" in entry["url"]:
                yield f"{where}.url", entry["url"], partial(self._source, entry.get("type"))
        elif "content" not in entry:
            self.note(f"{where} has no url: it is the host's own file at its path, where there is one")
        elif entry.get("type") == "DIRECTORY":
            complain(f"{where}.type", "must be FILE for an input with content")

    def _resource_rules(
        self, resources: dict[str, Json], complain: Complain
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
                complain(field, f"is not supported{near}")
            else:
                self.note(f"{field} is not supported and is ignored{near}")

    def _source(self, kind: str | None, url: str) -> str | None:
        """The input's local path, if it has one and is looked for."""
        place = locate(url, self.batch.buckets)
        if self.resolvers is None:
            return None
        if not place.startswith("/"):
            if is_url(place):
                require_reachable(place, REMOTE_SCHEMES)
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

    def _destination(self, written: str, url: str) -> str:
        if not url:
            raise ValueError("is empty")
        place = locate(url, self.batch.buckets)
        if "\0" in place:
            raise ValueError("has a NUL character")
        if climbs(place) and not written.startswith("{%") and place.count("..") > written.count(".."):
            raise ValueError(f"a variable leads {url!r} out of its folder")
        if self.resolvers is None and place.startswith("gs://"):  # the site that runs it may map the bucket
            return place.rstrip("/")
        return normal_destination(place, self.batch.folders[0])

    def needs_every_index(self, checks: TemplateChecks) -> bool:
        """False where a repeat's indexes cannot differ in a way that matters: then one stands for all."""
        if any(probe.rule is not _check_path for probe in checks.probes):
            return True
        # An index is digits, so places that differ in more than their digits differ at every index.
        variables = self.batch.variables | {INDEX: "0"}
        shapes = [re.sub(r"\d", "", str(probe.rule(probe.form % variables))) for probe in checks.deliveries]
        return any(".." in probe.form for probe in checks.deliveries) or any(
            is_within(one, other) for i, one in enumerate(shapes) for j, other in enumerate(shapes) if i != j
        )


def _executor_rules(
    executor: dict[str, Json], where: str, complain: Complain
) -> Iterator[tuple[str, str, Rule]]:
    if not executor.get("command"):
        complain(f"{where}.command", "is missing")
    for field in ("stdin", "stdout", "stderr", "workdir"):
        if field in executor and (field, executor[field]) != ("workdir", "/"):
            yield f"{where}.{field}", executor[field], _check_path
    for name in executor.get("env", ()):
        yield f"{where}.env", name, _check_name


def _check_wildcards(output: dict[str, str], where: str, complain: Complain) -> None:
    path = output["path"]
    if "path_prefix" not in output:
        complain(
            f"{where}.path_prefix", f"is needed, since {path!r} has a wildcard; it is cut from each match"
        )
    elif not _form(path).startswith(_form(output["path_prefix"])):
        complain(f"{where}.path_prefix", f"must be the start of {path!r}")
    if has_wildcard(path.lstrip("/").partition("/")[0]):
        complain(f"{where}.path", "may have wildcards only inside a folder, such as /out/*.txt")


def _matches_many(output: dict[str, str]) -> bool:
    """With no path_prefix, `?` and `[` are taken for part of a name."""
    path = output.get("path", "")
    return has_wildcard(path) if "path_prefix" in output else "*" in path


def _unless_empty(rule: Rule, text: str) -> object:
    return text and rule(text)


def _form(text: str) -> str:
    parts = PLACEHOLDER.split(text)
    return "".join(
        f"%({part})s" if position % 2 else part.replace("%", "%%") for position, part in enumerate(parts)
    )


def _apply(rule: Rule, text: str, field: str, complain: Complain) -> object:
    try:
        return rule(text)
    except ValueError as error:
        complain(field, str(error))
        return None
