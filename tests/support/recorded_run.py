"""Writes the records of a run that never ran, for views of runs too large or too unlucky to stage."""

import os
import time

from hpcwdl.api.run import Run
from hpcwdl.engine.enqueue import make_spec
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, Failure, Shard
from hpcwdl.scheduler.protocol import Placement
from hpcwdl.site.settings import Site
from hpcwdl.store import journal, ledger
from hpcwdl.store.files import write_record
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import FORMAT, RunInfo
from hpcwdl.store.queue import QueueKind, Tries
from hpcwdl.store.reader import RunReader
from hpcwdl.store.transaction import Transaction
from hpcwdl.units import GIB

PLACEMENT = Placement("short", 4, 8 * GIB, 3600)
EXIT_1 = Failure(ErrorType.COMMAND_FAILED, "exited with code 1")


class RecordedRun:
    def __init__(self, path):
        self.folder = RunFolder(str(path))
        os.makedirs(self.folder.ledger)
        self.now = time.time()
        info = RunInfo(
            format=FORMAT,
            id="recorded",
            token="0",
            name="wf",
            kind="wdl",
            source="wf.wdl",
            folder=self.folder.path,
            created=self.now,
            host="elsewhere",
            user=os.getuid(),
            executor="local",
            chained=True,
            totals={},
            containers=False,
            fail_fast=False,
            max_parallel=None,
            reuse=None,
            site_file=None,
        )
        write_record(self.folder.info, info)
        write_record(self.folder.settings, Site())
        self._transaction = Transaction(RunReader(self.folder))
        self._jobs = 0

    def add(
        self,
        call,
        indexes,
        *,
        placement=PLACEMENT,
        seconds=60,
        peak=GIB,
        cores=1,
        failure=None,
        stderr=None,
        attempt=0,
        final=True,
        width=50,
        labels=False,
        task="0",
    ):
        """Attempts, `width` at a time. `failure` and `stderr` may hold {i}, for the last index."""
        tries = Tries(attempt, attempt)
        specs = [make_spec(_shard(call, index, task, labels), "", tries, ()) for index in indexes]
        for spec in specs:
            self._transaction.enqueue(spec, QueueKind(placement))
        self._transaction.commit()
        queue, first = self._transaction.state.open[specs[0].shard.key]
        job, self._jobs = self._jobs, self._jobs + 1
        os.makedirs(self.folder.job(job).path)
        self._transaction.decide(ledger.Submitting(job, f"job{job}", queue=queue))
        allocation = Allocation(placement.cpu, placement.memory, "scontrol", node="c1")
        for element in range(min(width, len(specs))):
            name = journal.element_name("1", element, 0)
            log = journal.Journal(self.folder, job, name)
            for turn, spec in enumerate(specs[element::width]):
                position, started = first + element + turn * width, self.now + turn * seconds
                index = (*spec.shard.index[-1:], 0)[0]
                own = failure and Failure(failure.error_type, failure.reason.replace("{i}", str(index)))
                finished = journal.Finished(
                    started + seconds, position, own, {}, int(bool(own)), seconds, peak, cores * seconds
                )
                log.write(journal.Started(started, position))
                if not turn:
                    log.write(journal.Allocated(started, allocation))
                log.write(finished)
                if stderr is not None:
                    self._write_stderr(spec, stderr.replace("{i}", str(index)))
                if own:
                    self._transaction.decide(ledger.Judged(queue, position, own))
                if own and final:
                    facts = {"placement": placement, "element": name, "finished": finished}
                    self._transaction.decide(ledger.Failed(spec.shard, own, tries, spec.folder, **facts))
            log.announce()
        self.now += -(-len(specs) // width) * seconds
        self._transaction.commit()
        return self

    def _write_stderr(self, spec, text):
        folder = self.folder.shard(spec.folder)
        os.makedirs(folder.work)
        with open(folder.stderr, "w") as log:
            log.write(text)

    def end(self, state):
        ledger.commit(
            self.folder, self._transaction.state.entries, ledger.Entry(self.now, [ledger.Ended(state)])
        )
        return Run(self.folder)


def _shard(call, index, task, labels):
    index = index if isinstance(index, tuple) else (index,)
    key = call + "".join(f"[{i}]" for i in index)
    return Shard(
        key,
        call,
        call.rpartition(".")[2],
        "wdl",
        task,
        index,
        {"sample": f"s{index}"},
        label=f"S{index[0] + 1:02}" if labels else "",
    )
