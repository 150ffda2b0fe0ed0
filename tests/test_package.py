"""The package as a user gets it, and the README's promises."""

import ast
import json
import re
import shlex
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
GREETINGS = ["Hello, world!", "Bonjour, monde!", "Hola, mundo!"]


def test_the_readmes_first_command_runs_without_a_cluster(hpcwdl, tmp_path):
    first = re.search(r"```sh\n(.*)", (ROOT / "README.md").read_text())[1]
    program, *arguments = shlex.split(first.rpartition("&&")[2])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert program == ".venv/bin/hpcwdl"
    done = hpcwdl(*(word for word in arguments if word not in ("--executor", "local")))
    assert "local executor" in done.stderr
    assert json.loads(done.stdout)["hello.message"] == GREETINGS

    (tmp_path / "sbatch").symlink_to("/bin/false")  # Slurm's commands, with no cluster behind them
    done = hpcwdl(*arguments, env={"PATH": f"{tmp_path}:{hpcwdl.env['PATH']}"})
    assert json.loads(done.stdout)["hello.message"] == GREETINGS


def test_a_wheel_runs_on_slurm_from_wherever_it_is_installed(hpcwdl, slurm, tmp_path):
    """As an environment module would offer it: through PYTHONPATH, which the jobs' own Python ignores."""
    target = tmp_path / "installed"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", target, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    hello = ROOT / "examples/hello"
    done = subprocess.run(
        [
            sys.executable,
            "-S",
            "-m",
            "hpcwdl",
            "submit",
            hello / "hello.wdl",
            "--rows",
            hello / "names.csv",
            "--wait",
        ],
        env=hpcwdl.env | {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hello.message"] == GREETINGS
    scripts = "".join(path.read_text() for path in tmp_path.glob("hpcwdl-runs/*/jobs/*/script.sbatch"))
    assert f"{target}/hpcwdl/boot.py" in scripts


def test_every_class_has_a_docstring():
    """Ruff's D101 passes over private and nested classes."""
    bare = [
        f"{file.relative_to(ROOT)}: {node.name}"
        for file in sorted(ROOT.glob("hpcwdl/**/*.py"))
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []


def test_no_class_name_is_defined_twice():
    files = sorted(ROOT.glob("hpcwdl/**/*.py"))
    places = defaultdict(list)
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(file.relative_to(ROOT)))
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_the_architecture_names_only_source_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not (ROOT / "hpcwdl" / name).exists()] == []
