"""The shipped examples, on Slurm and in containers."""

import json
import subprocess
from pathlib import Path

import pytest
from support.images import build_sif
from support.needs import require

EXPECTED = {
    "shell.json": {"shell/count.txt": "pilot: 4\n"},
    "wdl.json": {"wdl/merged.txt": "brca1\negfr\nkras\n"},
    "wdl-draft2.json": {"wdl/line.txt": "KRAS\n"},
    "cwl.json": {
        "cwl/top.txt": "EGFR\nTP53\n",
        "cwl/top.txt.md5": "90eb2dc03de0e07c6d592cfe0d78de46  top.txt\n",
    },
    "snakemake.json": {"snakemake/shared.txt": "TP53\n"},
}


@pytest.fixture
def examples(lab, slurm, sif):
    lab.use_containers(sif)
    lab.copy_examples("tibanna")
    return lab


@pytest.mark.parametrize("name", ["shell.json", "wdl.json", "wdl-draft2.json", "cwl.json"])
def test_example(examples, name):
    outputs = examples.succeed(name)
    assert examples.files("buckets/my-results") == EXPECTED[name]
    [jobid] = [value for key, value in outputs.items() if key.endswith(".jobid")]
    logs = examples.files("buckets/my-logs")
    assert set(logs) == {
        f"{jobid}.{end}" for end in ("run.json", "job_started", "log", "postrun.json", "success")
    }
    assert json.loads(logs[f"{jobid}.postrun.json"])["Job"]["status"] == 0


def test_snakemake_example(examples, tmp_path_factory):
    program = require("snakemake", "it needs Python 3.11 or later")
    python = Path(program).read_text().splitlines()[0].removeprefix("#!").split()[-1]
    prefixes = subprocess.check_output(
        [python, "-c", "import sys; print(sys.prefix, sys.base_prefix)"], text=True
    )
    # To keep the image quick to build, Python and its libraries are bound in.
    image = build_sif(tmp_path_factory.mktemp("snakemake") / "image.sif", ("bash", program))
    binds = [path for path in {*prefixes.split(), "/lib", "/lib64"} if Path(path).exists()]
    examples.images["snakemake/snakemake"] = image
    examples.containers += f"\nbinds = {json.dumps([f'{path}:{path}:ro' for path in binds])}"
    examples.succeed("snakemake.json")
    assert examples.files("buckets/my-results") == EXPECTED["snakemake.json"]


def test_every_language_in_one_run_on_the_host(lab):
    require("snakemake", "it needs Python 3.11 or later")
    lab.copy_examples("tibanna")
    outputs = lab.succeed(*EXPECTED, run="Ann's run")
    results = lab.folder / "buckets/my-results"
    assert outputs["job.outputs"] == [[str(results / name) for name in files] for files in EXPECTED.values()]
    assert lab.files(results) == {name: text for files in EXPECTED.values() for name, text in files.items()}


def test_examples_pass_check_with_their_site_file(lab):
    lab.copy_examples("tibanna")
    said = lab.command("check", *EXPECTED, "--site", "site.toml")
    assert said.stdout.count("Tibanna job") == len(EXPECTED)
