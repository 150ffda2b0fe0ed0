"""Gives the plan its results and takes the shards that they make ready."""

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from hpcwdl.cache import index
from hpcwdl.engine.book import Book
from hpcwdl.engine.context import Context, front_end
from hpcwdl.engine.intake import Intake
from hpcwdl.model import Shard
from hpcwdl.store import ledger
from hpcwdl.store.history import History
from hpcwdl.store.info import FORMAT
from hpcwdl.store.reader import RunReader
from hpcwdl.store.seen import SeenFiles, disk_size, gone_around
from hpcwdl.store.tally import Success
from hpcwdl.store.values import digest

if TYPE_CHECKING:
    from hpcwdl.cache.remake import Needs

# Shards queued or running at once. It bounds the engine's memory and the time that `status` takes.
WINDOW = 20_000
_TAKE = 1000
_NEW_VALUES = "the workflow now gives other inputs"


class Feed:
    """Drives a run's plan. A plan cannot forget a result, so when one is withdrawn it starts a new plan."""

    def __init__(self, context: Context, book: Book, intake: Intake, saved: bytes | None) -> None:
        self._context = context
        self._book = book
        self._tally = book.tally
        self._intake = intake
        self._unindexed: list[str] = []
        self._open_plan(saved)

    def _open_plan(self, saved: bytes | None) -> None:
        context = self._context
        self._owed: dict[str, str] = {}  # the digests of the shards whose results the plan waits for
        state = None
        if saved:
            self._owed, state = msgspec.msgpack.decode(saved, type=tuple[dict[str, str], bytes])
        self._seen = SeenFiles(context.run, self._tally.gone)
        self.plan = front_end(context.info.kind).open_plan(context.run, context.site, state, self._seen)
        self.drained = False  # the plan has nothing ready
        self._needed: dict[str, str] = {}  # outputs that are gone, and who needs each
        self._stale: list[ledger.Withdrawn] = []
        self._outdated = False  # a shard ran with other inputs than the plan now gives it
        self._end_checked = False
        for name in ("_results", "_needs"):
            vars(self).pop(name, None)

    @property
    def has_more(self) -> bool:
        """Whether `pull` would take shards now."""
        return not self.drained and self._room > 0

    @property
    def _room(self) -> int:
        return WINDOW - len(self._owed) + len(self._tally.failed)

    def save(self) -> bytes:
        return msgspec.msgpack.encode((self._owed, self.plan.save()))

    def update_index(self) -> None:
        """For `--reuse all`. A home that cannot be written from here is made up for by `index.catch_up`."""
        context = self._context
        complete = self._tally.state is not None and context.info.format == FORMAT
        if (self._unindexed or complete) and not context.rehearsal:
            with suppress(OSError):
                index.add(context.info.id, self._unindexed, complete=complete)
                self._unindexed = []

    def pull(self, seconds: float) -> None:
        """Stops after `seconds` spent on new shards. Catching up on known ones is never cut short."""
        deadline = time.monotonic() + seconds
        self._take(deadline)
        while self._needed or self._stale or self._outdated:
            self._start_anew()
            self._take(deadline)
        self._seen.save()
        self._intake.report_reruns()
        self.record_faults()

    def record_faults(self) -> None:
        known = set(self._tally.faults)
        for fault in dict.fromkeys(self.plan.faults()):
            if fault not in known:
                self._book.decide(ledger.Faulted(fault))

    def _take(self, deadline: float) -> None:
        self._intake.look_afresh()
        self._hand_over([key for key in self._tally.successes if key in self._owed])
        self.drained &= self.plan.blocked() is None
        while self.has_more:
            limit = min(_TAKE, self._room)
            shards = self.plan.take(limit)
            self.drained = len(shards) < limit
            self._needed |= dict.fromkeys(self._seen.wanted, "the workflow")
            queued = sum(map(self._consider, shards))
            self._hand_over([shard.key for shard in shards if shard.key in self._tally.successes])
            if queued and not self._needed and time.monotonic() > deadline:
                break
        if self.drained and not (self._owed or self._needed or self._end_checked):
            self._check_end()

    def _consider(self, shard: Shard) -> bool:
        """True if it has to run."""
        tally = self._tally
        self._owed[shard.key] = own = _digest(shard)
        if shard.key in tally.open or shard.key in tally.failed:
            return False
        if shard.problem and self._seen.wanted:
            tally.successes.pop(shard.key, None)  # the next plan gets it back
            return False
        if shard.key in tally.successes:
            success = self._success(shard.key)
            if success.digest == own or self._has_same_values(shard):
                success.digest = own
                return False
            # A file that the workflow itself reads was repaired, or an earlier shard ran again.
            self._book.decide(ledger.Withdrawn(shard.key, shard.call, success.serial, success.reused))
            self._intake.note_rerun(shard.key, _NEW_VALUES, _NEW_VALUES)
        return self._intake.admit(shard, own, self._lacks if tally.gone else None)

    def _lacks(self, shard: Shard) -> bool:
        """Whether it must wait for some output to be made again."""
        needed = self._needs.of(shard)
        self._needed |= dict.fromkeys(needed, shard.key)
        return bool(needed)

    def _has_same_values(self, shard: Shard) -> bool:
        """As the finished shard of its key, leaving aside those that only decide what it asks for."""
        if shard.key not in self._results or not (old := self._results[shard.key].ticket.shard).task:
            return False
        fingerprinter = self._intake.fingerprinter
        before, now = (fingerprinter.value_digests(fingerprinter.describe(each)) for each in (old, shard))
        return all(now.get(name) == part for name, part in before.items() if not name.startswith("file "))

    def _success(self, key: str) -> Success:
        tally = self._tally
        if key in tally.remaking and (new := tally.successes[key]).finished:
            from hpcwdl.cache.remake import restore

            self._book.decide(restore(self._context.run, tally.remaking[key], new.folder, new.finished))
            vars(self).pop("_needs", None)
        return tally.successes[key]

    def _hand_over(self, keys: list[str]) -> None:
        self._book.commit_folders()  # the plan may read the files of the shards that were just taken over
        for key in keys:
            if self._owed[key] != self._tally.successes[key].digest:
                self._outdated = True
                continue
            success = self._success(key)
            del self._tally.successes[key], self._owed[key]
            self.plan.succeeded(
                key, success.outputs, success.origin or self._context.info.execution(success.folder)
            )
            if success.fingerprint:
                self._unindexed.append(success.fingerprint)
            self.drained = False

    def _check_end(self) -> None:
        """All shards are done. One that ran during a repair may be stale, and an output may be gone."""
        tally, self._end_checked = self._tally, True
        if tally.unchecked:
            from hpcwdl.cache.recheck import recheck

            self._book.commit()
            for result, reason in recheck(
                self._context.run, self._intake.images_at_hand, tally.unchecked
            ).stale:
                self._stale.append(ledger.Withdrawn.of(result))
                self._intake.note_rerun(result.ticket.shard.key, reason, reason)
        for path in self.plan.output_paths() if tally.gone and not self._stale else ():
            for gone in gone_around(path, tally.gone):
                # One that is whole merely names another run's files, which matters only to a command.
                if not os.path.exists(gone) or disk_size(gone) < tally.gone[gone]:
                    self._needed[gone] = "the run's outputs"

    def _start_anew(self) -> None:
        tally, run = self._tally, self._context.run
        self._seen.save()
        self._book.commit()
        everything = RunReader(run, snapshot=False).tally.successes
        for key, success in everything.items():
            if key not in tally.open and key not in tally.successes:
                success.fingerprint = ""  # it is in the index
                tally.successes[key] = success
        vars(self).pop("_results", None)
        for withdrawn in (*self._stale, *self._withdrawals_for_needed()):
            self._book.decide(withdrawn)
        self._book.commit()
        self._open_plan(None)

    def _withdrawals_for_needed(self) -> list[ledger.Withdrawn]:
        makers = {result.ticket.folder: result for result in self._results.values()} if self._needed else {}
        withdrawals: dict[str, ledger.Withdrawn] = {}
        for path, user in self._needed.items():
            if (maker := makers.get(self._intake.fingerprinter.identities.shard_of(path) or "")) is None:
                self._tally.gone.pop(path, None)  # nothing can make it, so whatever takes it will say so
                continue
            if (key := maker.ticket.shard.key) not in withdrawals:
                withdrawals[key] = ledger.Withdrawn.of(maker)
                withdrawals[key].result = maker
                state = "names another run's files" if os.path.exists(path) else "is gone"
                reason = f"its output {os.path.basename(path)} {state}, and is needed by {user}"
                self._intake.note_rerun(
                    key, reason, f"an output of {maker.ticket.shard.call} {state}, and is needed"
                )
            withdrawals[key].needed.append(path)
        return list(withdrawals.values())

    @cached_property
    def _results(self) -> dict[str, ledger.Result]:
        self._book.commit()
        return History(self._context.run).results()

    @cached_property
    def _needs(self) -> "Needs":
        from hpcwdl.cache.remake import Needs

        return Needs(self._intake.fingerprinter, self._tally.gone)


def _digest(shard: Shard) -> str:
    after = [shard.details["after"]] if "after" in shard.details else []
    return digest(msgspec.json.encode((shard.task, shard.inputs, *after)))
