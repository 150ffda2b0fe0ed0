import os
import subprocess
import sys

import pytest

from hpcwdl.containers.scratch import Scratch


def test_a_new_element_removes_only_the_folders_of_those_that_have_ended(tmp_path):
    living = Scratch(str(tmp_path))
    code = f"from hpcwdl.containers.scratch import Scratch; Scratch({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(os.listdir(tmp_path)) == 2
    new = Scratch(str(tmp_path))
    assert set(os.listdir(tmp_path)) == {os.path.basename(each.path) for each in (living, new)}


@pytest.mark.parametrize(
    "use", [lambda path: None, lambda path: os.mkdir(f"{path}/left"), lambda path: os.chmod(path, 0o777)]
)
def test_each_tmpdir_is_new_whatever_became_of_the_last(tmp_path, use):
    scratch = Scratch(str(tmp_path))
    for _ in range(2):
        use(last := scratch.take_tmpdir())
        scratch.drop_tmpdir(last)
        assert not os.path.exists(last)
    tmpdir = scratch.take_tmpdir()
    assert (os.listdir(tmpdir), os.stat(tmpdir).st_mode & 0o777) == ([], 0o700)
    assert os.listdir(scratch.tmpdirs) == [os.path.basename(tmpdir)]
