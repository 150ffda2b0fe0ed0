"""Warnings that a run gives once, whichever process first has cause for them."""

from collections.abc import Callable, Mapping

from hpcwdl.store.folder import RunFolder
from hpcwdl.store.notes import read_note, write_note

_SUBJECTS = ("time", "memory")


def remark_once(
    run: RunFolder, lines: Mapping[str, str], notify: Callable[[str], None], *, is_late: bool
) -> None:
    """`lines` are by subject. A late one may find nobody watching, so `status` repeats it."""
    for subject, line in lines.items():
        if read_note(run, "remark", subject) is None:
            write_note(run, "remark", subject, line if is_late else "")
            notify(line)


def late_remarks(run: RunFolder) -> list[str]:
    return [line for subject in _SUBJECTS if (line := read_note(run, "remark", subject))]
