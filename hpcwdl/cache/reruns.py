"""Tells why shards run although they have a result: a line each in reuse.log, and a summary to the user."""

from collections import Counter

from hpcwdl.frontend import Notify
from hpcwdl.store.folder import RunFolder

_REASONS_TOLD = 5


class Reruns:
    """The reasons that have yet to be told."""

    def __init__(self, run: RunFolder, notify: Notify) -> None:
        self._run, self._notify = run, notify
        self._lines: list[str] = []
        self._withdrawn: Counter[str] = Counter()

    def note(self, key: str, reason: str, summary: str | None = None) -> None:
        """A shard that had finished in this run has a `summary`, by which it is counted."""
        self._lines.append(f"{key} runs again: {reason}\n")
        if summary:
            self._withdrawn[summary] += 1

    def report(self) -> None:
        told = self._withdrawn.most_common(_REASONS_TOLD)
        if rest := self._withdrawn.total() - sum(count for _, count in told):
            told.append((f"{self._run.reuse_log} has the reason for each", rest))
        for summary, count in told:
            self._notify(f"{count:,} finished shard{' runs' if count == 1 else 's run'} again: {summary}")
        if self._lines:
            with open(self._run.reuse_log, "a", encoding="utf-8", errors="replace") as stream:
                stream.writelines(self._lines)
        self._lines, self._withdrawn = [], Counter()
