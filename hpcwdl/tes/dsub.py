"""The columns of dsub's task tables, such as `--env SAMPLE` and `--input BAM`."""

import posixpath
from collections.abc import Mapping, Sequence

from msgspec import Struct

from hpcwdl.errors import did_you_mean
from hpcwdl.tes.task import TesInput, TesOutput, TesTask
from hpcwdl.transfer.urls import redact

_FILE_FLAGS = ("--input", "--input-recursive", "--output", "--output-recursive")
_FLAGS = ("--env", "--label", *_FILE_FLAGS)


class FileColumn(Struct, frozen=True):
    """A column that names files. Its cell is a URL; its variable is the path where the task sees that URL."""

    name: str
    is_output: bool
    recursive: bool


def is_task_table(columns: Sequence[str]) -> bool:
    return any(column.startswith("--") for column in columns)


def read_header(columns: Sequence[str]) -> tuple[dict[str, str], list[FileColumn]]:
    """The variable of each column but the labels, and the columns that name files. Raises ValueError."""
    names: dict[str, str] = {}
    files: list[FileColumn] = []
    unnamed = {"INPUT": 0, "OUTPUT": 0}
    for column in columns:
        flag, _, name = column.partition(" ") if column.startswith("-") else ("--env", "", column)
        flag, name = flag.lower(), name.strip()
        if flag not in _FLAGS:
            raise ValueError(f"column {column!r} is not one of dsub's{did_you_mean(flag, _FLAGS)}")
        if flag == "--label":
            continue
        if flag in _FILE_FLAGS:
            direction = "OUTPUT" if flag.startswith("--output") else "INPUT"
            if not name:
                name = f"{direction}_{unnamed[direction]}"
                unnamed[direction] += 1
            files.append(FileColumn(name, direction == "OUTPUT", flag.endswith("-recursive")))
        if not (name.isidentifier() and name.isascii()):
            raise ValueError(f"column {column!r} needs a name of letters, digits and underscores")
        if name in names.values():
            raise ValueError(f"two columns set {name}; rename one")
        names[column] = name
    return names, files


def staged_path(column: FileColumn, url: str) -> str:
    """The path at which a task sees the file of a cell, as in dsub."""
    scheme, _, rest = redact(url).rpartition("://")
    parts = ["_dotdot_" if part == ".." else part for part in rest.split("/") if part not in ("", ".")]
    return "/".join(["/mnt/data", "output" if column.is_output else "input", scheme or "file", *parts])


def split_wildcard(url: str) -> tuple[str, str | None]:
    """The folder and the pattern of a URL whose last part has a `*`; else the URL and None."""
    folder, name = posixpath.split(url)
    return (folder or ".", name) if "*" in name else (url, None)


def add_files(task: TesTask, columns: Sequence[FileColumn], row: Mapping[str, str]) -> None:
    """Add the inputs and outputs that a row's cells name to its task."""
    for column in columns:
        if not row.get(column.name):
            continue
        path = staged_path(column, row[column.name])
        url, pattern = split_wildcard(row[column.name])
        folder = posixpath.dirname(path)
        if not column.is_output:
            task.inputs.append(TesInput(folder if pattern else path, url, pattern=pattern))
        elif column.recursive:  # dsub lets rows share a folder, so this is every file in it
            task.outputs += [TesOutput(f"{path}/{names}", url, path_prefix=path) for names in ("*", ".*")]
        else:
            task.outputs.append(TesOutput(path, url, path_prefix=folder if pattern else None))
