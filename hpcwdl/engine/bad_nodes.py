"""Tells a node on which shards fail from a task that fails everywhere, by trying shards on other nodes.

These functions return decisions and change nothing.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from hpcwdl import timing
from hpcwdl.errors import ErrorType
from hpcwdl.node.claims import FAILURES_IN_A_ROW
from hpcwdl.store import ledger
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import AttemptSpec
from hpcwdl.store.state import RunState
from hpcwdl.store.state_parts import QueueState
from hpcwdl.store.transaction import Decision

_MANY_NODES = 5
_MOST_FREE_TRIES = 2
_PAUSE_AFTER = 100  # failures, with at least as many shards still to come

InARow = list[tuple[ledger.QuickFailure, int, int]]


def node_faults(state: RunState) -> Iterator[Decision]:
    """Suspect each node on which a shard failed before its command began. One such failure is enough."""
    found = {}
    for number, position in sorted(state.unjudged):
        attempt = state.queues[number].started[position]
        if attempt.finished and attempt.finished.is_node_fault and (node := state.node_of(attempt)):
            found[attempt.call, node] = attempt.key
    for (call, node), key in found.items():
        yield Decision(ledger.Suspected(call, node), f"{node} may be at fault: {key} could not start there")


def failures_in_a_row(state: RunState) -> Iterator[tuple[Decision, InARow]]:
    """Suspect each node on which several shards of a call failed quickly in a row; with those failures.

    A failure counts only once no shard that started later on its node is still running.
    """
    enough = {node: row for node, row in state.nodes.in_a_row.items() if len(row) >= FAILURES_IN_A_ROW}
    latest: dict[str, float] = {}
    for attempt in (each for queue in state.queues.values() if enough for each in queue.started.values()):
        node = state.node_of(attempt)
        latest[node] = max(attempt.started, latest.get(node, 0))
    for node, row in enough.items():
        for call in dict.fromkeys(failure.call for failure, *_ in row):
            own = [each for each in row if each[0].call == call]
            if sum(failure.started > latest.get(node, 0) for failure, *_ in own) >= FAILURES_IN_A_ROW:
                reason = f"{node} may be at fault: {len(own)} shards of {call} failed there in a row"
                yield Decision(ledger.Suspected(call, node), reason), own


class NodeEvidence:
    """Decides from the failures so far which nodes to avoid. `node_count` gives a partition's size."""

    def __init__(self, state: RunState, node_count: Callable[[str], int]) -> None:
        self._state, self._node_count = state, node_count

    def nodes(self, queue: QueueState) -> int:
        """The number of nodes in the queue's partition."""
        return self._node_count(queue.placement.partition)

    @cached_property
    def _at_work(self) -> dict[str, set[str]]:
        """The nodes on which each call is running."""
        found: dict[str, set[str]] = {}
        for attempt in (each for queue in self._state.queues.values() for each in queue.started.values()):
            if not attempt.finished:
                found.setdefault(attempt.call, set()).add(self._state.node_of(attempt))
        return found

    def fails_everywhere(self, call: str, queue: QueueState) -> bool:
        """Whether the call has failed on so many nodes that its task is at fault, not the nodes."""
        records = self._state.nodes
        suspects, elsewhere = records.suspects.get(call, {}), records.failed_elsewhere.get(call, 0)
        if not (suspects or elsewhere):
            return False
        # Long shards succeed late, so each other node on which they are running counts as a success.
        good = self._state.calls[call].succeeded + len(self._at_work.get(call, set()) - suspects.keys())
        on_many = len(suspects) >= min(self.nodes(queue), _MANY_NODES + 2 * good)
        return on_many or elsewhere >= FAILURES_IN_A_ROW + 2 * good

    def _suspects(self, queue: QueueState) -> Iterator[tuple[str, float]]:
        for call, found in self._state.nodes.suspects.items():
            if not self.fails_everywhere(call, queue):
                yield from found.items()

    def gets_free_try(self, spec: AttemptSpec, queue: QueueState, finished: Finished, node: str) -> bool:
        """Whether the shard runs again on another node without using a retry.

        Its own retries are used first, unless its command never began.
        """
        tries, nodes = spec.tries, self.nodes(queue)
        if not (finished.failure and finished.is_quick_failure and node):
            return False
        if self.fails_everywhere(spec.shard.call, queue):
            return False
        if finished.is_node_fault:
            return len(tries.avoid) < min(_MOST_FREE_TRIES, nodes - 1)
        if nodes == 1 or tries.avoid:
            return False
        lacks_input = finished.duration < 0 and finished.failure.error_type is ErrorType.INPUT
        is_last = tries.own >= spec.shard.max_retries
        return lacks_input or (is_last and any(node == suspect for suspect, _ in self._suspects(queue)))

    def nodes_to_avoid(self, queue: QueueState, now: float, enough: int) -> tuple[str, ...]:
        """The nodes to exclude from a new array, but never all of the partition's.

        A node where elements were lost is excluded once that has happened to `enough` arrays.
        """
        records, since = self._state.nodes, now - timing.NODE_AVOIDED
        if records.avoidance_lifted_at >= max(0, since):
            return ()
        lost = ((node, times.values()) for node, times in records.lost_elements.items())
        own = {
            *queue.kind.avoid,
            *(node for node, times in lost if len(times) >= enough and max(times) > since),
        }
        with_suspects = own | {node for node, time in self._suspects(queue) if time > since}
        return next(
            (tuple(sorted(each)) for each in (with_suspects, own) if len(each) < self.nodes(queue)), ()
        )

    def pauses(self) -> Iterator[Decision]:
        """Pause each call of which many shards have failed quickly, none has succeeded, and many wait."""
        for name, call in self._state.calls.items():
            if call.quick_failures < _PAUSE_AFTER or call.succeeded or call.was_paused:
                continue
            own = [queue for queue in self._state.queues.values() if name in queue.calls]
            running = sum(each.call == name for queue in own for each in queue.started.values())
            waiting = sum(each.call == name for queue in own for each in queue.waiting.values())
            is_hopeless = 2 * running < call.quick_failures and waiting >= _PAUSE_AFTER
            if is_hopeless and any(self.fails_everywhere(name, queue) for queue in own):
                reason = (
                    f"{name} was paused, since {call.quick_failures:,} attempts failed at once and none"
                    " succeeded; fix the cause, or resubmit to try every shard"
                )
                yield Decision(ledger.Paused(name, reason), reason)
