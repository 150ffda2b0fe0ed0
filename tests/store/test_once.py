import os
import subprocess
import sys
import threading
from pathlib import Path

from hpcwdl import timing
from hpcwdl.store.once import make_once

DIE_HALFWAY = """
import os, sys
from hpcwdl.store.once import make_once
make_once(sys.argv[1], lambda draft: (open(draft, "w").close(), os.kill(os.getpid(), 9)))
"""


def test_a_dead_makers_lock_and_draft_are_cleared(tmp_path):
    path = tmp_path / "made"
    assert subprocess.run([sys.executable, "-c", DIE_HALFWAY, path]).returncode == -9
    assert not path.exists()
    make_once(str(path), lambda draft: Path(draft).write_text("whole"))
    assert (path.read_text(), os.listdir(tmp_path)) == ("whole", ["made"])


def test_a_paused_maker_is_taken_over_and_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "LOCK_SILENCE", 0.1)
    monkeypatch.setattr(timing, "HEARTBEAT", 1000)
    path, paused, resume = tmp_path / "made", threading.Event(), threading.Event()

    def slowly(draft):
        paused.set()
        resume.wait()
        os.makedirs(f"{draft}/second-half")

    sleeper = threading.Thread(target=make_once, args=(str(path), slowly))
    sleeper.start()
    paused.wait()
    make_once(str(path), lambda draft: os.makedirs(f"{draft}/whole"))
    resume.set()
    sleeper.join()
    assert (os.listdir(path), os.listdir(tmp_path)) == (["whole"], ["made"])
