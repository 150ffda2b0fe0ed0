"""Failures grouped by cause, at a cost that does not grow with the number of logs."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from hpcwdl.report.error_json import LOG_TAIL_BYTES, failures_in_order
from hpcwdl.report.safe_text import last_lines
from hpcwdl.store.files import read_tail
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.units import show_ranges

LOGS_COMPARED = 200  # in each group
_INDEXES_WIDTH = 120
# Paths, quoted values and words with a digit in them.
_PARTICULAR = re.compile(r"""(?<!\S)[^\s/]*/\S*|'[^']*'|"[^"]*"|(?<![\w.-])[A-Za-z_.-]*\d[\w.-]*""")


class FailureGroup(Struct):
    """The shards of one call that failed in the same way."""

    call: str
    error_type: str
    members: list[Failed]


def group_failures(state: RunState) -> list[FailureGroup]:
    """The largest first, but for cancellations, which are a consequence and come last."""
    groups: dict[tuple[str, str, int, str], FailureGroup] = {}
    for failed in failures_in_order(state):
        kind = failed.label or failed.failure.error_type.value
        code = failed.finished.return_code if failed.finished else -1
        key = (failed.shard.call, kind, code, _gist(failed.failure.reason, failed))
        groups.setdefault(key, FailureGroup(failed.shard.call, kind, [])).members.append(failed)
    return sorted(groups.values(), key=lambda group: (group.error_type == "Cancelled", -len(group.members)))


def _gist(message: str, failed: Failed) -> str:
    """The message without what sets one shard's apart from another's."""
    message = _PARTICULAR.sub("#", message[:1000])
    own = {value for value in failed.shard.inputs.values() if isinstance(value, str)}
    return re.sub(r"[\w-]+", lambda word: "#" if word[0] in own else word[0], message) if own else message


def log_tail(run: RunFolder, failed: Failed, stream: str, lines: int) -> list[str]:
    if failed.folder is None:
        return []
    return last_lines(read_tail(getattr(run.shard(failed.folder), stream), LOG_TAIL_BYTES), lines)


def by_last_words(run: RunFolder, group: FailureGroup) -> list[list[Failed]]:
    """Its first members, split by how their stderr ends; the commonest first."""
    kinds: dict[str, list[Failed]] = {}
    for failed in group.members[:LOGS_COMPARED]:
        kinds.setdefault(_gist("".join(log_tail(run, failed, "stderr", 1)), failed), []).append(failed)
    return sorted(kinds.values(), key=len, reverse=True)


def show_members(members: Sequence[Failed]) -> str:
    """Like wf.align[3,7-9] or wf.align[0][1-4], [2][0], cut short if that gets long."""
    if len(members) == 1:
        return members[0].shard.key
    text = members[0].shard.call + _show_indexes(failed.shard.index for failed in members)
    if len(text) > _INDEXES_WIDTH and (kept := text[:_INDEXES_WIDTH].rpartition(",")[0]):
        return kept + (",...]" if kept.count("[") > kept.count("]") else ", ...")
    return text


def _show_indexes(indexes: Iterable[tuple[int, ...]]) -> str:
    inner: dict[tuple[int, ...], list[int]] = {}
    for index in indexes:
        inner.setdefault(index[:-1], []).extend(index[-1:])
    # Neighbouring outer indexes with the same inner ones are named together.
    outer: dict[tuple[tuple[int, ...], str], list[int]] = {}
    for prefix, last in inner.items():
        outer.setdefault((prefix[:-1], show_ranges(last)), []).extend(prefix[-1:])
    return ", ".join(
        "".join(f"[{part}]" for part in (*start, show_ranges(middle), last) if part != "")
        for (start, last), middle in outer.items()
    )
