import errno
import os
import shutil

import pytest

from hpcwdl.transfer.deliver import deliver
from hpcwdl.transfer.urls import TransferError


@pytest.fixture
def results(tmp_path):
    folder = tmp_path / "results"
    (folder / "sub/empty").mkdir(parents=True)
    (folder / "a").write_text("1")
    (folder / "sub/b").symlink_to("../a")
    return folder


def test_a_tree_arrives_with_links_replaced_by_content(results, tmp_path):
    deliver(str(results), (target := tmp_path / "new place/x").as_uri())
    assert sorted(str(path.relative_to(target)) for path in target.rglob("*")) == [
        "a",
        "sub",
        "sub/b",
        "sub/empty",
    ]
    assert not (target / "sub/b").is_symlink()
    assert (target / "sub/b").read_text() == "1"


def test_only_a_spent_file_of_our_own_is_hard_linked(results, tmp_path):
    deliver(str(results / "a"), str(tmp_path / "copy"))
    deliver(str(results / "sub/b"), str(tmp_path / "through-link"), spent=True)
    assert (results / "a").stat().st_nlink == 1
    deliver(str(results / "a"), str(tmp_path / "link"), spent=True)
    assert (tmp_path / "link").samefile(results / "a")


def test_a_full_disk_leaves_the_old_file(results, tmp_path, monkeypatch):
    def half_copy(_, draft):
        with open(draft, "w") as stream:
            stream.write("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (target := tmp_path / "out").write_text("old")
    monkeypatch.setattr(shutil, "copy", half_copy)
    with pytest.raises(TransferError, match="No space"):
        deliver(str(results / "a"), str(target))
    assert (target.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["out", "results"])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "No such file"),
        (lambda path: path.symlink_to("."), "a folder that holds it"),
    ],
)
def test_a_tree_that_cannot_be_copied_is_refused_first(results, tmp_path, spoil, words):
    spoil(results / "z")
    with pytest.raises(TransferError, match=words):
        deliver(str(results), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_wrong_destinations(results, web):
    with pytest.raises(TransferError, match="Is a directory"):
        deliver(str(results / "a"), str(results / "sub"))
    with pytest.raises(TransferError, match="use a path"):
        deliver(str(results / "a"), f"{web.url}/a")


def test_s3_with_tags(results, s3):
    deliver(str(results), f"{s3.url}/out/", tags={"kind": "raw reads"})
    deliver(str(results / "a"), f"{s3.url}/one #1", tags={"a": "1", "b": "2"})
    assert s3.keys() == ["one #1", "out/a", "out/sub/b"]
    assert (s3.get("out/sub/b"), s3.tags("out/a")) == (b"1", {"kind": "raw reads"})
    assert s3.tags("one #1") == {"a": "1", "b": "2"}
    with pytest.raises(TransferError, match="cannot deliver"):
        deliver(str(results / "a"), f"{s3.url}-missing/a")
