import os
import subprocess
import sys

from hpcwdl.containers.scratch import Scratch


def test_a_new_element_removes_only_the_folders_of_those_that_have_ended(tmp_path):
    living = Scratch(str(tmp_path))
    code = f"from hpcwdl.containers.scratch import Scratch; Scratch({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(os.listdir(tmp_path)) == 2
    new = Scratch(str(tmp_path))
    assert set(os.listdir(tmp_path)) == {os.path.basename(each.path) for each in (living, new)}
