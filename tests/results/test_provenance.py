import hashlib
import sys

import hpcwdl as package
from hpcwdl.cache.origins import IMAGE_NOTE, NodeNotes
from hpcwdl.model import Image, Shard
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.notes import read_note
from hpcwdl.store.queue import AttemptSpec


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_run_records_how_it_came_about(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(
        sys, "argv", ["/bin/weekly.py", "--password", "opensesame", "db_token=abcdefgh", "n=3"]
    )
    (tmp_path / "t.wdl").write_text("version 1.1\ntask t { input { Int n  String token } command {} }")
    (tmp_path / "w.wdl").write_text(
        'version 1.1\nimport "t.wdl"\nworkflow w { input { Int n  String token }'
        " if (false) { call t.t { input: n, token } } }"
    )
    (tmp_path / "in.json").write_text('{"n": 3, "token": "hunter2"}')
    found = package.submit("w.wdl", "in.json", executor="local", wait=True).provenance().to_dict()
    assert found["submitted"]["version"] == package.__version__
    assert found["submitted"]["command"] == ["weekly.py", "--password", "***", "db_token=***", "n=3"]
    assert found["inputs"] == {"n": 3, "token": "***"}
    files = [tmp_path / name for name in ("w.wdl", "t.wdl", "in.json")]
    assert found["documents"] == [{"path": str(path), "sha256": sha256(path)} for path in files]


def test_an_image_is_read_once_for_all_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (sif := tmp_path / "a.sif").write_bytes(b"image")
    expected = [f"sha256:{sha256(sif)}", "sha256:abc", ""]
    images = (
        Image("docker://a:1", str(sif)),
        Image("docker://b@sha256:abc", str(sif)),
        Image("file:///c", str(tmp_path)),
    )
    spec = AttemptSpec(Shard("t", "t", "t", "wdl", "0"), "", "t/0", images=images)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        NodeNotes(run := RunFolder(str(tmp_path / name))).add(
            spec, zip("xyz", (i.reference for i in images), strict=True)
        )
        assert [read_note(run, IMAGE_NOTE, mark) for mark in "xyz"] == expected
        sif.unlink(missing_ok=True)
