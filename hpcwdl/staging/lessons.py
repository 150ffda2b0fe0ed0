"""Trying a shard again with other staging, and letting the rest of its call start that way."""

import os
from collections.abc import Mapping
from contextlib import suppress

from hpcwdl.attempt import Attempt
from hpcwdl.containers.scratch import remove
from hpcwdl.staging.effects import Effect
from hpcwdl.store.files import Damaged, publish_record, read_record
from hpcwdl.store.folder import RunFolder, plain_name

_MOST_TRIES = 5
_KEPT = ("written", "downloads")  # which the command did not fill


class Lessons:
    """What a call's commands have turned out to do to their files, by keys that its runner chooses."""

    def __init__(self, run: RunFolder, attempt: Attempt) -> None:
        self._attempt = attempt
        self._file = f"{run.state}/learnt/{plain_name(attempt.shard.call)}.json"
        self._is_trial = not attempt.folder.path.startswith(f"{run.calls}/")
        self._known: dict[str, int] | None = None
        self._tries = 1

    def __getitem__(self, key: str) -> Effect:
        return Effect(self._load().get(key, 0))

    def items(self) -> list[tuple[str, Effect]]:
        return [(key, Effect(effect)) for key, effect in self._load().items()]

    def start_over(self, found: Mapping[str, Effect]) -> bool:
        """If any of this is new, note it and clear the shard's folder for another try."""
        new = {key: int(self[key] | effect) for key, effect in found.items() if effect not in self[key]}
        if not new or self._tries >= _MOST_TRIES:
            return False
        self._load().update(new)
        folder = self._attempt.folder
        for entry in list(os.scandir(folder.path)):
            if entry.path in (folder.stdout, folder.stderr):
                mode = entry.stat().st_mode & 0o777
                os.rename(entry.path, f"{entry.path}.{self._tries}")
                os.close(os.open(entry.path, os.O_CREAT, mode))
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _KEPT:
                remove(entry.path)
        os.makedirs(folder.work, exist_ok=True)
        self._attempt.start_over()
        self._tries += 1
        return True

    def keep(self) -> None:
        """Call this when the command has succeeded. If another try was needed, the call's shards are told."""
        if self._tries > 1 and not self._is_trial:
            with suppress(OSError):  # they can find out for themselves
                os.makedirs(os.path.dirname(self._file), exist_ok=True)
                publish_record(self._file, self._read() | self._load())

    def _load(self) -> dict[str, int]:
        if self._known is None:
            self._known = self._read()
        return self._known

    def _read(self) -> dict[str, int]:
        try:
            return read_record(self._file, dict[str, int])
        except (OSError, Damaged):
            return {}
