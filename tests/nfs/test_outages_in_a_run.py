"""ESTALE and EIO in the simulator: for journals, claims, the ledger and snapshots, on every host."""

import errno
import os
import random

import pytest
from greenlet import getcurrent
from support.outages import Outage
from support.simulator.checks import check
from support.simulator.scenario import LOGIN_NODES, Scenario
from support.wdl_driver import Bench, drive

SEEDS = int(os.environ.get("OUTAGE_SEEDS", "25"))
CHANGES = ("mkdir", "link", "replace", "unlink")


class WithOutages(Scenario):
    """Now and then a host's file operations fail for a while. A change may be carried out all the same."""

    def __init__(self, seed):
        super().__init__(seed)
        self._chance = random.Random(seed)
        self._left, self._until = 6, {}
        self.errors = self._danger = 0
        files = self.simulation.files
        for name in {*files.CALLS, "open_stream"} - {"dup", "lseek", "fstat", "close"}:
            setattr(files, name, self._failing(name, getattr(files, name)))

    def _strike(self, fault):
        """Slurm's own troubles are left to the other seeds."""
        if fault in (self._wait, self._look, self._kill, self._preempt, self._fill_disk):
            super()._strike(fault)

    def _failing(self, name, real):
        def operation(*arguments, **options):
            # Only the helper job's script, which has no need of an answer, looks at that file.
            if str(arguments[0]).endswith("/relieved") or not self._is_out():
                return real(*arguments, **options)
            if name in CHANGES and self._chance.random() < 0.5:
                real(*arguments, **options)
            self.errors += 1
            code = self._chance.choice([errno.ESTALE, errno.EIO])
            raise OSError(code, os.strerror(code))

        return operation

    def _is_out(self):
        world, process = self.world, self.world.current
        # The other commands report the error to the person who typed them.
        if process.thread is not getcurrent() or (process.host in LOGIN_NODES and process.name != "wait"):
            return False
        if self._left and self._chance.random() < 0.01:
            self._left -= 1
            self._until[process.host] = world.now + self._chance.choice([0, 0.1, 5, 90])
            return True
        return world.now < self._until.get(process.host, 0)


def test_no_finished_shard_is_lost_and_every_run_ends():
    errors = 0
    for seed in range(SEEDS):
        scenario = WithOutages(seed).play()
        errors += scenario.errors
        try:
            check(scenario)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
    assert errors > 10 * SEEDS


def test_an_outage_is_no_fault_of_a_workflows_expression(tmp_path, monkeypatch):
    """The engine starts afresh after an OSError, whereas a fault would end the run."""
    monkeypatch.chdir(tmp_path)
    (bench := Bench(tmp_path)).write("data/n.txt", "7\n")
    run = bench.prepare(
        'workflow w { input { File n } output { Int i = read_int(n)  Float s = size("data/n.txt") } }',
        assignments={"n": "data/n.txt"},
    )
    with Outage(tmp_path / "data").in_force() as counted:
        assert drive(run).outputs == {"w.i": 7, "w.s": 2.0}
    assert counted.operations
    for first in range(len(counted.operations)):
        with Outage(tmp_path / "data", first, 1 << 30).in_force(), pytest.raises(OSError):
            drive(run)
