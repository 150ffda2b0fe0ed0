"""Failures grouped by cause, at a cost that does not grow with the number of logs."""

import re
from collections.abc import Sequence

from msgspec import Struct

from hpcwdl.report.error_json import LOG_TAIL_BYTES, failures_in_order
from hpcwdl.report.keys import INDEX, split_key
from hpcwdl.report.safe_text import last_lines, show_labels
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.units import show_ranges

LOGS_COMPARED = 200  # in each group
_INDEXES_WIDTH = 120
# Paths, quoted values and words with a digit in them.
_SHARD_SPECIFIC = re.compile(r"""(?<!\S)[^\s/]*/\S*|'[^']*'|"[^"]*"|(?<![\w.-])[A-Za-z_.-]*\d[\w.-]*""")


class FailureGroup(Struct):
    """The shards of one call that failed in the same way."""

    call: str
    error_type: str
    members: list[Failed]


def group_failures(state: RunState) -> list[FailureGroup]:
    """The failures by cause, the largest group first. Cancellations are a consequence and come last."""
    groups: dict[tuple[str, str, int, str], FailureGroup] = {}
    for failed in failures_in_order(state):
        kind = failed.shown_type
        code = failed.finished.return_code if failed.finished else -1
        key = (failed.shard.call, kind, code, _generalised(failed.failure.reason, failed))
        groups.setdefault(key, FailureGroup(failed.shard.call, kind, [])).members.append(failed)
    return sorted(groups.values(), key=lambda group: (group.error_type == "Cancelled", -len(group.members)))


def _generalised(message: str, failed: Failed) -> str:
    """The message with # in place of what differs from shard to shard, such as paths and numbers."""
    message = _SHARD_SPECIFIC.sub("#", message[:1000])
    own = {value for value in failed.shard.inputs.values() if isinstance(value, str)}
    return re.sub(r"[\w-]+", lambda word: "#" if word[0] in own else word[0], message) if own else message


def log_tail(run: RunFolder, failed: Failed, stream: str, lines: int) -> list[str]:
    if failed.folder is None:
        return []
    return last_lines(read_tail(getattr(run.shard(failed.folder), stream), LOG_TAIL_BYTES), lines)


def split_by_stderr(run: RunFolder, group: FailureGroup) -> list[list[Failed]]:
    """A group's first members, split by the last line of their stderr, the commonest first."""
    kinds: dict[str, list[Failed]] = {}
    for failed in group.members[:LOGS_COMPARED]:
        kinds.setdefault(_generalised("".join(log_tail(run, failed, "stderr", 1)), failed), []).append(failed)
    return sorted(kinds.values(), key=len, reverse=True)


def show_shards(members: Sequence[Failed]) -> str:
    """The shards' keys with ranges, like wf.align[3,7-9] or wf[0].align[1-4], and then their labels."""
    text = members[0].shard.key if len(members) == 1 else _show_keys([failed.shard.key for failed in members])
    if len(text) > _INDEXES_WIDTH and (kept := text[:_INDEXES_WIDTH].rpartition(",")[0]):
        text = kept + (",...]" if kept.count("[") > kept.count("]") else ", ...")
    labels = show_labels(failed.shard.label for failed in members)
    return f"{text} ({labels})" if labels else text


def _show_keys(keys: list[str]) -> str:
    names = INDEX.split(keys[0])[::2]  # before, between and after the indexes
    inner: dict[tuple[int, ...], list[int]] = {}
    for _, index in map(split_key, keys):
        inner.setdefault(index[:-1], []).extend(index[-1:])
    # Neighbouring outer indexes with the same inner ones are named together.
    outer: dict[tuple[tuple[int, ...], str], list[int]] = {}
    for prefix, last in inner.items():
        outer.setdefault((prefix[:-1], show_ranges(last)), []).extend(prefix[-1:])
    spelt = []
    for (start, lasts), middle in outer.items():
        indexes = [f"[{part}]" for part in (*start, show_ranges(middle), lasts) if part != ""]
        spelt.append("".join(index + name for index, name in zip(indexes, names[1:], strict=False)))
    return names[0] + (f", {names[0]}" if any(names[1:]) else ", ").join(spelt)
