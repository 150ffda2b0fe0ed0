"""Reading a WDL document with its imports, from where they were written or from a run's copies."""

from collections.abc import Sequence
from pathlib import Path

from hpcwdl.errors import BadInput, Problems
from hpcwdl.wdl.language import syntax
from hpcwdl.wdl.language.checker import CheckedDocument, check_document
from hpcwdl.wdl.language.diagnostics import Diagnostics
from hpcwdl.wdl.language.parser import parse
from hpcwdl.wdl.language.program import Program, tasks_called
from hpcwdl.wdl.meaning import meaning_of
from hpcwdl.wdl.sources import Documents, Source


class Loader:
    """Loads one program. `sources` then holds its documents, the main one first."""

    def __init__(self, copy: str = "", imports: Sequence[Path] = ()) -> None:
        """`imports` are the further folders and zips to import from."""
        self.copy = copy  # the folder of run.documents that the tasks' ids name
        self._read = Documents(imports)
        self._checked: dict[int, CheckedDocument | None] = {}  # None for one with a syntax error
        self._begun: set[int] = set()
        self._problems = Problems()

    @property
    def sources(self) -> list[Source]:
        return self._read.sources

    @property
    def texts(self) -> list[str]:
        return self._read.texts

    def load(self, file: Path | str) -> Program:
        """Raises BadInput, with the errors of all its documents."""
        self._read.read_main(file)
        return self._program()

    def reload(self, sources: list[Source], texts: list[str]) -> Program:
        self._read.restore(sources, texts)
        return self._program()

    def _program(self) -> Program:
        main = self._document(0)
        for task in tasks_called(main.workflow) if main and main.workflow else ():
            for error in task.errors_if_run:
                self._problems.add(error)
        self._problems.raise_any()
        assert main
        tasks = [task for each in self._checked.values() if each for task in each.tasks.values()]
        for task in tasks:
            task.meaning = meaning_of(task)
        return Program(
            self.sources[0].name, main.version, main.workflow, main.tasks, {t.id: t for t in tasks}
        )

    def _document(self, number: int) -> CheckedDocument | None:
        if number not in self._begun:
            self._begun.add(number)
            source, text = self.sources[number], self.texts[number]
            errors, checked = Diagnostics(source.name, text), None
            try:
                node = parse(text)
            except syntax.Malformed as error:
                errors.add(error.at, str(error))
            else:
                imports = self._imports(number, node.imports, errors)
                checked = check_document(node, imports, errors, source.folder, f"{self.copy}:{number}:")
            self._checked[number] = checked
            errors.report(self._problems)
        return self._checked[number]

    def _imports(
        self, importer: int, entries: list[syntax.ImportNode], errors: Diagnostics
    ) -> dict[str, CheckedDocument | None]:
        found: dict[str, CheckedDocument | None] = {}
        uris: dict[str, str] = {}
        for entry in entries:
            if uris.setdefault(entry.namespace, entry.uri) != entry.uri:
                errors.add(entry.at, f"another import is named {entry.namespace}; add `as` and another name")
                continue
            found[entry.namespace] = None
            try:
                number = self._read.imported(importer, entry.namespace, entry.uri)
            except BadInput as error:
                errors.add(entry.at, str(error))
                continue
            if number in self._begun and number not in self._checked:
                errors.add(entry.at, f"{self.sources[number].name} imports itself through this import")
            else:
                found[entry.namespace] = self._document(number)
        return found
