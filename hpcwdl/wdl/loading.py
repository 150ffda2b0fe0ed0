"""Reading a WDL document with its imports, from where they were written or from a run's copies."""

import os
from pathlib import Path
from urllib.parse import urljoin

from hpcwdl.errors import BadInput
from hpcwdl.readers.text import decode, read_text
from hpcwdl.transfer.urls import TransferError, is_url, local_path, redact
from hpcwdl.wdl.compiler import Compiled, Compiler
from hpcwdl.wdl.language.checking import Tree, typecheck, where
from hpcwdl.wdl.language.parser import parse
from hpcwdl.wdl.program import Program, Source, Task, Workflow

MAX_DOCUMENTS = 1000
MAX_CHARACTERS = 5_000_000


class Loader:
    """Loads one program. `sources` then holds its documents, the main one first."""

    def __init__(self, copy: str = "") -> None:
        self.copy = copy  # the folder of run.documents that the tasks' ids name
        self.sources: list[Source] = []
        self.texts: list[str] = []
        self._numbers: dict[str, int] = {}
        self._documents: dict[int, Tree.Document | None] = {}  # None while its imports are loading
        self._compiled: Compiled = {}

    def load(self, file: Path | str) -> Program:
        self._read(str(file))
        return self._program()

    def reload(self, sources: list[Source], texts: list[str]) -> Program:
        self.sources, self.texts = sources, texts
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

    def _read(self, location: str) -> int:
        identity = location if is_url(location) else os.path.abspath(location)
        if identity not in self._numbers:
            text = _download(location) if is_url(location) else read_text(Path(location))
            name = redact(location) if is_url(location) else location
            if len(text) > MAX_CHARACTERS or len(self.sources) >= MAX_DOCUMENTS:
                limits = f"{MAX_DOCUMENTS:,} documents of {MAX_CHARACTERS:,} characters each"
                raise BadInput(f"{name}: a WDL program may have at most {limits}")
            self._numbers[identity] = len(self.sources)
            self.sources.append(Source(name, "" if is_url(location) else os.path.dirname(identity)))
            self.texts.append(text)
        return self._numbers[identity]

    def _import(self, importer: int, entry: Tree.DocImport) -> Tree.Document:
        imports = self.sources[importer].imports
        if entry.namespace not in imports:
            try:
                imports[entry.namespace] = self._read(self._location(importer, entry.uri))
            except (BadInput, TransferError) as error:
                raise BadInput(f"{where(entry.pos)}: cannot import: {error}") from None
        number = imports[entry.namespace]
        if number in self._documents and self._documents[number] is None:
            raise BadInput(
                f"{where(entry.pos)}: {self.sources[number].name} imports itself through this import"
            )
        return self._document(number)

    def _location(self, importer: int, uri: str) -> str:
        uri = local_path(uri) or uri
        source = self.sources[importer]
        if not uri.isprintable():
            raise BadInput(f"{uri!r} is not a path or a URL")
        if is_url(uri):
            return uri
        if not source.folder:
            return urljoin(next(url for url, number in self._numbers.items() if number == importer), uri)
        # Cromwell looks beside the main document too, and in the current folder.
        folders = [os.path.dirname(source.name), os.path.dirname(self.sources[0].name), ""]
        candidates = [_tidy(os.path.join(folder, uri)) for folder in folders]
        return next(filter(os.path.isfile, candidates), candidates[0])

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


def _tidy(path: str) -> str:
    """Without `..`, unless a link makes that another file."""
    short = os.path.normpath(path)
    return short if os.path.realpath(short) == os.path.realpath(path) else os.path.realpath(path)


def _download(url: str) -> str:
    from hpcwdl.transfer.fetch import read_url

    return decode(read_url(url), redact(url))
