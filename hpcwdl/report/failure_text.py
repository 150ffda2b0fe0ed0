"""What went wrong in a run, and what to type next."""

import shlex
from collections.abc import Iterator

from hpcwdl.errors import ErrorType
from hpcwdl.report.error_json import run_reason
from hpcwdl.report.failures import FailureGroup, by_last_words, group_failures, show_members, stderr_tail
from hpcwdl.report.safe_text import one_line, without_secrets
from hpcwdl.report.sizing import exact_size
from hpcwdl.report.status_text import aligned, near_path
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.ledger import Failed
from hpcwdl.store.tally import Tally
from hpcwdl.units import show_duration

_STDERR_LINES = 5
_OTHER_ENDINGS = 3
_LINE_WIDTH = 400


def explain_failures(run: RunFolder, info: RunInfo, tally: Tally, most_groups: int | None) -> str:
    groups = group_failures(tally)
    shown = groups[:most_groups]
    lines = [run_reason(info, tally) + (" so far" if tally.state is None and not tally.faults else "")]
    for group in shown:
        lines += ["", *_describe(run, group)]
    name = shlex.quote(near_path(run.path))
    if hidden := groups[len(shown) :]:
        count = sum(len(group.members) for group in hidden)
        lines += ["", f"and {count:,} more with other causes: hpcwdl errors {name} --all"]
    if steps := list(next_steps(name, groups, tally)):
        lines += ["", "Next:", *aligned([(f"  {command}", f"# {purpose}") for command, purpose in steps])]
    return without_secrets("\n".join(lines))


def _describe(run: RunFolder, group: FailureGroup) -> Iterator[str]:
    (example, *_), *others = by_last_words(run, group)
    count = len(group.members)
    yield one_line(show_members(group.members)) + (f" ({count:,} shards)" if count > 1 else "")
    same = all(failed.failure.reason == example.failure.reason for failed in group.members)
    whose = "" if same else f" (for example, in {example.shard.key})"
    yield f"  {one_line(f'{group.error_type}{whose}: {example.failure.reason}', 2000)}"
    if tail := stderr_tail(run, example, _STDERR_LINES):
        yield f"  stderr{f' of {one_line(example.shard.key)}' if count > 1 else ''} ends:"
        yield from (f"    | {_shortened(line)}" for line in tail)
    for members in others[:_OTHER_ENDINGS]:
        last = "".join(stderr_tail(run, members[0], 1))
        yield f"  stderr of {one_line(show_members(members))} " + (
            f"ends: {_shortened(last)}" if last else "is empty"
        )
    if len(others) > _OTHER_ENDINGS:
        yield "  and the others' stderr differs too"


def _shortened(line: str) -> str:
    line = without_secrets(line)
    return line if len(line) <= _LINE_WIDTH else f"{line[: _LINE_WIDTH // 2]} ... {line[-_LINE_WIDTH // 2 :]}"


def next_steps(name: str, groups: list[FailureGroup], tally: Tally) -> Iterator[tuple[str, str]]:
    """Commands and their purposes. `name` is the run as a shell takes it."""
    broken = [f for group in groups for f in group.members if f.failure.error_type is not ErrorType.CANCELLED]
    if example := next((failed for failed in broken if failed.folder), None):
        key = shlex.quote(example.shard.key)
        yield f"hpcwdl logs {name} {key}", "read its logs"
        if example.failure.error_type in (ErrorType.COMMAND_FAILED, ErrorType.OUTPUT):
            yield f"hpcwdl debug {name} {key} --shell", "look around where it ran"
    if tally.faults:
        yield f"hpcwdl submit FILE ... --reuse {name}", "once the document is mended"
    elif groups or tally.state == "cancelled":
        yield f"hpcwdl resubmit {name}{_more_resources(broken)}", "run again what did not succeed"


def _more_resources(failures: list[Failed]) -> str:
    starved = [(f.failure.error_type, f.placement) for f in failures if f.placement]
    memory = max((p.memory for kind, p in starved if kind is ErrorType.OUT_OF_MEMORY), default=0) * 2
    time = max((p.time or 0 for kind, p in starved if kind is ErrorType.TIMEOUT), default=0) * 2
    return f" --memory {exact_size(memory)}" * bool(memory) + f" --time {show_duration(time)}" * bool(time)
