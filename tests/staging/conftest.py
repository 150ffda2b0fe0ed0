import json
import os
import shutil
from pathlib import Path

import pytest
from support.batches import each_lab, lab  # noqa: F401
from support.images import build_sif

from hpcwdl.staging.staged_files import SMALL_BYTES


@pytest.fixture(scope="session")
def gnu_sif(apptainer, tmp_path_factory):
    """With the programs that treat a link differently from BusyBox's."""
    programs = ("bash", "gzip", "sed", "ln", "mv", "cp", "find", "stat", "tar", "samtools", "bwa")
    return build_sif(tmp_path_factory.mktemp("images") / "gnu.sif", programs)


class Tasks:
    """Runs WDL tasks, each a call of one workflow, and knows what the user's files held before."""

    def __init__(self, command, folder, image):
        self.command = command
        self.folder = folder
        self.image = image
        self.run = folder / "run"
        self.data = folder / "data"
        if image:
            command.env["PATH"] += os.pathsep + os.path.dirname(shutil.which("apptainer"))

    def put(self, name, content=None):
        """With no content, a FASTA file too large to be copied for its size alone."""
        path = self.data / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = ">c\n" + ("ACGTTGCA" * 8 + "\n") * (SMALL_BYTES // 60) if content is None else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def snapshot(self):
        return {
            path: path.is_file()
            and (path.read_bytes(), (s := path.stat()).st_mtime_ns, s.st_mode, s.st_nlink)
            for path in self.data.rglob("*")
        }

    def task(self, name, command, inputs="File f", outputs="String said = read_string(stdout())"):
        runtime = f'container: "{self.image}"' if self.image else ""
        return (
            f"task {name} {{ input {{ {inputs} }}\ncommand <<<\n{command}\n>>>\n"
            f'runtime {{ memory: "256 MiB" {runtime} }} output {{ {outputs} }} }}\n'
        )

    def submit(self, text, *arguments, site="", linger=0, check=True):
        """The outputs by their last names, or the failed shards. The user's files must not have changed."""
        (self.folder / "w.wdl").write_text(f"version 1.2\n{text}")
        (self.folder / "site.toml").write_text(f"[node]\nlinger = '{linger}s'\n{site}")
        shutil.rmtree(self.run, ignore_errors=True)
        before = self.snapshot()
        options = ("--dir", self.run, "--site", "site.toml", "--max-parallel", 1, "--wait")
        result = json.loads(self.command("submit", "w.wdl", *arguments, *options, check=check).stdout)
        if check is not True:
            return result["tasks"]
        assert self.snapshot() == before
        return {name.partition(".")[2]: value for name, value in result.items()}

    def each(self, commands, file, kind="File", **options):
        """What each of some commands prints, given one input. They are shards of one call."""
        chosen = "\n".join(f'~{{if i == {n} then "{text}" else ""}}' for n, text in enumerate(commands))
        workflow = (
            f"workflow w {{ input {{ {kind} f }} scatter (i in range({len(commands)})) "
            "{ call t { f, i } } output { Array[String] said = t.said } }\n"
        )
        text = workflow + self.task("t", chosen, f"{kind} f  Int i")
        return self.submit(text, f"f={file}", **options)["said"]

    def tries(self):
        """How often each shard's command was started."""
        return [len(list(Path(shard).glob("stderr*"))) for shard in sorted(self.run.glob("calls/*/*"))]


@pytest.fixture(params=["host", "container"])
def tasks(request, hpcwdl, tmp_path):
    return Tasks(
        hpcwdl, tmp_path, request.getfixturevalue("gnu_sif") if request.param == "container" else None
    )


@pytest.fixture
def on_host(hpcwdl, tmp_path):
    return Tasks(hpcwdl, tmp_path, None)


@pytest.fixture
def contained(hpcwdl, tmp_path, gnu_sif):
    return Tasks(hpcwdl, tmp_path, gnu_sif)
