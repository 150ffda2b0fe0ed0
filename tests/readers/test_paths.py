import pytest

from hpcwdl.readers.paths import PathResolver


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    for name in ("here/a", "here/both", "there/b", "there/both", "there/deep/x", "home/c", "here/é #%,.fq"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "here/link").symlink_to("../there/deep")
    (tmp_path / "here/broken").symlink_to("nowhere")
    (tmp_path / "there/a").symlink_to("../here/a")
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return PathResolver(tmp_path / "there/inputs.json").resolve


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("a", "here/a"),
        ("./b", "there/b"),
        ("~/c", "home/c"),
        ("link/", "here/link"),
        ("link//x", "here/link/x"),
        ("link/../b", "there/b"),
        ("../there/both", "there/both"),
        ("é #%,.fq", "here/é #%,.fq"),
    ],
)
def test_where_paths_lead(resolve, tmp_path, text, found):
    assert resolve(text) == str(tmp_path / found)


def test_file_urls(resolve, tmp_path):
    path = tmp_path / "here/é #%,.fq"
    assert resolve(path.as_uri()) == resolve(f"file://localhost{path}") == str(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("both", "could be .*here/both or .*there/both"),
        ("gone", "does not exist .*here/gone and .*there/gone"),
        ("broken", "is a link to nowhere"),
        ("deep\\x", "write / between folders"),
        ("file://host/a", "does not name a local file"),
        ("", "is not a path"),
        ("a\0", "is not a path"),
        ("x" * 5000, "does not exist"),
    ],
    ids=lambda value: value[:12].replace("\0", ""),
)
def test_refusals(resolve, text, message):
    with pytest.raises(ValueError, match=message):
        resolve(text)
