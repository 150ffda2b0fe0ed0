"""The error JSON, as docs/error.schema.json describes it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from hpcwdl.errors import ErrorType
from hpcwdl.json_values import map_texts
from hpcwdl.masking import mask
from hpcwdl.model import Json
from hpcwdl.report.secrets import masked_tail, run_secrets
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import RunInfo
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.ledger import Failed
from hpcwdl.store.state import RunState
from hpcwdl.store.values import map_references, stored_path, stored_value
from hpcwdl.transfer.urls import redact

LOG_TAIL_BYTES = 8192
# Past either of these, a large input is named by its file rather than written out.
_FAILURES_WITH_WHOLE_INPUTS = 100
_REPEATED_BYTES = 1 << 20
_CALLS_NAMED = 5


class _LargeValueBudget:
    """Lets the error JSON hold each large value once, and repeat it while the repeats stay small."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._sizes: dict[str, int] = {}  # of the values that it holds
        self._left = _REPEATED_BYTES

    def allows(self, name: str) -> bool:
        if name not in self._sizes:
            self._sizes[name] = os.path.getsize(stored_path(self._run, name))
            return True
        if fits := self._sizes[name] <= self._left:
            self._left -= self._sizes[name]
        return fits


def error_entry(
    run: RunFolder, info: RunInfo, failed: Failed, *, whole_inputs: bool | Callable[[str], bool] = True
) -> dict[str, Json]:
    """One shard's entry in the error JSON.

    `whole_inputs` says whether large values are written out: all, none, or each by its name.
    """

    def shown(name: str) -> Json:
        is_whole = whole_inputs(name) if callable(whole_inputs) else whole_inputs
        return stored_value(run, name) if is_whole else {"storedIn": stored_path(run, name)}

    shard, finished = failed.shard, failed.finished
    folder = run.shard(failed.folder) if failed.folder else None
    of_the_run = run_secrets(run, info)
    secrets = of_the_run.of(shard)
    inputs = of_the_run.shown_inputs(shard)
    if shard.kind == "wdl":
        inputs = {name: map_references(run, value, shown) for name, value in inputs.items()}
    return {
        "name": shard.name,
        **({"label": shard.label} if shard.label else {}),
        "reason": mask(failed.failure.reason, secrets),
        "returnCode": finished.return_code if finished else -1,
        "duration": round(failed.duration),
        "stdout": masked_tail(folder.stdout, LOG_TAIL_BYTES, secrets) if folder else "",
        "stderr": masked_tail(folder.stderr, LOG_TAIL_BYTES, secrets) if folder else "",
        "inputs": _redacted(inputs if shard.kind == "tes" else mask(inputs, secrets)),
        "outputs": mask(finished.outputs, secrets) if finished else {},
        "runtime": _runtime(failed),
        "hints": shard.hints,
        "errorType": failed.shown_type,
        "index": list(shard.index),
        "attempt": failed.tries.attempt,
        "stdoutFile": folder.stdout if folder else None,
        "stderrFile": folder.stderr if folder else None,
        "slurm": _slurm(failed) if info.executor == "slurm" else None,
    }


def _redacted(value: Json) -> Json:
    return map_texts(value, lambda text: redact(text) if "://" in text else text)


def _runtime(failed: Failed) -> dict[str, Json]:
    allocation, asked = failed.allocation, failed.placement or failed.shard.request
    facts: dict[str, Json] = {
        "cpu": (allocation or asked).cpu,
        "memory": (allocation or asked).memory,
        "gpu": len(allocation.gpu_ids) if allocation else asked.gpus,
        "container": failed.images[0].reference if failed.images else None,
        "timeLimit": asked.time,
        "source": allocation.source if allocation else "request",
    }
    if failed.finished and failed.finished.duration >= 0:
        facts |= {"peakMemory": failed.finished.peak_memory, "cpuSeconds": failed.finished.cpu_seconds}
    return facts


def _slurm(failed: Failed) -> dict[str, Json]:
    job_id, index, _ = split_element_name(failed.element) if failed.element else ("", None, 0)
    allocation, placement = failed.allocation, failed.placement
    return {
        "arrayJobId": int(job_id) if job_id.isdecimal() else None,
        "arrayIndex": index,
        "node": (allocation and allocation.node) or None,
        "partition": (allocation and allocation.partition) or (placement and placement.partition),
    }


def run_reason(info: RunInfo, state: RunState) -> str:
    """One line on why the run failed, or on what has failed so far."""
    counts = Counter(
        (f.shard.call, f.failure.error_type is ErrorType.CANCELLED) for f in state.failed.values()
    )
    unfinished = Counter(
        attempt.call
        for queue in state.queues.values()
        for attempt in (queue.waiting | queue.started).values()
    )
    parts = [state.stopped.reason] if state.stopped and state.stopped.cancelled else []
    parts += state.faults[:_CALLS_NAMED]
    for (call, cancelled), count in sorted(counts.items(), key=lambda item: item[0][1])[:_CALLS_NAMED]:
        seen = state.calls[call].succeeded + counts[call, True] + counts[call, False] + unfinished[call]
        total = max(seen, info.totals.get(call, 0))
        subject = call if total == 1 else f"{count} of {total} shards of {call}"
        parts.append(
            f"{subject} {('was', 'were')[count > 1]} cancelled" if cancelled else f"{subject} failed"
        )
    if len(counts) > _CALLS_NAMED or len(state.faults) > _CALLS_NAMED:
        parts.append("and more")
    if info.no_new_calls and state.has_new_failure and not state.stopped:
        parts.append("no new calls start after that, as NoNewCalls asks")
    return "; ".join(parts) or (
        "unknown" if state.outcome in ("failed", "cancelled") else "nothing has failed"
    )


def failures_in_order(state: RunState) -> list[Failed]:
    return sorted(state.failed.values(), key=lambda failed: (failed.shard.call, failed.shard.index))


def error_document(run: RunFolder, info: RunInfo, state: RunState) -> Iterator[bytes]:
    """The error JSON in pieces, so that the logs of many failures are never in memory together."""
    encode = msgspec.json.encode
    yield b'{\n  "reason": ' + encode(run_reason(info, state)) + b',\n  "tasks": {'
    whole_inputs = len(state.failed) <= _FAILURES_WITH_WHOLE_INPUTS and _LargeValueBudget(run).allows
    for number, failed in enumerate(failures_in_order(state)):
        entry = msgspec.json.format(encode(error_entry(run, info, failed, whole_inputs=whole_inputs)))
        yield (
            b"," * bool(number)
            + b"\n    "
            + encode(failed.shard.key)
            + b": "
            + entry.replace(b"\n", b"\n    ")
        )
    yield b"\n  }\n}\n"
