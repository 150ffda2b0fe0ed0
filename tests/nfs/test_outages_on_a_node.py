"""ESTALE and EIO, at each of a shard's file operations in turn: a command that has run is never in vain."""

import errno
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
from support.batches import IMAGE, lab  # noqa: F401
from support.outages import Outage

from hpcwdl.containers.launcher import Launcher
from hpcwdl.errors import ErrorType
from hpcwdl.model import Allocation, NodeSettings
from hpcwdl.node.signals import Termination
from hpcwdl.node.worker import Worker
from hpcwdl.store.appending import OwnFile
from hpcwdl.store.folder import RunFolder
from hpcwdl.store.history import History

WDL = """version 1.2
task t {
  input { File given }
  command <<<
    echo said; echo noted >&2; cat ~{given} > a.txt; echo a.txt > a.txt.idx
    mkdir made; echo 22 > made/b.txt; echo 1 > "$TMPDIR/c"; ln -s "$TMPDIR/c" made/c; ln -s ~{given} link
  >>>
  runtime { container: "ubuntu:22.04" }
  output {
    String said = read_string(stdout())
    File? optional = "a.txt"
    File link = "link"
    Directory made = "made"
    Array[File] plain = glob("*.txt")
    Float bytes = size(made)
  }
}"""
TES = {
    "inputs": [{"url": "given.txt", "path": "/in/given.txt"}],
    "executors": [
        {
            "image": IMAGE,
            "command": ["sh", "-c", "echo said; cat /in/given.txt > /out/a; echo 2 > /out/d/b.txt"],
        }
    ],
    "outputs": [
        {"url": "sent/a", "path": "/out/a"},
        {"url": "sent/whole", "path": "/out/d", "type": "DIRECTORY"},
        {"url": "sent/some", "path": "/out/d/*.txt", "path_prefix": "/out/d/"},
    ],
}


def files_below(folder):
    """Without the TES task's input, whose copy may or may not be tidied away."""
    paths = (path for path in Path(folder).rglob("*") if path.parent.name != "in")
    return {path: path.read_bytes() for path in paths if path.is_file()}


class Replay:
    """Carries out the one shard of a finished run again and again, in this process."""

    def __init__(self, lab, scratch):  # noqa: F811
        self._lab = lab
        run = RunFolder(str(lab.run))
        self._spec = next(History(run).attempts()).spec
        self._folder = run.shard(self._spec.folder)
        self.launcher = Launcher(run, NodeSettings(scratch=str(scratch)), False)
        self._worker = Worker(run, self.launcher, Allocation(1, 1 << 30, "local"), Termination())

    def __call__(self, outage):
        """The result, and all that must come out the same."""
        for folder in (self._folder.path, self._lab.folder / "sent"):
            shutil.rmtree(folder, ignore_errors=True)
        os.mkdir(self._folder.path)
        with outage.in_force():
            result = self._worker.carry_out(0, self._spec, self._folder)
        contents = {place: (stamp.size, stamp.content) for place, stamp in result.output_stamps.items()}
        logs = [
            Path(log).read_bytes() for log in (self._folder.stdout, self._folder.stderr) if not result.failure
        ]
        files = files_below(self._folder.work) | files_below(self._lab.folder / "sent")
        return result, (result.outputs, result.output_paths, contents, logs, files)


@pytest.fixture
def replay(request, lab, tmp_path_factory):  # noqa: F811
    """Gives the Replay of a document."""
    replays = []
    lab.put("given.txt", "given\n")

    def make(kind, contained=False):
        if contained:
            lab.use_containers(request.getfixturevalue("sif"))
        lab.succeed(*([lab.put("t.wdl", WDL), "given=given.txt"] if kind == "wdl" else [TES]))
        replays.append(Replay(lab, tmp_path_factory.mktemp("scratch")))
        return replays[-1]

    yield make
    for each in replays:
        each.launcher.close()


@pytest.mark.parametrize("kind", ["wdl", "tes"])
@pytest.mark.parametrize(
    ("contained", "step"),
    [(False, 5), *(pytest.param(each, 1, marks=pytest.mark.slow) for each in (False, True))],
)
def test_a_passing_error_loses_no_finished_command(replay, tmp_path, kind, contained, step):
    carry_out = replay(kind, contained)
    carry_out(Outage(tmp_path))  # the first shard also loads its task
    _, expected = carry_out(counted := Outage(tmp_path))
    wrong, survived = [], 0
    cases = list(product(enumerate(counted.operations), [(1, False), (3, True)]))[::step]
    for (first, operation), (length, late) in cases:
        result, found = carry_out(Outage(tmp_path, first, length, late))
        survived += not result.failure
        never_ran = result.duration < 0 and result.failure.error_type is ErrorType.NODE_FAILURE
        if not never_ran and (result.failure or found != expected):
            wrong.append(f"{length} from operation {first}, {operation}: {result.failure or found}")
    assert not wrong, "\n".join(wrong)
    assert survived > len(cases) / 2


@pytest.mark.parametrize("kind", ["wdl", "tes"])
def test_a_lasting_error_is_the_clusters_failure(replay, tmp_path, kind):
    carry_out = replay(kind)
    _, expected = carry_out(counted := Outage(tmp_path))
    for first in range(0, len(counted.operations) - 10, 19):
        result, found = carry_out(Outage(tmp_path, first, 1 << 30))
        assert result.failure.error_type is ErrorType.NODE_FAILURE if result.failure else found == expected
    assert carry_out(Outage(tmp_path))[1] == expected


def test_a_tiny_shard_opens_no_more_files_than_it_must(lab, tmp_path, tmp_path_factory):  # noqa: F811
    """On NFS each costs two requests."""
    text = 'version 1.1\ntask t { command <<< echo 1 > a >>> output { File a = "a" } }'
    lab.succeed(lab.put("t.wdl", text))
    carry_out = Replay(lab, tmp_path_factory.mktemp("scratch"))
    carry_out(Outage(tmp_path))
    carry_out(counted := Outage(tmp_path))
    carry_out.launcher.close()
    done = [each.replace("run1/calls/t/0/", "") for each in counted.operations]
    assert sorted(each for each in done if each.split()[0] not in ("close", "fstat", "read", "write")) == [
        "lstat work/a",
        "mkdir work",
        "open command",
        "open stderr",
        "open stdout",
        "open work/a",
        "scandir work",
        "stat work/a",
    ]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_an_own_file_gets_each_byte_once(tmp_path, length, late):
    for first in range(14):
        (path := tmp_path / str(first)).write_bytes(b"before ")
        with Outage(tmp_path, first, length, late).in_force():
            file = OwnFile(str(path))
            file.write(b"one ")
            file.write(b"two ")
            file.flush()
            file.write(b"three")
            file.close()
        assert path.read_bytes() == b"before one two three"


def test_what_could_not_be_written_is_written_with_the_next_flush(tmp_path):
    file = OwnFile(str(tmp_path / "file"))
    with Outage(tmp_path, 1, 1 << 30).in_force(), pytest.raises(OSError) as raised:
        file.write(b"one ")
        file.flush()
    assert raised.value.errno in (errno.EIO, errno.ESTALE)
    file.write(b"two")
    file.close()
    assert (tmp_path / "file").read_bytes() == b"one two"
