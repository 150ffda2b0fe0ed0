"""Which shards wait, fail or go on, and when a job is asked for. Nothing is fetched or submitted here."""

import random
import time
from types import SimpleNamespace

import pytest

from hpcwdl import timing
from hpcwdl.engine.transfers import TransferTracker
from hpcwdl.errors import ErrorType, ShardError
from hpcwdl.model import Failure, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.state import RunState
from hpcwdl.transfer.lists import FetcherHeartbeat, Fetching, Outcome, TransferFolder, files_at


class Jobs:
    """Stands in for the shards that fetch."""

    def __init__(self, folder):
        self.folder, self.queued, self.ended = folder, {}, {}

    def queue(self, transfers):
        new = {f"job{len(self.queued)}": transfers} if transfers else {}
        for name in new:
            self.folder.write_list(name, transfers, 0)
        self.queued |= new
        return new

    def lists(self):
        return {name: name for name in self.queued}

    def has_ended(self, name):
        return name in self.ended

    def failure(self, name):
        return self.ended.get(name)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "state").mkdir()
    folder = TransferFolder(own := RunFolder(str(tmp_path)))
    context, jobs = (
        SimpleNamespace(run=own, host_fetchers=None, is_dry_run=False, on_slurm=True),
        Jobs(folder),
    )

    def new_engine():
        transfers = TransferTracker(context, SimpleNamespace(state=RunState()), None)
        transfers.jobs = jobs
        return transfers

    return SimpleNamespace(folder=folder, jobs=jobs, new_engine=new_engine)


def sources(*names):
    return [(f"http://127.0.0.1/{name}", None) for name in names]


def shard(key, *names):
    return Shard(key, "c", "c", "wdl", "t", downloads=(sources(*names),))


def consider(engine, shards, fates):
    for each in shards:
        try:
            if not engine.lacks_files(each):
                assert each.key not in fates
                fates[each.key] = "ready"
        except ShardError as error:
            fates[each.key] = str(error)
    engine.released.clear()
    engine.dispatch(more_to_come=False)


@pytest.mark.parametrize("seed", range(10))
def test_each_shard_goes_on_as_soon_as_its_own_transfers_decide_it(run, seed):
    chance, names = random.Random(seed), list("abcdefgh")
    needs = {f"s{n}": chance.sample(names, chance.randint(1, 3)) for n in range(15)}
    failing, ended, fates = set(chance.sample(names, 2)), set(), {}
    consider(engine := run.new_engine(), [shard(key, *own) for key, own in needs.items()], fates)
    for name in chance.sample(names, len(names)):
        run.folder.add_outcome(Outcome(files_at(sources(name))[0].id, name * (name in failing)), 0)
        ended.add(name)
        engine.has_news()
        shards = list(engine.released)
        if chance.random() < 0.4:
            shards, engine = engine.waiting(), run.new_engine()
        consider(engine, shards, fates)
        for key, own in needs.items():
            causes = failing & ended & set(own)
            assert fates.get(key) in (causes or ["ready" if ended >= set(own) else None])
    assert len(run.jobs.queued) == 1 and not engine.are_awaited


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_fetcher_on_another_host_is_replaced_only_once_it_is_silent(run, monkeypatch, is_alive):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    run.folder.write_list("host-1", files_at(sources("a")), 0)
    run.folder.write_beat("host-1", FetcherHeartbeat("elsewhere@1@x", 0, Fetching(1)), first=True)
    consider(engine := run.new_engine(), [shard("s", "a")], {})
    assert engine.is_unsure and not run.jobs.queued
    clock.now += timing.LEASE_SILENCE + 1
    run.folder.write_beat("host-1", FetcherHeartbeat("elsewhere@1@x", is_alive * 1.0, Fetching(1)))
    engine.has_news()
    engine.dispatch(more_to_come=False)
    assert not engine.is_unsure and bool(run.jobs.queued) != is_alive


def test_a_failure_at_submission_gets_one_try_by_a_job_and_both_causes_are_told(run):
    fates, transfer = {}, files_at(sources("a"))[0]
    run.folder.write_list("host-1", [transfer], 0)
    run.folder.add_outcome(Outcome(transfer.id, "not found", final=False), 0)
    for _ in range(2):
        consider(engine := run.new_engine(), [shard("s", "a")], fates)
    assert (fates, len(run.jobs.queued)) == ({}, 1)
    run.folder.add_outcome(Outcome(transfer.id, "no network"), 0)
    assert engine.has_news()
    consider(engine, list(engine.released), fates)
    assert fates == {"s": "no network; at submission: not found"}


def test_a_job_that_fails_takes_with_it_only_what_it_had_not_fetched(run):
    consider(engine := run.new_engine(), [shard("s", "a"), shard("t", "b")], fates := {})
    run.folder.add_outcome(Outcome(files_at(sources("a"))[0].id), 0)
    run.jobs.ended["job0"] = Failure(ErrorType.NODE_FAILURE, "its node failed")
    engine.has_news()
    consider(engine, list(engine.released), fates)
    assert fates == {"s": "ready", "t": "the job that fetches http://127.0.0.1/b has ended: its node failed"}
