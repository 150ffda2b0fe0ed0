"""Run folders that an earlier release made, unpacked where they were made."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from hpcwdl import boot

ARCHIVES = Path(__file__).parents[1] / "releases"
# These stand where the machine that made a folder was named.
HOST = "HOST-OF-THE-RUN"
INTERPRETER = "INTERPRETER-OF-THE-RUN"


def place_of(name):
    """Records hold digests of absolute paths, so a folder is always at the same place."""
    return Path(f"/tmp/hpcwdl-stored-{name}")


@contextmanager
def unpacked(name, env, release="format-1"):
    """The folder with the documents, their inputs and the run `run`, as if `env` had submitted it here."""
    place = place_of(name)
    with open(ARCHIVES / release / f"{name}.tar.gz") as archive:
        fcntl.flock(archive, fcntl.LOCK_EX)
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        try:
            # Python's tarfile would round the times.
            subprocess.run(["tar", "-xzf", archive.name, "--no-same-owner", "-C", place], check=True)
            for info in place.glob("*/run.json"):
                _adopt(info.parent, env)
            yield place
        finally:
            shutil.rmtree(place, ignore_errors=True)


def _adopt(run, env):
    """Writing run.json also dates the run after the unpacking, which counts as a change of its inputs."""
    info = json.loads((run / "run.json").read_text()) | {"host": os.uname().nodename, "user": os.getuid()}
    (run / "run.json").write_text(json.dumps(info))
    if (run / "state/environment.json").exists():
        (run / "state/environment.json").write_text(json.dumps(env))
    interpreter = shlex.join(boot.command("")[:-2])
    for script in run.glob("jobs/*/script.sbatch"):
        script.write_text(script.read_text().replace(INTERPRETER, interpreter))
