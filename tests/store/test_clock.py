import os
import time

import pytest

from hpcwdl.store import ledger
from hpcwdl.store.state import RunState
from hpcwdl.store.transaction import RunClock


@pytest.mark.parametrize(("another_wrote_since", "expected"), [(False, 105), (True, 6)])
def test_only_the_time_since_this_hosts_own_last_word_counts(another_wrote_since, expected):
    state = RunState()
    state.add_entry(ledger.Entry(time.time() - 100, host=os.uname().nodename, clock=5))
    if another_wrote_since:  # perhaps a moment ago, and what it is waiting for has not had its time
        state.add_entry(ledger.Entry(0, host="elsewhere", clock=6))
    assert RunClock(state).now() == pytest.approx(expected, abs=20)
