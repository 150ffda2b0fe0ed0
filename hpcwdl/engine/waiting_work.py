"""Tells elements which queues have waiting shards, so that they can take those that fit."""

from msgspec.structs import replace

from hpcwdl import log, timing
from hpcwdl.engine.context import Context
from hpcwdl.engine.poller import Answer
from hpcwdl.node.memory import resident_memory
from hpcwdl.store.files import write_record
from hpcwdl.store.instructions import WaitingQueue, WaitingWork
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import Phase, QueueState

_ELEMENTS_OWN_MEMORY = 64 << 20


class WaitingWorkFile:
    """Writes state/waiting.json whenever its content would change."""

    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state = context, state
        self._written: WaitingWork | None = None

    def update(
        self, answer: Answer, acknowledged: int, now: float, *, results_matter: bool, is_leaving: bool = False
    ) -> None:
        state, written = self._state, self._written or WaitingWork()
        queues = (
            each for each in state.queues.values() if each.waiting and not (each.halted or each.kind.alone)
        )
        work = replace(
            written,
            epoch=state.epoch,
            queues=[self._describe(queue, now) for queue in queues],
            results_matter=results_matter,
            has_ended=state.outcome is not None,
        )
        if is_leaving or state.has_idle_element:
            work.acknowledged = acknowledged
        if is_leaving or not self._written:
            work.elements = max(1, sum(map(answer.live, state.arrays())))
            work.engine_memory = _ELEMENTS_OWN_MEMORY + 2 * resident_memory()
        if work != self._written and not self._context.is_dry_run:
            with log.tolerating("tell elements what is waiting", OSError):
                write_record(self._context.run.waiting_work, work)
                self._written = work

    def _describe(self, queue: QueueState, now: float) -> WaitingQueue:
        calls = [self._state.calls[name] for name in queue.calls]
        # The first to finish are the quick ones, so they must outnumber those that still run.
        is_quick = (
            sum(call.succeeded - call.reused for call in calls) >= len(queue.started)
            and all(call.succeeded > call.reused and call.longest <= timing.QUICK_SHARD for call in calls)
            and all(now - attempt.seen <= timing.QUICK_SHARD for attempt in queue.started.values())
        )
        own = (job for job in self._state.arrays() if job.intent.queue == queue.number)
        arrays = [job.ref for job in own if job.ref and job.phase is not Phase.TRIMMED][-1:]
        partition = self._context.partition(queue.placement.partition)
        limit = queue.placement.time or (partition.max_time if partition else None)
        start = queue.batch_of(next(iter(queue.waiting))).start
        return WaitingQueue(queue.number, queue.kind, start, queue.end, limit, is_quick, *arrays)
