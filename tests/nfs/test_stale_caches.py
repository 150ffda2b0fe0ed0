"""Which folders are opened, and when, to make an NFS client ask its server again."""

import os

import pytest
from support.batches import job, lab  # noqa: F401

from hpcwdl import open_run
from hpcwdl.model import Shard
from hpcwdl.store.files import write_atomically
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.queue import AttemptSpec, Claimer, Queue, encode_batch
from hpcwdl.store.visibility import read_fresh, really_missing


@pytest.fixture
def opened(monkeypatch):
    """The folders that are opened or listed, in order."""
    folders, real_open, real_scandir = [], os.open, os.scandir

    def noting_open(path, flags, *rest, **options):
        folders.extend([str(path)] * bool(flags & os.O_DIRECTORY))
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", noting_open)
    monkeypatch.setattr(os, "scandir", lambda path: folders.append(str(path)) or real_scandir(path))
    return folders


def test_only_what_seems_missing_costs_more_requests(tmp_path, opened):
    (there := tmp_path / "there").write_text("text")
    assert (really_missing([str(there)]), read_fresh(str(there), 1), opened) == ([], b"ext", [])
    absent = [f"{tmp_path}/a/b/{name}" for name in "cd"]
    assert really_missing([str(there), *absent]) == absent
    assert opened[-3:] == [str(tmp_path), f"{tmp_path}/a", f"{tmp_path}/a/b"]
    with pytest.raises(FileNotFoundError):
        read_fresh(f"{tmp_path}/absent")
    assert opened[-1] == str(tmp_path)


@pytest.mark.parametrize("fails", [False, True])
def test_wait_refreshes_where_another_process_has_delivered(lab, opened, fails):  # noqa: F811
    command = "mkdir -p /data1/out/d/inner; touch /data1/out/d/inner/a"
    jobs = [job(command, output_target={"file:///data1/out/d": "deep/d"}), *[job("false")] * fails]
    lab.start(*jobs, "--wait", check=int(fails) or True)
    open_run(lab.run).wait()
    wanted = ["my-results", "my-results/deep", "my-results/deep/d/inner", "my-logs"]
    assert {f"{lab.folder}/buckets/{name}" for name in wanted} <= set(opened)


def test_an_element_finds_a_batch_that_its_cached_listing_lacks(tmp_path, monkeypatch):
    """The listing is kept for as long as the folder's time stays the same, as NFS 3 does."""
    run, cached, real = RunFolder(str(tmp_path)), {}, os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: cached.setdefault(os.stat(path).st_mtime, real(path)))
    os.makedirs((queue := Queue(run, 0)).path)
    os.makedirs(f"{run.calls}/t")
    os.utime(queue.path, (1, 1))
    os.listdir(queue.path)
    write_atomically(
        queue.batch_path(range(1)), encode_batch([AttemptSpec(Shard("t", "t", "t", "wdl", ""), "", "t/0")])
    )
    os.utime(queue.path, (1, 1))
    claimer = Claimer(run, 0, 0)
    assert claimer.claim(0) is None
    claimer.expect(0)
    assert claimer.claim(0)[1].folder == "t/0"
