"""What a run's state knows of how its shards fare on each node."""

from msgspec import Struct

from hpcwdl.store import ledger


class NodeRecords(Struct):
    """The evidence against nodes. Times are on the run's clock, unless they are said to be a node's."""

    lost_elements: dict[str, dict[int, float]] = {}  # when each array last lost an element there
    suspects: dict[str, dict[str, float]] = {}  # by call: since when each node is suspected
    failed_elsewhere: dict[str, int] = {}  # by call: the shards that a try on another node did not help
    # The quick failures that started after the node's last success did, each with its queue and position.
    in_a_row: dict[str, list[tuple[ledger.QuickFailure, int, int]]] = {}
    last_success: dict[str, float] = {}  # its start, on the node's clock
    excused_at: float = -1

    def add_success(self, call: str, node: str, started: float) -> None:
        self.last_success[node] = max(started, self.last_success.get(node, 0))
        if call in self.suspects:
            self.suspects[call].pop(node, None)
        if node in self.in_a_row:
            self.in_a_row[node] = [each for each in self.in_a_row[node] if each[0].started > started]

    def add_failure(self, failure: ledger.QuickFailure, queue: int, position: int) -> None:
        if failure.tries.avoid:
            self.failed_elsewhere[failure.call] = self.failed_elsewhere.get(failure.call, 0) + 1
        elif not failure.tries.own and failure.started > self.last_success.get(failure.node, 0):
            self.in_a_row.setdefault(failure.node, []).append((failure, queue, position))

    def add_suspect(self, event: ledger.Suspected, now: float) -> None:
        self.suspects.setdefault(event.call, {})[event.node] = now
        others = [each for each in self.in_a_row.get(event.node, ()) if each[0].call != event.call]
        self.in_a_row[event.node] = others
