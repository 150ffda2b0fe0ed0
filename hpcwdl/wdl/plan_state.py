"""The state of a workflow under way: the values that each instance of each block has so far."""

from collections import deque

from msgspec import Struct, field

from hpcwdl.model import Json, Source
from hpcwdl.wdl.graph import Slot

Index = tuple[int, ...]


class Frame(Struct, gc=False, eq=False):
    """One instance of a block. It is dropped when all its steps have ended."""

    parent: "Frame | None"
    index: Index
    values: dict[Slot, Json]
    started: bytearray  # by the position of a step
    unfinished: int
    label: str = ""


class Expansion(Struct, eq=False):
    """A scatter under way in one frame."""

    frame: Frame
    step: int
    items: list[Json]
    count: int
    gathered: dict[Slot, list[Json]]
    missing: dict[Slot, int]
    live: dict[int, Frame] = {}
    made: int = 0
    is_open: bool = False
    labels: list[str] = []  # of its items; those of rows are in the run's documents

    def is_finished(self, item: int) -> bool:
        return item < self.made and item not in self.live


class PlanState(Struct):
    """What a `WorkflowPlan` saves, to go on from later."""

    root: Frame
    ready: deque[tuple[Frame, int]] = field(default_factory=deque)
    running: dict[str, tuple[Frame, int]] = {}
    expansions: dict[tuple[int, Index], Expansion] = {}
    opened: list[Expansion] = []  # those with items left to make, the newest last
    awaiting_download: dict[Source, list[tuple[Frame, int]]] = {}  # the steps that wait for each download
    rows_offset: int = 0
    finished: list[tuple[int, dict[str, Json]]] = []
    faults: list[str] = []
    # By the key of a shard that serves every row: the other rows that wait for it, and then its result.
    sharing: dict[str, list[Frame]] = {}
    shared: dict[str, list[Json]] = {}
    labels: dict[int, list[str]] = {}  # by the number of each outermost scatter that has begun
    newly_finished: dict[
        int, list[int]
    ] = {}  # by the same: the labelled items that have finished and not been told
