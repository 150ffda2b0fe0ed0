"""Tells a scancel of the whole run, after which nothing may be submitted, from one of a part of it."""

import time
from typing import Literal

Target = Literal["element", "array", "helper"]

# One scancel of many jobs takes a moment to reach them all.
_SPREAD_SECONDS = 5
_REMEMBERED_SECONDS = 90


class Scancels:
    def __init__(self) -> None:
        self._seen: dict[Target, float] = {}

    def saw(self, target: Target) -> None:
        self._seen[target] = time.time()

    @property
    def quiet_at(self) -> float:
        """Until then, submitting might revive what is just being cancelled."""
        return max(self._seen.get("element", 0), self._seen.get("array", 0)) + _SPREAD_SECONDS

    def meant_everything(self) -> bool:
        """Given that the run has no element left."""
        recent = {
            target for target, moment in self._seen.items() if time.time() - moment < _REMEMBERED_SECONDS
        }
        return "array" in recent or {"element", "helper"} <= recent
