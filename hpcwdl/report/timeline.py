"""The timeline's shapes, on a canvas WIDTH wide. Their number does not grow with the run."""

from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from hpcwdl.report.keys import split_key
from hpcwdl.report.safe_text import with_label
from hpcwdl.report.trace import TraceRow
from hpcwdl.report.usage import running_span
from hpcwdl.store.history import PastAttempt
from hpcwdl.units import show_duration

WIDTH = 1000
HEIGHT = 100
_STEPS = 250
_BARS_IN_A_LANE = 24
_BARS_IN_ALL = 400
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_MOST_TICKS = 8
MOST_SAMPLES = 400
_BARS_IN_A_SAMPLE = 16
_DRAWN = ("succeeded", "running", "failed")
_OUTCOME_ORDER = ("failed", "running", "cancelled", "queued", "succeeded", "reused")


class Bar(Struct):
    """A stretch of time that one attempt spent queued or running, as a rectangle."""

    row: int
    x: float
    width: float
    kind: str  # queued, running, succeeded, failed or stopped
    title: str


class Lane(Struct):
    """One call: a row of bars for each shard or, for many, the outlines of how many waited and ran."""

    call: str
    rows: int = 0
    bars: list[Bar] = []
    queued: str = ""
    running: str = ""
    most_queued: int = 0
    most_running: int = 0
    failures: list[float] = []


class SampleRow(Struct):
    """One label, with a bar for each stretch of time in which a call ran for it."""

    label: str
    outcome: str  # of its shards' outcomes, the first in _OUTCOME_ORDER
    bars: list[Bar]  # `row` is the number of the call


