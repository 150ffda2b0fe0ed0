"""Reading a WDL document with its imports, from where they were written or from a run's copies."""

from collections.abc import Sequence
from pathlib import Path

from hpcwdl.errors import BadInput
from hpcwdl.wdl.compiler import Compiled, Compiler
from hpcwdl.wdl.language.checking import Tree, typecheck, where
from hpcwdl.wdl.language.parser import parse
from hpcwdl.wdl.program import Program, Task, Workflow
from hpcwdl.wdl.sources import Documents, Source


class Loader:
    """Loads one program. `sources` then holds its documents, the main one first."""

    def __init__(self, copy: str = "", imports: Sequence[Path] = ()) -> None:
        """`imports` are the further folders and zips to import from."""
        self.copy = copy  # the folder of run.documents that the tasks' ids name
        self._read = Documents(imports)
        self._documents: dict[int, Tree.Document | None] = {}  # None while its imports are loading
        self._compiled: Compiled = {}

    @property
    def sources(self) -> list[Source]:
        return self._read.sources

    @property
    def texts(self) -> list[str]:
        return self._read.texts

    def load(self, file: Path | str) -> Program:
        self._read.read_main(file)
        return self._program()

    def reload(self, sources: list[Source], texts: list[str]) -> Program:
        self._read.restore(sources, texts)
        return self._program()

    def _program(self) -> Program:
        try:
            main = self._document(0)
        except RecursionError:
            raise BadInput(
                f"{self.sources[0].name}: it has too many names in one scope, or nests too deeply"
            ) from None
        tasks = [each for each in self._compiled.values() if isinstance(each, Task)]
        workflow = self._compiled.get(id(main.workflow))
        return Program(
            name=self.sources[0].name,
            version=main.effective_wdl_version,
            workflow=workflow if isinstance(workflow, Workflow) else None,
            tasks={task.name: task for task in tasks if task.id == self._task_id(0, task.name)},
            all_tasks={task.id: task for task in tasks},
        )

    def _task_id(self, number: int, name: str) -> str:
        return f"{self.copy}:{number}:{name}"

    def _import(self, importer: int, entry: Tree.DocImport) -> Tree.Document:
        try:
            number = self._read.imported(importer, entry.namespace, entry.uri)
        except BadInput as error:
            raise BadInput(f"{where(entry.pos)}: {error}") from None
        if number in self._documents and self._documents[number] is None:
            raise BadInput(
                f"{where(entry.pos)}: {self.sources[number].name} imports itself through this import"
            )
        return self._document(number)

    def _document(self, number: int) -> Tree.Document:
        if document := self._documents.get(number):
            return document
        source = self.sources[number]
        self._documents[number] = None
        document = parse(self.texts[number], source.name)
        document.imports = [entry._replace(doc=self._import(number, entry)) for entry in document.imports]
        typecheck(document)
        compiler = Compiler(document, source.folder, self._compiled)
        for task in document.tasks:
            compiler.task(task, self._task_id(number, task.name))
        if document.workflow:
            compiler.workflow(document.workflow)
        self._documents[number] = document
        return document
