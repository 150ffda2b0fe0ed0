"""gs:// URLs, fetched through gcsfs."""

import json
import os
from pathlib import Path

import pytest

from hpcwdl.transfer.fetch import fetch, remote_version, version_of
from hpcwdl.transfer.google import credentials_file
from hpcwdl.transfer.urls import Refusal, TransferError


def test_a_public_file_needs_no_credentials_and_its_key_is_literal(gcs, tmp_path):
    url = gcs.put("gs://refs/v0/a b%20?#.fa", "ACGT")
    path = Path(fetch(url, str(tmp_path)))
    assert (path.name, path.read_text(), gcs.authorized) == ("a b%20?#.fa", "ACGT", False)
    assert version_of(url, str(tmp_path), None) == remote_version(url)
    gcs.put(url, "TTTT")
    assert version_of(url, str(tmp_path), None) != remote_version(url)


@pytest.mark.parametrize("url", ["gs://refs/index", "gs://refs/index/"])
def test_a_folder(gcs, tmp_path, url):
    for key in ("index/", "index/a", "index/deep/b", "index2/c"):
        gcs.put(f"gs://refs/{key}", "" if key.endswith("/") else key)
    folder = Path(fetch(url, str(tmp_path)))
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert files == {"a": "index/a", "deep/b": "index/deep/b"}
    assert version_of(url, str(tmp_path), None) == remote_version(url)


def test_a_broken_download_is_resumed(gcs, tmp_path):
    url = gcs.put("gs://refs/big", content := os.urandom(1 << 20))
    gcs.cuts.append(600_000)
    assert Path(fetch(url, str(tmp_path))).read_bytes() == content
    assert gcs.starts[0] == 0 < gcs.starts[1]


@pytest.mark.parametrize(("status", "words"), [(None, "not found"), (401, "not public"), (403, "not public")])
def test_refusals(gcs, tmp_path, status, words):
    gcs.refusals["lab"] = status
    with pytest.raises(Refusal, match=f"gs://lab/x.*{words}"):
        fetch("gs://lab/x", str(tmp_path))


def test_credentials_are_only_ever_taken_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    assert credentials_file() is None
    (login := tmp_path / "application_default_credentials.json").touch()
    assert credentials_file() == str(login)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", '{"private_key": "hidden"}')
    with pytest.raises(TransferError, match=r"^GOOGLE_APPLICATION_CREDENTIALS names no file"):
        credentials_file()


def test_workflows_and_dsub_tables_on_slurm(gcs, slurm, hpcwdl, tmp_path):
    hpcwdl.env |= gcs.env
    for key in ("ref", "one", "two", "db/x"):
        gcs.put(f"gs://refs/{key}", f"{key}\n")
    (tmp_path / "rows.csv").write_text("sample,reads\na,gs://refs/one\nb,gs://refs/two\n")
    (tmp_path / "w.wdl").write_text("""version 1.2
    workflow w {
      input { File reads  Directory db  File ref = "gs://refs/ref" }
      call t { reads, db, ref, n = ceil(size(ref)) }
      output { String said = t.said }
    }
    task t {
      input { File reads  Directory db  File ref  Int n }
      command <<< echo $(cat ~{reads} ~{db}/x ~{ref}) ~{n} >>>
      output { String said = read_string(stdout()) }
    }""")
    mistyped = "db=gs://refs/db", "reads=gs://refs/three"
    refused = hpcwdl("submit", "w.wdl", *mistyped, check=2, timing={"URLS_LOOKED_AT": 60}).stderr
    assert "input reads: cannot find gs://refs/three: not found" in refused
    done = hpcwdl("submit", "w.wdl", "db=gs://refs/db", "--rows", "rows.csv", "--wait")
    assert json.loads(done.stdout) == {"w.said": ["one db/x ref 4", "two db/x ref 4"]}

    task = {"executors": [{"image": "none", "command": ["sh", "-c", 'cat "$IN" > "$OUT"']}]}
    (tmp_path / "task.json").write_text(json.dumps(task))
    (tmp_path / "tasks.tsv").write_text("--input IN\t--output OUT\ngs://refs/two\tout/copy\n")
    hpcwdl("submit", "task.json", "--rows", "tasks.tsv", "--no-container", "--wait")
    assert (tmp_path / "out/copy").read_text() == "two\n"
