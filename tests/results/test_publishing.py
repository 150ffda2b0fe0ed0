"""submit --publish."""

import json
import shutil

import pytest
from support.cluster import until

WORKFLOW = """version 1.2
workflow w {
  input { Array[String] samples  String gate }
  call reference
  scatter (sample in samples) { call each { input: sample, gate, reference = reference.out } }
  call all { input: parts = each.out }
  output { Array[File] part = each.out  Array[Directory] tree = each.tree  File whole = all.out }
}
task reference { command <<< echo ref > ref >>> output { File out = "ref" } }
task each {
  input { String sample  String gate  File reference }
  command <<<
    if [ ~{sample} = SLOW ]; then until [ -e ~{gate} ]; do sleep 0.1; done; fi
    mkdir -p vcf qc/deep; echo ~{sample} | tee qc/deep/n > vcf/calls.vcf
  >>>
  output { File out = "vcf/calls.vcf"  Directory tree = "qc" }
}
task all {
  input { Array[File] parts }
  command <<< cat ~{sep(" ", parts)} > all.vcf >>>
  output { File out = "all.vcf" }
}"""


@pytest.fixture
def submission(tmp_path):
    (tmp_path / "w.wdl").write_text(WORKFLOW)

    def words(folder, *samples):
        given = (f"samples={json.dumps(samples)}", f"gate={tmp_path}/gate")
        return ("submit", "w.wdl", *given, "--dir", folder, "--publish", "out")

    return words


def published(folder):
    lines = [line.split("\t") for line in (folder / "manifest.tsv").read_text().splitlines()[1:]]
    return {line[2]: (folder / line[2]).read_text().split() for line in lines}


def test_each_sample_is_published_by_a_job_as_it_finishes(hpcwdl, slurm, submission, tmp_path):
    (tmp_path / "site.toml").write_text('[tasks."*"]\ncpu = 2\n')
    hpcwdl(*submission("run", "S1", "SLOW"), "--site", "site.toml")
    until(lambda: published(tmp_path / "out"), "the first sample", 120)
    assert published(tmp_path / "out") == {"S1/vcf/calls.vcf": ["S1"], "S1/qc/deep/n": ["S1"]}
    (tmp_path / "gate").touch()
    until((tmp_path / "run/outputs.json").exists, "the run to end", 120)
    assert published(tmp_path / "out")["all.vcf"] == ["S1", "SLOW"]
    copies = [row for row in json.loads(hpcwdl("trace", "run", "--json").stdout) if "publish" in row["call"]]
    assert [(row["label"], row["cpu_requested"], bool(row["job"])) for row in copies] == [
        (label, 1, True) for label in ("S1", "SLOW", "")
    ]


@pytest.mark.slow
def test_next_week_adds_its_samples_and_a_file_that_differs_fails_the_run(hpcwdl, submission, tmp_path):
    out = tmp_path / "out"
    hpcwdl(*submission("week1", "S1", "S2"), "--wait")
    (tmp_path / "week1/calls/w.each/1/work/qc/deep/n").unlink()
    shutil.rmtree(out / "S2")
    failed = hpcwdl(*submission("week2", "S3", "S2", "S1"), "--reuse", "week1", "--wait", check=1)
    ((key, entry),) = json.loads(failed.stdout)["tasks"].items()
    assert (key, entry["errorType"]) == ("hpcwdl-publish-run", "OutputError")
    assert f"could not be published: {out}/all.vcf exists and differs" in entry["reason"]
    files = published(out)
    assert (files["all.vcf"], files["S3/vcf/calls.vcf"], files["S2/qc/deep/n"]) == (
        ["S1", "S2"],
        ["S3"],
        ["S2"],
    )
    (out / "all.vcf").unlink()
    hpcwdl("resubmit", "week2", "--wait")
    assert published(out)["all.vcf"] == ["S3", "S2", "S1"]


@pytest.mark.slow
def test_a_task_that_runs_again_is_published_again(hpcwdl, tmp_path):
    (tmp_path / "S1.in").write_text("old")
    template = {
        "inputs": [{"path": "/in", "url": f"{tmp_path}/{{% SAMPLE %}}.in"}],
        "executors": [{"command": ["cat", "/in"], "stdout": "/out/a"}],
        "outputs": [{"path": "/out/a", "url": f"{tmp_path}/made/{{% SAMPLE %}}.txt"}],
    }
    (tmp_path / "b.json").write_text(json.dumps({"template": template, "vars": [{"SAMPLE": "S1"}]}))
    hpcwdl("submit", "b.json", "--dir", "run", "--publish", "out", "--overwrite", "--wait")
    (tmp_path / "S1.in").write_text("repaired")
    hpcwdl("resubmit", "run", "--wait")
    assert published(tmp_path / "out") == {"S1/S1.txt": ["repaired"]}


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("w.wdl/out", "cannot write to"),
        ("run/out", "lies in the run's folder"),
        ("s3://bucket/a", "not a URL"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused_at_once(submission, tmp_path, monkeypatch, place, message):
    import hpcwdl

    monkeypatch.chdir(tmp_path)
    with pytest.raises(hpcwdl.BadInput, match=message):
        hpcwdl.submit("w.wdl", {"samples": ["S1"], "gate": ""}, dir="run", executor="local", publish=place)
    assert [path.name for path in tmp_path.iterdir()] == ["w.wdl"]


@pytest.mark.parametrize("way", [0, 1, 2])
def test_outputs_keep_their_labels_through_the_branches_of_an_if(hpcwdl, tmp_path, way):
    branches = [
        f'{{ scatter (sample in ["x", "y"]) {{ call t {{ s = sample + "{n}" }} }} }}' for n in range(3)
    ]
    (tmp_path / "ways.wdl").write_text(f"""version 1.3
task t {{ input {{ String s }} command <<< touch ~{{s}} >>> output {{ File f = s }} }}
workflow w {{ input {{ Int way }}
  if (way == 0) {branches[0]} else if (way == 1) {branches[1]} else {branches[2]}
  scatter (f in t.f) {{ call t as next {{ s = "next" }} }}
  output {{ Array[File] made = t.f  Array[File] later = next.f }} }}""")
    hpcwdl("submit", "ways.wdl", f"way={way}", "--executor", "local", "--wait", "--publish", "ways")
    published = {str(path.relative_to(tmp_path / "ways")) for path in tmp_path.glob("ways/*/*")}
    assert published == {f"x/x{way}", f"y/y{way}", "x/next", "y/next"}
