"""Submits batches and Tibanna jobs through the installed command, at a site with buckets and one image."""

import json
import os
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
IMAGE = "ubuntu:22.04"


class Lab:
    def __init__(self, command, folder):
        self.command = command
        self.folder = folder
        self.options = ["--no-container"]
        self.images = {}
        self.containers = "offline = true"  # the lines of [containers]
        self.tables = ""  # further tables of the site file
        self.run = None
        self._count = 0
        command.env["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"  # a bucket that a test forgot to map

    def use_containers(self, sif):
        self.options, self.images = [], {IMAGE: sif}
        self.command.env["PATH"] += os.pathsep + os.path.dirname(shutil.which("apptainer"))

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def read(self, name):
        return (self.folder / name).read_text()

    def files(self, name):
        """The text of every file under a folder."""
        top = self.folder / name
        return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}

    def copy_examples(self, name):
        made = shutil.ignore_patterns("hpcwdl-runs", "results", "my-results", "my-logs")
        shutil.copytree(EXAMPLES / name, self.folder, dirs_exist_ok=True, ignore=made)

    def site(self):
        buckets = [f'{name} = "buckets/{name}"' for name in ("my-data", "my-results", "my-logs", "other")]
        images = [f'"{name}" = "{path}"' for name, path in self.images.items()]
        lines = ["[defaults]", 'memory = "512M"', "[node]", "linger = 0", "[buckets]", *buckets]
        lines += [
            "[containers]",
            self.containers,
            "[containers.images]",
            *images,
            self.tables,
        ]
        return self.put("lab.toml", "\n".join(lines))

    def start(self, *arguments, run=None, check=True):
        """An argument that is a map or a list is written to a file first."""
        self._count += 1
        words = [
            self.put(f"document-{self._count}-{n}.json", word) if isinstance(word, dict | list) else word
            for n, word in enumerate(arguments)
        ]
        self.run = self.folder / (run or f"run{self._count}")
        return self.command(
            "submit", *words, "--dir", self.run, "--site", self.site(), *self.options, check=check
        )

    def succeed(self, *arguments, **options):
        """The outputs JSON."""
        self.done = self.start(*arguments, "--wait", **options)
        return json.loads(self.done.stdout)

    def fail(self, *arguments, **options):
        """The error JSON's tasks."""
        self.done = self.start(*arguments, "--wait", check=1, **options)
        return json.loads(self.done.stdout)["tasks"]

    def arrays(self):
        return sum("--array" in script.read_text() for script in self.run.glob("jobs/*/script.sbatch"))

    def stdout(self, call, index=0):
        return (self.run / "calls" / call / str(index) / "stdout").read_text()


@pytest.fixture
def lab(hpcwdl, tmp_path):
    """Runs commands on the host, until `use_containers`."""
    return Lab(hpcwdl, tmp_path)


@pytest.fixture(params=["host", "container"])
def each_lab(request, lab):
    if request.param == "container":
        lab.use_containers(request.getfixturevalue("sif"))
    return lab


def job(command="true", config=None, top=None, **args):
    """A Tibanna job description, for the shell unless `args` say otherwise."""
    shell = {"language": "shell", "container_image": IMAGE, "command": command}
    return {
        "args": {"output_S3_bucket": "my-results", **shell, **args},
        "config": {"log_bucket": "my-logs", "cpu": 1, "mem": 0.5, "mem_as_is": True, **(config or {})},
        **(top or {}),
    }
