"""Finding and reading a shard's stdout and stderr."""

import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Literal

from msgspec import Struct

from hpcwdl import timing
from hpcwdl.errors import BadInput, HpcwdlError
from hpcwdl.privacy import is_unsearched
from hpcwdl.report.as_dict import AsDict
from hpcwdl.report.keys import Selection, select, split_key
from hpcwdl.store.folder import RunFolder, ShardFolder, shard_name
from hpcwdl.store.history import Listed, newest_first
from hpcwdl.store.reader import RunReader
from hpcwdl.store.state import RunState

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_CHUNK_BYTES = 1 << 20
_PAUSES = (0.2, 2.0)


class LogPaths(Struct, AsDict, frozen=True):
    """The paths of one attempt's stdout and stderr. Either is missing if its command never started."""

    key: str
    stdout: str
    stderr: str
    label: str = ""  # known unless the shard was named by its whole key

    def path(self, stream: Stream) -> str:
        return self.stdout if stream == "stdout" else self.stderr


class LogPiece(Struct):
    """Some bytes read from one stream of an attempt's logs."""

    logs: LogPaths
    stream: Stream
    content: bytes


class NotStarted(HpcwdlError):
    """The shard has no logs yet, but the run is still going."""


def find_logs(run: RunFolder, key: str | None = None, attempt: int | None = None) -> LogPaths:
    """The logs of a shard's last attempt, or of the given one, counted from 0.

    Where `key` leaves a choice, a failed shard comes first, then a running one, then the newest.
    """
    if key and attempt is None and split_key(key)[1] and (logs := _latest_attempt(run, key)):
        return logs
    return _find(run, RunReader(run).state, key, attempt, running_first=False)


def _logs(key: str, folder: ShardFolder, label: str) -> LogPaths:
    return LogPaths(key, folder.stdout, folder.stderr, label)


def _latest_attempt(run: RunFolder, key: str, label: str = "") -> LogPaths | None:
    """The logs of a shard's last attempt that started. It lists one folder, however large the run."""
    call, index = split_key(key)
    parent, first = os.path.split(run.shard(shard_name(call, index, 0)).path)
    with suppress(FileNotFoundError, NotADirectoryError):
        tries = [name for name in os.listdir(parent) if name.partition(".")[0] == first]
        for name in sorted(tries, key=lambda name: (len(name), name), reverse=True):
            folder = ShardFolder(f"{parent}/{name}")
            if _has_started(folder):
                return _logs(key, folder, label)
    return None


def _has_started(folder: ShardFolder) -> bool:
    """Whether the attempt has started. One whose folder is closed to this user has."""
    return os.path.exists(folder.work) or (
        os.path.exists(folder.path) and not os.access(folder.path, os.X_OK)
    )


def _running(state: RunState, wanted: Selection) -> list[str]:
    started = (each for queue in state.queues.values() for each in queue.started.values())
    return [each.key for each in sorted(started, key=lambda each: each.started) if wanted.matches(each.key)]


def _label(state: RunState, key: str) -> str:
    if key in state.failed:
        return state.failed[key].shard.label
    queue, position = state.open[key]
    return state.queues[queue].started[position].label


def _find(
    run: RunFolder, state: RunState, typed: str | None, attempt: int | None, *, running_first: bool
) -> LogPaths:
    wanted = select(typed, run, state)
    failures = wanted.failures(state)
    failed, running = [failed.shard.key for failed in failures if failed.element], _running(state, wanted)
    key = next(iter(running + failed if running_first else failed + running), None)
    if key and attempt is None and (logs := _latest_attempt(run, key, _label(state, key))):
        return logs
    if failures and not key and typed and attempt is None:
        raise HpcwdlError(f"{failures[0].shard.key} never ran: {failures[0].failure.reason}")
    if logs := _from_history(run, wanted, key, attempt):
        return logs
    if state.outcome is None:
        raise NotStarted(f"{typed or 'the first shard'} has not started yet; --follow waits for it")
    if typed:
        raise BadInput(f"no shard {typed} has run; indexes count from 0, and `hpcwdl status` shows how many")
    raise HpcwdlError("no shard has run; `hpcwdl errors` says why")


