"""outputs --to and clean."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.terminal import Terminal

from hpcwdl.results.collect import _lay_out
from hpcwdl.results.output_files import OutputFile

SHAPES = r"""
version 1.2
workflow wf {
  input { File given }
  scatter (i in range(2)) {
    call align { input: i = i }
    call index { input: i = i }
  }
  output {
    Array[File] bais = align.bai
    Array[File] bams = align.bam
    Array[File] vcfs = align.vcf
    Array[File] tbis = index.tbi
    Map[String, File] by_name = {"../up": align.note[0], "b": align.note[1]}
    Directory tree = align.tree[0]
    File same = given
    String prefix = align.prefix[0]
    String root = "/"
    File? none = None
  }
}
task align {
  input { Int i }
  command <<<
    for name in out.bam out.bai note.md5 's~{i} é.vcf.gz' note; do echo "$name ~{i}" > "$name"; done
    mkdir -p tree/empty; ln -s ../note tree/link; echo "$PWD/ref"
  >>>
  output {
    File bam = "out.bam"  File bai = "out.bai"  File vcf = "s~{i} é.vcf.gz"  File note = "note"
    Directory tree = "tree"  String prefix = read_string(stdout())
  }
}
task index {
  input { Int i }
  command <<< touch 's~{i} é.vcf.gz.tbi' >>>
  output { File tbi = "s~{i} é.vcf.gz.tbi" }
}
"""


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_outputs_are_gathered_under_readable_names_and_nothing_is_overwritten(hpcwdl, tmp_path, snapshot):
    (tmp_path / "wf.wdl").write_text(SHAPES)
    (tmp_path / "given.txt").write_text("mine")
    before = json.loads(hpcwdl("submit", "wf.wdl", "given=given.txt", "--dir", "run", "--wait").stdout)
    after = json.loads(hpcwdl("outputs", "run", "--to", "out").stdout)
    out = tmp_path / "out"
    escaped = Path(after["wf.by_name"]["../up"])
    assert escaped.parents[1] == out / "by_name"
    assert set(files_in(out)) == {
        *("bams/0/out.bai", "bams/0/out.bam", "bams/1/out.bai", "bams/1/out.bam"),
        *("vcfs/s0 é.vcf.gz", "vcfs/s0 é.vcf.gz.tbi", "vcfs/s1 é.vcf.gz", "vcfs/s1 é.vcf.gz.tbi"),
        *("by_name/b/note", str(escaped.relative_to(out)), "same/given.txt", "tree/tree/link"),
        *("by_name/b/note.md5", f"{escaped.relative_to(out)}.md5"),
    }
    assert [Path(path).read_text() for path in after["wf.bais"]] == ["out.bai 0\n", "out.bai 1\n"]
    assert (out / "tree/tree/empty").is_dir()
    assert not (out / "tree/tree/link").is_symlink()
    assert all(after[name] == before[name] for name in ("wf.prefix", "wf.root", "wf.none"))
    assert not os.path.samefile(after["wf.bams"][0], before["wf.bams"][0])
    linked = json.loads(hpcwdl("outputs", "run", "--to", "linked", "--link").stdout)
    assert os.path.samefile(linked["wf.bams"][0], before["wf.bams"][0])

    (out / "bams/0/out.bam").unlink()
    assert "13 had been gathered before" in hpcwdl("outputs", "run", "--to", "out").stderr
    (out / "bams/0/out.bam").unlink()
    (out / "bams/1/out.bam").write_text("edited")
    held = snapshot(out)
    assert "bams/1/out.bam exists" in hpcwdl("outputs", "run", "--to", "out", check=2).stderr
    assert snapshot(out) == held

    os.unlink(before["wf.bams"][1])
    assert "output bams is gone" in hpcwdl("outputs", "run", "--to", "other", check=1).stderr


NAMES = st.sampled_from(["a.bam", "A.bam", "a.bai", "a.bam.bai", "a.bam.bai.md5", "a.bam.md5", "b"])
TRAILS = st.lists(st.sampled_from(["0", "1", "..", "x/y", "K", "k"]), max_size=2).map(tuple)


@given(st.lists(st.tuples(st.integers(0, 2), NAMES, st.sampled_from(["o", "O", "p"]), TRAILS), max_size=12))
def test_places_never_collide_or_escape(entries):
    found = {f"/{n}/{name}": OutputFile(f"/{n}/{name}", output, trail) for n, name, output, trail in entries}
    places = _lay_out(list(found.values()))
    assert len({place.casefold() for place in places.values()}) == len(found)
    for source, place in places.items():
        assert os.path.basename(place) == os.path.basename(source)
        assert os.path.normpath(f"/root/{place}") == f"/root/{place}"


def test_clean_keeps_what_resubmit_needs_and_then_only_final_outputs(hpcwdl, failed, tmp_path, snapshot):
    run = tmp_path / "run"
    held = snapshot(run)
    foretold = hpcwdl("clean", "run", "--dry-run").stdout
    assert snapshot(run) == held
    assert foretold.endswith(" KiB in 24 files\n")  # three from each of eight attempts
    assert hpcwdl("clean", "run").stdout == foretold.replace("Would free", "Freed")
    removed = held.keys() - snapshot(run).keys()
    assert {path.name for path in removed if "inputs" not in path.parts} == {"scratch.bin", "reads.link"}

    (tmp_path / "cure").touch()
    outputs = json.loads(hpcwdl("resubmit", "run", "--wait").stdout)
    hpcwdl("clean", "run")
    assert [name for name in files_in(run / "calls") if name.split("/")[2] == "work"] == [
        "wf.align/1/work/out.bam",
        "wf.merge/0/work/all.bam",
        "wf.merge/0/work/second.bam",
    ]
    assert Path(outputs["wf.merged"]).read_text() == "0\n1\n2\n3\n4\n"
    assert Path(outputs["wf.linked"]).read_text() == "1\n"
    assert (tmp_path / "reads.fq").read_text() == "ACGT\n"
    assert "sample 3" in hpcwdl("logs", "run", "3", "--attempt", 0).stdout
    assert hpcwdl("clean", "run").stdout == "Freed 0 B in 0 files\n"


def test_clean_takes_the_newest_run_only_after_asking(hpcwdl, failed, tmp_path, snapshot):
    def answer(text):
        terminal = Terminal(hpcwdl, "clean")
        terminal.expect(f"Delete the intermediate files in {tmp_path}/run? [y/N]")
        terminal.type(text)
        return terminal.finish()[0]

    held = snapshot(tmp_path / "run")
    assert "name the run: hpcwdl clean " in hpcwdl("clean", check=2).stderr
    assert "Taking your newest run" in hpcwdl("clean", "--dry-run").stderr
    assert answer("\n") == 1
    assert snapshot(tmp_path / "run") == held
    assert answer("y\n") == 0
    assert not list(tmp_path.glob("run/calls/*/*/work/scratch.bin"))


TANGLE = """
    mkdir -p real/deep via tree locked/in; echo kept > real/deep/data.bam; touch real/deep/data.bam.bai
    echo also > far; touch real/junk real/deep/junk locked/in/junk tree/member; chmod -R a-w locked
    ln -s real/deep short; ln -s via/../short/data.bam hop; ln -s "$PWD/hop" out; ln -s ../far tree/link
    ln -s loop loop; ln -s 'THEIRS' theirs; ln 'THEIRS/big' hard
    head -c 65536 /dev/urandom > twin1; ln twin1 twin2
