"""Noticing that a document was edited after `submit` copied it, since `resubmit` runs the copy."""

import os
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from hpcwdl.model import Json
from hpcwdl.store.files import read_record, write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.stamps import content_digest, stamp
from hpcwdl.transfer.urls import redact

_READ_WHOLE_BYTES = 16 << 20
_FLAGS = {
    "containers": (False, "--no-container"),
    "fail_fast": (True, "--fail-fast"),
    "overwrite": (True, "--overwrite"),
}
_NOT_REPEATED = ("assignments", "dir", "notify", "reuse")


class SubmittedCommand(Struct):
    """How a run was submitted."""

    folder: str  # the current one
    arguments: list[str]
    files: dict[str, str]  # a digest of each file that the run has a copy of


def record_submission(
    run: RunFolder, files: list[str], inputs: Json, options: Mapping[str, Json], imported: Iterable[str]
) -> list[str]:
    """Record the command line and the digests of the files that were copied. Returns their paths."""
    arguments = [
        *files,
        *(f"{name}={_shown(value)}" for name, value in (options.get("assignments") or {}).items()),
    ]
    if not isinstance(options.get("rows"), str | os.PathLike | None):
        options = {**options, "rows": "YOUR_ROWS.json"}
    if isinstance(options.get("options"), Mapping):  # it may hold secrets
        options = {**options, "options": "YOUR_OPTIONS.json"}
    read = [*files, *imported, *(options.get(name) for name in ("rows", "partials", "options"))]
    if isinstance(inputs, dict):
        arguments += ["--inputs", "YOUR_INPUTS.json"]
    elif inputs:
        arguments += ["--inputs", os.fspath(inputs)]
        read.append(inputs)
    for name, value in options.items():
        if name in _FLAGS:
            arguments += [_FLAGS[name][1]] * (value is _FLAGS[name][0])
        elif name in ("once", "imports") and not isinstance(value, str | os.PathLike):
            arguments += [word for each in value or () for word in (f"--{name}", str(each))]
        elif name not in _NOT_REPEATED and value is not None:
            arguments += [f"--{name.replace('_', '-')}", str(value)]
    paths = [os.path.abspath(path) for path in read if path and os.path.isfile(path)]
    with suppress(UnicodeError):  # a name that JSON cannot hold; the notice is then given as for format 1
        write_record(
            run.submission, SubmittedCommand(os.getcwd(), arguments, {path: _digest(path) for path in paths})
        )
    return list(dict.fromkeys(paths))


def notice_of_edits(run: RunFolder, info: RunInfo) -> str | None:
    """A message that names the edited files and the command that would run them, if there are any."""
    try:
        submitted = read_record(run.submission, SubmittedCommand)
        edited = [
            path
            for path, before in submitted.files.items()
            if os.path.isfile(path) and _digest(path) != before
        ]
    except FileNotFoundError:  # format 1
        submitted = SubmittedCommand(os.getcwd(), [info.source, "YOUR_OTHER_ARGUMENTS"], {})
        newer = os.path.isfile(info.source) and os.path.getmtime(info.source) > os.path.getmtime(run.info)
        edited = [info.source] * newer
    if not edited:
        return None
    command = shlex.join(["hpcwdl", "submit", *submitted.arguments, "--reuse", run.path])
    go_there = f"cd {shlex.quote(submitted.folder)} && " * (submitted.folder != os.getcwd())
    return (
        f"{', '.join(edited)} {'has' if len(edited) == 1 else 'have'} been edited, but resubmit runs the "
        f"old copy in the run's folder. To run the new one and keep what has finished:\n  {go_there}{command}"
    )


def _shown(value: str) -> str:
    return value if "://" not in value or redact(value) == value else "YOUR_URL"


def _digest(path: str) -> str:
    return content_digest(path) if os.path.getsize(path) <= _READ_WHOLE_BYTES else str(stamp(path))
