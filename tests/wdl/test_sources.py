"""--imports: folders, and zips as people make them."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import hpcwdl as api
from hpcwdl.errors import BadInput
from hpcwdl.wdl.sources import Documents

MAIN = 'version 1.0\nimport "tasks/a.wdl"\nworkflow w { call a.t  output { String o = t.o } }'
TASK = 'version 1.0\nimport "../b.wdl"\ntask t { command { test -e GATE } output { String o = "zipped" } }'


@pytest.fixture(autouse=True)
def _in_a_folder(wdl):
    wdl.write("main.wdl", MAIN)


def zipped(members, name="x.zip", **options):
    with zipfile.ZipFile(name, "w", **{"compression": zipfile.ZIP_DEFLATED, **options}) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return Path(name)


def follow(places, *uris):
    """The name and text of the document that is reached by these imports, one from the other."""
    documents, number = Documents(list(map(Path, places))), 0
    documents.read_main("main.wdl")
    for uri in uris:
        number = documents.imported(number, "namespace", uri)
    return documents.sources[number].name, documents.texts[number]


@pytest.mark.parametrize(
    ("top", "slash", "clutter"),
    [
        ("", "/", {}),
        ("./", "/", {"tasks/": ""}),
        ("v1.0/", "/", {"__MACOSX/v1.0/._b.wdl": "\0", ".DS_Store": "\0", "README": ""}),
        ("home/me/v1.0/", "\\", {}),
    ],
)
def test_shapes_of_zips(top, slash, clutter):
    members = {f"{top}{name}".replace("/", slash): name for name in ("tasks/a.wdl", "b.wdl")}
    place, shown = zipped(members | clutter), f"x.zip/{top.removeprefix('./')}"
    assert follow([place], "tasks/a.wdl", "../b.wdl") == (f"{shown}b.wdl", "b.wdl")
    assert follow([place], "./tasks/a.wdl", "b.wdl") == (f"{shown}b.wdl", "b.wdl")


def test_the_order_of_places(wdl):
    first, second = zipped({"b.wdl": "first", "c.wdl": "c"}), zipped({"a.wdl": "", "b.wdl": "own"}, "y.zip")
    wdl.write("lib/b.wdl", "folder")
    assert follow([first, second], "b.wdl")[1] == "first"
    assert follow(["lib", first], "b.wdl") == ("lib/b.wdl", "folder")
    assert follow([first, second], "a.wdl", "c.wdl")[1] == "c"
    wdl.write("b.wdl", "beside")
    assert follow([first, second], "b.wdl")[1] == "beside"
    assert follow([first, second], "a.wdl", "b.wdl")[1] == "own"


def link():
    entry = zipfile.ZipInfo("a.wdl")
    entry.external_attr = 0o120777 << 16
    return entry


@pytest.mark.parametrize(
    ("members", "options", "words"),
    [
        ({"../a.wdl": ""}, {}, "nor is a.wdl in x.zip$"),
        ({"old/A.wdl": "", "b.wdl": ""}, {}, "but there is x.zip/old/A.wdl"),
        ({"a.wdl": " " * 21_000_000}, {}, "x.zip/a.wdl: is larger than the limit"),
        (
            {"a.wdl": "text"},
            {"compression": zipfile.ZIP_BZIP2},
            "x.zip/a.wdl: is compressed in an unusual way",
        ),
        ({link(): "/elsewhere"}, {}, "x.zip/a.wdl: is a link"),
    ],
    ids=["outside", "misplaced", "large", "bzip2", "link"],
)
def test_members_that_cannot_be_used(tmp_path, members, options, words):
    with pytest.raises(BadInput, match=words):
        follow([zipped(members, **options)], "a.wdl")
    assert not list(tmp_path.parent.glob("a.wdl")) + list(tmp_path.rglob("a.wdl"))


def test_damaged_zips():
    whole = zipped({"a.wdl": "version 1.0"}, compression=zipfile.ZIP_STORED).read_bytes()
    for content, words in (
        (whole[:40], "is not a zip"),
        (whole.replace(b"1.0", b"1.1"), "a.wdl: is damaged"),
    ):
        Path("x.zip").write_bytes(content)
        with pytest.raises(BadInput, match=words):
            follow(["x.zip"], "a.wdl")


def test_errors_name_the_member():
    place = zipped({"tasks/a.wdl": TASK, "b.wdl": "version 1.0\ntask {"})
    with pytest.raises(BadInput, match=r"x\.zip/b\.wdl:2"):
        api.check("main.wdl", imports=place)
    with pytest.raises(BadInput, match=r"main\.wdl:2.*--imports"):
        api.check("main.wdl")


def test_a_run_needs_the_zip_only_once(hpcwdl, slurm, tmp_path):
    members = {"tasks/a.wdl": TASK.replace("GATE", f"{tmp_path}/gate"), "b.wdl": "version 1.0"}
    zipped(members)
    given = ("main.wdl", "--imports", "x.zip", "--imports", ".")
    assert "workflow w, 1 task" in hpcwdl("check", *given).stdout
    assert json.loads(hpcwdl("check", *given, "--template").stdout) == {}
    hpcwdl("pull", *given)
    hpcwdl("submit", *given, "--dir", "run", "--wait", check=1)
    recorded = hpcwdl("trace", "run", "--provenance").stdout
    assert all(name in recorded for name in (f"{tmp_path}/x.zip", "x.zip/tasks/a.wdl", "x.zip/b.wdl"))

    zipped(members | {"b.wdl": "broken"})
    advice = hpcwdl("resubmit", "run", "--wait", check=1).stderr
    assert "x.zip has been edited" in advice and "--imports x.zip --imports ." in advice
    Path("x.zip").unlink()
    shutil.rmtree("run/state/cache")
    Path("gate").touch()
    assert json.loads(hpcwdl("resubmit", "run", "--wait").stdout) == {"w.o": "zipped"}
