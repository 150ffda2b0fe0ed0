"""A row for each attempt of a run: what ran where, what it was given, what it used and how it ended."""

import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Literal

from msgspec import Struct

from hpcwdl.cache.fingerprints import IMAGE
from hpcwdl.cache.origins import IMAGE_NOTE, RUN_NOTE
from hpcwdl.errors import ErrorType
from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.keys import split_key
from hpcwdl.report.provenance import UsedImage
from hpcwdl.report.safe_text import tsv_line
from hpcwdl.report.usage import running_span, time_limit
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History, PastAttempt
from hpcwdl.store.info import RunInfo
from hpcwdl.store.journal import split_element_name
from hpcwdl.store.ledger import Failed
from hpcwdl.store.notes import read_note
from hpcwdl.store.state import RunState

AttemptOutcome = Literal["queued", "running", "succeeded", "reused", "failed", "cancelled", "interrupted"]
_MOMENTS = ("queued", "started", "ended")


class TraceRow(Struct, AsDict, kw_only=True, gc=False):
    """One attempt, or one result that was reused. Sizes are in bytes, and moments in epoch seconds."""

    key: str
    label: str
    call: str
    task: str
    attempt: int
    outcome: AttemptOutcome
    error_type: str | None = None
    exit_code: int | None = None
    job: str | None = None
    node: str | None = None
    partition: str | None = None
    account: str | None = None
    image: str | None = None
    image_digest: str | None = None
    cpu_requested: int | None = None
    memory_requested: int | None = None
    time_requested: int | None = None
    cpu_granted: float | None = None
    memory_granted: int | None = None
    gpus_granted: int | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    queued: float | None = None
    started: float | None = None
    ended: float | None = None
    seconds: float | None = None
    core_hours: float | None = None  # held in this run
    reused_from: str | None = None
    folder: str | None = None


class Trace:
    """Makes the rows of one run."""

    def __init__(self, run: RunFolder, info: RunInfo, state: RunState, history: History) -> None:
        self._run, self._info, self._state, self._history = run, info, state, history
        self._note = cache(partial(read_note, run))
        self._digests: dict[str, str | None] = {}  # the latest for each image's name
        self.images: dict[UsedImage, None] = {}  # those of the rows so far

    def rows(self, attempts: Iterable[PastAttempt]) -> list[TraceRow]:
        """The rows by call and index, with a shard's last attempt last."""
        now, rows = self._history.clocks.now(), []
        for past in attempts:
            row = self._row(past, now)
            failed = self._state.failed.get(row.key)
            if failed and failed.tries.serial == past.spec.tries.serial:
                _add_failure(row, failed)
            rows.append(row)
        for row in rows:
            if row.image and row.started and not row.image_digest:  # it has reported no fingerprint
                row.image_digest = self._digests.get(row.image)
        with_row = {row.key for row in rows if row.outcome in ("failed", "cancelled")}
        for key, failed in self._state.failed.items():
            if key not in with_row:  # it was never queued
                shard, attempt = failed.shard, failed.tries.attempt
                row = TraceRow(
                    key=key,
                    label=shard.label,
                    call=shard.call,
                    task=shard.name,
                    attempt=attempt,
                    outcome="failed",
                )
                rows.append(_add_failure(row, failed))
        places = {call: place for place, call in enumerate(self._state.calls)}
        return sorted(rows, key=lambda row: (places.get(row.call, len(places)), split_key(row.key)[1]))

    def _row(self, past: PastAttempt, now: float) -> TraceRow:
        spec, shard, placement, finished = past.spec, past.spec.shard, past.placement, past.finished
        row = TraceRow(
            key=shard.key,
            label=shard.label,
            call=shard.call,
            task=shard.name,
            attempt=spec.tries.attempt,
            outcome=outcome_of(past),
            error_type=past.failure.error_type.value if past.failure else None,
            partition=placement.partition,
            account=placement.account,
            image=" ".join(image.reference for image in spec.images) or None,
            image_digest=self._image_digest(past),
            cpu_requested=shard.request.cpu or placement.cpu,
            memory_requested=shard.request.memory or placement.memory,
            time_requested=shard.request.time or time_limit(past),
            queued=None if past.reused else round(past.queued, 3),
        )
        if past.reported and (span := running_span(past, now)):
            granted = past.granted
            row.cpu_granted, row.memory_granted, row.gpus_granted = (
                granted.cpu,
                granted.memory,
                len(granted.gpu_ids),
            )
            row.node, row.partition = granted.node or None, granted.partition or row.partition
            row.started, row.seconds = round(span[0], 3), round(span[1] - span[0], 3)
            row.ended = None if row.outcome == "running" else round(span[1], 3)
            row.core_hours = (
                0 if past.reused else round((past.reported.held or granted.cpu * row.seconds) / 3600, 6)
            )
            row.folder = self._run.shard(spec.folder).path
            if past.reported.element and self._info.executor == "slurm":
                row.job = "{}_{}".format(*split_element_name(past.reported.element))
        if finished and finished.duration >= 0:
            row.exit_code, row.cpu_seconds = finished.return_code, finished.cpu_seconds
            row.peak_memory = finished.peak_memory or None
        if past.reused:
            token, _, folder = past.origin.partition("/")
            row.reused_from = f"{self._note(RUN_NOTE, token) or token}/calls/{folder}" if token else None
        return row

    def _image_digest(self, past: PastAttempt) -> str | None:
        images, fingerprint = past.spec.images, past.finished and past.finished.fingerprint
        marks = str(fingerprint.files.get(IMAGE, "")).split() if fingerprint else []
        if not images or len(marks) != len(images):
            return None
        digests = [self._note(IMAGE_NOTE, mark) or None for mark in marks]
        self.images |= dict.fromkeys(map(UsedImage, (image.reference for image in images), digests))
        joined = " ".join(digest or "-" for digest in digests) if any(digests) else None
        self._digests[" ".join(image.reference for image in images)] = joined
        return joined


def outcome_of(past: PastAttempt) -> AttemptOutcome:
    if past.reused or past.succeeded:
        return "reused" if past.reused else "succeeded"
    if failure := past.failure:
        return "cancelled" if failure.error_type is ErrorType.CANCELLED else "failed"
    return "interrupted" if past.verdict else "running" if past.reported else "queued"


def _add_failure(row: TraceRow, failed: Failed) -> TraceRow:
    """Set a row's outcome from the run's state.

    Unlike the history, that has custom errors' names and failures that no engine has recorded yet.
    """
    row.outcome = "cancelled" if failed.failure.error_type is ErrorType.CANCELLED else "failed"
    row.error_type = failed.shown_type
    return row


def as_tsv(rows: Iterable[TraceRow]) -> Iterator[str]:
    """Moments are in ISO 8601 here."""
    columns = TraceRow.__struct_fields__
    yield tsv_line(columns)
    for row in rows:
        cells = ((name, getattr(row, name)) for name in columns)
        yield tsv_line(_moment(value) if value and name in _MOMENTS else value for name, value in cells)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(seconds))