class Timeline:
    """Turns a run's attempts into shapes and ticks along a time axis."""

    def __init__(self, start: float, end: float) -> None:
        self._start, self._end = start, max(end, start + 1)
        self._scale = WIDTH / (self._end - start)

    def ticks(self) -> list[tuple[float, str]]:
        span = self._end - self._start
        days = (int(span / _MOST_TICKS / 86400) + 1) * 86400
        step = next((step for step in _TICKS if span / step <= _MOST_TICKS), days)
        return [(self._x(self._start + at), show_duration(at)) for at in range(0, int(span * 0.96) + 1, step)]

    def lanes(self, attempts: Sequence[PastAttempt]) -> list[Lane]:
        by_call: dict[str, list[PastAttempt]] = {}
        for past in attempts:
            by_call.setdefault(past.spec.shard.call, []).append(past)
        most_rows = min(_BARS_IN_A_LANE, max(1, _BARS_IN_ALL // max(1, len(by_call))))
        lanes = []
        for call, own in by_call.items():
            indexes = {past.spec.shard.index for past in own}
            few = len(indexes) <= most_rows and len(own) <= 4 * _BARS_IN_A_LANE
            lanes.append(self._bars(call, own, sorted(indexes)) if few else self._outlines(call, own))
        return lanes

    def samples(self, rows: Sequence[TraceRow], calls: Sequence[str]) -> list[SampleRow]:
        """A row for each label. Of more than MOST_SAMPLES, only those that have failed or are running."""
        by_label: dict[str, list[TraceRow]] = {}
        for row in sorted((row for row in rows if row.label), key=lambda row: split_key(row.key)[1][:1]):
            by_label.setdefault(row.label, []).append(row)
        outcomes = {label: _overall_outcome(own) for label, own in by_label.items()}
        few = len(outcomes) <= MOST_SAMPLES
        shown = [label for label, outcome in outcomes.items() if few or outcome in ("failed", "running")]
        numbers = {call: number for number, call in enumerate(calls)}
        return [
            SampleRow(label, outcomes[label], self._sample_bars(by_label[label], numbers))
            for label in shown[:MOST_SAMPLES]
        ]

    def _sample_bars(self, rows: list[TraceRow], numbers: dict[str, int]) -> list[Bar]:
        """A bar for each of a label's attempts, or if there are many, for each call and outcome."""
        ran = [row for row in rows if row.started and row.outcome != "reused"]
        spans: dict[tuple[str, str, int], tuple[float, float]] = {}
        for number, row in enumerate(ran):
            place = row.call, row.outcome, number if len(ran) <= _BARS_IN_A_SAMPLE else 0
            start, end = row.started or 0, (row.started or 0) + (row.seconds or 0)
            first, last = spans.get(place, (start, end))
            spans[place] = min(first, start), max(last, end)
        bars = []
        for (call, outcome, _), (start, end) in spans.items():
            x, kind = min(self._x(start), WIDTH - 2), outcome if outcome in _DRAWN else "stopped"
            title = f"{call}: {outcome}, {show_duration(end - start)}"
            bars.append(Bar(numbers.get(call, 0), x, max(round(self._x(end) - x, 1), 2), kind, title))
        return sorted(bars, key=lambda bar: bar.kind == "failed")

    def _x(self, time: float) -> float:
        return round(min(max((time - self._start) * self._scale, 0), WIDTH), 1)

    def _left_queue(self, past: PastAttempt) -> float:
        return past.reported.started if past.reported else past.judged or self._end

    def _bars(self, call: str, attempts: list[PastAttempt], indexes: list[tuple[int, ...]]) -> Lane:
        lane = Lane(call, rows=len(indexes))
        for past in attempts:
            shard, attempt = past.spec.shard, past.spec.tries.attempt
            name = with_label(shard.key, shard.label) + f", attempt {attempt}" * bool(attempt)
            spans = [("queued", "queued for", past.queued, self._left_queue(past))]
            if span := running_span(past, self._end):
                spans.append((*_outcome(past), *span))
            for kind, words, start, end in spans:
                x = min(self._x(start), WIDTH - 2)
                width = max(round(self._x(end) - x, 1), 0 if kind == "queued" else 2)
                title = f"{name}: {words} {show_duration(max(0, end - start))}"
                lane.bars.append(Bar(indexes.index(shard.index), x, width, kind, title))
        return lane

    def _outlines(self, call: str, attempts: list[PastAttempt]) -> Lane:
        waits = [(past.queued, self._left_queue(past)) for past in attempts]
        spans = [(past, span) for past in attempts if (span := running_span(past, self._end))]
        runs = [span for _, span in spans]
        ends = {self._x(span[1]) // 4 * 4 for past, span in spans if _outcome(past)[0] == "failed"}
        most_queued, most_running = _most_at_once(waits), _most_at_once(runs)
        return Lane(
            call,
            queued=_outline(self._load(waits), most_queued),
            running=_outline(self._load(runs), most_running),
            most_queued=most_queued,
            most_running=most_running,
            failures=sorted(min(x, WIDTH - 4) for x in ends),
        )

    def _load(self, spans: list[tuple[float, float]]) -> list[float]:
        """How many spans are open in each step, on average."""
        changes = [0.0] * (_STEPS + 2)
        per_second = _STEPS / (self._end - self._start)
        for start, end in spans:
            for time, sign in ((start, 1), (max(start, end), -1)):
                step, part = divmod(min(max((time - self._start) * per_second, 0), _STEPS), 1)
                changes[int(step)] += sign * (1 - part)
                changes[int(step) + 1] += sign * part
        return list(accumulate(changes[:_STEPS]))


def _overall_outcome(rows: list[TraceRow]) -> str:
    latest = set({row.key: row.outcome for row in rows}.values())
    return next((outcome for outcome in _OUTCOME_ORDER if outcome in latest), "queued")


def _outcome(past: PastAttempt) -> tuple[str, str]:
    if past.succeeded:
        return "succeeded", "succeeded in"
    if failure := past.failure:
        cause = failure.error_type.value
        return "stopped" if cause == "Cancelled" else "failed", f"{cause} after"
    return ("stopped", "stopped after") if past.verdict else ("running", "running for")


def _most_at_once(spans: list[tuple[float, float]]) -> int:
    changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    return max(accumulate(change for _, change in changes), default=0)


def _outline(load: list[float], top: int) -> str:
    """An SVG path of the load over time. Even the smallest load is visible."""
    path, level = [f"M0 {HEIGHT}"], HEIGHT
    for step, count in enumerate(load):
        y = HEIGHT - max(3, round(count / max(top, 1) * HEIGHT)) if count > 1e-6 else HEIGHT
        if y != level:
            path.append(f"H{step * WIDTH // _STEPS}V{y}")
            level = y
    return "".join(path) + f"H{WIDTH}V{HEIGHT}Z"
