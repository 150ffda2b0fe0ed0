"""Submits a document again and again, and tells which commands really ran each time."""

import json
import os

import pytest

ONE_TIME = 1_767_607_200  # every file of these tests has it, as after unpacking on a disk with whole seconds


def files_of(folder):
    """All that a reader could notice of a folder's files."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.stat().st_mode, path.read_bytes()) for path in paths}


class Reruns:
    """In a document, `RAN word` notes that a command ran, and `FIXED` fails until `fix` is called."""

    def __init__(self, hpcwdl, folder):
        self.hpcwdl, self.folder = hpcwdl, folder
        self.ran, self.said, self.outputs = [], "", {}

    def put(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = text.replace("RAN ", f"echo >> {self.folder}/trace ")
        path.write_text(text.replace("FIXED", f"test -e {self.folder}/fixed || exit 1"))
        os.utime(path, (ONE_TIME, ONE_TIME))
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.put(name, text.replace(old, new))

    def fix(self):
        (self.folder / "fixed").touch()

    def submit(self, run, *arguments, **options):
        return self._do("submit", *arguments, "--dir", run, **options)

    def resubmit(self, run, *arguments, **options):
        return self._do("resubmit", run, *arguments, **options)

    def log(self, run):
        return (self.folder / run / "reuse.log").read_text()

    def _do(self, *arguments, **options):
        """The outputs by their last names."""
        (trace := self.folder / "trace").write_text("")
        done = self.hpcwdl(*arguments, "--wait", **options)
        self.ran, self.said = sorted(trace.read_text().splitlines()), done.stderr
        self.outputs = {name.rpartition(".")[2]: value for name, value in json.loads(done.stdout).items()}
        return self.outputs


@pytest.fixture
def runs(hpcwdl, tmp_path):
    return Reruns(hpcwdl, tmp_path)
