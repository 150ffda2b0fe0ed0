"""What the engine tells elements: each array's manifest, and how to wake the helper job."""

import time
from typing import Literal

from msgspec import Struct

from hpcwdl.model import NodeSettings
from hpcwdl.scheduler.protocol import JobRef, Placement, Start

WakeOn = Literal["anything", "results", "trouble"]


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
    wake_on: WakeOn
    not_before: float

    def earliest_start(self) -> Start:
        return Start(delay=max(0, round(self.not_before - time.time())))
