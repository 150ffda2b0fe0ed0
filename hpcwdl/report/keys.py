"""Shards' keys as users type them: in full, without the workflow's name, or only an index or a label."""

import re
from collections.abc import Collection, Sequence
from itertools import chain, islice

from msgspec import Struct

from hpcwdl.errors import BadInput, ErrorType, did_you_mean
from hpcwdl.model import Shard
from hpcwdl.report.error_json import failures_in_order
from hpcwdl.report.safe_text import show_labels
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import newest_first
from hpcwdl.store.info import read_info
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.units import parse_ranges, show_ranges

LABEL_PREFIX = "label="  # for a label that could be taken for an index or a call
INDEX = re.compile(r"\[(\d{1,18})\]")
_CALLS_NAMED = 8
_LABELS_COMPARED = 2000


def split_key(key: str) -> tuple[str, tuple[int, ...]]:
    """The call and the indexes."""
    return INDEX.sub("", key), tuple(map(int, INDEX.findall(key)))


class Selection(Struct, frozen=True):
    """The shards that a key typed by the user stands for."""

    calls: frozenset[str] | None = None  # None is any
    index: tuple[int, ...] = ()  # the leading indexes
    keys: frozenset[str] | None = None  # those of a label

    def matches(self, key: str) -> bool:
        if self.keys is not None and key not in self.keys:
            return False
        call, index = split_key(key)
        return (self.calls is None or call in self.calls) and (index or (0,))[: len(self.index)] == self.index

    def search_text(self) -> str:
        """A text that all the selected keys contain, to search for. A key with no index is index 0."""
        if self.keys and len(firsts := {split_key(key)[1][:1] for key in self.keys}) == 1:
            return "".join(f"[{first}]" for first in firsts.pop())
        if any(self.index):
            return f"[{max(self.index)}]"
        return next(iter(self.calls)).rpartition(".")[2] if self.calls and len(self.calls) == 1 else ""

    def failures(self, state: RunState) -> list[Failed]:
        """The selected shards that have failed. Those that were only cancelled come last."""
        matching = (failed for failed in failures_in_order(state) if self.matches(failed.shard.key))
        return sorted(matching, key=lambda failed: failed.failure.error_type is ErrorType.CANCELLED)


def select(typed: str | None, run: RunFolder, state: RunState) -> Selection:
    """The shards that the user means. A call's name or an index wins over a label spelt the same."""
    if not typed:
        return Selection()
    calls = dict.fromkeys([*state.calls, *read_info(run).totals])
    call, index = split_key(f"[{typed}]" if typed.isdecimal() and typed not in calls else typed)
    calls_named = _calls_named(call, calls)
    if calls_named or (not call and (not typed.isdecimal() or _is_index(typed, run, state))):
        return Selection(frozenset(calls_named) or None, index)
    if keys := _labelled(typed, run, state) or _labelled(typed.removeprefix(LABEL_PREFIX), run, state):
        return Selection(keys=keys)
    if not call:
        return Selection(None, index)
    if (parts := re.fullmatch(r"([^\[]+)\[(.+)\]", typed)) and (calls_named := _calls_named(parts[1], calls)):
        if keys := _labelled(parts[2], run, state):
            return Selection(frozenset(calls_named), keys=keys)
        raise BadInput(f"the run has no label {parts[2]!r} so far; `hpcwdl trace` lists its shards")
    names = list(calls)
    labels = {each.label for each in islice(newest_first(run, ""), _LABELS_COMPARED)}
    listed = ", ".join(names[:_CALLS_NAMED]) + ", ..." * (len(names) > _CALLS_NAMED)
    near = did_you_mean(call, [*names, *(name.rpartition(".")[2] for name in names), *labels])
    what = "call or label" if any(labels) else "call"
    raise BadInput(f"the run has no {what} {call!r}{near or f'; so far it has: {listed or None}'}")


def _calls_named(name: str, calls: Collection[str]) -> list[str]:
    return [name] if name in calls else [known for known in calls if name and known.endswith(f".{name}")]


def _is_index(typed: str, run: RunFolder, state: RunState) -> bool:
    """Whether a number is an index of the run. Labels are often numbers too, such as 007 or 20417."""
    keys = chain(state.open, state.failed, (each.key for each in newest_first(run, f"[{typed}]")))
    return typed == str(int(typed)) and (
        typed == "0" or any(split_key(key)[1][:1] == (int(typed),) for key in keys)
    )


def _labelled(label: str, run: RunFolder, state: RunState) -> frozenset[str]:
    if not label:
        return frozenset()
    failed = (key for key, each in state.failed.items() if each.shard.label == label)
    return frozenset([*failed, *(each.key for each in newest_first(run, label) if each.label == label)])


def choose_failed(typed: str | Sequence[str], failed: list[Shard]) -> list[Shard]:
    """The failed shards that `resubmit --only` names by first index, range, label or key."""
    by_name: dict[str, list[Shard]] = {}
    for shard in failed:
        for name in (shard.key, *((shard.label, LABEL_PREFIX + shard.label) if shard.label else ())):
            by_name.setdefault(name, []).append(shard)
    words = ([typed] if typed in by_name else typed.split(",")) if isinstance(typed, str) else typed
    chosen, unknown = set(), []
    for word in (str(word).strip() for word in words):
        try:
            spans = parse_ranges(word)
        except ValueError:
            spans = []
        named = by_name.get(word, [])
        indexed = [shard for shard in failed if any(i in span for i in shard.index[:1] for span in spans)]
        chosen |= {
            shard.key
            for shard in (named if named and word.startswith("0") and word != "0" else indexed or named)
        }
        unknown += [word] * (not (spans or named))
    if unknown or not chosen:
        indexes = show_ranges(index for shard in failed for index in shard.index[:1])
        labels = show_labels(shard.label for shard in failed)
        what = f"no shard of {unknown[0]!r}" if unknown else "none of these"
        raise BadInput(
            f"--only: {what} has failed; the failed indexes are: {indexes or 'none'}"
            + f" ({labels})" * bool(labels)
        )
    return [shard for shard in failed if shard.key in chosen]
