"""Shards that share a large input folder do not each go through it, and still see any change to it."""

import os
from contextlib import closing

import pytest

from hpcwdl.errors import ShardError
from hpcwdl.staging import originals
from hpcwdl.staging.originals import Originals


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Runs a function as a shard's command, and gives the paths that were looked at meanwhile."""
    monkeypatch.setattr(originals, "_SECONDS_KEPT", 10**6)
    monkeypatch.setattr(originals, "MOST_LEASES", 0)
    (tmp_path / "in/deep").mkdir(parents=True)
    for name in (*range(150), "deep/file", "../target"):
        (tmp_path / f"in/{name}").touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "target")
    looks = []
    for name in ("stat", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real, **how: looks.append(path) or real(path, **how))

    def shard(command=lambda: None, paths=(str(tmp_path / "in"),)):
        looks.clear()
        with closing(Originals(paths, (), "/run", strict=True)):
            command()
        return set(looks)

    shard()
    shard()
    return shard


def test_a_later_shard_looks_only_at_the_folder_itself(shard, tmp_path):
    assert shard() == {str(tmp_path / "in")}


@pytest.mark.parametrize(
    ("name", "verb"), [("7", "changed"), ("deep/file", "changed"), ("link", "changed"), ("new", "added")]
)
def test_its_changes_are_found_and_not_blamed_on_the_next(shard, tmp_path, name, verb):
    with pytest.raises(ShardError, match=f"{name} was {verb}"):
        shard(lambda: (tmp_path / "in" / name).write_text("x"))
    shard()


def test_a_long_list_of_files_is_gone_through_once_but_for_a_shard_s_own(shard, tmp_path):
    shared = [str(tmp_path / f"in/{name}") for name in (*range(140), "link")]
    for own in (140, 141, 142):
        looks = shard(paths=[*shared, str(tmp_path / f"in/{own}")])
    assert looks == {str(tmp_path / "in/142")}
    shard((tmp_path / "in/141").unlink, shared)
    for name in ("in/7", "target"):
        with pytest.raises(ShardError, match="was changed"):
            shard(lambda name=name: (tmp_path / name).write_text("x"), shared)
        shard(paths=shared)


def test_a_later_shard_s_write_through_a_hard_link_is_found(on_host):
    """inotify reports such a write to the link's folder, not to the original's."""
    for number in range(150):
        on_host.put(f"many/{number}", "x")
    large = on_host.put("many/large")
    append = """awk -v last=~{i} 'BEGIN { if (last == 3) print "x" >> ARGV[1] }' ~{f}/large"""
    workflow = "workflow w { input { Directory f } scatter (i in range(4)) { call t { f, i } } }\n"
    text = workflow + on_host.task("t", append, "Directory f  Int i")
    with large.open("a"):  # so that no lease is granted, as on NFS
        failed = on_host.submit(text, f"f={large.parent}", check=1)
    assert list(failed) == ["w.t[3]"]
    assert f"{large} was changed" in failed["w.t[3]"]["reason"]
