"""However a run is read, bit by bit, from a snapshot or from its start, it adds up to the same."""

import os

from hypothesis import given
from hypothesis import strategies as st

from hpcwdl.engine.enqueue import QueueKind, make_spec
from hpcwdl.errors import ErrorType
from hpcwdl.model import Failure, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.store import journal, ledger
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.queue import Tries
from hpcwdl.store.reader import RunReader
from hpcwdl.store.transaction import Transaction

PLACEMENT = Placement("p", 1, 1)
LOST = Failure(ErrorType.LOST, "lost")
ACTIONS = st.lists(
    st.tuples(st.sampled_from(["queue", "succeed", "retry", "fail", "save"]), st.integers(0, 99))
)


def summary(state):
    outputs = {key: success.outputs for key, success in state.successes.items()}
    return outputs, state.open, set(state.failed), state.calls["t"].succeeded


@given(ACTIONS)
def test_only_an_attempt_that_was_not_judged_counts(tmp_path_factory, actions):
    run = RunFolder(str(tmp_path_factory.mktemp("run")))
    os.makedirs(run.ledger)
    os.makedirs(run.job(0).path)
    transaction = Transaction(RunReader(run))
    element, specs, expected = journal.Journal(run, 0, "0.1.0"), [], {}

    def queue(index, serial):
        shard = Shard(f"t[{index}]", "t", "t", "wdl", "t", (index,))
        specs.append(make_spec(shard, "", Tries(serial=serial), ()))
        transaction.enqueue(specs[-1], QueueKind(PLACEMENT))
        transaction.commit()

    queue(0, 0)
    transaction.decide(ledger.Submitting(0, "job", queue=0))
    transaction.commit()
    for action, pick in actions:
        position = pick % len(specs)
        spec = specs[position]
        is_open = transaction.state.open.get(spec.shard.key) == (0, position)
        if action == "queue":
            queue(len(specs), 0)
        elif action == "save":
            transaction.reader.save(b"plan")
        elif action == "succeed" and not os.path.exists(run.shard(spec.folder).path):
            os.mkdir(run.shard(spec.folder).path)
            element.write(journal.Started(1, position))
            element.write(journal.Finished(2, position, outputs={"by": position}))
            element.announce()
            transaction.reader.read_journals()
            expected |= {spec.shard.key: {"by": position}} if is_open else {}
        elif action in ("retry", "fail") and is_open:
            transaction.decide(ledger.Judged(0, position, LOST))
            if action == "retry":
                queue(spec.shard.index[0], spec.tries.serial + 1)
            else:
                transaction.decide(ledger.Failed(spec.shard, LOST, spec.tries))
                transaction.commit()

    assert summary(transaction.state)[0] == expected
    for snapshot in (True, False):
        assert summary(RunReader(run, snapshot=snapshot).state) == summary(transaction.state)
