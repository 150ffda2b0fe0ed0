"""The idioms of public pipelines give the values that their authors expect, and harm no original."""

import tempfile
from pathlib import Path

import pytest
from support import idioms
from support.needs import require


@pytest.mark.parametrize(("place", "size"), [("host", "small"), ("host", "large"), ("container", "large")])
def test_idioms(hpcwdl, request, tmp_path, place, size):
    for program in idioms.PROGRAMS:
        require(program, "the idioms use it")
    image = None
    if place == "container":
        hpcwdl.env["PATH"] += f":{Path(request.getfixturevalue('apptainer')).parent}"
        image = idioms.build_image(tmp_path / "image")
    cases = idioms.cases(contained=bool(image))

    def submit(*arguments):
        done = hpcwdl("submit", *arguments, check=False, timeout=240)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout

    # As on a cluster, the run is not under /tmp, which one of the tasks empties in its container.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        results, harmed = idioms.run_hpcwdl(submit, Path(folder, place), cases, image, size == "large")
    assert harmed == {}
    assert results == {case.name: case.expected for case in cases}
