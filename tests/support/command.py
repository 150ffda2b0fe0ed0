"""Runs the installed `hpcwdl` as a user would, cut off from this machine's settings."""

import os
import subprocess
import sys
from pathlib import Path

from support.cluster import SLURM_VARIABLE
from support.needs import SCRIPTS

SLURM_COMMANDS = {"sbatch", "squeue", "scontrol", "scancel", "sacct", "sacctmgr", "sinfo", "srun"}
UNWANTED = ("HPCWDL_", "XDG_", "AWS_", "APPTAINER", "SINGULARITY", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE")


def path_without_slurm(mirrors):
    """PATH, each folder that holds Slurm's commands replaced by one of links to its other programs."""
    folders = []
    for folder in map(Path, os.get_exec_path()):
        if (folder / "sbatch").exists():
            mirror = mirrors / str(len(folders))
            mirror.mkdir()
            for name in set(os.listdir(folder)) - SLURM_COMMANDS:
                (mirror / name).symlink_to(folder / name)
            folder = mirror
        folders.append(folder)
    return os.pathsep.join(map(str, [SCRIPTS, *folders]))


class Command:
    def __init__(self, cwd, home, path):
        self.cwd = cwd
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(UNWANTED) or SLURM_VARIABLE.match(name))
        }
        self.env |= {"HOME": str(home), "PATH": path, "AWS_EC2_METADATA_DISABLED": "true"}
        self._started = []

    def on(self, cluster):
        """From now on the command finds this cluster."""
        self.env["PATH"] = os.pathsep.join([str(SCRIPTS), cluster.env["PATH"]])
        self.env["SLURM_CONF"] = str(cluster.conf)
        return self

    def popen(self, *arguments, env=None, timing=None, **options):
        """`env` is added to `self.env`; a value of None removes a variable.

        `timing` replaces intervals of hpcwdl.timing that a loaded machine would miss, in this process only.
        """
        code = f"import hpcwdl.timing as t; vars(t).update({timing}); import hpcwdl.cli.main as m; m.main()"
        program = [sys.executable, "-c", code] if timing else [SCRIPTS / "hpcwdl"]
        merged = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.cwd, "text": True, **pipes, **options}
        self._started.append(subprocess.Popen([*program, *map(str, arguments)], env=merged, **options))
        return self._started[-1]

    def __call__(self, *arguments, check=True, timeout=120, **options):
        """`check` is the exit status to insist on: True means 0, and False any."""
        process = self.popen(*arguments, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        said = f"{arguments} exited with {process.returncode}\n{stderr}\n{stdout}"
        if check is not False:
            assert process.returncode == (0 if check is True else check), said
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def close(self):
        for process in self._started:
            with process:
                process.kill()
