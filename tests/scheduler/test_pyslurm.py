"""A pyslurm that cannot be used. One that can runs the other tests too: see conftest.py."""

import pytest

from hpcwdl.errors import BadInput
from hpcwdl.scheduler.connect import connect


def test_missing(slurm, tmp_path):
    hide_packages = "import sys; sys.path = [path for path in sys.path if 'packages' not in path]"
    (tmp_path / "sitecustomize.py").write_text(hide_packages)
    env = slurm.env | {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(BadInput, match=r"not installed; install its release {}\.{} ".format(*slurm.release)):
        connect("slurm", "pyslurm", env, "")


@pytest.mark.parametrize(
    ("version", "message"),
    [("20.11.8", "pyslurm 20.11.8 does not match Slurm"), ("{}.{}.0", "does not load .*libslurmfull.so")],
)
def test_mismatched_or_broken(slurm, tmp_path, version, message):
    (tmp_path / "pyslurm.dist-info").mkdir()
    metadata = f"Name: pyslurm\nVersion: {version.format(*slurm.release)}\n"
    (tmp_path / "pyslurm.dist-info" / "METADATA").write_text(metadata)
    (tmp_path / "pyslurm.py").write_text("raise ImportError('libslurmfull.so: cannot open')")
    with pytest.raises(BadInput, match=message):
        connect("slurm", "pyslurm", slurm.env | {"PYTHONPATH": str(tmp_path)}, "")
