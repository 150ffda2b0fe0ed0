"""A pattern with no other wildcard than `*` is matched without bash, and must give what bash gives."""

import os
import random
import subprocess

from hpcwdl.wdl.outputs import _matching_names


def test_as_bash_does(tmp_path):
    chance = random.Random(1)
    for _ in range(150):
        name = "".join(chance.choices("aB._-é1 *\n", k=chance.randint(1, 4)))
        (tmp_path / (name if name.strip(".") else "x")).touch()
    patterns = ["".join(chance.choices("aB._-1***", k=chance.randint(1, 4))) for _ in range(200)]
    script = "".join(
        f'for f in {each}; do [ -f "$f" ] && printf "%s/" "$f"; done; printf "\\0"\n' for each in patterns
    )
    said = subprocess.check_output(["bash", "--norc", "-c", script], cwd=tmp_path, env={"LC_ALL": "C.UTF-8"})
    expected = [each.split("/")[:-1] for each in os.fsdecode(said).split("\0")[:-1]]
    assert [_matching_names(pattern, str(tmp_path)) for pattern in patterns] == expected
    assert sum(map(bool, expected)) > 50
