"""Buckets that the site maps to folders, and those that this installation cannot reach."""

import json
import os

import pytest

import hpcwdl as api
from hpcwdl.transfer import buckets
from hpcwdl.wdl import needed_urls

CAT = "task cat { input { File f } command <<< cat ~{f} >>> output { String o = read_string(stdout()) } }"


@pytest.fixture
def without_gcsfs(monkeypatch, web):
    for module in (buckets, needed_urls):
        monkeypatch.setattr(module, "unsupported_schemes", lambda: ["gs"])
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", web.url)  # a fault must not lead a fetcher to Google


@pytest.fixture
def submit(wdl, tmp_path, monkeypatch, without_gcsfs):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a", "a.idx", "b", "db/x"):
        wdl.write(f"mirror/v0/{name}", name)
    wdl.write("site.toml", '[buckets]\nrefs = "mirror"\n')

    def submit(text, inputs=None, how=api.submit, **options):
        wdl.write("w.wdl", f"version 1.2\n{text}\n{CAT}")
        return how("w.wdl", inputs, site="site.toml", executor="local", notify=wdl.notices.append, **options)

    return submit


def test_a_mapped_bucket_serves_every_way_of_naming_a_file(submit):
    text = """workflow w {
      input { File row  Directory db  File default = "gs://refs/v0/a"  String text = "s3://refs/v0/b" }
      call t { row, db, default, made = text, n = ceil(size(default + ".idx")) }
      output { String said = t.said  String kept = text }
    }
    task t {
      input { File row  Directory db  File default  File made  Int n  File own = "gs://refs/v0/b" }
      command <<<
        echo $(cat ~{row} ~{db}/x ~{default}.idx ~{made} ~{own}) ~{n} ~{read_string("gs://refs/v0/a")}
      >>>
      output { String said = read_string(stdout()) }
    }"""
    run = submit(text, {"db": "gs://refs/v0/db/"}, rows=[{"row": "gs://refs/v0/b"}], wait=True)
    assert run.outputs() == {
        "w.said": ["bdb/xa.idxbb 5 a"],
        "w.kept": ["s3://refs/v0/b"],
    }
    assert not os.path.exists(run.folder.downloads)


@pytest.mark.parametrize(
    ("url", "words"), [("gs://refs/v0/c", "mirror/v0/c"), ("gs://refs/../w.wdl", "'..'")]
)
def test_a_file_that_the_folder_lacks_is_refused(submit, url, words):
    with pytest.raises(api.BadInput, match=words):
        submit("", {"f": url})


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ('call cat { f = "gs://far/x" }', {}),
        ("input { File f } call cat { f }", {"f": "gs://far/x"}),
        ('Float n = size("gs://far/x")', {}),
        ("input { Array[File] fs } scatter (f in fs) { call cat { f } }", {"fs": ["gs://far/x"]}),
        (
            'input { File f } call cat { f = "w.wdl" } call cat as later after cat { f }',
            {"f": "gs://far/x"},
        ),
    ],
)
def test_an_unreachable_url_that_is_needed_is_refused(submit, body, inputs):
    with pytest.raises(
        api.BadInput, match=r"^gs://far/x cannot be fetched .*install '\.\[gs\]'.*\[buckets\]"
    ):
        submit(f"workflow w {{ {body} }}", inputs)


@pytest.mark.parametrize(
    ("inputs", "warnings"), [({"ref": "w.wdl"}, 0), ({"ref": "w.wdl", "rare": "gs://far/given"}, 1)]
)
def test_one_that_is_not_needed_is_no_error(submit, wdl, inputs, warnings):
    text = """workflow w {
      input { File ref = "gs://far/replaced"  File rare = "gs://far/unused"  Boolean go = false }
      call cat { f = ref }
      if (go) { call cat as skipped { f = rare } }
    }"""
    assert submit(text, inputs, wait=True).status().state == "succeeded"
    assert sum("gs://" in line for line in wdl.notices) == warnings


def test_resubmit_takes_a_bucket_that_was_mapped_since(hpcwdl, wdl, tmp_path, gcs):
    hpcwdl.env |= gcs.env
    wdl.write("url", "gs://late/x")
    wdl.write("mirror/x", "found")
    flow = 'workflow w { call cat { f = "url" } call cat as next { f = cat.o } output { String o = next.o } }'
    wdl.write("w.wdl", f"version 1.2\n{flow}\n{CAT}")
    assert "gs://late/x" in hpcwdl("submit", "w.wdl", "--dir", "run", "--wait", check=1).stdout
    wdl.write("site.toml", '[buckets]\nlate = "mirror"\n')
    assert json.loads(hpcwdl("resubmit", "run", "--site", "site.toml", "--wait").stdout) == {"w.o": "found"}


def test_in_wdl_1_3_what_a_mapped_bucket_lacks_is_none(submit, wdl):
    text = """version 1.3
    task t { File? own = "gs://refs/v0/absent" command {} output { Boolean has = defined(own) } }
    workflow w { File? a = "gs://refs/v0/a"  File? absent = "gs://refs/v0/absent"  call t
      output { Array[Boolean] there = [defined(a), defined(absent), t.has] } }"""
    run = api.submit(wdl.write("new.wdl", text), site="site.toml", executor="local")
    run.wait()
    assert run.outputs() == {"w.there": [True, False, False]}
