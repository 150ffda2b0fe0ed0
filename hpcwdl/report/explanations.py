"""What went wrong in a run, and what to type next."""

import re
import shlex
from collections.abc import Iterator

from hpcwdl.errors import ErrorType
from hpcwdl.report.error_json import run_reason
from hpcwdl.report.failures import FailureGroup, group_failures, log_tail, show_shards, split_by_stderr
from hpcwdl.report.safe_text import one_line, with_label, without_secrets
from hpcwdl.report.secrets import RunSecrets, run_secrets
from hpcwdl.report.status_text import aligned, short_path
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.units import parse_duration, parse_size

_LOG_LINES = 5
_OTHER_ENDINGS = 3
_LINE_WIDTH = 400
_OUT_OF_RESOURCES = (ErrorType.OUT_OF_MEMORY, ErrorType.TIMEOUT)


def explain_failures(run: RunFolder, info: RunInfo, state: RunState, most_groups: int | None) -> str:
    """The text of `hpcwdl errors`: the failures by cause, and the commands to type next."""
    groups = group_failures(state)
    shown = groups[:most_groups]
    lines = [run_reason(info, state) + (" so far" if state.outcome is None and not state.faults else "")]
    secrets = run_secrets(run, info)
    for group in shown:
        lines += ["", *_describe(run, group, secrets)]
    name = shlex.quote(short_path(run.path))
    if hidden := groups[len(shown) :]:
        count = sum(len(group.members) for group in hidden)
        lines += ["", f"and {count:,} more with other causes: hpcwdl errors {name} --all"]
    if steps := next_steps(name, groups, state):
        lines += ["", "Next:", *(f"  {step}" for step in steps)]
    return without_secrets("\n".join(lines))


def _describe(run: RunFolder, group: FailureGroup, secrets: RunSecrets) -> Iterator[str]:
    (example, *_), *others = split_by_stderr(run, group)
    count = len(group.members)
    named = with_label(example.shard.key, example.shard.label)
    number = f", {count:,} shards" if example.shard.label else f" ({count:,} shards)"
    yield one_line(show_shards(group.members), 1000) + number * (count > 1)
    same = all(failed.failure.reason == example.failure.reason for failed in group.members)
    whose = "" if same else f" (for example, in {named})"
    known = secrets.of(example.shard)
    reason = without_secrets(example.failure.reason, known)
    yield f"  {one_line(f'{group.error_type}{whose}: {reason}', 2000)}"
    # Some programs print their errors on stdout.
    for stream in ("stderr", "stdout"):
        if tail := log_tail(run, example, stream, _LOG_LINES):
            yield f"  {stream}{f' of {one_line(named)}' if count > 1 else ''} ends:"
            yield from (f"    | {_shortened(line, known)}" for line in tail)
            break
    for members in others[:_OTHER_ENDINGS]:
        last = "".join(log_tail(run, members[0], "stderr", 1))
        yield f"  stderr of {one_line(show_shards(members))} " + (
            f"ends: {_shortened(last, secrets.of(members[0].shard))}" if last else "is empty"
        )
    if len(others) > _OTHER_ENDINGS:
        yield "  and the others' stderr differs too"


def _shortened(line: str, known: list[str]) -> str:
    line = without_secrets(line, known)
    return line if len(line) <= _LINE_WIDTH else f"{line[: _LINE_WIDTH // 2]} ... {line[-_LINE_WIDTH // 2 :]}"


def next_steps(name: str, groups: list[FailureGroup], state: RunState) -> list[str]:
    """The commands to type next, each after its purpose. `name` is the run, quoted for a shell."""
    steps = []
    failures = [failed for group in groups for failed in group.members]
    ran = (
        f
        for f in failures
        if f.element and f.shard.is_task and f.failure.error_type is not ErrorType.CANCELLED
    )
    if example := next(ran, None):
        key = shlex.quote(example.shard.key)
        steps.append(("Read its logs:", f"hpcwdl logs {name} {key}"))
        if example.failure.error_type in (ErrorType.COMMAND_FAILED, ErrorType.OUTPUT):
            steps.append(("Open a shell:", f"hpcwdl debug {name} {key} --shell"))
    if (failures or state.faults) and any(call.succeeded for call in state.calls.values()):
        steps.append(("Get what finished:", f"hpcwdl outputs {name} --partial"))
    if state.faults:
        steps.append(("After fixing it:", f"hpcwdl submit FILE ... --reuse {name}"))
    if failures or state.outcome == "cancelled":
        steps.append(("Run again:", f"hpcwdl resubmit {name}{_more_resources(failures)}"))
    return aligned(steps)


def _more_resources(failures: list[Failed]) -> str:
    """The largest of the options that the failures' reasons advise."""
    reasons = "\n".join({f.failure.reason for f in failures if f.failure.error_type in _OUT_OF_RESOURCES})
    memory = max(re.findall(r"with --memory (\d+[MG])$", reasons, re.MULTILINE), key=parse_size, default=None)
    time = max(
        re.findall(r"with --time ((?:\d+[dhms])+)$", reasons, re.MULTILINE), key=parse_duration, default=None
    )
    return f" --memory {memory}" * bool(memory) + f" --time {time}" * bool(time)
