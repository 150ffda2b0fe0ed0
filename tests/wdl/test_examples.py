"""The examples, as their READMEs run them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.needs import require

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path):
    def copy(name, *tools):
        for tool in tools:
            require(tool, f"the {name} example uses it")
        shutil.copytree(
            EXAMPLES / name, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data", "run")
        )
        if tools:
            subprocess.run([sys.executable, tmp_path / "make_reads.py"], check=True)

    return copy


def test_hello_runs_without_slurm(hpcwdl, example):
    example("hello")
    outputs = json.loads(hpcwdl("submit", "hello.wdl", "--rows", "names.csv", "--wait").stdout)
    assert outputs == {
        "hello.message": ["Hello, world!", "Bonjour, monde!", "Hola, mundo!"],
        "hello.cpus": [1] * 3,
    }


def test_align_fails_only_the_corrupt_sample_and_uses_the_cpus_granted(hpcwdl, slurm, example, tmp_path):
    example("align", "bwa", "samtools")
    options = "--rows", "samples.csv", "--dir", "run", "--wait", "--partition", "smt"
    hpcwdl("submit", "align.wdl", "cpu=3", *options, check=1)
    (key, failure), *others = json.loads((tmp_path / "run/error.json").read_text())["tasks"].items()
    assert (key, others) == ("align[7]", [])
    assert (failure["errorType"], failure["inputs"]["sample"]) == ("CommandFailed", "s08")
    assert "unexpected end of file" in failure["stderr"]

    subprocess.run([sys.executable, tmp_path / "make_reads.py", "--repair"], check=True)
    outputs = json.loads(hpcwdl("resubmit", "run", "--wait").stdout)
    assert outputs["align.mapped_reads"] == [1000] * 12
    assert outputs["align.threads"] == [4] * 12  # whole cores of two threads
    header = subprocess.check_output(["samtools", "view", "-H", outputs["align.bam"][7]], text=True)
    assert "bwa mem -t 4" in header
    assert "SM:s08" in header


def test_variants_finds_what_was_planted(hpcwdl, slurm, example, tmp_path):
    example("variants", "bwa", "samtools", "bcftools")
    outputs = json.loads(hpcwdl("submit", "variants.wdl", "-i", "inputs.yaml", "--wait").stdout)
    query = ["bcftools", "query", "-i", 'GT="alt"', "-f", r"[%CHROM\t%POS\t%REF\t%ALT\t%SAMPLE\n]"]
    found = subprocess.check_output([*query, outputs["variants.vcf"]], text=True)
    assert found == (tmp_path / "data/planted.tsv").read_text()
    assert found.count("\n") == 24
