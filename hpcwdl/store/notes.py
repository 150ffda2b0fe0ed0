"""Small facts that any host may learn of a run, each in a file in provenance/ that other users can read."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from hpcwdl import log
from hpcwdl.store.files import read_bytes, write_atomically
from hpcwdl.store.folder import RunFolder, plain_name

_SUBJECTS = ("time", "memory")


def note_path(run: RunFolder, kind: str, subject: str) -> str:
    return f"{run.provenance}/{kind}-{plain_name(subject)}"


def read_note(run: RunFolder, kind: str, subject: str) -> str | None:
    with suppress(FileNotFoundError):
        return os.fsdecode(read_bytes(note_path(run, kind, subject))).removesuffix("\n")
    return None


def write_note(run: RunFolder, kind: str, subject: str, text: str) -> None:
    with log.tolerating(f"note the {kind} of {subject}", OSError):
        os.makedirs(run.provenance, exist_ok=True)
        write_atomically(note_path(run, kind, subject), os.fsencode(text) + b"\n")


def remark_once(
    run: RunFolder, lines: Mapping[str, str], notify: Callable[[str], None], *, is_late: bool
) -> None:
    """Give each warning once a run. `lines` are by subject. `status` repeats those that are late."""
    for subject, line in lines.items():
        if read_note(run, "remark", subject) is None:
            write_note(run, "remark", subject, line if is_late else "")
            notify(line)


def late_remarks(run: RunFolder) -> list[str]:
    return [line for subject in _SUBJECTS if (line := read_note(run, "remark", subject))]
