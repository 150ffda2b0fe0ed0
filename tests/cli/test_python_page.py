import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import hpcwdl as package
from hpcwdl.api.submit import Options
from hpcwdl.report.status import CallStatus

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "python.md").read_text()


def test_the_examples_run(hpcwdl, tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "hello", tmp_path / "hello")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=hpcwdl.env, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "nmae" in done.stdout
    assert "<h2>Timeline</h2>" in (folder / "report.html").read_text()


def test_signatures_and_fields_are_as_documented():
    documented = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", PAGE, re.MULTILINE))
    assert {name for name in package._HOMES if name.islower()} <= documented.keys()
    for name, parameters in documented.items():
        function = getattr(package.Run, name, None) or getattr(package, name)
        actual = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
        assert re.findall(r"(?<![=\w])\w+", parameters) == actual
    for name in (*Options.__annotations__, *package.Status.__struct_fields__, *CallStatus.__struct_fields__):
        assert re.search(f"`{name}[`=]", PAGE), name
