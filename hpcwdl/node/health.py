"""Tells when an element should stop claiming, since its node may be what makes shards fail.

Failing is quicker than working, so a bad node would otherwise take nearly all of a run's shards.
"""

from hpcwdl.store.journal import Finished
from hpcwdl.store.queue import Tries

FAILURES_IN_A_ROW = 3
_AFTER_A_SUCCESS = 10  # then they are more likely to be bad rows


class Health:
    """Follows the results of one element."""

    def __init__(self) -> None:
        self._had_fault = False
        self._in_a_row, self._most = 0, FAILURES_IN_A_ROW

    def note(self, result: Finished, tries: Tries) -> None:
        self._had_fault |= result.is_node_fault
        if result.is_quick_failure:
            self._in_a_row += not tries.own  # one shard's retries say nothing new
        else:
            self._in_a_row = 0
            self._most = self._most if result.failure else _AFTER_A_SUCCESS

    @property
    def is_in_doubt(self) -> bool:
        return self._had_fault or self._in_a_row >= self._most
