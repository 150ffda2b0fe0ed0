"""The wheel, built from the source archive and installed in an empty environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.needs import SCRIPTS, require

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([SCRIPTS / "hatchling", "build", "-t", "sdist", "-d", folder], cwd=ROOT, check=True)
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-cache-dir", *folder.iterdir()]
    subprocess.run([sys.executable, "-m", "pip", *build], cwd=folder, check=True)
    [path] = folder.glob("*.whl")
    return path


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(ROOT)) for path in paths}


def test_the_wheel_has_every_module_data_file_and_template(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == files_in(ROOT / "hpcwdl") | {f"hpcwdl/{name}" for name in files_in(ROOT / "templates")}


@pytest.mark.skipif(not os.environ.get("CI"), reason="it downloads packages, so it runs only with CI set")
def test_the_readmes_jobs_run_from_the_wheel(wheel, hpcwdl, slurm, tmp_path):
    require("bwa", "the example uses it")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The lock file only chooses versions, so a dependency that the wheel does not declare stays missing.
    install = ["install", "--quiet", "--no-compile", "--constraint", ROOT / "requirements.lock", wheel]
    subprocess.run([sys.executable, "-m", "pip", "--python", venv / "bin/python", *install], check=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data", "run"))

    def run(command, example, status=0):
        program, *arguments = command.split()
        done = subprocess.run(
            [venv / "bin" / program, *arguments],
            cwd=tmp_path / "examples" / example,
            env=hpcwdl.env | {"PYTHONPATH": ""},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stdout

    hello = json.loads(run("hpcwdl submit hello.wdl --rows names.csv --executor local --wait", "hello"))
    assert hello["hello.message"] == ["Hello, world!", "Bonjour, monde!", "Hola, mundo!"]

    run("python make_reads.py", "align")
    run("hpcwdl submit align.wdl --rows samples.csv --dir run --wait", "align", status=1)
    assert "unexpected end of file" in run("hpcwdl errors run --json", "align")
    run("python make_reads.py --repair", "align")
    assert json.loads(run("hpcwdl resubmit run --wait", "align"))["align.mapped_reads"] == [1000] * 12
    run("hpcwdl report run -o report.html", "align")
    assert "s08" in (tmp_path / "examples/align/report.html").read_text()
    scripts = [path.read_text() for path in tmp_path.glob("examples/align/run/jobs/*/script.sbatch")]
    assert scripts and all(f"{venv}/bin/python" in text and str(ROOT) not in text for text in scripts)
