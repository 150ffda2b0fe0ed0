"""What is particular to the machine that submits: its disks, its container program, its Python."""

import os
import subprocess
import sys

import pytest

from hpcwdl.containers.runtime import find_runtime, too_old
from hpcwdl.site import disks

MOUNTS = """\
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:5 / /tmp rw shared:1 - tmpfs tmpfs rw
3 1 0:6 / /no/such\\040home rw - nfs4 server:/home rw
4 1 8:2 /volumes/data /no/volume rw - xfs /dev/sda2 rw
5 2 0:7 / /tmp/no/lustre rw - lustre mds:/fs rw
"""
TASK = "version 1.1\ntask t { command <<< true >>> runtime { container: 'tools.sif' } }"


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("path", "exports", "as_run_folder", "as_input"),
    [
        ("/tmp/no/run", "", "tmpfs", "tmpfs"),
        ("/tmp/no/run", "/tmp/no *(rw)", None, None),
        ("/tmp/no/lustre/run", "", None, None),
        ("/no/such home/run", "", None, None),
        ("/no/volume/run", "", None, None),
        ("/no/vouched/run", "", None, None),
        ("/usr/share", "# /usr *(rw)", "ext4", None),
        ("/usr/share", '"/usr/lib" *(rw)', None, None),
    ],
)
def test_disks_that_the_nodes_lack(monkeypatch, write, path, exports, as_run_folder, as_input):
    monkeypatch.setattr(disks, "MOUNTS", str(write(MOUNTS, "mounts")))
    monkeypatch.setattr(disks, "EXPORTS", [str(write(exports, "exports"))])
    found = disks.Disks(["/no/vouched"])
    assert (found.unshared(path), found.unshared(path, may_have_copies=True)) == (as_run_folder, as_input)


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("2.6.1-dist", True),
        ("singularity version 3.8.7-1.el7", True),
        ("singularity-ce version 3.9.5", False),
        ("singularity-ce version 3.11.4", False),
        ("apptainer version 1.1.0", False),
        ("a site's own words", False),
    ],
)
def test_old_singularity(tmp_path, version, refused):
    assert bool(too_old(script(tmp_path / "singularity", f'echo "{version}"'))) is refused


def test_old_singularity_is_refused_by_name(hpcwdl, tmp_path, write):
    runtime = script(tmp_path / "old", "echo singularity version 3.8.6")
    write("", "tools.sif")
    site = write(f'containers.runtime = "{runtime}"')
    said = hpcwdl("submit", write(TASK, "t.wdl"), "--site", site, check=2).stderr
    assert "is Singularity 3.8.6, and hpcwdl needs Singularity 3.9 or later" in said


def test_a_runtime_behind_a_module(tmp_path, write):
    program = script(tmp_path / "bin/boxer", "")
    write(f'module() {{ [ "$2" = "$WANTED" ] && PATH={tmp_path}/bin:$PATH; }}', "init/bash")
    env = {"PATH": "/usr/bin:/bin", "MODULESHOME": str(tmp_path)}
    assert find_runtime("boxer", env | {"WANTED": "boxer"}) == program
    assert find_runtime("boxer", env | {"WANTED": "site/boxer"}) is None
    assert find_runtime("boxer", env | {"WANTED": "site/boxer"}, "", ["site/boxer"]) == program
    assert find_runtime("boxer", env, f"echo noise; PATH={tmp_path}/bin") == program


def test_the_cron_line_keeps_the_libraries_that_python_loaded(hpcwdl, tmp_path):
    with open("/proc/self/maps") as maps:
        library = next(line.split()[-1] for line in maps if "/libc.so" in line or "/libc-" in line)
    needed, idle = tmp_path / "100% needed", tmp_path / "idle"
    needed.mkdir(), idle.mkdir()
    (needed / os.path.basename(library)).symlink_to(library)
    line = hpcwdl("site", "cron", env={"LD_LIBRARY_PATH": f"{idle}:{needed}"}).stdout
    assert f"LD_LIBRARY_PATH='{tmp_path}/100\\% needed' " in line
    assert os.path.dirname(sys.executable) in line
    command = line.split(maxsplit=5)[5].replace("\\%", "%")
    subprocess.run(["/bin/sh", "-c", command], env={"HOME": str(tmp_path)}, check=True)
