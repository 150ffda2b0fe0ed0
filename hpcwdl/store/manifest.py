"""What the engine tells elements: each array's manifest, and how to wake the helper job."""

from typing import Literal

from msgspec import Struct

from hpcwdl.model import NodeSettings
from hpcwdl.scheduler.protocol import JobRef, Placement


class Manifest(Struct, omit_defaults=True):
    name: str
    executor: Literal["slurm", "local"]
    queue: int
    start: int  # the first position that was free at submission
    home: int  # element i tries position home + i first
    elements: int
    placement: Placement
    settings: NodeSettings


class Sleeper(Struct):
    """The pending helper job."""

    job: JobRef
    number: int
    sleep: str  # differs each time it is put to sleep, so that one element a time wakes it
    wake_on: Literal["anything", "results", "trouble"]
    not_before: float
