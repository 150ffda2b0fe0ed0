import itertools
import os
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcwdl.attempt import Command
from hpcwdl.containers.launcher import Launcher
from hpcwdl.model import Image, NodeSettings
from hpcwdl.store.folder import RunFolder, ShardFolder

AWKWARD = "a b,c:d'e\"f é%#$x"


class Element:
    """Drives a launcher as the node code does."""

    def __init__(self, root, image, gpus=False, **settings):
        self.run = RunFolder(str(root / AWKWARD))
        self.scratch = root / f"scratch {AWKWARD[:-2]}"
        self.image = image and Image(f"file://{image}", str(image))
        self.launcher = Launcher(self.run, NodeSettings(**{"scratch": str(self.scratch), **settings}), gpus)
        self._numbers = itertools.count()

    @contextmanager
    def shard(self, call="call", **variables):
        index = next(self._numbers)
        self.folder = ShardFolder(f"{self.run.calls}/{call}/{index}")
        os.makedirs(self.folder.work)
        with self.launcher.shard(self.folder, {"TASK_INDEX": str(index), **variables}) as self.tmpdir:
            yield

    def execute(self, script, **options):
        folder = self.folder
        argv = ["sh", "-c", script] if isinstance(script, str) else script
        usual = {"stdout": folder.stdout, "stderr": folder.stderr, "image": self.image}
        finished = self.launcher.execute(Command(argv, **usual | options))
        out, err = (
            Path(path).read_text() if os.path.exists(path) else "" for path in (folder.stdout, folder.stderr)
        )
        return SimpleNamespace(code=finished.exit_code, out=out, err=err, finished=finished)

    def __call__(self, script, call="call", **options):
        with self.shard(call):
            return self.execute(script, **options)

    def says(self, script, **options):
        result = self(script, **options)
        assert result.code == 0, result.err
        return result.out.strip()

    def container(self):
        """What tells the running container from any other."""
        return self.says("cut -d' ' -f22 /proc/1/stat")

    @contextmanager
    def when_started(self, action):
        """Call `action` from a signal handler once the command has made the file `started`."""

        def look(*_):
            if os.path.exists(f"{self.folder.work}/started"):
                signal.setitimer(signal.ITIMER_REAL, 0)
                action()

        previous = signal.signal(signal.SIGALRM, look)
        timer = signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, previous)


@pytest.fixture
def make_element(tmp_path):
    elements = []

    def make(image=None, **settings):
        elements.append(Element(tmp_path / f"element{len(elements)}", image, **settings))
        return elements[-1]

    yield make
    for element in elements:
        element.launcher.close()


@pytest.fixture
def contained(make_element, sif):
    return make_element(sif)


@pytest.fixture(params=["host", "container"])
def element(request, make_element):
    return make_element(request.getfixturevalue("sif") if request.param == "container" else None)
