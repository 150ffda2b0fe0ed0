"""Shards' keys as users type them: in full, without the workflow's name, or only an index."""

import re

from msgspec import Struct

from hpcwdl.errors import BadInput, ErrorType, did_you_mean
from hpcwdl.report.error_json import failures_in_order
from hpcwdl.store.info import RunInfo
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState

_INDEX = re.compile(r"\[(\d{1,18})\]")
_CALLS_NAMED = 8


def split_key(key: str) -> tuple[str, tuple[int, ...]]:
    """The call and the indexes."""
    return _INDEX.sub("", key), tuple(map(int, _INDEX.findall(key)))


class Selection(Struct, frozen=True):
    """The shards that a key typed by the user stands for."""

    calls: frozenset[str] | None = None  # None is any
    index: tuple[int, ...] = ()  # the leading indexes

    def holds(self, key: str) -> bool:
        call, index = split_key(key)
        return (self.calls is None or call in self.calls) and (index or (0,))[: len(self.index)] == self.index

    def telling_text(self) -> str:
        """What all of its keys contain. A key with no index counts as index 0."""
        if any(self.index):
            return f"[{max(self.index)}]"
        return next(iter(self.calls)).rpartition(".")[2] if self.calls and len(self.calls) == 1 else ""

    def failures(self, state: RunState) -> list[Failed]:
        """Those that were only cancelled come last."""
        held = (failed for failed in failures_in_order(state) if self.holds(failed.shard.key))
        return sorted(held, key=lambda failed: failed.failure.error_type is ErrorType.CANCELLED)


def select(typed: str | None, info: RunInfo, state: RunState) -> Selection:
    if not typed:
        return Selection()
    calls = dict.fromkeys([*state.calls, *info.totals])
    call, index = split_key(f"[{typed}]" if typed.isdecimal() and typed not in calls else typed)
    if not call:
        return Selection(None, index)
    matches = [call] if call in calls else [known for known in calls if known.endswith(f".{call}")]
    if not matches:
        names = list(calls)
        listed = ", ".join(names[:_CALLS_NAMED]) + ", ..." * (len(names) > _CALLS_NAMED)
        near = did_you_mean(call, names + [name.rpartition(".")[2] for name in names])
        raise BadInput(f"the run has no call {call!r}{near or f'; so far it has: {listed or None}'}")
    return Selection(frozenset(matches), index)
