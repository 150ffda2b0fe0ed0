"""Gives the plan its results, and takes the shards that they make ready."""

import time

import msgspec

from hpcwdl import log
from hpcwdl.cache import index
from hpcwdl.engine.context import Context
from hpcwdl.engine.enqueue import Enqueuer
from hpcwdl.engine.publishing import open_plan
from hpcwdl.masking import mask
from hpcwdl.model import Shard
from hpcwdl.report.secrets import run_secrets
from hpcwdl.store import ledger
from hpcwdl.store.info import FORMAT
from hpcwdl.store.reader import RunReader
from hpcwdl.store.seen import SeenFiles
from hpcwdl.store.transaction import Transaction
from hpcwdl.store.values import digest

# Shards queued or running at once. It bounds the engine's memory and the time that `status` takes.
WINDOW = 20_000
_TAKE = 1000
_Saved = tuple[dict[str, str], bytes, list[Shard]]


class ReadyShards:
    """Drives a run's plan. A plan cannot forget a result, so when one is withdrawn it starts a new plan."""

    def __init__(self, context: Context, transaction: Transaction, enqueuer: Enqueuer) -> None:
        self._context, self._transaction, self._state = context, transaction, transaction.state
        self._enqueuer, self._repair, self._transfers = enqueuer, enqueuer.repair, enqueuer.transfers
        self._unindexed: list[str] = []
        if (saved := transaction.reader.saved_plan()) or not transaction.reader.resumed:
            self._open_plan(saved)
        else:
            self.start_anew()

    def _open_plan(self, saved: bytes | None) -> None:
        context, progress, waiting = self._context, None, list[Shard]()
        self._awaited: dict[str, str] = {}  # the digests of the shards whose results the plan waits for
        if saved:
            self._awaited, progress, waiting = msgspec.msgpack.decode(saved, type=_Saved)
        self._seen = SeenFiles(context.run, self._state.repairs.gone)
        self._transfers.reset(self._seen, waiting)
        self.plan = open_plan(context, progress, self._seen)
        self.drained = False  # the plan has nothing ready
        self._outdated = False  # a shard ran with other inputs than the plan now gives it
        self._end_checked = False

    def start_anew(self) -> None:
        """Start a new plan, and read the whole run again for the results that earlier plans were given."""
        self._transaction.commit(even_empty=True)
        whole = RunReader(self._context.run, snapshot=False)
        whole.catch_up(self._context.filesystem_delay)
        self._state.recover_successes(whole.state)
        self._open_plan(None)

    @property
    def has_more(self) -> bool:
        """Whether `pull` would take shards now."""
        return bool(self._transfers.released) or (
            (self._seen.has_news or not self.drained) and self._room > 0
        )

    @property
    def is_done(self) -> bool:
        """Whether no shard is ready, and none waits for a transfer or for another run."""
        # With nothing open, only the shards of a paused call can fill the window.
        return not (self.has_more or self._transfers.are_awaited) and self.plan.blocked() is None

    @property
    def _room(self) -> int:
        return WINDOW - len(self._awaited) + len(self._state.failed)

    def save(self) -> bytes:
        return msgspec.msgpack.encode((self._awaited, self.plan.save(), self._transfers.waiting()))

    def update_index(self) -> None:
        """Add new results to the index of `--reuse all`. Where that fails, `index.catch_up` does."""
        context = self._context
        complete = self._state.outcome is not None and context.info.format == FORMAT
        if (self._unindexed or complete) and not context.is_dry_run:
            with log.tolerating("add to the index for --reuse all", OSError):
                index.add(context.info.id, self._unindexed, complete=complete)
                self._unindexed = []

    def pull(self, seconds: float) -> None:
        """Give the plan the new results, and queue the shards that become ready.

        It stops after `seconds`, but not while a new plan is still giving shards that are already known.
        """
        deadline = time.monotonic() + seconds
        self._take(deadline)
        while self._repair.is_due or self._outdated:
            self._seen.save()
            self._repair.withdraw()
            self.start_anew()
            self._take(deadline)
        self._seen.save()
        if self.is_done and all(key in self._state.failed for key in self._awaited):
            self._transfers.stop_fetching_ahead()
        self._transfers.dispatch(more_to_come=self.has_more)
        self._enqueuer.reruns.report()
        self.record_faults()

    def record_faults(self) -> None:
        known = set(self._state.faults)
        for fault in dict.fromkeys(self.plan.faults()):
            fault = mask(fault, run_secrets(self._context.run, self._context.info).common)
            if fault not in known:
                self._transaction.decide(ledger.Faulted(fault), "a part of the workflow cannot be evaluated")

    def _take(self, deadline: float) -> None:
        state, repair = self._state, self._repair
        repair.look_afresh()
        self._give_to_plan([key for key in state.successes if key in self._awaited])
        self.drained &= self.plan.blocked() is None
        while self.has_more:
            shards = self._released() if self._transfers.released else self._from_plan()
            repair.need(self._seen.wanted, "the workflow")
            queued = sum(map(self._consider, shards))
            self._give_to_plan([shard.key for shard in shards if shard.key in state.successes])
            if queued and not repair.is_due and time.monotonic() > deadline:
                break
        waits = self._awaited or self._seen.awaited or repair.is_due
        if self.drained and not (waits or self._end_checked):
            self._end_checked = True
            repair.check_end(self.plan.output_paths)

    def _from_plan(self) -> list[Shard]:
        limit, self._seen.has_news = min(_TAKE, self._room), False
        shards = self.plan.take(limit)
        self.drained = len(shards) < limit
        return shards

    def _released(self) -> list[Shard]:
        """The shards whose transfers have ended. One that comes from a snapshot may have run since."""
        released = self._transfers.released
        shards = [released.popleft() for _ in range(min(_TAKE, len(released)))]
        return [shard for shard in shards if shard.key in self._awaited]

    def _consider(self, shard: Shard) -> bool:
        """Queue a ready shard, unless it is open, has failed or has a result that stands. True if it is new
        work.
        """
        state, key = self._state, shard.key
        self._awaited[key] = own = _digest(shard)
        if key in state.open or key in state.failed:
            return False
        if shard.problem and self._seen.wanted:
            self._awaited[key] = ""  # the next plan will have the file
            return False
        if key in state.successes:
            self._repair.restore(key)
            if state.successes[key].digest == own or self._repair.keeps(shard):
                self._awaited[key] = state.successes[key].digest
                return False
        return self._enqueuer.admit(shard, own)

    def _give_to_plan(self, keys: list[str]) -> None:
        if self._transaction.has_moves:
            self._transaction.commit()  # the plan may read the files of the shards that were just taken over
        for key in keys:
            if self._awaited[key] != self._state.successes[key].digest:
                self._outdated = True
                continue
            self._repair.restore(key)
            success = self._state.pop_success(key)
            del self._awaited[key]
            origin = success.origin or self._context.info.execution(success.folder)
            self.plan.succeeded(key, success.outputs, origin)
            if success.fingerprint:
                self._unindexed.append(success.fingerprint)
            self.drained = False


def _digest(shard: Shard) -> str:
    """Of what the plan gives a shard. A result counts only while the plan still gives the same."""
    after = [shard.details["after"]] if "after" in shard.details else []
    return digest(msgspec.json.encode((shard.task, shard.inputs, *after)))
