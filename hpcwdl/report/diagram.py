"""The workflow's graph as boxes in ranks, and curves between them."""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from hpcwdl.report.status import CallStatus, Status
from hpcwdl.report.status_text import call_counts

BOX_WIDTH = 168
BOX_HEIGHT = 46
_CHARACTERS = 20  # that fit a box
_RANKS_SIDE_BY_SIDE = 5  # more would not fit the page, and go from top to bottom
_ORDERING_ROUNDS = 4

Node = tuple[str, str, int]  # a call and "", or the ends of a curve and the rank that it passes through


class Box(Struct):
    """One call."""

    x: float
    y: float
    name: str
    counts: str
    title: str
    state: str  # succeeded, running, failed, stopped, queued or idle
    done: float  # the share of its shards


class Diagram(Struct):
    """The shapes of a graph."""

    width: float
    height: float
    boxes: list[Box]
    curves: list[str]  # SVG paths


def draw(awaited: Mapping[str, Sequence[str]], status: Status) -> Diagram:
    """Lay out the graph. `awaited` has each call with the calls that it waits for."""
    ranks, chains = _ranked(awaited)
    _reduce_crossings(ranks, chains)
    across = len(ranks) <= _RANKS_SIDE_BY_SIDE
    # Along the ranks, and within one.
    length, breadth, gap = (BOX_WIDTH, BOX_HEIGHT, 44) if across else (BOX_HEIGHT, BOX_WIDTH, 34)
    sizes = [[14 + breadth * (not node[1]) for node in rank] for rank in ranks]
    widest = max(map(sum, sizes))
    middles: dict[Node, float] = {}
    for rank, own in zip(ranks, sizes, strict=True):
        edge = (widest - sum(own)) / 2
        for node, size in zip(rank, own, strict=True):
            middles[node], edge = edge + size / 2, edge + size

    def point(along: float, within: float) -> tuple[float, float]:
        return (along + 2, within) if across else (within, along + 2)

    def curve(chain: list[Node]) -> str:
        parts = []
        for before, after in pairwise(chain):
            start, end = after[2] * (length + gap) - gap, after[2] * (length + gap)
            a, b, half = middles[before], middles[after], (start + end) / 2
            points = (point(start, a), point(half, a), point(half, b), point(end, b))
            parts.append(
                "{:g} {:g}C{:g} {:g} {:g} {:g} {:g} {:g}".format(*(n for each in points for n in each))
            )
        return "M" + "L".join(parts)

    calls = {call.name: call for call in status.calls}
    boxes = [
        _box(node[0], calls.get(node[0]), *point(node[2] * (length + gap), middle - breadth / 2))
        for node, middle in middles.items()
        if not node[1]
    ]
    return Diagram(*point(len(ranks) * (length + gap) - gap + 2, widest), boxes, list(map(curve, chains)))


def _ranked(awaited: Mapping[str, Sequence[str]]) -> tuple[list[list[Node]], list[list[Node]]]:
    """The nodes of each rank, and those of each curve. A wait that follows from others gets no curve."""
    rank: dict[str, int] = {}
    earlier: dict[str, set[str]] = {}
    for call in TopologicalSorter(awaited).static_order():
        rank[call] = max((rank[other] + 1 for other in awaited[call]), default=0)
        earlier[call] = set(awaited[call]).union(*(earlier[other] for other in awaited[call]))
    ranks: list[list[Node]] = [[] for _ in range(max(rank.values()) + 1)]
    chains = []
    for call, others in awaited.items():
        ranks[rank[call]].append((call, "", rank[call]))
        implied = set[str]().union(*(earlier[other] for other in others))
        for other in (other for other in others if other not in implied):
            passing = [(other, call, between) for between in range(rank[other] + 1, rank[call])]
            chains.append([(other, "", rank[other]), *passing, (call, "", rank[call])])
            for node in passing:
                ranks[node[2]].append(node)
    return ranks, chains


def _reduce_crossings(ranks: list[list[Node]], chains: list[list[Node]]) -> None:
    """Order each rank by the positions of its nodes' neighbours, forwards and backwards in turn."""
    links = [link for chain in chains for link in pairwise(chain)]
    places = {node: (place + 0.5) / len(rank) for rank in ranks for place, node in enumerate(rank)}
    for turn in range(2 * _ORDERING_ROUNDS + 1):
        neighbours: dict[Node, list[Node]] = {}
        for before, after in links:
            neighbours.setdefault(before if turn % 2 else after, []).append(after if turn % 2 else before)
        for rank in reversed(ranks) if turn % 2 else ranks:
            rank[:] = sorted(
                rank,
                key={n: fmean(map(places.__getitem__, neighbours.get(n, [n]))) for n in rank}.__getitem__,
            )
            places |= {node: (place + 0.5) / len(rank) for place, node in enumerate(rank)}


def _box(name: str, call: CallStatus | None, x: float, y: float) -> Box:
    short = name.partition(".")[2] or name
    short = short if len(short) <= _CHARACTERS else f"…{short[1 - _CHARACTERS :]}"
    if not (call and call.total):
        return Box(x, y, short, "not run", f"{name}: not run", "idle", 0)
    counts = call_counts(call)
    words = [f"{count:,} {word}" for word, count in counts.items()]
    states = {
        "failed": "failed",
        "running": "running",
        "cancelled": "stopped",
        "waiting": "queued",
        "not run": "idle",
    }
    word = next((word for word in (*states, "reused") if word in counts), "")
    done = f"{call.succeeded:,}/{call.total:,}"
    shown = f"{done}, {counts[word]:,} {word}" if word else f"{done} done"
    title = ", ".join([f"{name}: {done} done", *words])
    return Box(x, y, short, shown, title, states.get(word, "succeeded"), call.succeeded / call.total)
