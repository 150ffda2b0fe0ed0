"""Outputs are read as the command meant them, and last."""

import json
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def stale():
    """A file that the node has in /tmp."""
    with tempfile.NamedTemporaryFile("w", dir="/tmp", suffix=".txt") as file:
        print("the node's", file=file, flush=True)
        yield file.name


def test_a_containers_paths_are_its_own(contained, stale):
    command = f"""
        echo mine > {stale}; echo mine > {stale}.part; ln -s {stale} link; ln -s /tmp folder
        mkdir -p /opt/made /cromwell_root/sub; echo mine > /opt/made/a; echo mine > /cromwell_root/sub/b
        ln -s /etc/passwd users"""
    outputs = f"""
        Array[File] files = flatten([["{stale}", "link", "/opt/made/a", "sub/b", "/cromwell_root/sub/b"],
          glob("{stale}*"), glob("folder/*.part"), glob("li*"), glob("/opt/m*/*")])
        Array[String] texts = [read_string("{stale}"), read_string("link")]
        File? absent = "/etc/os-release"
        Boolean own_users = read_string("users") == read_string("/etc/passwd") && size("users") < 200
        Directory made = "/opt/made" """
    got = contained.submit(contained.task("t", command, "", outputs))
    assert [Path(path).read_text() for path in got["files"]] == ["mine\n"] * 10
    assert all(Path(path).resolve().is_relative_to(contained.run) for path in got["files"])
    assert (got["texts"], got["absent"], got["own_users"]) == (["mine"] * 2, None, True)
    assert Path(got["made"], "a").read_text() == "mine\n"


def test_an_input_behind_a_linked_folder_may_be_moved_and_globbed(contained, tmp_path):
    original = contained.put("a.fa")
    (tmp_path / "linked").symlink_to(contained.data)
    text = contained.task("t", "mv ~{f} moved.fa", outputs='Array[File] moved = glob("*.fa")')
    [moved] = contained.submit(text, f"f={tmp_path}/linked/a.fa")["moved"]
    assert Path(moved).read_text() == original.read_text()


def test_what_only_the_node_has_is_no_output(contained, stale):
    for output in (f'File o = "{stale}"', 'String o = read_string("link")', 'Directory o = "out"'):
        text = contained.task("t", f"mkdir out; ln -s {stale} link; ln -s {stale} out/", "", output)
        (error,) = contained.submit(text, check=1).values()
        assert error["errorType"] == "OutputError"


def test_links_in_a_directory_output_resolve_afterwards(tasks):
    command = """mkdir -p out/sub $TMPDIR/tree; cd out
        echo r > $TMPDIR/r; echo r > $TMPDIR/tree/r; echo r > ../beside; ln -s $PWD/../beside $TMPDIR/hop
        ln -s $TMPDIR/r sub/scratch; ln -s $TMPDIR/tree tree; ln -s ../beside up; ln -s $TMPDIR/hop hop
        ln -s ~{f} input; ln -s sub/scratch inner"""
    got = tasks.submit(tasks.task("t", command, outputs='Directory d = "out"'), f"f={tasks.put('r', 'r')}")
    tasks.command("clean", tasks.run)
    copied = json.loads(tasks.command("outputs", tasks.run, "--to", "got").stdout)["t.d"]
    for folder in (got["d"], copied):
        for name in ("sub/scratch", "tree/r", "up", "hop", "input", "inner"):
            assert Path(folder, name).read_text().strip() == "r"


def test_a_shard_on_the_host_after_one_in_a_container(contained, on_host, stale):
    text = contained.task("first", "true", "") + on_host.task(
        "t", "", "", f'String s = read_string("{stale}")'
    )
    text += "workflow w { call first  call t after first  output { String s = t.s } }"
    assert contained.submit(text, linger=30) == {"s": "the node's"}
    assert len(list(contained.run.glob("jobs/*/*.journal"))) == 1
