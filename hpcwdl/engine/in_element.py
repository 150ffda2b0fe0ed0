"""The engine as an element starts it when no other process is moving the run on: see node.reporter."""

import gc
import select
import sys
import time

from hpcwdl import log, timing
from hpcwdl.engine.context import Context, print_with_time
from hpcwdl.engine.driver import Engine, Policy, drive
from hpcwdl.engine.policies import save_and_release, set_next_helper
from hpcwdl.errors import HpcwdlError
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.lease import LeaseWatch


def main(run_path: str, job: str, stay: str) -> int:
    """After a non-zero exit status, the element wakes the helper job."""
    gc.enable()
    try:
        context = Context(RunFolder(run_path), lambda _: None)
        drive(context, ElementPolicy(int(job), float(stay)))
    except (HpcwdlError, OSError) as error:
        print_with_time(f"left the run to others: {error}")
        return 1
    return 0


def is_asked_to_leave() -> bool:
    """The element closes this process's standard input when it needs the memory for a shard."""
    return bool(select.select([sys.stdin], [], [], 0)[0])


class ElementPolicy(Policy):
    """Stays while ready shards wait to share an array, unless the element needs the memory."""

    author, in_a_job = "element", True

    def __init__(self, job: int, stay: float) -> None:
        self.own_array = job
        self._stay, self._deadline = stay, time.monotonic() + timing.ENGINE_LONGEST

    def wait_until_needed(self, context: Context) -> bool:
        if LeaseWatch(context.run).is_held():
            raise HpcwdlError("another process is moving it on")
        return True

    @property
    def _may_stay(self) -> bool:
        return time.monotonic() < self._deadline and not is_asked_to_leave()

    def should_stay(self, engine: Engine) -> bool:
        now, is_held_up = engine.now(), engine.blocked or engine.jobs.held_up
        soon = not is_held_up and engine.soon < now + self._deadline - time.monotonic()
        at_work = any(queue.started for queue in engine.state.queues.values())
        busy = at_work and now - engine.last_news < self._stay
        return self._may_stay and (soon or busy)

    def leave(self, engine: Engine) -> bool:
        if engine.state.outcome:
            return False
        self.gathers = False
        engine.step(at_once=True)
        if engine.state.outcome:
            return False
        if not set_next_helper(engine):
            log.note("no helper job could be set from this element")
        self.gathers = True
        return save_and_release(
            engine, may_return=time.monotonic() < self._deadline and not is_asked_to_leave()
        )