def _from_history(run: RunFolder, wanted: Selection, key: str | None, attempt: int | None) -> LogPaths | None:
    def started(containing: str, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        listed = (each for each in newest_first(run, containing) if is_wanted(each.key))
        return (each for each in listed if _has_started(run.shard(each.folder)))

    if key is None:
        matches = (
            each for each in started(wanted.search_text(), wanted.matches) if each.is_task or wanted.calls
        )
        if (newest := next(matches, None)) is None:
            return None
        # Whoever asks for an attempt means a shard that had so many.
        key = next((each for each in chain([newest], matches) if each.attempt >= (attempt or 0)), newest).key
    folders = {each.attempt: each for each in reversed(list(started(key, key.__eq__)))}
    if not folders:
        return None
    if attempt is not None and attempt not in folders:
        raise BadInput(f"{key} has no attempt {attempt}, only {', '.join(map(str, folders))}")
    chosen = folders[max(folders) if attempt is None else attempt]
    return _logs(key, run.shard(chosen.folder), chosen.label)


def read_logs(
    logs: LogPaths, streams: Sequence[Stream] = STREAMS, tail: int | None = None
) -> Iterator[LogPiece]:
    """Each log in turn, or its last `tail` lines. An empty log gives one empty piece."""
    _require_readable(logs, streams)
    for stream in streams:
        yield LogPiece(logs, stream, b"")
        yield from read_new(logs, {stream: _tail_offset(logs.path(stream), tail)})


def _require_readable(logs: LogPaths, streams: Sequence[Stream]) -> None:
    try:
        for stream in streams:
            with suppress(FileNotFoundError):
                os.close(os.open(logs.path(stream), os.O_RDONLY))
    except PermissionError:
        until = " until it has ended" * is_unsearched(ShardFolder(os.path.dirname(logs.stdout)))
        raise HpcwdlError(
            f"only the run's owner can read the logs of {logs.key}{until}, since they may hold a secret"
        ) from None


def follow_logs(
    run: RunFolder,
    key: str | None = None,
    streams: Sequence[Stream] = STREAMS,
    tail: int | None = None,
    was_cancelled: Callable[[], bool] = bool,
) -> Iterator[LogPiece]:
    """A shard's logs as they are written, through any retries, until it has ended.

    `was_cancelled` may ask Slurm, so it is called at growing intervals.
    """
    reader = RunReader(run)
    logs, pauses = _wait_for_start(run, reader, key), _pauses()
    _require_readable(logs, streams)
    offsets = {stream: _tail_offset(logs.path(stream), tail) for stream in streams}
    asked, interval = time.monotonic(), float(timing.POLL_AFTER_SUBMITTING)
    while True:
        # Asked before reading, so that the last lines are not missed.
        has_ended = reader.state.outcome is not None or logs.key not in reader.state.open
        if not has_ended and time.monotonic() > asked + interval:
            has_ended, asked = was_cancelled(), time.monotonic()
            interval = min(interval * timing.POLL_GROWTH, timing.POLL_LONGEST)
        latest = _latest_attempt(run, logs.key, logs.label) or logs
        for piece in read_new(logs, offsets):
            pauses = _pauses()
            yield piece
        if latest != logs:
            logs, offsets = latest, dict.fromkeys(streams, 0)
        elif has_ended:
            return
        else:
            time.sleep(next(pauses))
            _catch_up(reader)


def _wait_for_start(run: RunFolder, reader: RunReader, typed: str | None) -> LogPaths:
    """The shard's logs, once it has started. The history is searched only when new records fit."""
    state, pauses = reader.state, _pauses()
    while True:
        with suppress(NotStarted):
            return _find(run, state, typed, None, running_first=True)
        keys: list[str] = []
        wanted, entries = select(typed, run, state), state.entries
        while not (keys or state.outcome):
            state.forget_successes()
            time.sleep(next(pauses))
            ended = [*state.successes, *state.failed] if _catch_up(reader) else []
            if state.entries > entries:  # it may have new calls, or a label new shards
                wanted, entries = select(typed, run, state), state.entries
            # Even if nothing new was read: a shard is reported as started a moment before it has logs.
            keys = _running(state, wanted) + list(filter(wanted.matches, ended))


def _catch_up(reader: RunReader) -> bool:
    return reader.read_ledger() | reader.read_journals()


def _pauses() -> Iterator[float]:
    pause, longest = _PAUSES
    while True:
        yield pause
        pause = min(longest, pause * 1.2)


def read_new(logs: LogPaths, offsets: dict[Stream, int]) -> Iterator[LogPiece]:
    """What the logs hold past these offsets. The offsets are advanced."""
    for stream in offsets:
        with suppress(FileNotFoundError), open(logs.path(stream), "rb") as file:
            file.seek(offsets[stream])
            # Up to its present end, so that a busy stdout does not starve stderr.
            end = os.fstat(file.fileno()).st_size
            while file.tell() < end and (content := file.read(_CHUNK_BYTES)):
                offsets[stream] += len(content)
                yield LogPiece(logs, stream, content)


def _tail_offset(path: str, lines: int | None) -> int:
    if lines is None or not os.path.exists(path) or not os.path.getsize(path):
        return 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        offset = len(content)
        while lines > 0 and offset:
            offset, lines = content.rfind(b"\n", 0, offset - 1) + 1, lines - 1
        return offset
