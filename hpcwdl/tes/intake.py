"""One pass over a batch's rows, which checks each and hands it on to be stored."""

from collections.abc import Callable
from itertools import groupby, islice

from hpcwdl.errors import PROBLEMS_SHOWN, BadInput, Problems
from hpcwdl.frontend import Notify
from hpcwdl.model import Json
from hpcwdl.readers.paths import PathResolver
from hpcwdl.tes.checks import Checker, TemplateChecks
from hpcwdl.tes.reading import GivenBatch, read_variables
from hpcwdl.tes.reserved import RESERVED, is_placed, is_read_by_command
from hpcwdl.tes.schema import read_task
from hpcwdl.tes.template import INDEX, PLACEHOLDER, merge, substitute, variables_of
from hpcwdl.transfer.urls import redact

Keep = Callable[[dict[str, Json]], object]


class Intake:
    """Checks a batch's rows one by one, and hands each on to be stored."""

    def __init__(self, source: GivenBatch, *, inputs_exist: bool) -> None:
        self.source = source
        self.batch = source.batch
        resolvers = [PathResolver(file) for file in dict.fromkeys((source.row_file, source.file))]
        self.checker = Checker(self.batch, resolvers if inputs_exist else None)
        self.problems = Problems()
        self.images: dict[str, None] = {}
        self._number: int | None = None  # of the row being checked
        self._reserved: set[str] = set()  # such names that rows have had so far

    def run(self, keep: Keep, notify: Notify) -> None:
        """Raises BadInput, naming every bad row."""
        if self.batch.form == "partials":
            self._partials(keep)
        else:
            checks = self.checker.take_apart(self.batch.template, self._complain)
            self.problems.raise_any()
            if self.batch.form == "vars":
                self._vars(checks, keep)
            elif not self.source.awaits_rows:
                self._repeat(checks)
        if not (self.batch.count or self.problems.count):
            raise BadInput(f"{self.source.row_file}: there are no rows, so there is nothing to run")
        self._refuse_clashes()
        self.problems.raise_any()
        for note in self.checker.notes:
            notify(f"{self.source.file}: {note}")

    def _complain(self, field: str, problem: str) -> None:
        row = self.source.file if self._number is None else self.source.place(self._number)
        self.problems.add(f"{row}: {field}: {problem}" if field else f"{row}: {problem}")

    def _repeat(self, checks: TemplateChecks) -> None:
        bound_to_clash = any(f"%({INDEX})s" not in probe.form for probe in checks.deliveries)
        for index, _ in islice(self.source.rows, 2 if bound_to_clash else None):
            self._number = index
            variables = variables_of(self.batch, index, {})
            self.checker.check_row(checks, index, variables, self._complain)
            if self.problems.count >= (PROBLEMS_SHOWN if index else 1):
                break
            if index == 0:
                self._note_images(self.batch.template, variables)
                if not (bound_to_clash or self.checker.needs_every_index(checks)):
                    break

    def _vars(self, checks: TemplateChecks, keep: Keep) -> None:
        batch, checker, complain = self.batch, self.checker, self._complain
        images_vary = any(PLACEHOLDER.search(entry.get("image", "")) for entry in batch.template["executors"])
        for index, (number, given) in enumerate(self.source.rows):
            self._number = number
            try:
                row = read_variables(given)
            except ValueError as error:
                complain("", str(error))
                continue
            variables = variables_of(batch, index, row)
            checker.check_row(checks, index, variables, complain)
            checker.check_files(index, row, complain)
            if not RESERVED.isdisjoint(row):
                self._check_reserved(row)
            if images_vary or not index:
                self._note_images(batch.template, variables)
            self._count(row, keep)

    def _check_reserved(self, row: dict[str, str]) -> None:
        """A row's PATH or HOME is data. Where a command may expect it in the environment, do not guess."""
        for name in sorted(RESERVED.intersection(row) - self._reserved):
            self._reserved.add(name)
            if is_placed(name, self.batch.template):
                continue
            advice = f'to set it, give the executor env: {{"{name}": "{{% {name} %}}"}}'
            if is_read_by_command(name, self.batch.template):
                problem = f"${name} could mean the system's or the column {name}"
                self.problems.add(f"{self.source.file}: {problem}; rename the column, or {advice}")
            else:
                self.checker.note(f"the column {name} stays out of the environment; {advice}")

    def _partials(self, keep: Keep) -> None:
        for index, given in self.source.rows:
            self._number = index
            before = self.problems.count
            partial = read_task(given, "", self._complain)
            if self.problems.count == before:
                template = merge(self.batch.template, partial)
                variables = self.batch.variables | {INDEX: str(index)}
                checks = self.checker.take_apart(template, self._complain)
                self.checker.check_row(checks, index, variables, self._complain)
                self._note_images(template, variables)
            self._count(partial, keep)

    def _count(self, row: dict[str, Json], keep: Keep) -> None:
        self.batch.count += 1
        keep(row)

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
            self.problems.add(f"{self.source.file}: {clash.field}: {problem}")
