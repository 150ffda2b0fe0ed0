import os

import pytest

from hpcwdl.links import MOST_LINKS, link_text, resolve


@pytest.fixture
def top(tmp_path):
    top = tmp_path.resolve()
    (top / "data/deep").mkdir(parents=True)
    (top / "data/file").touch()
    links = {"near": "data/deep", "far": f"{top}/near", "data/deep/up": "../file", "dangling": "data/none"}
    for name, text in links.items():
        (top / name).symlink_to(text)
    return top


def entries_passed(path):
    passed = []
    resolve(path, lambda entry: passed.append(entry) or link_text(entry))
    return passed


@pytest.mark.parametrize("path", ["data/file", "far/up", "near/../file", "./far//", "dangling", "none/x"])
def test_a_path_leads_where_realpath_says(top, path):
    assert resolve(f"{top}/{path}", link_text) == os.path.realpath(f"{top}/{path}")


def test_every_link_on_the_way_is_seen(top):
    links = list(filter(os.path.islink, entries_passed(f"{top}/far/up")))
    assert links == [f"{top}/far", f"{top}/near", f"{top}/data/deep/up"]


@pytest.mark.parametrize("text", ["loop", "loop/loop"])
def test_a_loop_ends(top, text):
    (top / "loop").symlink_to(text)
    assert entries_passed(f"{top}/loop").count(f"{top}/loop") == MOST_LINKS + 1
