"""Gives the plan its results and takes the shards that they make ready."""

import time

import msgspec

from hpcwdl.engine.book import Book
from hpcwdl.engine.context import Context, front_end
from hpcwdl.engine.intake import Intake
from hpcwdl.model import Shard
from hpcwdl.store import ledger
from hpcwdl.store.values import digest

# Shards queued or running at once. It bounds the engine's memory and the time that `status` takes.
WINDOW = 20_000
_TAKE = 1000


class Outdated(Exception):
    """A shard ran with other inputs than the plan now gives it; only a new plan can give it again."""


class Feed:
    def __init__(self, context: Context, book: Book, intake: Intake, saved: bytes | None) -> None:
        self._book = book
        self._intake = intake
        self._owed: dict[str, str] = {}  # the digests of the shards whose results the plan waits for
        state = None
        if saved:
            self._owed, state = msgspec.msgpack.decode(saved, type=tuple[dict[str, str], bytes])
        self.plan = front_end(context.info.kind).open_plan(context.run, context.site, state)
        self.drained = False  # the plan has nothing ready

    @property
    def has_more(self) -> bool:
        """Whether `pull` would take shards now."""
        return not self.drained and self._room > 0

    @property
    def _room(self) -> int:
        return WINDOW - len(self._owed) + len(self._book.tally.failed)

    def save(self) -> bytes:
        return msgspec.msgpack.encode((self._owed, self.plan.save()))

    def pull(self, seconds: float) -> None:
        """Stops after `seconds` spent on new shards. Catching up on known ones is never cut short."""
        deadline = time.monotonic() + seconds
        self._hand_over([key for key in self._book.tally.successes if key in self._owed])
        self.drained &= self.plan.blocked() is None
        while self.has_more:
            limit = min(_TAKE, self._room)
            shards = self.plan.take(limit)
            self.drained = len(shards) < limit
            queued = sum(map(self._consider, shards))
            self._hand_over([shard.key for shard in shards if shard.key in self._book.tally.successes])
            if queued and time.monotonic() > deadline:
                break
        self.record_faults()

    def record_faults(self) -> None:
        known = set(self._book.tally.faults)
        for fault in dict.fromkeys(self.plan.faults()):
            if fault not in known:
                self._book.decide(ledger.Faulted(fault))

    def _consider(self, shard: Shard) -> bool:
        """True if it has to run."""
        tally = self._book.tally
        self._owed[shard.key] = own = digest(msgspec.json.encode((shard.task, shard.inputs)))
        success = tally.successes.get(shard.key)
        if shard.key in tally.open or shard.key in tally.failed or (success and success.digest == own):
            return False
        # A success with another digest: the user repaired a file that the workflow itself reads.
        tally.successes.pop(shard.key, None)
        if success:
            tally.calls[success.call].succeeded -= 1
        return self._intake.admit(shard, own, success.serial + 1 if success else 0)

    def _hand_over(self, keys: list[str]) -> None:
        for key in keys:
            success = self._book.tally.successes.pop(key)
            if self._owed.pop(key) != success.digest:
                raise Outdated
            self.plan.succeeded(key, success.outputs)
            self.drained = False
