"""Delivery by label, given files that lie where shards would have left them."""

import csv
import errno
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.recorded_run import RecordedRun

from hpcwdl.errors import BadInput, HpcwdlError, ShardError
from hpcwdl.model import Shard
from hpcwdl.results import manifest, output_files
from hpcwdl.results.by_label import deliver_by_label
from hpcwdl.results.layout import label_folder, lay_out
from hpcwdl.results.manifest import ManifestLine
from hpcwdl.results.output_files import OutputFile
from hpcwdl.results.partial import PartialOutputs
from hpcwdl.results.runner import PublishRunner
from hpcwdl.store.files import write_record
from hpcwdl.store.info import read_info


class Made:
    def __init__(self, path):
        self.path, self.folder, self.count = path, RecordedRun(path).folder, 0

    def file(self, name, text="x"):
        self.count += 1
        path = self.path / f"calls/w.t/{self.count}/work" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
        return str(path)

    def deliver(self, to, by_label, *, overwrite=False, link=False):
        return deliver_by_label(
            self.folder, PartialOutputs({}, by_label, []), to, link=link, overwrite=overwrite
        )


@pytest.fixture
def run(tmp_path):
    return Made(tmp_path / "run")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def delivered(folder):
    """Each file's text, having checked that the manifest has exactly these."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    with files.pop("manifest.tsv").open() as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    listed = [(os.path.normpath(row["path"]), int(row["size"]), row["checksum"]) for row in rows]
    contents = {name: path.read_bytes() for name, path in files.items()}
    assert sorted(listed) == sorted((n, len(c), hashlib.sha256(c).hexdigest()) for n, c in contents.items())
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert not [path for path in folder.iterdir() if path.name.startswith(".")]
    return {name: content.decode() for name, content in contents.items()}


def test_the_tree_is_kept_and_only_clashing_outputs_get_a_folder(run, out):
    outputs = {
        "w.qc": run.file("qc/report.html", "qc"),
        "w.bam": run.file("bam/a.bam", "bam"),
        "w.bai": run.file("a.bam.bai", "bai"),
        "w.stats": run.file("stats.txt", "first"),
        "w.later": run.file("stats.txt", "second"),
        "w.chunks": [run.file("part.vcf", "0"), None, run.file("part.vcf", "2")],
        "w.count": 3,
    }
    whole = {
        "w.list": run.file("manifest.tsv", "theirs"),
        "w.all": run.file("=all.vcf"),
        "w.s": run.file("s1"),
    }
    assert run.deliver(out, {"": whole, "S1": outputs}).files == 10
    assert delivered(out) == {
        "S1/qc/report.html": "qc",
        "S1/bam/a.bam": "bam",
        "S1/bam/a.bam.bai": "bai",
        "S1/stats.txt": "first",
        "S1/later/stats.txt": "second",
        "S1/chunks/0/part.vcf": "0",
        "S1/chunks/2/part.vcf": "2",
        "list/manifest.tsv": "theirs",
        "=all.vcf": "x",
        "s/s1": "x",
    }
    assert run.deliver(out, {"": whole, "S1": outputs}).present == 10


def test_what_was_delivered_early_keeps_its_place(run, out):
    first, second = run.file("stats.txt", "first"), run.file("stats.txt", "second")
    run.deliver(out, {"S1": {"w.b": second}})
    for _ in range(2):
        run.deliver(out, {"S1": {"w.a": first, "w.b": second}})
        assert delivered(out) == {"S1/stats.txt": "second", "S1/a/stats.txt": "first"}


def test_a_file_that_differs_holds_back_its_own_sample_until_asked(run, out):
    run.deliver(out, {"S1": {"w.v": run.file("a.vcf", "old")}}, link=True)
    week2 = {
        "S1": {"w.n": run.file("new.txt"), "w.v": run.file("a.vcf", "new")},
        "S2": {"w.v": run.file("a.vcf")},
    }
    with pytest.raises(HpcwdlError, match=r"S1: .*/S1/a\.vcf exists and differs.*--overwrite"):
        run.deliver(out, week2)
    assert delivered(out) == {"S1/a.vcf": "old", "S2/a.vcf": "x"}
    run.deliver(out, week2, overwrite=True)
    assert delivered(out) == {"S1/a.vcf": "new", "S1/new.txt": "x", "S2/a.vcf": "x"}
    assert (run.path / "calls/w.t/1/work/a.vcf").read_text() == "old"


def test_a_manifest_is_mended_after_a_kill_or_a_spreadsheet_and_anothers_is_left_alone(run, out):
    outputs = {name: {"w.v": run.file("a.vcf", name)} for name in ("S1", "S2")}
    run.deliver(out, outputs)
    saved = (out / "manifest.tsv").read_bytes().replace(b"\n", b"\r\n")
    (out / "manifest.tsv").write_bytes(b"\xef\xbb\xbf" + saved[:-20])
    run.deliver(out, outputs)
    assert len(delivered(out)) == 2
    for line, theirs in ((1, b"sample\tnotes\n"), (3, saved.rstrip() + b"\tsent on Monday\n")):
        (out / "manifest.tsv").write_bytes(theirs)
        with pytest.raises(BadInput, match=f"line {line}: it has other columns"):
            run.deliver(out, outputs, overwrite=True)
        assert (out / "manifest.tsv").read_bytes() == theirs


def test_runs_that_deliver_at_once_lose_no_line_and_one_wins_each_sample(run, out):
    def attempt(number):
        try:
            return run.deliver(out, batches[number])
        except HpcwdlError:
            return None

    batches = [
        {
            name: {"w.v": run.file("a", str(n)), "w.b": run.file("b", str(n))}
            for name in ("both", f"S{n}", f"T{n}")
        }
        for n in range(6)
    ]
    with ThreadPoolExecutor(6) as pool:
        winners = [number for number, result in enumerate(pool.map(attempt, range(6))) if result]
    files = delivered(out)
    assert len(files) == 26
    assert [files["both/a"], files["both/b"]] == [str(number) for number in winners] * 2


def test_odd_labels_stay_inside_and_stay_text(run, out):
    labels = ["../up", "/etc", "..", "=1+1", "-rf", "manifest.tsv", "é ü", "a/b", "a_b", "界" * 200]
    run.deliver(out, {label: {"w.v": run.file("a.vcf", label)} for label in labels})
    files = delivered(out)
    assert sorted(files.values()) == sorted(labels)
    assert (files["é ü/a.vcf"], files["a_b/a.vcf"]) == ("é ü", "a_b")


@given(st.text(min_size=1, max_size=200))
def test_a_labels_folder_is_one_visible_name(label):
    name = label_folder(label)
    assert not {"/", "\0"} & set(name) and name[0] not in ".=+-@" and len(name.encode()) <= 255


PLACES = st.sampled_from(["a.bam", "A.bam", "a.bam.bai", "o", "o/a.bam", "o/0/a.bam", "p/o"])


@given(st.lists(st.tuples(PLACES, st.sampled_from("op"), st.sampled_from([(), ("0",), ("..",)])), max_size=8))
def test_no_two_files_meet(items):
    found = [
        OutputFile(f"/run/calls/t/{number}/work/{place}", f"w.{output}", trail)
        for number, (place, output, trail) in enumerate(items)
    ]
    places = [each.place.casefold() for each in lay_out(found, {"a.bam": "other"}, ["p"])]
    assert len(set(places)) == len(found)
    assert not any(other.startswith(f"{place}/") for place in places for other in places)
    assert not any(place == "a.bam" or place.startswith("p/") or ".." in place.split("/") for place in places)


def test_a_sample_made_again_keeps_no_file_of_its_earlier_result(run, out):
    def parts(*names):
        return [run.file(name) for name in names]

    run.deliver(
        out, {"S1": {"w.parts": parts("1", "2"), "w.flag": run.file("flag"), "v.other": run.file("o")}}
    )
    run.deliver(out, {"S1": {"w.parts": parts("lane2")}})
    assert len(delivered(out)) == 5
    with pytest.raises(HpcwdlError, match=r"S1/2, .*S1/lane2 are of an earlier result only"):
        run.deliver(out, {"S1": {"w.parts": parts("1")}})
    (out / "S1/lane2").unlink()
    run.deliver(out, {"S1": {"w.parts": [run.file("1", "new")], "w.flag": None}}, overwrite=True)
    aside = (out / ".superseded").rename(out.with_name("aside"))
    assert delivered(out) == {"S1/1": "new", "S1/o": "x"}
    assert sorted(os.listdir(aside / "S1")) == ["2", "flag"]


@pytest.fixture
def publish(run, out):
    """Runs shards of --publish as one element would."""
    run.deliver(out, {})
    write_record(run.folder.info, replace(read_info(run.folder), publish=str(out)))
    runner = PublishRunner(run.folder)

    def shard(label, path):
        inputs = {"outputs": {label: {"w.v": path}}}
        attempt = SimpleNamespace(shard=Shard(label, "p", "p", "results", "publish", inputs=inputs))
        runner.run(attempt)
        return attempt.outputs

    return shard


def test_an_element_reads_each_line_of_the_manifest_once(run, out, publish, monkeypatch):
    parsed = []
    monkeypatch.setattr(
        manifest, "ManifestLine", lambda *cells: parsed.append(cells[0]) or ManifestLine(*cells)
    )
    for number in range(6):
        assert publish(f"S{number}", run.file("a")) == {"files": 1, "size": 1}
    assert parsed == ["S0", "S1", "S2", "S3", "S4"]
    assert len(delivered(out)) == 6


def test_an_element_reads_the_runs_records_only_for_a_folder_that_is_new_to_it(
    run, out, publish, monkeypatch
):
    trees, reads = [os.path.dirname(run.file("tree/a")) for _ in range(3)], []

    def ended_attempts(*_, **__):
        reads.append(1)
        return [(run.folder.shard("w.t/1"), SimpleNamespace(output_paths=trees[: 1 + len(reads)]))]

    monkeypatch.setattr(output_files, "ended_attempts", ended_attempts)
    for number, expected_reads in enumerate([1, 1, 2]):
        publish(f"S{number}", trees[number])
        assert len(reads) == expected_reads
    assert list(delivered(out).values()) == ["x"] * 3


def test_a_shard_that_is_tried_again_lists_its_files_and_removes_a_killed_attempts_copies(
    run, out, publish, monkeypatch
):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = run.file("a")
    (out / "manifest.tsv").write_text((out / "manifest.tsv").read_text().rstrip())  # so it is rewritten
    with monkeypatch.context() as patch, pytest.raises(ShardError, match="No space"):
        patch.setattr(manifest, "write_atomically", disk_full)
        publish("S1", source)
    (out / f".draft-{read_info(run.folder).token}.S1/killed").mkdir(parents=True)
    publish("S1", source)
    assert delivered(out) == {"S1/a": "x"}


def test_a_folder_within_a_shards_folder_is_gathered(hpcwdl, tmp_path):
    (tmp_path / "part.wdl").write_text("""version 1.3
task t { command <<< mkdir -p all/part; echo kept > all/part/f >>> output { Directory all = "all" } }
workflow w { call t  output { Directory part = join_paths(t.all, "part") } }""")
    hpcwdl("submit", "part.wdl", "--executor", "local", "--wait", "--dir", "parts")
    hpcwdl("clean", "parts")
    hpcwdl("outputs", "parts", "--to", "gathered")
    assert (tmp_path / "gathered/part/part/f").read_text() == "kept\n"
