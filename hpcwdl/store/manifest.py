"""What the engine tells elements: each array's manifest, and how to wake the helper job."""

from typing import Literal

from msgspec import Struct

from hpcwdl.model import NodeSettings
from hpcwdl.scheduler.protocol import JobRef, Placement

WakeOn = Literal["anything", "results", "trouble"]


class Manifest(Struct, omit_defaults=True):
    """What the elements of one array need to know."""

    name: str
    executor: Literal["slurm", "local"]
    queue: int
    start: int  # the first position that was free at submission
    home: int  # element i tries position home + i first
    elements: int
    placement: Placement
    settings: NodeSettings


class PendingHelper(Struct):
    """The helper job that waits in the queue, and when an element is to start it early."""

    job: JobRef
    number: int
    sleep: str  # differs each time its start is set, so that one element a time wakes it
    wake_on: WakeOn
    pause: float = 0  # the least seconds from the setting of its start to the start
