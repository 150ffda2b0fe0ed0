"""Files that a command reaches without their being declared, after `clean`, a purge or --reuse."""

import pytest
from support.reruns import files_of

from hpcwdl.cache import reused_files
from hpcwdl.cache.fingerprints import Fingerprinter
from hpcwdl.description import Description, Given
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.info import read_info

WORKFLOW = """version 1.2
task make { command <<< RAN make; MAKE >>> output { TYPE made = OUTPUT } }
task use { input { TYPE made  String s } command <<< RAN use ~{s}; [ ~{s} != late ] || FIXED; USE >>>
  output { String said = read_string(stdout()) } }
workflow w { input { Array[String] names } call make
  scatter (s in names) { call use { made = make.made, s } }
  output { Array[String] said = use.said  FINAL } }"""
WAYS = {
    "companion": ("touch ref.fa; echo x > ref.1.bt2", "File", '"ref.fa"', "$(dirname ~{made})/ref.1.bt2"),
    "list": ("mkdir d; echo x > d/part; ls $PWD/d/part > list", "File", '"list"', "$(cat ~{made})"),
    "string": ("echo x > part; ls $PWD/part", "String", "read_string(stdout())", "~{made}"),
}


def put(runs, make, kind, output, use, final=""):
    words = {"FINAL": final, "MAKE": make, "TYPE": kind, "OUTPUT": output, "USE": use}
    text = WORKFLOW
    for word, meant in words.items():
        text = text.replace(word, meant)
    runs.put("w.wdl", text)


@pytest.mark.parametrize("way", WAYS)
def test_clean_keeps_the_side_files_of_what_it_keeps_and_a_purged_one_is_made_again(runs, way):
    *task, path = WAYS[way]
    put(runs, *task, f"cat {path}", "TYPE made = make.made")
    runs.submit("a", "w.wdl", "names=A;late", check=1)
    runs.hpcwdl("clean", "a")
    runs.fix()
    assert (runs.resubmit("a")["said"], runs.ran) == (["x", "x"], ["use late"])
    runs.hpcwdl("clean", "a")
    (side_file,) = [
        each
        for each in runs.folder.glob("a/calls/w.make/0/work/**/*")
        if each.is_file() and each.read_text() == "x\n"
    ]
    side_file.unlink()
    assert runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")["said"] == ["x", "x"]
    assert runs.ran == ["make", "use B"]


def test_a_declared_companion_is_cleaned_and_not_missed(runs):
    put(runs, "echo x | tee s.txt s.log > s.bam", "File", '"s.txt"', "cat ~{made}", "File made = make.made")
    runs.edit("w.wdl", '"s.txt"', '"s.txt"  File bam = "s.bam"')
    runs.submit("a", "w.wdl", "names=A")
    runs.hpcwdl("clean", "a")
    assert [path.name for path in runs.folder.glob("a/calls/w.make/0/work/*")] == ["s.txt"]
    runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")
    assert runs.ran == ["use B"]


@pytest.mark.parametrize(
    ("middle", "size", "ran"),
    [("zero", "1M", ["B"]), ("urandom", "1M", ["A", "B"]), ("urandom", "9G", ["A", "B"])],
)
def test_a_remade_file_is_the_same_only_if_every_byte_is_known_to_be(runs, middle, size, ran):
    make = f"{{ head -c 100000 /dev/zero; head -c 99 /dev/{middle}; }} > f; truncate -s {size} f"
    put(runs, make, "File", '"f"', "head -c 200000 ~{made} | cksum")
    runs.submit("a", "w.wdl", "names=A")
    runs.hpcwdl("clean", "a")
    first, second = runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")["said"]
    assert (first, runs.ran) == (second, ["make", *(f"use {name}" for name in ran)])


@pytest.mark.parametrize("way", ["list", "string"])
def test_a_command_cannot_change_the_old_run_through_a_path_that_it_reads(runs, way):
    *task, path = WAYS[way]
    put(runs, *task, f"[ ~{{s}} = A ] || echo more >> {path}")
    runs.submit("a", "w.wdl", "names=A")
    before = files_of(runs.folder / "a")
    runs.submit("b", "w.wdl", "names=B", "--reuse", "a")
    assert (runs.ran, files_of(runs.folder / "a")) == (["use B"], before)


def test_a_reused_folder_is_gone_through_by_one_shard(runs, monkeypatch):
    put(runs, "mkdir d; touch d/x", "Directory", '"d"', "true")
    runs.submit("a", "w.wdl", "names=A")
    runs.submit("b", "w.wdl", "names=A", "--reuse", "a")
    run, walks, entries = RunFolder(str(runs.folder / "b")), [], reused_files.entries
    monkeypatch.setattr(reused_files, "entries", lambda *where: walks.append(where) or entries(*where))
    folder = runs.folder / "b/calls/w.make/0/work/d"
    for _ in range(3):
        files = reused_files.ReusedFiles(Fingerprinter(run, read_info(run)))
        files.protect(Description({}, {"d": Given([str(folder)], list)}))
    assert (len(walks), (folder / "x").stat().st_nlink) == (1, 1)


FOLDER = """version 1.2
task make { input { String s } command <<< RAN make ~{s}; mkdir d; echo ~{s} | tee d/big > d/report >>>
  output { Directory d = "d"  File report = "d/report" } }
task use { input { Directory d  Int n } command <<< RAN use; cat ~{d}/big; : ~{n} >>> }
task gather { input { Array[File] reports } command <<< RAN gather; cat ~{sep(" ", reports)} >>> }
workflow w { input { Array[String] names  Int n = 1 }
  scatter (s in names) { call make { s } call use { d = make.d, n } }
  call gather { reports = make.report }
  output { Array[File] reports = make.report } }"""


def test_a_final_output_survives_the_cleaned_folder_that_it_lies_in(runs):
    runs.put("w.wdl", FOLDER)
    runs.submit("a", "w.wdl", "names=A")
    runs.hpcwdl("clean", "a")
    runs.submit("b", "w.wdl", "names=A;B", "--reuse", "a")
    assert runs.ran == ["gather", "make B", "use"]
    runs.submit("c", "w.wdl", "names=A;B", "n=2", "--reuse", "b")
    assert runs.ran == ["make A", "use", "use"]
    assert "w.make[0] runs again: its output d has lost files" in runs.log("c")
    runs.resubmit("c")
    assert runs.ran == []


@pytest.mark.parametrize(("final", "ran"), [("", []), ("Directory d = make.made", ["make"])])
def test_a_folder_that_was_partly_purged_is_made_again_only_if_it_is_needed(runs, final, ran):
    put(runs, "mkdir d; echo 1 | tee d/x > d/y", "Directory", '"d"', "cat ~{made}/x", final)
    runs.submit("a", "w.wdl", "names=A")
    (runs.folder / "a/calls/w.make/0/work/d/y").unlink()
    runs.resubmit("a")
    assert (runs.ran, (runs.folder / "a/calls/w.make/0/work/d/y").exists()) == (ran, bool(ran))