"""


@pytest.mark.parametrize("reused", [False, True])
def test_clean_keeps_every_step_to_an_output_and_follows_no_link_out(hpcwdl, one_task, tmp_path, reused):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "big").write_bytes(os.urandom(1 << 20))
    file = one_task(TANGLE.replace("THEIRS", str(theirs)), 'output { File f = "out"  Directory d = "tree" }')
    outputs = json.loads(hpcwdl("submit", file, "--dir", "run", "--wait").stdout)
    if reused:
        outputs = json.loads(hpcwdl("submit", file, "--dir", "next", "--reuse", "run", "--wait").stdout)
        hpcwdl("clean", "next")
    else:
        # The twins count once and the hard link not at all; a long symbolic link may take a block.
        freed = re.fullmatch(
            r"Would free ((64|68) KiB in 8 files\n)", hpcwdl("clean", "run", "--dry-run").stdout
        )
        assert hpcwdl("clean", "run").stdout == f"Freed {freed[1]}"
        work = tmp_path / "run/calls/t/0/work"
        assert sorted(os.listdir(work)) == ["far", "hop", "out", "real", "short", "tree", "via"]
        assert files_in(work / "real") == ["deep/data.bam", "deep/data.bam.bai"]
    assert Path(outputs["t.f"]).read_text() == "kept\n"
    assert Path(outputs["t.d"], "link").read_text() == "also\n"
    assert os.listdir(theirs) == ["big"]


@pytest.mark.parametrize("relocate", [os.rename, partial(shutil.copytree, symlinks=True)], ids=["mv", "cp"])
def test_a_run_that_was_moved_or_copied_keeps_its_outputs(hpcwdl, samples, tmp_path, relocate):
    (tmp_path / "cure").touch()
    hpcwdl(*samples, "--wait")
    relocate(tmp_path / "run", tmp_path / "archive")
    hpcwdl("clean", "archive")
    assert [name for name in files_in(tmp_path / "archive/calls") if name.split("/")[2] == "work"] == [
        "wf.align/1/work/out.bam",
        "wf.merge/0/work/all.bam",
        "wf.merge/0/work/second.bam",
    ]
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    assert "output linked is gone" in hpcwdl("outputs", "archive", "--to", "out", check=1).stderr


def test_files_that_key_a_map_are_gathered_also_from_a_moved_run(hpcwdl, one_task, tmp_path):
    outputs = 'output { Map[File, Int] sizes = {"a/f": 1, "b/f": 2} }'
    file = one_task("mkdir a b; echo a > a/f; echo b > b/f", outputs)
    hpcwdl("submit", file, "--dir", "run", "--wait")
    os.rename(tmp_path / "run", tmp_path / "moved")
    sizes = json.loads(hpcwdl("outputs", "moved", "--to", "out").stdout)["t.sizes"]
    assert sizes == {f"{tmp_path}/out/sizes/0/f": 1, f"{tmp_path}/out/sizes/1/f": 2}
    assert [Path(path).read_text() for path in sizes] == ["a\n", "b\n"]


def test_an_output_that_names_a_folder_above_the_run_does_not_stop_clean(hpcwdl, one_task, tmp_path):
    file = one_task("touch junk", f'output {{ String project = "{tmp_path}" }}')
    hpcwdl("submit", file, "--dir", "run", "--wait")
    assert hpcwdl("clean", "run").stdout.endswith(" in 1 file\n")
