"""A File or Directory input that is given as an object."""

import pytest

TASK = """task t {
  input { Array[File] files = []  Directory? d }
  command <<<
    for f in ~{sep(" ", files)}; do echo "$(basename $f) $(cat $f)"; done
    ~{"cd " + d + "/.. && grep -R . " + basename(select_first([d])) + " | sort"}
  >>>
  output { Array[String] lines = read_lines(stdout()) }
}"""


@pytest.fixture(autouse=True)
def _files(wdl):
    for name in ("data/a", "data/unlisted", "data/deep/b", "other/c"):
        wdl.write(name, name)


def test_a_location_a_new_name_and_a_listing(wdl):
    deep = {"type": "Directory", "basename": "deep", "listing": [{"type": "File", "basename": "b"}]}
    listing = [{"type": "File", "location": "other/c", "basename": "renamed"}, deep]
    files = [{"type": "File", "location": "data/a", "checksum": "0"}, {"location": "data/a", "basename": "z"}]
    lines = wdl.outputs(TASK, "1.3", inputs={"files": files, "d": {"location": "data", "listing": listing}})
    assert lines == {"lines": ["a data/a", "z data/a", "data/deep/b:data/deep/b", "data/renamed:other/c"]}
    assert wdl.outputs(TASK, "1.3", inputs={"d": {"location": "other/"}}) == {"lines": ["other/c:other/c"]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"type": "File", "location": "data"}, "expected the type Directory"),
        ({"path": "data"}, "whose location or basename gives a plain name"),
        ({"location": "data", "basename": "../up"}, "whose location or basename gives a plain name"),
        ({"location": "data", "listing": [{"basename": "a"}]}, "needs the type"),
        ({"location": "data", "listing": [{"type": "File", "basename": "gone"}]}, "does not exist"),
        ({"location": "data", "listing": [{"type": "File", "basename": "deep"}]}, "is not a File"),
        ({"location": "data", "listing": [{"type": "File", "basename": "a"}] * 2}, "data/a is listed twice"),
        ({"basename": "x", "listing": [{"type": "File", "basename": "a"}]}, "x/a has no location"),
        ({"location": "http://127.0.0.1:1/data", "basename": "x"}, "a URL cannot be renamed or listed"),
    ],
)
def test_a_wrong_object_is_refused(wdl, given, message):
    assert message in wdl.refusal(TASK, "1.3", inputs={"d": given})


def test_a_listed_folder_without_a_listing_comes_whole(wdl):
    given = {"basename": "all", "listing": [{"type": "Directory", "location": "data"}]}
    text = "workflow w { input { Directory d } output { Float bytes = size(d) } }"
    assert wdl.outputs(text, "1.3", inputs={"d": given}) == {"bytes": len("data/adata/unlisteddata/deep/b")}
