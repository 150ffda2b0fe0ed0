"""The files of a job's workflow, from a folder or a URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from hpcwdl.model import Json
from hpcwdl.readers.paths import PathResolver
from hpcwdl.store.files import write_atomically
from hpcwdl.tes.places import has_parent_step, join, locate
from hpcwdl.tibanna.schema import Args, FieldError, Language, as_list
from hpcwdl.transfer.fetch import read_url
from hpcwdl.transfer.urls import TransferError, is_url


class WorkflowFiles(NamedTuple):
    """The language of a job's workflow, and where its files are."""

    language: Language
    folder: str  # a local path or a URL
    names: tuple[str, ...]  # the main file first

    def place(self, name: str) -> str:
        if not self.folder.startswith("http"):
            return join(self.folder, name)
        folder, mark, query = self.folder.partition("?")
        return join(folder, quote(name)) + mark + query

    def field(self, name: str) -> str:
        return f"args.{self.language}_{'main_filename' if name == self.names[0] else 'child_filenames'}"

    def read(self, name: str) -> bytes:
        try:
            return read_url(self.place(name))
        except TransferError as error:
            raise FieldError(self.field(name), str(error)) from None

    def copy_to(self, folder: str) -> None:
        for name in self.names:
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            write_atomically(f"{folder}/{name}", self.read(name))


def find_workflow(args: Args, language: Language, file: Path, buckets: Mapping[str, str]) -> WorkflowFiles:
    """Where a job's workflow is. Nothing is fetched. Raises FieldError."""

    def given(name: str) -> Json:
        return getattr(args, f"{language}_{name}")

    if not given("main_filename"):
        hint = "; or set args.language" * (args.language is None)
        raise FieldError(f"args.{language}_main_filename", f"is missing{hint}")
    field = "directory_local" if given("directory_local") else "directory_url"
    if not given(field):
        raise FieldError(
            f"args.{language}_directory_url", f"is missing; give it or {language}_directory_local"
        )
    try:
        folder = locate(given(field), buckets)
        if not is_url(folder):
            # The main file decides, since a folder such as "." is both here and beside the description.
            main = PathResolver(file).resolve(join(folder, given("main_filename")))
            folder = main.removesuffix(os.path.normpath(given("main_filename")).lstrip("/"))
    except ValueError as error:
        raise FieldError(f"args.{language}_{field}", str(error)) from None
    names = dict.fromkeys(filter(None, [given("main_filename"), *as_list(given("child_filenames"))]))
    workflow = WorkflowFiles(language, folder, tuple(names))
    for name in names:
        if has_parent_step(name) or name.startswith("/") or "\0" in name:
            raise FieldError(workflow.field(name), f"{name!r} would not stay inside the workflow's folder")
        if not is_url(folder) and not os.path.isfile(workflow.place(name)):
            raise FieldError(workflow.field(name), f"{workflow.place(name)} does not exist")
    return workflow
