"""Tells a node on which shards fail from a task that fails everywhere. Nothing here changes anything.

Only a try on another node can show which it is. `nodes` is always the number of nodes in the partition.
"""

from collections.abc import Iterable, Iterator

from hpcwdl import timing
from hpcwdl.errors import ErrorType
from hpcwdl.node.health import FAILURES_IN_A_ROW
from hpcwdl.store import ledger
from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import Ticket
from hpcwdl.store.state import QueueState, RunState
from hpcwdl.store.transaction import Decision

_MANY_NODES = 5
_MOST_FREE_TRIES = 2
_PAUSE_AFTER = 100  # failures, with at least as many shards still to come

InARow = list[tuple[ledger.QuickFailure, int, int]]


def fails_everywhere(state: RunState, call: str, nodes: int) -> bool:
    succeeded, records = state.calls[call].succeeded, state.nodes
    on_many = len(records.suspects.get(call, ())) >= min(nodes, max(_MANY_NODES, succeeded))
    return on_many or records.failed_elsewhere.get(call, 0) >= FAILURES_IN_A_ROW + succeeded


def node_faults(state: RunState) -> Iterator[Decision]:
    """One such fault is enough, since no command had begun."""
    found = {}
    for number, position in sorted(state.unjudged):
        attempt = state.queues[number].started[position]
        if attempt.finished and attempt.finished.is_node_fault and (node := state.node_of(attempt)):
            found[attempt.call, node] = attempt.key
    for (call, node), key in found.items():
        yield Decision(ledger.Suspected(call, node), f"{node} may be at fault: {key} could not start there")


def failures_in_a_row(state: RunState) -> Iterator[tuple[Decision, InARow]]:
    """They count only once nothing that started later on their node is still running."""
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


def gets_free_try(state: RunState, ticket: Ticket, finished: Finished, node: str, nodes: int) -> bool:
    """On another node. A shard's own retries come first, unless its command never began."""
    call, tries = ticket.shard.call, ticket.tries
    if not (finished.failure and finished.is_quick_failure and node) or fails_everywhere(state, call, nodes):
        return False
    if finished.is_node_fault:
        return len(tries.avoid) < min(_MOST_FREE_TRIES, nodes - 1)
    lacks_input = finished.duration < 0 and finished.failure.error_type is ErrorType.INPUT
    is_suspect = node in state.nodes.suspects.get(call, ()) and tries.own >= ticket.shard.max_retries
    return nodes > 1 and not tries.avoid and (lacks_input or is_suspect)


def nodes_to_avoid(
    state: RunState, queue: QueueState, now: float, nodes: int, enough: int
) -> tuple[str, ...]:
    """`enough` arrays must have lost elements on a node. A doubtful node is better than none."""
    records, since = state.nodes, now - timing.NODE_AVOIDED
    if records.excused_at >= max(0, since):
        return ()
    lost = [
        n
        for n, times in records.lost_elements.items()
        if len(times) >= enough and max(times.values()) > since
    ]
    suspects = (found for call, found in records.suspects.items() if not fails_everywhere(state, call, nodes))
    own = {*lost, *queue.kind.avoid}
    with_suspects = own | {node for found in suspects for node, time in found.items() if time > since}
    return next((tuple(sorted(each)) for each in (with_suspects, own) if len(each) < nodes), ())


def pauses(state: RunState, queues: Iterable[tuple[QueueState, int]]) -> Iterator[Decision]:
    """For the calls of which no shard has got anywhere. Each queue comes with its `nodes`."""
    for name, call in state.calls.items():
        if call.quick_failures < _PAUSE_AFTER or call.succeeded or call.was_paused:
            continue
        own = [(queue, nodes) for queue, nodes in queues if name in queue.calls]
        running = sum(each.call == name for queue, _ in own for each in queue.started.values())
        waiting = sum(each.call == name for queue, _ in own for each in queue.waiting.values())
        is_hopeless = 2 * running < call.quick_failures and waiting >= _PAUSE_AFTER
        if is_hopeless and any(fails_everywhere(state, name, nodes) for _, nodes in own):
            reason = (
                f"{name} was paused, since {call.quick_failures:,} attempts failed at once and none"
                " succeeded; mend the cause, or resubmit to try every shard"
            )
            yield Decision(ledger.Paused(name, reason), reason)
