"""Keeps shared/, a copy of the run's private records without their secrets, for other users to read.

A file that holds no secret is linked rather than copied, where the filesystem can.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import msgspec
from msgspec.structs import replace

from hpcwdl import log
from hpcwdl.masking import MASK, mask_values
from hpcwdl.model import Failure, Json, Shard
from hpcwdl.privacy import is_unsearched, open_after_search
from hpcwdl.report.safe_text import without_secrets
from hpcwdl.report.secrets import RunSecrets, run_secrets
from hpcwdl.site.settings import Site
from hpcwdl.store import ledger
from hpcwdl.store.files import Damaged, mark, read_bytes, write_atomically, write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.host_clocks import note_clock
from hpcwdl.store.info import RunInfo
from hpcwdl.store.queue import AttemptSpec, Queue, encode_batch
from hpcwdl.store.reader import read_batch
from hpcwdl.store.values import has_parts, reference, stored_path, stored_value
from hpcwdl.transfer.urls import redact


def begin_sharing(run: RunFolder) -> None:
    """Make shared/. It gets empty settings, since the site's may hold secrets and name programs to run."""
    shared = run.as_shared()
    os.makedirs(shared.ledger)
    write_record(shared.settings, Site())
    mark(shared.updates)
    os.symlink(os.path.relpath(shared.updates, run.state), run.updates)


def share_file(source: str, target: str, masked: bytes | None) -> None:
    """Write the masked content to `target`, or with `masked` None link the source there."""
    if masked is None:
        with suppress(OSError):  # BeeGFS and AFS make hard links only within one folder
            return os.link(source, target)
    return write_atomically(target, read_bytes(source) if masked is None else masked)


class SharedRecords:
    """Brings the shared ledger, with the specs and values that it names, up to the real one."""

    def __init__(self, run: RunFolder, info: RunInfo) -> None:
        self._run, self._info, self._shared = run, info, run.as_shared()
        self._is_kept = os.path.isdir(self._shared.ledger)  # hpcwdl 0.1 made none
        self._next: int | None = None
        self._made: set[str] = set()

    @cached_property
    def _secrets(self) -> RunSecrets:
        return run_secrets(self._run, self._info)

    def update(self, entries: int) -> None:
        """Share the ledger's entries up to `entries`, the number that have been committed."""
        if not self._is_kept or self._next == entries:
            return
        with log.tolerating("share the run's records", OSError, Damaged):
            if self._next is None:
                note_clock(self._run, os.uname().nodename)
                present = (n for n in range(entries, 0, -1) if os.path.exists(self._place(n - 1)))
                self._next = next(present, 0)
            numbers = range(self._next, entries)
            for number, entry in zip(numbers, ledger.read_entries(self._run, self._next), strict=False):
                self._share_entry(number, entry)
                self._next = number + 1

    def _place(self, number: int) -> str:
        return f"{self._shared.ledger}/{number}.json"

    def _share_entry(self, number: int, entry: ledger.Entry) -> None:
        for event in entry.events:
            if isinstance(event, ledger.Queued):
                self._share_batch(event, entry)
            elif isinstance(event, ledger.Failed) and event.folder:
                folder, common = self._run.shard(event.folder), self._secrets.common
                if common and is_unsearched(folder):  # it was killed
                    open_after_search(folder, event.shard, common)
        events = list(map(self._event, entry.events))
        masked = None if events == entry.events else msgspec.json.encode(replace(entry, events=events))
        share_file(f"{self._run.ledger}/{number}.json", self._place(number), masked)

    def _share_batch(self, event: ledger.Queued, entry: ledger.Entry) -> None:
        specs, positions = read_batch(self._run, event, entry), range(event.first, event.end)
        shown = list(map(self._spec, specs))
        source, target = (Queue(run, event.queue) for run in (self._run, self._shared))
        self._once(target.path, lambda: os.makedirs(target.path, exist_ok=True))
        masked = None if shown == specs else encode_batch(shown)
        share_file(source.batch_path(positions), target.batch_path(positions), masked)

    def _event(self, event: ledger.AnyEvent) -> ledger.AnyEvent:
        secrets = self._secrets
        match event:
            case ledger.Failed():
                shard = self._shard(event.shard)
                if shard.kind == "tes":
                    shard = replace(shard, inputs=secrets.shown_inputs(event.shard))
                return replace(event, shard=shard, failure=_failure(event.failure, secrets.of(event.shard)))
            case ledger.Reused() | ledger.Withdrawn() | ledger.Remade() if event.result:
                return replace(event, result=replace(event.result, spec=self._spec(event.result.spec)))
            case ledger.Judged() if event.failure:  # it names no shard, whose secrets the reason may quote
                return replace(event, failure=replace(event.failure, reason=""))
            case ledger.Halted():
                return replace(event, failure=_failure(event.failure, secrets.common))
            case ledger.Faulted():
                return replace(event, reason=without_secrets(event.reason, secrets.common))
            case ledger.HeldUp():
                return replace(
                    event, reasons=[without_secrets(each, secrets.common) for each in event.reasons]
                )
        return event

    def _spec(self, spec: AttemptSpec) -> AttemptSpec:
        shard = self._shard(spec.shard)
        return spec if shard is spec.shard else replace(spec, shard=shard)

    def _shard(self, shard: Shard) -> Shard:
        """A shard without secrets. Any variable of a TES task may be one, and only a runner needs details."""
        known = self._secrets.common
        inputs = (
            dict.fromkeys(shard.inputs, MASK) if shard.kind == "tes" else mask_values(shard.inputs, known)
        )
        self._share_values(inputs)
        if inputs == shard.inputs and not (shard.hints or shard.images or shard.details or shard.problem):
            return shard
        return replace(
            shard,
            inputs=inputs,
            hints=mask_values(shard.hints, known),
            images=tuple(tuple(map(redact, names)) for names in shard.images),
            details={},
            problem=shard.problem and _failure(shard.problem, self._secrets.of(shard)),
        )

    def _share_values(self, value: Json) -> None:
        """Share the stored values that a value refers to, at any depth."""
        if name := reference(value):
            self._once(name, partial(self._share_value, name))
        elif isinstance(value, dict | list):
            for member in value.values() if isinstance(value, dict) else value:
                if isinstance(member, dict | list):
                    self._share_values(member)

    def _share_value(self, name: str) -> None:
        if not os.path.exists(target := stored_path(self._shared, name)):
            os.makedirs(self._shared.values, exist_ok=True)
            value = stored_value(self._run, name)
            shown = mask_values(value, self._secrets.common)
            if has_parts(name):
                self._share_values(shown)
            share_file(
                stored_path(self._run, name), target, None if shown == value else msgspec.json.encode(shown)
            )

    def _once(self, subject: str, work: Callable[[], None]) -> None:
        if subject not in self._made:
            work()
            self._made.add(subject)


def _failure(failure: Failure, known: list[str]) -> Failure:
    return replace(failure, reason=without_secrets(failure.reason, known))
